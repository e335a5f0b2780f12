//! The Unix sockets between the CSI plugin and a client daemon.
//!
//! A call connects, sends one packet, receives one, and closes. Each packet is a message, and at most one descriptor.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
    time::Duration,
};

use millrace_core::record;
use rustix::{
    fs::Mode,
    io::Errno,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt::Timeout,
    },
};
use serde::{Serialize, de::DeserializeOwned};

use crate::messages::Reply;

const MAX_PACKET_BYTES: usize = 128 << 10;
const MAX_PENDING_CALLERS: i32 = 128;
/// How long a listener waits for a caller to send its request, or to take its reply.
const CALLER_TIMEOUT: Duration = Duration::from_secs(5);

/// A message, and the descriptor that travels with it.
pub struct Packet<T> {
    pub message: T,
    pub descriptor: Option<OwnedFd>,
}

impl<T> Packet<T> {
    /// A packet with no descriptor.
    pub fn bare(message: T) -> Self {
        Self { message, descriptor: None }
    }
}

/// A socket that takes calls.
pub struct Listener(OwnedFd);

impl Listener {
    /// Listens at `path`, replacing whatever is there, so the caller must know that no other process is using it.
    ///
    /// The socket's mode is what keeps other users out. A peer's credentials have no process id across PID namespaces,
    /// and `rustix` cannot read them without one.
    pub fn bind(path: &Path) -> io::Result<Self> {
        let listener = new_socket()?;
        let _ = std::fs::remove_file(path);
        net::bind(&listener, &SocketAddrUnix::new(path)?)?;
        rustix::fs::chmod(path, Mode::from_raw_mode(0o600))?;
        net::listen(&listener, MAX_PENDING_CALLERS)?;
        Ok(Self(listener))
    }

    pub fn accept(&self) -> io::Result<Socket> {
        Socket::with_timeout(net::accept_with(&self.0, SocketFlags::CLOEXEC)?, CALLER_TIMEOUT)
    }
}

/// One end of one call.
pub struct Socket(OwnedFd);

impl Socket {
    fn with_timeout(socket: OwnedFd, timeout: Duration) -> io::Result<Self> {
        net::sockopt::set_socket_timeout(&socket, Timeout::Send, Some(timeout))?;
        net::sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(timeout))?;
        Ok(Self(socket))
    }

    pub fn send(&self, message: &impl Serialize, descriptor: Option<BorrowedFd>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }

        let bytes = record::message(message);
        net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Packet<T>> {
        let Packet { message: bytes, descriptor } = receive_bytes(&self.0)?;
        let message = record::decode(&bytes).map_err(io::Error::other)?;
        Ok(Packet { message, descriptor })
    }
}

/// Sends a request to the listener at `path`, and returns its reply. `timeout` bounds each step, not the whole call.
pub fn call(
    path: &Path,
    request: &impl Serialize,
    descriptor: Option<BorrowedFd>,
    timeout: Duration,
) -> io::Result<Packet<Reply>> {
    let socket = Socket::with_timeout(new_socket()?, timeout)?;
    net::connect(&socket.0, &SocketAddrUnix::new(path)?)?;
    socket.send(request, descriptor)?;
    socket.receive()
}

/// Receives one packet from any Unix socket, without decoding it.
pub fn receive_bytes(socket: impl AsFd) -> io::Result<Packet<Vec<u8>>> {
    let mut bytes = vec![0; MAX_PACKET_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received =
        net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC);
    let len = match received {
        Ok(received) => received.bytes,
        Err(Errno::AGAIN) => return Err(io::ErrorKind::TimedOut.into()),
        Err(error) => return Err(error.into()),
    };

    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    if len == 0 {
        return Err(io::ErrorKind::ConnectionReset.into());
    }
    bytes.truncate(len);
    Ok(Packet { message: bytes, descriptor })
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}
