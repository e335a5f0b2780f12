//! Short native calls, and a caller that speaks the protocol by hand.
#![allow(unsafe_code)]

use std::{fs, io, os::fd::AsRawFd, path::Path};

use millrace_native::{
    File, Read,
    channel::{Channel, Window},
    wire::{self, Request, Ticket},
};

pub fn open(path: impl AsRef<Path>) -> File {
    File::new(fs::File::open(path).unwrap()).unwrap()
}

pub fn create(path: impl AsRef<Path>) -> File {
    File::new(fs::File::create(path).unwrap()).unwrap()
}

/// Up to `len` bytes from the start of the file.
pub fn read_all(file: &File, len: usize) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; len];
    let lens = millrace_native::read(vec![Read { file, offset: 0, buffer: &mut buffer }], &mut || Ok(()))?;
    buffer.truncate(lens[0]);
    Ok(buffer)
}

pub fn ticket(file: &fs::File) -> io::Result<Ticket> {
    let mut ticket = Ticket::default();
    // SAFETY: the argument is the one that the number is for.
    match unsafe { libc::ioctl(file.as_raw_fd(), wire::GET_TICKET.into(), &raw mut ticket) } {
        0 => Ok(ticket),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A channel to the mount of `file`, on which anything can be sent, and its window's `memfd`.
pub fn channel(file: &File, len: usize) -> io::Result<(Channel, fs::File)> {
    let (window, memory) = Window::new(len)?;
    Ok((Channel::attach(file, window, &memory)?, memory.into()))
}

/// Sends one request, and returns its result.
pub fn call(channel: &mut Channel, request: Request) -> i32 {
    channel.send([request]);
    loop {
        if let [reply] = channel.receive(1).unwrap()[..] {
            return reply.result;
        }
    }
}

/// Does what [`call`] does, with `bytes` at the start of the window. They are then replaced by what is there.
pub fn call_with(channel: &mut Channel, request: Request, bytes: &mut [u8]) -> i32 {
    // SAFETY: here and below, no request is unanswered.
    unsafe { channel.window.part(0, bytes.len()) }.copy_from_slice(bytes);
    let result = call(channel, request);
    // SAFETY: as above.
    bytes.copy_from_slice(unsafe { channel.window.part(0, bytes.len()) });
    result
}
