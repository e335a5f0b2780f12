//! Opening files, and choosing which opens go through the kernel's page cache.

use std::time::Duration;

use millrace_client::{
    error::{Error, Result},
    fs::{Context, Opened},
};
use millrace_core::ids::InodeId;
use millrace_protocol::{
    inode::Attr,
    metadata::{DirectoryName, NewInode},
};

use super::{VolumeHandler, attributes::for_kernel};
use crate::kernel::{
    abi::{self, capability},
    reply::Reply,
};

/// The first reader of a file this large is taken to be streaming it.
const STREAMED_BYTES: u64 = 32 << 20;

impl VolumeHandler {
    pub(super) async fn open(&self, inode: InodeId, flags: i32) -> Result<Reply> {
        let opened = self.fs.open(inode, is_writable(flags)).await?;
        Ok(Reply::of(&self.finish_open(flags, opened)))
    }

    /// Makes a regular file in the header's directory, and opens it.
    pub(super) async fn create(
        &self,
        context: &mut Context,
        header: abi::InHeader,
        asked: abi::CreateIn,
        name: &[u8],
    ) -> Result<Reply> {
        let abi::InHeader { inode: directory, uid, gid, .. } = header;
        let mode = libc::S_IFREG | asked.mode;
        let created = match self
            .fs
            .create(
                context,
                DirectoryName { parent: InodeId(directory), name },
                NewInode { mode, uid, gid, umask: asked.umask },
                0,
                None,
            )
            .await
        {
            // Another node got there first. The kernel starts again, and checks that file's permissions.
            Err(error) if error.errno() == libc::EEXIST && asked.flags & libc::O_EXCL == 0 => {
                return Err(Error::from_errno(libc::ESTALE));
            }
            created => created?,
        };

        let opened = self.fs.open_created(created, is_writable(asked.flags))?;
        Ok(self
            .new_entry(context, DirectoryName { parent: InodeId(directory), name }, &opened.attr)
            .and(&self.finish_open(asked.flags, opened)))
    }

    /// Makes and opens a file with no name, for O_TMPFILE.
    pub(super) async fn create_nameless(
        &self,
        context: &mut Context,
        header: abi::InHeader,
        asked: abi::CreateIn,
    ) -> Result<Reply> {
        let abi::InHeader { inode: directory, uid, gid, .. } = header;
        let opened = self
            .fs
            .open_nameless(
                context,
                InodeId(directory),
                NewInode { mode: asked.mode, uid, gid, umask: asked.umask },
            )
            .await?;
        // The kernel takes one link off.
        let attr = for_kernel(&Attr { links: 1, ..opened.attr }, self.group);
        Ok(Reply::entry(attr, Duration::ZERO).and(&self.finish_open(asked.flags, opened)))
    }

    /// Tells the file system how a new handle will be used, and returns what to tell the kernel.
    fn finish_open(&self, flags: i32, mut opened: Opened) -> abi::OpenOut {
        // An append's offset is not the kernel's to know, so its bytes must not enter the page cache.
        let is_append = flags & libc::O_APPEND != 0 && is_writable(flags);
        // From Linux 6.6, mappings stay right for a file that bypasses the cache.
        let can_stream = self.server.kernel_offers(capability::DIRECT_IO_ALLOW_MMAP);
        let bypasses_cache = is_append || (can_stream && is_stream(flags, &opened));

        if bypasses_cache {
            self.fs.check_each_read(opened.handle);
        }
        if is_readable(flags) {
            self.fs.note_readable(&mut opened);
        }
        if flags & libc::O_DIRECT != 0 && is_writable(flags) {
            self.fs.note_direct(opened.handle);
        }

        let direct = if bypasses_cache { abi::OPEN_DIRECT_IO } else { 0 };
        let keep = if opened.unchanged { abi::OPEN_KEEP_CACHE } else { 0 };
        abi::OpenOut { handle: opened.handle, flags: direct | keep, ..Default::default() }
    }
}

fn is_readable(flags: i32) -> bool {
    flags & libc::O_ACCMODE != libc::O_WRONLY
}

fn is_writable(flags: i32) -> bool {
    flags & libc::O_ACCMODE != libc::O_RDONLY
}

/// Whether an open looks like one pass over the file, and should bypass the page cache. That cache costs a stream more
/// than all the rest of its way, and earns nothing unless a page is read twice. If one is, the reread cache has it.
fn is_stream(flags: i32, opened: &Opened) -> bool {
    match flags & libc::O_ACCMODE {
        // Only a write through the cache makes the kernel fetch the mode in which these bits have been cleared.
        libc::O_WRONLY => opened.attr.mode & (libc::S_ISUID | libc::S_ISGID) == 0,
        // It is past the cache already, and the kernel would end its asynchronous reads at a size that it never checks.
        libc::O_RDONLY if flags & libc::O_DIRECT != 0 => false,
        libc::O_RDONLY => opened.attr.size >= STREAMED_BYTES && opened.is_alone && !opened.unchanged,
        _ => false,
    }
}
