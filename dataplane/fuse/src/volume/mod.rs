//! FUSE requests in, file system calls out. There is no logic here that a test would need a kernel for.

mod attributes;
mod caching;
mod data;
mod names;
pub mod page_cache;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::FutureExt;
use millrace_client::{
    error::{Error, Result},
    fs::{Context, FileSystem, Opened},
};
use millrace_core::ids::InodeId;
use millrace_protocol::{
    inode::{Attr, Name},
    metadata::{Lock, LockMode, RenameMode},
};
use rustix::io::Errno;
use tokio_util::sync::CancellationToken;

use self::{
    attributes::{changes, for_kernel},
    caching::is_writable,
    data::{uses_page_cache, write_flags},
    names::is_stored_xattr,
};
use crate::{
    kernel::{
        abi,
        abi::capability,
        reply::{Outcome, Reply},
        request::{Operation, Request},
        server::{Handler, Server},
    },
    meter::{Class, ERRORS, REQUESTS},
    pods::{Pod, Pods},
};

/// Inode numbers are not a fixed stock, but `df -i` needs a figure.
const FREE_INODES: u64 = 1 << 40;
/// The reply's count has 32 bits.
const MAX_COPY_BYTES: u64 = 1 << 30;

pub struct Volume {
    pub fs: Arc<FileSystem>,
    pub server: Arc<Server>,
    pub group: Option<u32>,
    pub pods: Arc<Pods>,
    /// Once it is cancelled, writes that have not been taken are left for the successor.
    pub leaving: CancellationToken,
}

/// How an operation is counted.
struct Kind {
    name: &'static str,
    /// `None` for a wait for a lock, which is not the storage's doing.
    class: Option<Class>,
    /// The bytes that it is charged against the volume's limits. What the kernel asks on its own account is free.
    charge: Option<u32>,
}

fn kind(operation: Operation) -> Kind {
    use Operation::*;
    let free = |name, class| Kind { name, class: Some(class), charge: None };
    let charged = |name, class, bytes| Kind { name, class: Some(class), charge: Some(bytes) };
    match operation {
        Read(io) => charged("read", Class::Read, io.len),
        Write(io, _) => charged("write", Class::Write, io.len),
        Open { .. } => charged("open", Class::Open, 0),
        Make { .. } | Create(..) | CreateNameless(_) => charged("create", Class::Create, 0),
        Remove { .. } => charged("remove", Class::Other, 0),
        Rename { .. } => charged("rename", Class::Other, 0),
        Link { .. } => charged("link", Class::Other, 0),
        SetAttr(_) => charged("setattr", Class::Other, 0),
        SetXattr { .. } => charged("setxattr", Class::Other, 0),
        Allocate(_) => charged("fallocate", Class::Other, 0),
        Copy(_) => charged("copy", Class::Other, 0),
        ReadDirectory { .. } => charged("readdir", Class::Other, 0),
        Flush(_) => free("flush", Class::Sync),
        Sync { .. } => free("fsync", Class::Sync),
        Lookup(_) => free("lookup", Class::Other),
        GetAttr | Statx => free("getattr", Class::Other),
        ReadLink => free("readlink", Class::Other),
        Release { .. } => free("release", Class::Other),
        Statfs => free("statfs", Class::Other),
        GetXattr { .. } => free("getxattr", Class::Other),
        ListXattrs { .. } => free("listxattr", Class::Other),
        TestLock(_) => free("getlk", Class::Other),
        Seek(_) => free("lseek", Class::Other),
        SetLock { .. } => Kind { name: "lock", class: None, charge: None },
        _ => free("other", Class::Other),
    }
}

fn lock(asked: abi::LockIn) -> Lock {
    let abi::FileLock { start, end, kind, pid } = asked.lock;
    let mode = match kind {
        libc::F_RDLCK => LockMode::Shared,
        libc::F_WRLCK => LockMode::Exclusive,
        _ => LockMode::Unlock,
    };
    let is_flock = asked.flags & abi::LOCK_FLOCK != 0;
    let end = if is_flock { u64::MAX } else { end };
    Lock { is_flock, mode, owner: asked.owner, handle: asked.handle, pid, start, end, guards_memory: false }
}

fn done(_: ()) -> Reply {
    Reply::default()
}

impl Volume {
    fn errno(&self, request: Request, error: &Error) -> Errno {
        if error.errno() == libc::EIO {
            tracing::warn!(operation = kind(request.operation).name, %error, "answered with an I/O error");
            ERRORS.with([]).inc();
        }
        if let Operation::Write(io, _) = request.operation {
            self.fs.note_failed_write(Some(io.handle));
        }
        Errno::from_raw_os_error(error.errno())
    }

    fn entry(&self, attr: Attr, context: &Context) -> Reply {
        Reply::entry(for_kernel(&attr, self.group), context.cache_time())
    }

