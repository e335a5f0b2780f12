//! An open file, and its ticket.
#![allow(unsafe_code)]

use std::{
    fs, io,
    os::{
        fd::AsRawFd,
        unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    },
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use zerocopy::{FromBytes, IntoBytes};

use crate::wire::{self, Ticket};

/// A file on any file system. It is used natively if it is on a Millrace volume, and is open either to read or to write.
pub struct File {
    pub(crate) file: fs::File,
    /// Tells mounts apart, and so their channels.
    pub(crate) device: u64,
    pub(crate) first_ticket: Ticket,
    /// The latest ticket's, or zero if there is none. It is not behind a lock, which a fork could leave locked.
    secret: AtomicU64,
}

impl File {
    pub fn new(file: fs::File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            return Err(io::Error::from_raw_os_error(libc::EISDIR));
        }
        if metadata.file_type().is_fifo() {
            return Err(io::Error::from_raw_os_error(libc::ESPIPE));
        }
        let mut file =
            Self { file, device: metadata.dev(), first_ticket: Ticket::default(), secret: 0.into() };
        if metadata.is_file() {
            file.first_ticket = file.renew_ticket().unwrap_or_default();
        }
        Ok(file)
    }

    /// Opens a file to read. It does not wait for the other end of a pipe, which could be for ever. It does wait for
    /// another process to give up its lease on a file.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        match fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Self::new(fs::File::open(path)?),
            opened => Self::new(opened?),
        }
    }

    pub fn into_std(self) -> fs::File {
        self.file
    }

    pub fn as_std(&self) -> &fs::File {
        &self.file
    }

    /// Whether its bytes pass FUSE by.
    pub fn is_native(&self) -> bool {
        self.secret() != 0
    }

    pub(crate) fn secret(&self) -> u64 {
        self.secret.load(Relaxed)
    }

    /// Asks for a ticket, which waits while the mount has no daemon. With no secret, the file is no longer native.
    pub(crate) fn renew_ticket(&self) -> Option<Ticket> {
        let mut ticket = Ticket::default();
        let is_given = self.ioctl(wire::GET_TICKET, &mut ticket).is_ok() && ticket.magic == wire::MAGIC;
        self.secret.store(if is_given { ticket.secret } else { 0 }, Relaxed);
        is_given.then_some(ticket)
    }

    pub(crate) fn ioctl<T: FromBytes + IntoBytes>(&self, number: u32, argument: &mut T) -> io::Result<()> {
        assert_eq!((number >> 16) as usize & 0x3fff, size_of::<T>());
        // SAFETY: the kernel uses as many bytes of the argument as the number says, and any bytes are valid for it.
        match unsafe { libc::ioctl(self.file.as_raw_fd(), number as _, std::ptr::from_mut(argument)) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
