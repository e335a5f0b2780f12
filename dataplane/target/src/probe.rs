//! What is on a block device. Nothing here writes, and everything blocks.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::{FileExt, OpenOptionsExt},
    process::Command,
};

use millrace_core::buffer::{Buffer, PAGE_BYTES};
use uuid::Uuid;

use crate::select::Device;

/// The label of the file systems that Millrace makes.
pub const XFS_LABEL: &str = "millrace";
/// What an XFS superblock begins with, and where it has its UUID and its label.
const XFS_MAGIC: &[u8] = b"XFSB";
const XFS_UUID_BYTES: Range<usize> = 32..48;
const XFS_LABEL_OFFSET: usize = 108;

/// Every known signature lies within this much of a device's start or end.
const EDGE_BYTES: u64 = 64 << 20;
/// About how many samples are spread over the rest of a device.
const SAMPLES: u64 = 4096;
const SAMPLE_BYTES: u64 = 64 << 10;

fn open(device: &Device, flags: i32) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECT | flags).open(&device.local_path)
}

/// The UUID of the device's file system, if Millrace made it, for whichever pool.
pub fn millrace_uuid(device: &Device) -> io::Result<Option<Uuid>> {
    let mut block = Buffer::new(PAGE_BYTES);
    open(device, 0)?.read_exact_at(&mut block, 0)?;
    let is_ours = block.starts_with(XFS_MAGIC) && block[XFS_LABEL_OFFSET..].starts_with(XFS_LABEL.as_bytes());
    if !is_ours {
        return Ok(None);
    }
    Ok(Uuid::from_slice(&block[XFS_UUID_BYTES]).ok())
}

/// Why the device must be left alone, or `None` if it is blank.
pub(crate) fn objection(device: &Device) -> io::Result<Option<String>> {
    // An exclusive open fails if anything uses the device, in whichever mount namespace.
    let file = match open(device, libc::O_EXCL) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
            return Ok(Some("it is in use: mounted, or part of another device".into()));
        }
        other => other?,
    };
    if let Some(signature) = signature(device)? {
        return Ok(Some(format!("it holds {signature}")));
    }
    if fs::read_dir(&device.sysfs)?.flatten().any(|entry| entry.path().join("partition").is_file()) {
        return Ok(Some("it has partitions".into()));
    }
    Ok(first_data(&file, device.size_bytes)?.map(|offset| format!("it holds unknown data at byte {offset}")))
}

/// The file system or partition table that `blkid` finds on the device, if any.
fn signature(device: &Device) -> io::Result<Option<String>> {
    let output =
        Command::new("blkid").args(["--probe", "--output", "export"]).arg(&device.local_path).output();
    let output = output
        .map_err(|error| io::Error::other(format!("cannot run blkid (install util-linux): {error}")))?;

    let text = String::from_utf8_lossy(&output.stdout);
    let value = |key: &str| text.lines().find_map(|line| line.strip_prefix(key));
    let table = value("PTTYPE=")
        .map(|kind| format!("a {} partition table", if kind == "dos" { "MBR" } else { kind }));
    Ok(value("TYPE=").map(str::to_owned).or(table))
}

/// The offset of a byte that is not zero, if one is found. It reads both ends and evenly spread samples, since
/// reading all of a large drive takes hours.
fn first_data(file: &File, size_bytes: u64) -> io::Result<Option<u64>> {
    let chunks = size_bytes.div_ceil(SAMPLE_BYTES);
    let edge = EDGE_BYTES / SAMPLE_BYTES;
    let stride = (chunks / SAMPLES).max(1);
    let head = 0..edge.min(chunks);
    let tail = chunks.saturating_sub(edge).max(head.end)..chunks;
    let middle = (head.end..tail.start).step_by(stride as usize);

    let mut buffer = Buffer::new(SAMPLE_BYTES as usize);
    let zeros = vec![0; SAMPLE_BYTES as usize];
    for offset in head.chain(tail).chain(middle).map(|chunk| chunk * SAMPLE_BYTES) {
        buffer.set_len(SAMPLE_BYTES.min(size_bytes - offset) as usize);
        file.read_exact_at(&mut buffer, offset)?;
        if buffer[..] != zeros[..buffer.len()] {
            return Ok(buffer.iter().position(|&byte| byte != 0).map(|at| offset + at as u64));
        }
    }
    Ok(None)
}