    async fn admit(&self, bytes: u32, pod: &Pod) {
        if let Some(throttle) = self.fs.throttle()
            && throttle.admit(bytes).now_or_never().is_none()
        {
            let began = Instant::now();
            throttle.admit(bytes).await;
            pod.meter.throttled.inc_by(began.elapsed().as_secs_f64());
        }
    }

    async fn create(
        &self,
        request: Request<'_>,
        context: &mut Context,
        asked: abi::CreateIn,
        name: &[u8],
    ) -> Result<Opened> {
        let abi::InHeader { node, uid, gid, .. } = request.header;
        match self
            .fs
            .create(context, (InodeId(node), name), (libc::S_IFREG | asked.mode, uid, gid), 0, None)
            .await
        {
            // Another node got there first. The kernel starts again, and checks this file's permissions.
            Err(error) if error.errno() == libc::EEXIST && asked.flags & libc::O_EXCL == 0 => {
                Err(Error::from_errno(libc::ESTALE))
            }
            created => self.fs.open_created(created?, is_writable(asked.flags)),
        }
    }

    async fn allocate(&self, context: &mut Context, asked: abi::FallocateIn) -> Result<()> {
        let punching = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE;
        if asked.mode & !(punching | libc::FALLOC_FL_KEEP_SIZE) != 0 {
            return Err(Error::from_errno(libc::ENOTSUP));
        }
        let punch = asked.mode & punching != 0;
        let keep_size = asked.mode & libc::FALLOC_FL_KEEP_SIZE != 0;
        self.fs.allocate(context, asked.handle, (asked.offset, asked.len), punch, keep_size).await
    }

    async fn test_lock(&self, asked: abi::LockIn) -> Result<abi::FileLock> {
        Ok(match self.fs.test_lock(lock(asked)).await? {
            Some(Lock { mode, start, end, pid, .. }) => {
                let kind = if mode == LockMode::Shared { libc::F_RDLCK } else { libc::F_WRLCK };
                abi::FileLock { start, end, kind, pid }
            }
            None => abi::FileLock { kind: libc::F_UNLCK, pid: 0, ..asked.lock },
        })
    }

    async fn perform(
        &self,
        request: Request<'_>,
        context: &mut Context,
        interrupted: Option<&CancellationToken>,
        pod: &Pod,
    ) -> Result<Reply> {
        use Operation::*;
        let abi::InHeader { node, uid, gid, .. } = request.header;
        let inode = InodeId(node);
        let fs = &self.fs;
        Ok(match request.operation {
            Lookup(name) => self.entry(fs.lookup(context, inode, name).await?, context),
            GetAttr => {
                Reply::attr(for_kernel(&fs.attr(context, inode).await?, self.group), context.cache_time())
            }
            Statx => {
                let attr = fs.attr(context, inode).await?;
                Reply::statx(for_kernel(&attr, self.group), attr.born, context.cache_time())
            }
            SetAttr(asked) => {
                let handle = (asked.valid & abi::set::HANDLE != 0).then_some(asked.handle);
                let attr = fs.set_attr(context, inode, handle, changes(&asked)).await?;
                Reply::attr(for_kernel(&attr, self.group), context.cache_time())
            }
            ReadLink => Reply::of(&fs.read_link(inode).await?[..]),
            Make { name, mode, device, target } => {
                let made = fs
                    .create(context, (inode, name), (mode, uid, gid), device, target.map(Name::from))
                    .await?;
                self.entry(made, context)
            }
            Create(asked, name) => {
                let opened = self.create(request, context, asked, name).await?;
                self.entry(opened.attr, context).and(&self.opened(asked.flags, opened))
            }
            CreateNameless(asked) => {
                let opened = fs.open_nameless(context, inode, (asked.mode, uid, gid)).await?;
                // The kernel takes one link off.
                let attr = for_kernel(&Attr { links: 1, ..opened.attr }, self.group);
                Reply::entry(attr, Duration::ZERO).and(&self.opened(asked.flags, opened))
            }
            Remove { name, is_directory } => done(fs.remove(context, inode, name, is_directory).await?),
            Rename { name, new_parent, new_name, flags } => {
                let mode = match flags {
                    0 => RenameMode::Replace,
                    libc::RENAME_NOREPLACE => RenameMode::NoReplace,
                    libc::RENAME_EXCHANGE => RenameMode::Exchange,
                    _ => return Err(Error::from_errno(libc::EINVAL)),
                };
                done(fs.rename(context, (inode, name), (InodeId(new_parent), new_name), mode).await?)
            }
            Link { node, name } => self.entry(fs.link(context, InodeId(node), inode, name).await?, context),
            Open { flags } => Reply::of(&self.opened(flags, fs.open(inode, is_writable(flags)).await?)),
            Read(io) => self.read(io, pod).await?,
            Write(io, bytes) => self.write(context, io, bytes, pod).await?,
            Flush(asked) => done(fs.close(asked.handle, asked.lock_owner).await?),
            Release { handle } => done(fs.release(handle).await?),
            Sync { handle } => done(fs.sync(handle).await?),
            ReadDirectory { after, room, with_attrs } => {
                self.list(context, inode, after, room, with_attrs).await?
            }
            Statfs => {
                let space = fs.space().await?;
                Reply::statfs(space.total_bytes, space.free_bytes, space.inodes, FREE_INODES)
            }
            GetXattr { name, room } => self.get_xattr(inode, name, room).await?,
            ListXattrs { room } => self.list_xattrs(inode, uid, room).await?,
            SetXattr { name, value, flags } => {
                let must_exist = (flags != 0).then_some(flags & libc::XATTR_REPLACE != 0);
                done(fs.set_xattr(context, inode, name, value.map(Name::from), must_exist).await?)
            }
            TestLock(asked) => Reply::of(&self.test_lock(asked).await?),
            SetLock { lock: asked, .. } => done(fs.set_lock(context, lock(asked), interrupted).await?),
            Allocate(asked) => done(self.allocate(context, asked).await?),
            Seek(asked) => {
                Reply::of(&fs.seek(asked.handle, asked.offset, asked.whence == libc::SEEK_DATA).await?)
            }
            Copy(asked) => {
                let source = (asked.source_handle, asked.source_offset);
                let len = asked.len.min(MAX_COPY_BYTES);
                Reply::count(fs.copy(context, source, (asked.handle, asked.offset), len).await? as usize)
            }
            _ => return Err(Error::from_errno(libc::ENOSYS)),
        })
    }

