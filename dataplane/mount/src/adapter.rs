//! FUSE requests in, file system calls out. There is no logic here that a test would need a kernel for.

use std::{
    ffi::OsStr,
    io::{self, IoSlice},
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::Arc,
    time::SystemTime,
};

use bytes::Bytes;
use fuser::*;
use millrace_client::{
    error::{Error, Result},
    fs::{Context, Placement},
};
use millrace_core::ids::InodeId;
use millrace_meta::{
    inode::{self, Attr, Name},
    protocol::{Changes, Lock, LockMode, RenameMode},
};

use crate::{
    attributes::{file_type, for_kernel, set_time},
    caching::{is_writable, open_flags},
    meter::{Class, ERRORS},
    requests::Served,
};

pub const THREADS: usize = 4;
pub const MAX_WRITE_BYTES: u32 = 1 << 20;
pub const STATFS_BLOCK_BYTES: u64 = 4096;
/// Inode numbers are not a fixed stock, but `df -i` needs a figure.
const FREE_INODES: u64 = 1 << 40;

pub struct Adapter(pub Arc<Served>);

/// Answers with `$ok` if `$call` succeeds, and with its error number if not.
macro_rules! answer {
    ($self:ident, $operation:literal $(of $bytes:expr)?, $request:ident, $reply:ident, |$served:ident, $context:ident| $call:expr, $value:pat => $ok:expr) => {
        $self.0.spawn(($operation, 0 $(+ $bytes)?), $request, async move |$served, #[allow(unused_mut)] mut $context| {
            let outcome: Result<_> = async { $call }.await;
            match outcome {
                Ok($value) => $ok,
                Err(error) => $reply.error(errno($operation, &error)),
            }
            $context
        })
    };
}

fn errno(operation: &str, error: &Error) -> Errno {
    if error.errno() == libc::EIO {
        tracing::warn!(operation, %error, "answered with an I/O error");
        ERRORS.with([]).inc();
    }
    Errno::from_i32(error.errno())
}

fn id(inode: INodeNo) -> InodeId {
    InodeId(inode.0)
}

fn entry(reply: ReplyEntry, served: &Served, context: &Context, attr: &Attr) {
    reply.entry(&context.cache_time(), &for_kernel(attr, served.group), Generation(0));
}

pub fn data(reply: ReplyData, parts: &[Bytes]) {
    match parts.len() {
        // One write takes at most 1,024 vectors.
        ..256 => reply.data_vectored(&parts.iter().map(|part| IoSlice::new(part)).collect::<Vec<_>>()),
        _ => reply.data(&parts.concat()),
    }
}

fn written(reply: ReplyWrite, served: &Served, bytes: &[u8]) {
    served.moved(Class::Write, bytes.len() as u32, bytes.len());
    reply.written(bytes.len() as u32);
}

/// The kernel asks for `security.capability` before every write; that must cost no round trip.
fn is_stored_xattr(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b"user.") || name.as_bytes().starts_with(b"trusted.")
}

fn xattr_reply(reply: ReplyXattr, room: u32, bytes: &[u8]) {
    match room as usize {
        0 => reply.size(bytes.len() as u32),
        room if room < bytes.len() => reply.error(Errno::ERANGE),
        _ => reply.data(bytes),
    }
}

fn lock(
    is_flock: bool,
    handle: FileHandle,
    owner: LockOwner,
    (start, end): (u64, u64),
    kind: i32,
    pid: u32,
) -> Lock {
    let mode = match kind {
        libc::F_RDLCK => LockMode::Shared,
        libc::F_WRLCK => LockMode::Exclusive,
        _ => LockMode::Unlock,
    };
    Lock { is_flock, mode, owner: owner.0, handle: handle.0, pid, start, end }
}

impl Adapter {
    fn make(
        &self,
        request: &Request,
        (parent, name): (INodeNo, &OsStr),
        (mode, owner): (u32, Owner),
        device: u32,
        target: Option<Name>,
        reply: ReplyEntry,
    ) {
        let (name, rights) = (name.as_bytes().to_vec(), (mode, owner.uid, owner.gid));
        answer!(self, "create", request, reply, |s, cx| s.fs.create(&mut cx, (id(parent), &name), rights, device, target).await,
            attr => entry(reply, &s, &cx, &attr));
    }

    fn remove(&self, request: &Request, parent: INodeNo, name: &OsStr, directory: bool, reply: ReplyEmpty) {
        let name = name.as_bytes().to_vec();
        answer!(self, "remove", request, reply, |s, cx| s.fs.remove(&mut cx, id(parent), &name, directory).await, () => reply.ok());
    }

