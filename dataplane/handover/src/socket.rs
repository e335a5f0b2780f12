//! The socket between a node's CSI plugin and a cluster's client daemon. Each request is one connection,
//! one packet each way, with at most one descriptor. Everything here blocks.
//!
//! Both processes hold every FUSE connection, so either can die. The plugin calls `Sync` a few times a
//! second, and gives or fetches whatever one side lacks. Neither exits on purpose until a `Sync` has shown
//! that the other holds everything and is staying.

use std::{
    io,
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use millrace_core::{
    ids::{InodeId, PoolId, VolumeId},
    ranges::Ranges,
    record,
};
use millrace_protocol::{dataset::Revision, inode::cookie};
use rustix::{
    net,
    net::{
        AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt::Timeout,
    },
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The socket's name in a cluster's folder of the node's run directory.
pub const SOCKET: &str = "client.sock";
/// The one beside it on which the plugin takes an [`Invalidation`].
pub const PLUGIN_SOCKET: &str = "plugin.sock";
/// The folder beside it that has a file for each mount of a Dataset. The daemon makes them, and the plugin
/// removes them, since unpublishing must not need the daemon.
pub const MOUNT_REFERENCES: &str = "loans-v1";
/// The folder in which the daemon has a file for each spool that has yet to drain, ending in its mount's `reference_name`.
pub const BACKLOG: &str = "backlog-v1";
const MAX_PACKET_BYTES: usize = 128 << 10;
const PEER_TIMEOUT: Duration = Duration::from_secs(5);

/// What a server needs to know about a connection, besides its descriptor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attachment {
    /// Random. It names the session, so a successor resumes it.
    pub id: u64,
    /// Volume ids mean nothing in another pool.
    pub pool: PoolId,
    pub volume: VolumeId,
    /// With `subject`, the mount that it was made for.
    pub target: PathBuf,
    pub group: Option<u32>,
    /// Set for a Dataset.
    pub revision: Option<Revision>,
    #[serde(with = "serde_bytes")]
    pub init: Vec<u8>,
    #[serde(default)]
    pub subject: crate::pod_mounts::Subject,
    /// Set if further pods may be given mounts of it.
    #[serde(default)]
    pub sharing: Option<Sharing>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sharing {
    /// The file system's `major:minor`.
    pub device: String,
    /// Whether no mount of it can be written.
    pub is_unwritable: bool,
}

/// Asks the plugin to have the kernel drop cached pages.
#[derive(Debug, Serialize, Deserialize)]
pub struct Invalidation {
    pub connection: u64,
    pub inode: InodeId,
    pub ranges: Ranges,
    pub least_size: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Sync {
        held: Vec<u64>,
        leaving: bool,
    },
    /// With the connection's descriptor. It is sent again when the connection has a new pod.
    Attach(Box<Attachment>),
    Fetch(u64),
    /// A volume by its name, or a Dataset by that of one of its claims.
    Describe(String),
    /// Lends the revision that a claim has to the mount that is about to be made at `target`. `guarded` is
    /// for a pod that has not itself asked for a read-only mount.
    Lend {
        volume: VolumeId,
        claim: String,
        target: PathBuf,
        guarded: bool,
    },
}

pub fn reference_name(target: &Path) -> String {
    format!("{:016x}", cookie(target.as_os_str().as_encoded_bytes()))
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Description {
    pub pool: PoolId,
    pub id: VolumeId,
    pub is_dataset: bool,
    pub total_bytes: u64,
    pub used_bytes: u64,
    pub free_bytes: u64,
    pub inodes: u64,
    /// What is wrong with the pool, if anything is.
    pub trouble: Option<String>,
    /// Whether the daemon can tell apart the pods of one connection.
    #[serde(default)]
    pub can_share: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Synced {
        held: Vec<u64>,
        may_leave: bool,
    },
    Done,
    /// With a detached, read-only mount of its tree, if that is whole.
    Lent(Revision),
    /// With the connection's descriptor.
    Attached(Box<Attachment>),
    Described(Description),
    NotFound,
    /// Worth trying again.
    Unavailable(String),
}

pub struct Socket(OwnedFd);

fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

impl Socket {
    /// The caller must know that no other daemon is using `path`. Its mode keeps other users out: a peer's
    /// credentials have no process id across PID namespaces, and `rustix` cannot read them without one.
    pub fn listen(path: &Path) -> io::Result<Self> {
        let listener = socket()?;
        let _ = std::fs::remove_file(path);
        net::bind(&listener, &SocketAddrUnix::new(path)?)?;
        rustix::fs::chmod(path, rustix::fs::Mode::from_raw_mode(0o600))?;
        net::listen(&listener, 128)?;
        Ok(Self(listener))
    }

    pub fn accept(&self) -> io::Result<Self> {
        Self::limited(net::accept_with(&self.0, SocketFlags::CLOEXEC)?, PEER_TIMEOUT)
    }

    fn limited(socket: OwnedFd, limit: Duration) -> io::Result<Self> {
        net::sockopt::set_socket_timeout(&socket, Timeout::Send, Some(limit))?;
        net::sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(limit))?;
        Ok(Self(socket))
    }

    pub fn send(&self, message: &impl Serialize, descriptor: Option<BorrowedFd>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        net::sendmsg(&self.0, &[IoSlice::new(&record::message(message))], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Option<OwnedFd>)> {
        let (bytes, descriptor) = receive(&self.0)?;
        Ok((record::decode(&bytes).map_err(io::Error::other)?, descriptor))
    }
}

/// One packet, and the descriptor that came with it.
pub fn receive(socket: impl AsFd) -> io::Result<(Vec<u8>, Option<OwnedFd>)> {
    let mut bytes = vec![0; MAX_PACKET_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let len =
        match net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)
        {
            Err(rustix::io::Errno::AGAIN) => return Err(io::ErrorKind::TimedOut.into()),
            received => received?.bytes,
        };
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    if len == 0 {
        return Err(io::ErrorKind::ConnectionReset.into());
    }
    bytes.truncate(len);
    Ok((bytes, descriptor))
}

pub fn call(
    path: &Path,
    request: &impl Serialize,
    descriptor: Option<&OwnedFd>,
    limit: Duration,
) -> io::Result<(Reply, Option<OwnedFd>)> {
    let socket = Socket::limited(socket()?, limit)?;
    net::connect(&socket.0, &SocketAddrUnix::new(path)?)?;
    socket.send(request, descriptor.map(AsFd::as_fd))?;
    socket.receive()
}