    fn write_at_once(&self, request: Request, io: abi::IoIn, bytes: &[u8]) -> Option<Outcome> {
        if write_flags(&io) & (libc::O_DSYNC | libc::O_APPEND) != 0 || self.fs.throttle().is_some() {
            return None;
        }
        let pod = self.pods.of(request);
        let timer = pod.meter.begin(Class::Write);
        let mut context = Context::default();
        let write = async {
            self.await_turn(request).await?;
            self.accept(&mut context, io, bytes, &pod).await
        };
        let Some(outcome) = write.now_or_never() else {
            timer.discard();
            return None;
        };
        REQUESTS.with(["write"]).inc();
        Some(outcome.map_err(|error| self.errno(request, &error)))
    }
}

impl Handler for Volume {
    /// With AUTO_INVAL_DATA, a `read` checks the file's attributes, and so never waits for a notification.
    const CAPABILITIES: u64 = capability::AUTO_INVAL_DATA
        | capability::POSIX_LOCKS
        | capability::FLOCK_LOCKS
        | capability::PARALLEL_DIROPS
        | capability::ASYNC_DIO
        | capability::CACHE_SYMLINKS
        | capability::DO_READDIRPLUS
        | capability::READDIRPLUS_AUTO
        | capability::DIRECT_IO_ALLOW_MMAP
        | capability::EXPORT_SUPPORT;

    fn answer_at_once(&self, request: Request) -> Option<Outcome> {
        use Operation::*;
        match request.operation {
            Write(io, bytes) => self.write_at_once(request, io, bytes),
            GetXattr { name, .. } | SetXattr { name, .. } if !is_stored_xattr(name) => {
                Some(Err(Errno::NOTSUP))
            }
            OpenDirectory => Some(Ok(Reply::of(&abi::OpenOut::default()))),
            // A change to a directory is durable before it is answered.
            SyncDirectory | ReleaseDirectory => Some(Ok(Reply::default())),
            Unsupported => Some(Err(Errno::NOSYS)),
            _ => None,
        }
    }

    async fn answer(
        &self,
        request: Request<'_>,
        context: &mut Context,
        interrupted: Option<&CancellationToken>,
    ) -> Outcome {
        let Kind { name, class, charge } = kind(request.operation);
        REQUESTS.with([name]).inc();
        let pod = self.pods.of(request);
        let _timer = class.map(|class| pod.meter.begin(class));
        let work = async {
            self.await_turn(request).await?;
            if let Some(bytes) = charge {
                self.admit(bytes, &pod).await;
            }
            self.perform(request, context, interrupted, &pod).await
        };
        work.await.map_err(|error| self.errno(request, &error))
    }

    /// After a write that fails, the kernel forgets the pages that it touched, with whatever other processes have put
    /// there through mappings. So one that went through the page cache is taken even if there is no room for it.
    fn abandon(&self, request: Request, context: &mut Context) -> Outcome {
        let interrupted = Error::from_errno(libc::EINTR);
        let outcome = match request.operation {
            Operation::Write(_, bytes) if context.is_accepted => Ok(Reply::count(bytes.len())),
            Operation::Write(io, bytes) if uses_page_cache(&io) => {
                context.is_urgent = true;
                self.accept(context, io, bytes, &self.pods.of(request))
                    .now_or_never()
                    .unwrap_or(Err(interrupted))
            }
            _ => Err(interrupted),
        };
        outcome.map_err(|error| self.errno(request, &error))
    }
}
