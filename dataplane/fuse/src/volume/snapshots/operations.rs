//! Answering the requests that are about `.snapshots`, or about anything beneath it.

use std::{sync::Arc, time::Duration};

use millrace_client::{
    error::{Error, Result},
    fs::{Context, FileSystem},
};
use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::Error as MetadataError,
    inode::{Attr, cookie},
    metadata::DirectoryName,
};

use super::{NAMES, numbers::Node};
use crate::{
    kernel::{
        abi,
        reply::{Listing, Reply},
        request::{ListingRequest, Operation, Request},
    },
    pods::Pod,
    volume::{VolumeHandler, attributes::for_kernel, xattrs},
};

/// How long the kernel may keep what is beneath a snapshot's name. The names themselves come and go.
const KEPT_FOR: Duration = Duration::from_secs(3600);
const ENTRIES_PER_PAGE: u32 = 128;

fn refuse<T>(errno: i32) -> Result<T> {
    Err(Error::from_errno(errno))
}

/// An entry of a listing.
struct Listed {
    name: Vec<u8>,
    number: u64,
    format: u32,
}

/// The part of a listing that was asked for. `entries` must be in the order of their cookies.
fn listing(own: u64, asked: ListingRequest, entries: Vec<Listed>) -> Reply {
    let dot =
        |name: &[u8], offset| (Listed { name: name.into(), number: own, format: libc::S_IFDIR }, offset);
    let named = entries.into_iter().map(|entry| {
        let offset = cookie(&entry.name);
        (entry, offset)
    });
    let mut listing = Listing::new(asked.max_bytes, asked.with_attrs.then_some(Duration::ZERO));
    for (Listed { name, number, format }, offset) in [dot(b".", 1), dot(b"..", 2)].into_iter().chain(named) {
        if offset > asked.after && !listing.try_add_name(number, format, &name, offset) {
            break;
        }
    }
    listing.into()
}

fn number_of(slot: u16, inode: InodeId) -> Result<u64> {
    Node::Inode { slot, inode }.number().ok_or(Error::from_errno(libc::EOVERFLOW))
}

impl VolumeHandler {
    pub(in crate::volume) fn is_snapshots_name(&self, at: DirectoryName<'_>) -> bool {
        at.parent == self.top.0 && NAMES.contains(&at.name)
    }

    /// Looks up one of the folder's names, which nothing in the volume has.
    pub(in crate::volume) async fn look_up_snapshots(&self, name: &[u8]) -> Result<Reply> {
        if self.snapshots.list().await?.is_empty() {
            return refuse(libc::ENOENT);
        }
        let index = Node::Index(u8::from(name != NAMES[0]));
        Ok(Reply::entry(self.index_attr(index.number().unwrap_or_default()).await?, Duration::ZERO))
    }

    async fn index_attr(&self, number: u64) -> Result<abi::Attr> {
        let root = self.fs.attr(&mut Context::default(), self.top.0).await?;
        Ok(abi::Attr {
            inode: number,
            mode: libc::S_IFDIR | 0o555,
            links: 2,
            size: 0,
            ..for_kernel(&root, None)
        })
    }

    fn shown(&self, slot: u16, attr: &Attr) -> Result<abi::Attr> {
        Ok(abi::Attr { inode: number_of(slot, attr.id)?, ..for_kernel(attr, self.group) })
    }

    /// Answers a request, or returns `None` if it does not concern the snapshots.
    pub(in crate::volume) async fn perform_in_snapshots(
        &self,
        request: Request<'_>,
        pod: &Pod,
    ) -> Option<Result<Reply>> {
        use Operation::*;
        let number = request.header.inode;
        let is_among = |number: u64| Node::of(number).is_some();
        let outcome = match (request.operation, Node::of(number)) {
            // The kernel, or the program, then copies the bytes itself.
            (Copy(_), Some(_)) => refuse(libc::EXDEV),
            (Link { existing, .. }, None) if is_among(existing) => refuse(libc::EXDEV),
            (Rename { new_parent, .. }, None) if is_among(new_parent) => refuse(libc::EROFS),
            (_, None) => return None,

            (operation, _) if operation.is_change() => refuse(libc::EROFS),
            (Lookup(b"." | b".."), _) => refuse(libc::ESTALE),
            (Statfs, _) => self.statfs(self.top.0).await,
            (Release { handle }, _) => self.snapshots.release(handle).await.map(|()| Reply::empty()),
            // Nothing can write, so no lock has anything to keep out.
            (Flush(_) | Sync { .. } | SyncDirectory | SetLock { .. }, _) => Ok(Reply::empty()),
            (TestLock(asked), _) => Ok(Reply::of(&abi::FileLock { kind: libc::F_UNLCK, ..asked.lock })),
            (Ioctl(..), _) => refuse(libc::ENOTTY),
            (operation, Some(Node::Index(_))) => self.perform_in_index(number, operation).await,
            (_, Some(Node::Inode { slot, inode })) => {
                self.perform_in_snapshot(slot, inode, request, pod).await
            }
        };
        Some(outcome.map_err(|error| match error {
            Error::Metadata(MetadataError::NoSuchVolume) => Error::from_errno(libc::ESTALE),
            error => error,
        }))
    }

