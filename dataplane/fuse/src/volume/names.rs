//! Listings, and extended attributes.

use millrace_client::{
    error::{Error, Result},
    fs::Context,
};
use millrace_core::ids::InodeId;
use millrace_protocol::inode::{Name, cookie};

use super::{Volume, attributes::for_kernel};
use crate::kernel::{abi, reply::Reply};

/// The least that an entry takes in a listing, without and with its attributes.
const ENTRY_BYTES: u32 = 32;
const ENTRY_PLUS_BYTES: u32 = 160;

/// The kernel asks for `security.capability` before every write; that must cost no round trip.
pub fn is_stored_xattr(name: &[u8]) -> bool {
    name.starts_with(b"user.") || name.starts_with(b"trusted.")
}

/// With no room, the caller only wants to know the size.
fn within(room: u32, bytes: &[u8]) -> Result<Reply> {
    match room as usize {
        0 => Ok(Reply::count(bytes.len())),
        room if room < bytes.len() => Err(Error::from_errno(libc::ERANGE)),
        _ => Ok(Reply::of(bytes)),
    }
}

impl Volume {
    pub(super) async fn list(
        &self,
        context: &mut Context,
        directory: InodeId,
        after: u64,
        room: u32,
        with_attrs: bool,
    ) -> Result<Reply> {
        let listing = if with_attrs {
            self.fs.list_with_attrs(context, directory, after, (room / ENTRY_PLUS_BYTES).max(1)).await?
        } else {
            self.fs.list(directory, after, (room / ENTRY_BYTES).max(1)).await?
        };
        let plus = with_attrs.then(|| context.cache_time());
        // The kernel takes only the number and the type from the dots.
        let bare = |inode: InodeId, mode| abi::Attr { inode: inode.0, mode, ..Default::default() };
        let mut reply = Reply::default();
        for (inode, name, offset) in [(directory, ".", 1), (listing.parent, "..", 2)] {
            if offset > after && !reply.list(room, bare(inode, libc::S_IFDIR), name.as_bytes(), offset, plus)
            {
                return Ok(reply);
            }
        }
        for (position, entry) in listing.entries.iter().enumerate() {
            let attr = match listing.attrs.get(position) {
                Some(attr) => for_kernel(attr, self.group),
                None => bare(entry.inode, entry.format),
            };
            if !reply.list(room, attr, &entry.name, cookie(&entry.name), plus) {
                break;
            }
        }
        Ok(reply)
    }

    pub(super) async fn get_xattr(&self, inode: InodeId, name: &[u8], room: u32) -> Result<Reply> {
        within(room, &self.fs.get_xattr(inode, name).await?)
    }

    pub(super) async fn list_xattrs(&self, inode: InodeId, uid: u32, room: u32) -> Result<Reply> {
        let names: Vec<Name> = self.fs.list_xattrs(inode).await?;
        let visible = names.iter().filter(|name| uid == 0 || name.starts_with(b"user."));
        within(room, &visible.flat_map(|name| name.iter().copied().chain([0])).collect::<Vec<u8>>())
    }
}
