//! A FUSE connection that can pass from one server to the next.
//!
//! The kernel keeps a connection for as long as any process holds its descriptor. The kernel's INIT
//! request is kept with it, because `fuser` insists on a handshake: each server replays that request
//! through a socket pair, and then puts the real descriptor in the socket's place.
#![allow(unsafe_code)]

use std::{
    ffi::CString,
    fs::File,
    io::{self, Read, Write},
    mem::ManuallyDrop,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::Path,
    sync::Arc,
};

use fuser::{Config, Filesystem, Session, SessionACL};
use millrace_client::fs::FileSystem;
use millrace_dataset::cache::Contents;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::{DupFlags, dup3},
    mount::{MountFlags, mount},
    net::{AddressFamily, SocketFlags, SocketType, socketpair},
};
use tokio::sync::oneshot;

use crate::{
    Subject,
    adapter::{Adapter, THREADS},
    dataset::DatasetAdapter,
    requests::Served,
    table,
    watermark::Watermark,
};

const NOTIFY_RESEND: i32 = 7;
/// Where INIT has its second word of flags, and the bit of that word which offers resending.
const INIT_FLAGS2_OFFSET: usize = 56;
const HAS_RESEND: u8 = 1 << 7;
const KERNEL_READ_AHEAD_KIB: &str = "4096";

pub struct Connection {
    pub device: OwnedFd,
    pub init: Vec<u8>,
}

/// The kernel's default of 128 KiB would cap the size of reads. Only root may change it.
pub fn raise_read_ahead(target: &Path) {
    if let Ok(Some(mount)) = table::mount_at(target) {
        let _ =
            std::fs::write(format!("/sys/class/bdi/{}/read_ahead_kb", mount.device), KERNEL_READ_AHEAD_KIB);
    }
}

fn bare_reply(error: i32, unique: u64) -> Vec<u8> {
    [&16u32.to_ne_bytes()[..], &error.to_ne_bytes(), &unique.to_ne_bytes()].concat()
}

impl Connection {
    /// Mounts with no server yet. Anything that touches the mount waits until there is one.
    pub fn mount(source: &str, target: &Path, flags: MountFlags) -> io::Result<Self> {
        let mut device = File::options().read(true).write(true).open("/dev/fuse")?;
        let options = format!(
            "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
            device.as_raw_fd()
        );
        mount(
            source,
            target,
            table::FILE_SYSTEM_TYPE,
            flags | MountFlags::NOSUID | MountFlags::NODEV,
            &*CString::new(options)?,
        )?;
        let mut init = vec![0; 1 << 16];
        let len = device.read(&mut init)?;
        init.truncate(len);
        Ok(Self { device: device.into(), init })
    }

    /// False once it has been unmounted or aborted.
    pub fn is_alive(&self) -> bool {
        let mut watched = [PollFd::new(&self.device, PollFlags::empty())];
        poll(&mut watched, Some(&Timespec::default())).is_err()
            || !watched[0].revents().contains(PollFlags::ERR)
    }

    fn can_resend(&self) -> bool {
        self.init.get(INIT_FLAGS2_OFFSET).is_some_and(|flags| flags & HAS_RESEND != 0)
    }

    /// Starts serving, or takes over from an earlier server. The receiver ends with the connection.
    /// `state` is a folder that lasts as long as the connection does.
    pub fn serve(
        &self,
        fs: Arc<FileSystem>,
        group: Option<u32>,
        subject: &Subject,
        state: &Path,
    ) -> io::Result<(Arc<Served>, oneshot::Receiver<()>)> {
        let served = Served::new(fs, group, self.watermark(state), subject);
        Ok((served.clone(), self.resume(Adapter(served), state)?))
    }

    /// The same for a Dataset, whose server has no state to hand on.
    pub fn serve_dataset(
        &self,
        contents: Arc<Contents>,
        subject: &Subject,
        state: &Path,
    ) -> io::Result<oneshot::Receiver<()>> {
        std::fs::create_dir_all(state)?;
        self.resume(DatasetAdapter::new(contents, self.watermark(state), subject), state)
    }

    fn watermark(&self, state: &Path) -> Option<Watermark> {
        (!self.can_resend()).then(|| Watermark::new(state))
    }

    fn resume(&self, adapter: impl Filesystem, state: &Path) -> io::Result<oneshot::Receiver<()>> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let (mut ours, their_number) = (File::from(ours), theirs.as_raw_fd());
        ours.write_all(&self.init)?;
        let session = Session::from_fd(adapter, theirs, SessionACL::All, config())?;
        let mut reply = [0; 4096];
        let len = ours.read(&mut reply)?;
        // SAFETY: the session keeps that descriptor open, and this second owner is never dropped.
        let mut theirs = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(their_number) });
        dup3(&self.device, &mut theirs, DupFlags::CLOEXEC)?;

        match rustix::io::write(&self.device, &reply[..len]) {
            // An earlier server answered INIT, and may have died holding other requests.
            Err(rustix::io::Errno::NOENT) if self.can_resend() => {
                rustix::io::write(&self.device, &bare_reply(NOTIFY_RESEND, 0)).map(drop)?
            }
            Err(rustix::io::Errno::NOENT) => self.fail_unanswered(state),
            other => other.map(drop)?,
        }
        run(session)
    }

    /// Before Linux 6.9 a request that a dead server had read waits for ever, and cannot be listed. So
    /// answer every number that it could have; the kernel ignores those that it is not waiting on.
    pub fn fail_unanswered(&self, state: &Path) {
        for unique in Watermark::new(state).possibly_unanswered() {
            let _ = rustix::io::write(&self.device, &bare_reply(-libc::EIO, unique));
        }
    }
}

pub(crate) fn config() -> Config {
    let mut config = Config::default();
    config.n_threads = Some(THREADS);
    config
}

pub(crate) fn run(session: Session<impl Filesystem>) -> io::Result<oneshot::Receiver<()>> {
    let (running, ended) = oneshot::channel();
    std::thread::Builder::new().name("fuse".into()).spawn(move || {
        if let Err(error) = session.run() {
            tracing::warn!(%error, "a FUSE connection failed");
        }
        drop(running);
    })?;
    Ok(ended)
}
