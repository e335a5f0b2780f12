//! FUSE for a revision that is not wholly staged. Nothing in it ever changes, so the kernel may keep all
//! that it is told, and an inode's number is its place in the index, so a successor needs nothing handed on.

use std::{ffi::OsStr, io, os::unix::ffi::OsStrExt, sync::Arc, time::Duration};

use fuser::*;
use millrace_dataset::{
    cache::Contents,
    index::{Kind, ROOT},
};
use millrace_meta::inode::MAX_NAME_BYTES;
use tokio::runtime::Handle;

use crate::{
    adapter::{MAX_WRITE_BYTES, STATFS_BLOCK_BYTES, data},
    attributes::{PREFERRED_IO_BYTES, file_type},
    meter::{Class, ERRORS, Meter, Subject},
    requests::REQUESTS,
    watermark::Watermark,
};

const FOR_GOOD: Duration = Duration::from_secs(365 * 86_400);

pub struct DatasetAdapter {
    contents: Arc<Contents>,
    watermark: Option<Watermark>,
    runtime: Handle,
    meter: Arc<Meter>,
}

fn inode(id: u32) -> INodeNo {
    INodeNo(INodeNo::ROOT.0 + u64::from(id - ROOT))
}

impl DatasetAdapter {
    pub fn new(contents: Arc<Contents>, watermark: Option<Watermark>, subject: &Subject) -> Self {
        Self { contents, watermark, runtime: Handle::current(), meter: Meter::new(subject, "dataset") }
    }

    /// The node that a request is about.
    fn begin(&self, operation: &'static str, request: &Request, inode: INodeNo) -> Option<u32> {
        REQUESTS.with([operation]).inc();
        self.watermark.iter().for_each(|watermark| watermark.note(request.request_id().0));
        u32::try_from(inode.0.checked_sub(INodeNo::ROOT.0)?)
            .ok()
            .filter(|id| self.contents.index.get(*id).is_some())
    }

    fn attributes(&self, id: u32) -> FileAttr {
        let (node, time) = (self.contents.index.node(id), self.contents.index.modified(id));
        FileAttr {
            ino: inode(id),
            size: node.size,
            blocks: node.size.div_ceil(512),
            atime: time,
            mtime: time,
            ctime: time,
            crtime: time,
            kind: file_type(node.kind.mode() & libc::S_IFMT),
            perm: (node.kind.mode() & 0o777) as u16,
            // For a directory, this tells `find` that its subdirectories are not counted.
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: PREFERRED_IO_BYTES,
            flags: 0,
        }
    }
}

impl Filesystem for DatasetAdapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let _ = config.add_capabilities(
            (InitFlags::FUSE_PARALLEL_DIROPS | InitFlags::FUSE_ASYNC_DIO) & config.capabilities(),
        );
        // It bounds reads too.
        let _ = config.set_max_write(MAX_WRITE_BYTES);
        let _ = config.set_max_background(128);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        // Opens never come here, and each file is looked up once.
        let _timer = self.meter.begin(Class::Open);
        match self
            .begin("lookup", request, parent)
            .and_then(|parent| self.contents.index.child(parent, name.as_bytes()))
        {
            Some(id) => reply.entry(&FOR_GOOD, &self.attributes(id), Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, request: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.begin("getattr", request, inode) {
            Some(id) => reply.attr(&FOR_GOOD, &self.attributes(id)),
            None => reply.error(Errno::ESTALE),
        }
    }

    /// After this answer the kernel stops asking, and keeps its pages.
    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    fn read(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Some(id) = self.begin("read", request, inode) else { return reply.error(Errno::ESTALE) };
        let (contents, meter, timer) =
            (self.contents.clone(), self.meter.clone(), self.meter.begin(Class::Read));
        self.runtime.spawn(async move {
            let _timer = timer;
            match contents.read(id, offset, len).await {
                Ok(read) => {
                    meter.moved(Class::Read, read.parts.iter().map(|part| part.len()).sum());
                    data(reply, &read.parts);
                }
                Err(error) => {
                    tracing::warn!("answered a read of a Dataset with an I/O error: {error:#}");
                    ERRORS.with([]).inc();
                    reply.error(Errno::EIO);
                }
            }
        });
    }

    fn readdir(
        &self,
        request: &Request,
        directory: INodeNo,
        _: FileHandle,
        after: u64,
        mut reply: ReplyDirectory,
    ) {
        let Some(id) = self.begin("readdir", request, directory) else { return reply.error(Errno::ESTALE) };
        let (index, dots) =
            (&self.contents.index, [(id, &b"."[..]), (self.contents.index.node(id).parent, b"..")]);
        let children = index.children(id);
        for at in after as usize..dots.len() + children.len() {
            let (id, name) = dots
                .get(at)
                .copied()
                .unwrap_or_else(|| (children[at - dots.len()], index.name(children[at - dots.len()])));
            let kind = if index.node(id).kind == Kind::Directory {
                FileType::Directory
            } else {
                FileType::RegularFile
            };
            if reply.add(inode(id), at as u64 + 1, kind, OsStr::from_bytes(name)) {
                break;
            }
        }
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let (revision, block) = (&self.contents.revision, STATFS_BLOCK_BYTES as u32);
        reply.statfs(
            revision.bytes.div_ceil(STATFS_BLOCK_BYTES),
            0,
            0,
            revision.files,
            0,
            block,
            MAX_NAME_BYTES as u32,
            block,
        );
    }
}