    /// The mount's root as the snapshot of a name has it. A guest's folder may be newer than the snapshot.
    async fn root_in(&self, name: &[u8]) -> Result<abi::Attr> {
        let slot = self.snapshots.find(name).await?;
        match self.snapshots.visit(slot).await?.attr(&mut Context::default(), self.top.0).await {
            Err(error) if error.errno() == libc::ESTALE => refuse(libc::ENOENT),
            found => self.shown(slot, &found?),
        }
    }

    async fn perform_in_index(&self, number: u64, operation: Operation<'_>) -> Result<Reply> {
        use Operation::*;
        match operation {
            Lookup(name) => Ok(Reply::entry(self.root_in(name).await?, Duration::ZERO)),
            GetAttr => Ok(Reply::attr(self.index_attr(number).await?, Duration::ZERO)),
            Statx => Ok(Reply::statx(self.index_attr(number).await?, None, Duration::ZERO)),
            ReadDirectory(asked) => {
                let mut entries = Vec::new();
                for name in self.snapshots.list().await?.into_keys().filter(|name| cookie(name) > asked.after)
                {
                    if self.top.0 == InodeId::ROOT || self.root_in(&name).await.is_ok() {
                        entries.push(Listed { name, number, format: libc::S_IFDIR });
                    }
                }
                entries.sort_by_key(|entry| cookie(&entry.name));
                Ok(listing(number, asked, entries))
            }
            ListXattrs { max_bytes: 0 } => Ok(Reply::count(0)),
            ListXattrs { .. } => Ok(Reply::empty()),
            GetXattr { .. } => refuse(libc::ENODATA),
            _ => refuse(libc::EINVAL),
        }
    }

    async fn perform_in_snapshot(
        &self,
        slot: u16,
        inode: InodeId,
        request: Request<'_>,
        pod: &Pod,
    ) -> Result<Reply> {
        use Operation::*;
        let context = &mut Context::default();
        let fs: Arc<FileSystem> = self.snapshots.visit(slot).await?;
        match request.operation {
            Lookup(name) => {
                Ok(Reply::entry(self.shown(slot, &fs.lookup(context, inode, name).await?)?, KEPT_FOR))
            }
            GetAttr => Ok(Reply::attr(self.shown(slot, &fs.attr(context, inode).await?)?, KEPT_FOR)),
            Statx => {
                let attr = fs.attr(context, inode).await?;
                Ok(Reply::statx(self.shown(slot, &attr)?, attr.born, KEPT_FOR))
            }
            ReadLink => Ok(Reply::of(&fs.read_link(inode).await?[..])),
            GetXattr { name, max_bytes } => xattrs::get(&fs, inode, name, max_bytes).await,
            ListXattrs { max_bytes } => xattrs::list(&fs, inode, request.header, max_bytes).await,
            ReadDirectory(asked) => {
                let mut entries = Vec::new();
                for entry in fs.list(inode, asked.after, ENTRIES_PER_PAGE).await?.entries {
                    let number = number_of(slot, entry.inode)?;
                    entries.push(Listed { name: entry.name.into_vec(), number, format: entry.format });
                }
                Ok(listing(request.header.inode, asked, entries))
            }
            Open { .. } => {
                let handle = fastrand::u64(..);
                self.snapshots.opened(handle, slot, inode).await?;
                Ok(Reply::of(&abi::OpenOut { handle, ..Default::default() }))
            }
            Read(io) => {
                let file = self.snapshots.opened(io.handle, slot, inode).await?;
                let reply = Reply::data(file.fs.read(file.handle, io.offset, io.len).await?);
                pod.meter.count_read(reply.data_bytes());
                Ok(reply)
            }
            Seek(asked) => {
                let file = self.snapshots.opened(asked.handle, slot, inode).await?;
                Ok(Reply::of(
                    &file.fs.seek(file.handle, asked.offset, asked.whence == libc::SEEK_DATA).await?,
                ))
            }
            _ => refuse(libc::EINVAL),
        }
    }
}
