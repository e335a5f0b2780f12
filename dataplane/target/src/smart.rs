//! An NVMe drive's own account of its health. Everything here blocks.
#![allow(unsafe_code)]

use std::{fs::File, io, os::fd::AsRawFd, path::Path};

use millrace_core::buffer::Buffer;

use crate::sysfs;

/// `NVME_IOCTL_ADMIN_CMD`, and the command that reads the SMART / Health Information log.
const ADMIN_COMMAND: libc::Ioctl = 0xc048_4e41;
const GET_LOG_PAGE: u32 = 2;
const HEALTH_LOG: u32 = 2;
const LOG_BYTES: u32 = 512;

/// The parts of a drive's health log that Millrace reports.
pub struct Health {
    /// Bits for low spare, temperature, reliability, read-only media and so on.
    pub warnings: u8,
    pub celsius: f64,
    pub spare_percent: u8,
    /// How much of its rated life the drive has used. It can pass 100.
    pub used_percent: u8,
    pub media_errors: u64,
}

/// Reads the health log of the drive under a file system, whose device number is `disk`. It returns `None` if that
/// file system is not directly on an NVMe drive.
pub fn read(host_root: &Path, disk: u64) -> io::Result<Option<Health>> {
    let link = std::fs::read_link(sysfs::block_device(disk));
    let name = link.ok().and_then(|path| Some(path.file_name()?.to_str()?.to_owned()));
    let Some(name) = name.filter(|name| name.starts_with("nvme")) else { return Ok(None) };
    let device = File::open(host_root.join("dev").join(name))?;
    let log = Buffer::new(LOG_BYTES as usize);

    // `struct nvme_passthru_cmd`, as words: the opcode, every namespace, the buffer, and the page with its length.
    let mut command = [0u32; 18];
    let address = log.as_raw() as u64;
    command[0] = GET_LOG_PAGE;
    command[1] = u32::MAX;
    command[6] = address as u32;
    command[7] = (address >> 32) as u32;
    command[9] = LOG_BYTES;
    command[10] = (LOG_BYTES / 4 - 1) << 16 | HEALTH_LOG;
    // SAFETY: the command has the kernel's layout, and names a buffer of that length which outlives the call.
    match unsafe { libc::ioctl(device.as_raw_fd(), ADMIN_COMMAND, command.as_mut_ptr()) } {
        0 => Ok(Some(Health {
            warnings: log[0],
            celsius: f64::from(u16::from_le_bytes([log[1], log[2]])) - 273.0,
            spare_percent: log[3],
            used_percent: log[5],
            media_errors: u64::from_le_bytes(*log[160..].first_chunk().expect("within the log")),
        })),
        ..0 => Err(io::Error::last_os_error()),
        status => Err(io::Error::other(format!("the drive answered with status {status:#x}"))),
    }
}