    fn change_xattr(
        &self,
        request: &Request,
        (inode, name): (INodeNo, &OsStr),
        value: Option<Name>,
        must_exist: Option<bool>,
        reply: ReplyEmpty,
    ) {
        if !is_stored_xattr(name) {
            return reply.error(Errno::ENOTSUP);
        }
        let name = name.as_bytes().to_vec();
        answer!(self, "setxattr", request, reply, |s, cx| s.fs.set_xattr(&mut cx, id(inode), &name, value, must_exist).await, () => reply.ok());
    }

    fn set_lock(&self, request: &Request, lock: Lock, wait: bool, reply: ReplyEmpty) {
        let unique = request.request_id().0;
        let cancel = wait.then(|| self.0.begin_wait(unique));
        answer!(self, "lock", request, reply, |s, cx| {
            let outcome = s.fs.set_lock(&mut cx, lock, cancel.as_ref()).await;
            s.end_wait(unique);
            outcome
        }, () => reply.ok());
    }
}

impl Filesystem for Adapter {
    /// A connection keeps what its first server agreed to, so every later version must handle all of it.
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // With AUTO_INVAL_DATA, a read checks the file's attributes and drops stale pages in the reader's own
        // thread. A notification from this process could wait on a page whose READ only a successor will
        // answer, and the process could then never exit.
        let wanted = InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_POSIX_LOCKS
            | InitFlags::FUSE_FLOCK_LOCKS
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_ASYNC_DIO
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_READDIRPLUS_AUTO
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
        let _ = config.add_capabilities(wanted & config.capabilities());
        let _ = self.0.can_stream.set(config.capabilities().contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP));
        let _ = config.set_max_write(MAX_WRITE_BYTES);
        let _ = config.set_max_background(128);
        Ok(())
    }

    fn interrupt(&self, _: &Request, interrupted: RequestId) -> std::result::Result<(), Errno> {
        self.0.interrupt(interrupted.0);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.as_bytes().to_vec();
        answer!(self, "lookup", request, reply, |s, cx| s.fs.lookup(&mut cx, id(parent), &name).await, attr => entry(reply, &s, &cx, &attr));
    }

    fn getattr(&self, request: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer!(self, "getattr", request, reply, |s, cx| s.fs.attr(&mut cx, id(inode)).await,
            attr => reply.attr(&cx.cache_time(), &for_kernel(&attr, s.group)));
    }

    fn setattr(
        &self,
        request: &Request,
        inode: INodeNo,
        permissions: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _: Option<SystemTime>,
        handle: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let changes = Changes {
            permissions,
            uid,
            gid,
            size,
            accessed: accessed.map(set_time),
            modified: modified.map(set_time),
        };
        answer!(self, "setattr", request, reply, |s, cx| s.fs.set_attr(&mut cx, id(inode), handle.map(|h| h.0), changes).await,
            attr => reply.attr(&cx.cache_time(), &for_kernel(&attr, s.group)));
    }

    fn readlink(&self, request: &Request, inode: INodeNo, reply: ReplyData) {
        answer!(self, "readlink", request, reply, |s, cx| s.fs.read_link(id(inode)).await, target => reply.data(&target));
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        device: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.make(request, (parent, name), (mode, owner), device, None, reply);
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.make(request, (parent, name), (libc::S_IFDIR | mode, owner), 0, None, reply);
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.make(
            request,
            (parent, name),
            (libc::S_IFLNK | 0o777, owner),
            0,
            Some(Name::from(target.as_os_str().as_bytes())),
            reply,
        );
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        flags: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let (name, rights) = (name.as_bytes().to_vec(), (libc::S_IFREG | mode, owner.uid, owner.gid));
        answer!(self, "create", request, reply, |s, cx| match s.fs.create(&mut cx, (id(parent), &name), rights, 0, None).await {
            // Another node got there first. The kernel starts again, and checks this file's permissions.
            Err(error) if error.errno() == libc::EEXIST && flags & libc::O_EXCL == 0 => Err(Error::from_errno(libc::ESTALE)),
            created => s.fs.open_created(created?, is_writable(flags)),
        }, opened => {
            let attr = for_kernel(&opened.attr, s.group);
            reply.created(&cx.cache_time(), &attr, Generation(0), FileHandle(opened.handle), open_flags(&s, flags, &opened));
        });
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, parent, name, false, reply);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, parent, name, true, reply);
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let mode = match flags.bits() {
            0 => RenameMode::Replace,
            libc::RENAME_NOREPLACE => RenameMode::NoReplace,
            libc::RENAME_EXCHANGE => RenameMode::Exchange,
            _ => return reply.error(Errno::EINVAL),
        };
        let (from, to) = (name.as_bytes().to_vec(), new_name.as_bytes().to_vec());
        answer!(self, "rename", request, reply, |s, cx| s.fs.rename(&mut cx, (id(parent), &from), (id(new_parent), &to), mode).await,
            () => reply.ok());
    }

    fn link(&self, request: &Request, inode: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.as_bytes().to_vec();
        answer!(self, "link", request, reply, |s, cx| s.fs.link(&mut cx, id(inode), id(parent), &name).await,
            attr => entry(reply, &s, &cx, &attr));
    }

    fn open(
        &self,
        request: &Request,
        inode: INodeNo,
        OpenFlags(flags): OpenFlags,
        _: bool,
        reply: ReplyOpen,
    ) {
        answer!(self, "open", request, reply, |s, cx| s.fs.open(id(inode), is_writable(flags)).await,
            opened => reply.opened(FileHandle(opened.handle), open_flags(&s, flags, &opened)));
    }

    fn read(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        answer!(self, "read" of len, request, reply, |s, cx| s.fs.read(handle.0, offset, len).await, parts => {
            s.moved(Class::Read, len, parts.iter().map(Bytes::len).sum());
            data(reply, &parts)
        });
    }

    fn write(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        how: WriteFlags,
        OpenFlags(flags): OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        // Write-back of mapped pages borrows any handle, whatever its flags.
        let flags = if how.contains(WriteFlags::FUSE_WRITE_CACHE) { 0 } else { flags };
        let placement = if flags & libc::O_APPEND == 0 { Placement::At(offset) } else { Placement::End };
        if flags & (libc::O_DSYNC | libc::O_APPEND) == 0
            && let Some(outcome) = self.0.at_once(
                "write",
                request,
                self.0.fs.write(&mut Context::default(), handle.0, placement, bytes),
            )
        {
            return match outcome {
                Ok(()) => written(reply, &self.0, bytes),
                Err(error) => reply.error(errno("write", &error)),
            };
        }
        let bytes = millrace_core::buffer::Buffer::copy_of(bytes);
        answer!(self, "write" of bytes.len() as u32, request, reply, |s, cx| {
            s.fs.write(&mut cx, handle.0, placement, &bytes).await?;
            if flags & libc::O_DSYNC == 0 { Ok(()) } else { s.fs.sync(handle.0).await }
        }, () => written(reply, &s, &bytes));
    }

    fn flush(&self, request: &Request, _: INodeNo, handle: FileHandle, owner: LockOwner, reply: ReplyEmpty) {
        answer!(self, "flush", request, reply, |s, cx| s.fs.close(handle.0, owner.0).await, () => reply.ok());
    }

    fn release(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        answer!(self, "release", request, reply, |s, cx| s.fs.release(handle.0).await, () => reply.ok());
    }

    fn fsync(&self, request: &Request, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        answer!(self, "fsync", request, reply, |s, cx| s.fs.sync(handle.0).await, () => reply.ok());
    }

    /// A change to a directory is durable before it is answered.
    fn fsyncdir(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }

    fn readdir(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        after: u64,
        mut reply: ReplyDirectory,
    ) {
        // No entry takes less than this.
        let limit = (reply.remaining_capacity() / 32).max(1) as u32;
        answer!(self, "readdir", request, reply, |s, cx| s.fs.list(id(inode), after, limit).await, listing => {
            let dots = [(id(inode), 1, libc::S_IFDIR, &b"."[..]), (listing.parent, 2, libc::S_IFDIR, b"..")];
            let entries = listing.entries.iter().map(|entry| (entry.inode, inode::cookie(&entry.name), entry.format, &entry.name[..]));
            for (inode, cookie, format, name) in dots.into_iter().filter(|dot| dot.1 > after).chain(entries) {
                if reply.add(INodeNo(inode.0), cookie, file_type(format), OsStr::from_bytes(name)) {
                    break;
                }
            }
            reply.ok();
        });
    }

    fn readdirplus(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        after: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let limit = (reply.remaining_capacity() / 160).max(1) as u32;
        answer!(self, "readdir", request, reply, |s, cx| s.fs.list_with_attrs(&mut cx, id(inode), after, limit).await, listing => {
            // The kernel takes only the number and the type from these two.
            let dots = [(id(inode), 1, &b"."[..]), (listing.parent, 2, b"..")].map(|(id, cookie, name)| (Attr::new(id, libc::S_IFDIR, 0, 0), cookie, name));
            let entries = listing.attrs.iter().zip(&listing.entries).map(|(attr, entry)| (*attr, inode::cookie(&entry.name), &entry.name[..]));
            let time = cx.cache_time();
            for (attr, cookie, name) in dots.into_iter().filter(|dot| dot.1 > after).chain(entries) {
                if reply.add(INodeNo(attr.id.0), cookie, OsStr::from_bytes(name), &time, &for_kernel(&attr, s.group), Generation(0)) {
                    break;
                }
            }
            reply.ok();
        });
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        answer!(self, "statfs", request, reply, |s, cx| s.fs.space().await, space => {
            let (total, free) = (space.total_bytes / STATFS_BLOCK_BYTES, space.free_bytes / STATFS_BLOCK_BYTES);
            let (block, names) = (STATFS_BLOCK_BYTES as u32, inode::MAX_NAME_BYTES as u32);
            reply.statfs(total, free, free, space.inodes + FREE_INODES, FREE_INODES, block, names, block);
        });
    }

    fn getxattr(&self, request: &Request, inode: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        if !is_stored_xattr(name) {
            return reply.error(Errno::ENOTSUP);
        }
        let name = name.as_bytes().to_vec();
        answer!(self, "getxattr", request, reply, |s, cx| s.fs.get_xattr(id(inode), &name).await, value => xattr_reply(reply, room, &value));
    }

    fn listxattr(&self, request: &Request, inode: INodeNo, room: u32, reply: ReplyXattr) {
        let is_root = request.uid() == Some(0);
        answer!(self, "listxattr", request, reply, |s, cx| s.fs.list_xattrs(id(inode)).await, names => {
            let visible = names.iter().filter(|name| is_root || name.starts_with(b"user."));
            xattr_reply(reply, room, &visible.flat_map(|name| name.iter().copied().chain([0])).collect::<Vec<u8>>());
        });
    }

    fn setxattr(
        &self,
        request: &Request,
        inode: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let must_exist = (flags != 0).then_some(flags & libc::XATTR_REPLACE != 0);
        self.change_xattr(request, (inode, name), Some(Name::from(value)), must_exist, reply);
    }

    fn removexattr(&self, request: &Request, inode: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.change_xattr(request, (inode, name), None, None, reply);
    }

    fn getlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: i32,
        pid: u32,
        reply: ReplyLock,
    ) {
        answer!(self, "getlk", request, reply, |s, cx| s.fs.test_lock(lock(false, handle, owner, (start, end), kind, pid)).await, found => match found {
            Some(held) => reply.locked(held.start, held.end, if held.mode == LockMode::Shared { libc::F_RDLCK } else { libc::F_WRLCK }, held.pid),
            None => reply.locked(start, end, libc::F_UNLCK, 0),
        });
    }

    fn setlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: i32,
        pid: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        self.set_lock(request, lock(false, handle, owner, (start, end), kind, pid), wait, reply);
    }

    fn flock(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        kind: i32,
        pid: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        self.set_lock(request, lock(true, handle, owner, (0, u64::MAX), kind, pid), wait, reply);
    }

    fn fallocate(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let punching = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE;
        if mode & !(punching | libc::FALLOC_FL_KEEP_SIZE) != 0 {
            return reply.error(Errno::ENOTSUP);
        }
        let (punch, keep_size) = (mode & punching != 0, mode & libc::FALLOC_FL_KEEP_SIZE != 0);
        answer!(self, "fallocate", request, reply, |s, cx| s.fs.allocate(&mut cx, handle.0, (offset, len), punch, keep_size).await,
            () => reply.ok());
    }

    fn lseek(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        answer!(self, "lseek", request, reply, |s, cx| s.fs.seek(handle.0, offset as u64, whence == libc::SEEK_DATA).await,
            found => reply.offset(found as i64));
    }

    fn copy_file_range(
        &self,
        request: &Request,
        _: INodeNo,
        from: FileHandle,
        source_offset: u64,
        _: INodeNo,
        to: FileHandle,
        offset: u64,
        len: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        // The reply's count has 32 bits.
        answer!(self, "copy", request, reply, |s, cx| s.fs.copy(&mut cx, (from.0, source_offset), (to.0, offset), len.min(1 << 30)).await,
            copied => reply.written(copied as u32));
    }
}
