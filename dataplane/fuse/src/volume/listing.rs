//! Listing a directory, for both READDIR and READDIRPLUS.
//!
//! The dots have the offsets 1 and 2, and any other entry's offset is the hash of its name. So a listing needs no state.

use std::time::Duration;

use millrace_client::{error::Result, fs::Context};
use millrace_core::ids::InodeId;
use millrace_protocol::{inode::cookie, metadata::DirectoryName};

use super::{VolumeHandler, attributes::for_kernel};
use crate::kernel::{
    abi,
    reply::{Listing, Reply},
    request::ListingRequest,
};

/// The least that an entry takes in a listing. It bounds how many entries are worth fetching.
const LEAST_ENTRY_BYTES: u32 = 32;
/// The least that an entry takes with its attributes.
const LEAST_ENTRY_PLUS_BYTES: u32 = 160;

impl VolumeHandler {
    pub(super) fn open_directory(&self) -> Reply {
        let flags = if self.fs.is_snapshot() { abi::OPEN_CACHE_DIR | abi::OPEN_KEEP_CACHE } else { 0 };
        Reply::of(&abi::OpenOut { flags, ..Default::default() })
    }

    pub(super) async fn list(
        &self,
        context: &mut Context,
        directory: InodeId,
        asked: ListingRequest,
    ) -> Result<Reply> {
        let ListingRequest { after, max_bytes, with_attrs } = asked;
        let page = if with_attrs {
            let max_entries = (max_bytes / LEAST_ENTRY_PLUS_BYTES).max(1);
            self.fs.list_with_attrs(context, directory, after, max_entries).await?
        } else {
            let max_entries = (max_bytes / LEAST_ENTRY_BYTES).max(1);
            context.including(self.fs.list(directory, after, max_entries)).await?
        };

        let mut listing = Listing::new(max_bytes, with_attrs.then_some(Duration::ZERO));
        // The kernel takes only the number and the type from the dots.
        if after < 1 && !listing.try_add(number_and_type(directory, libc::S_IFDIR), b".", 1) {
            return Ok(listing.into());
        }
        if after < 2 && !listing.try_add(number_and_type(page.parent, libc::S_IFDIR), b"..", 2) {
            return Ok(listing.into());
        }

        let mut added = 0;
        for (position, entry) in page.entries.iter().enumerate() {
            let offset = cookie(&entry.name);
            let is_added = match page.attrs.get(position) {
                Some(attr) => {
                    let times =
                        || self.times(context, DirectoryName { parent: directory, name: &entry.name }, attr);
                    listing.try_add_for(for_kernel(attr, self.group), &entry.name, offset, times)
                }
                None => listing.try_add(number_and_type(entry.inode, entry.format), &entry.name, offset),
            };
            if !is_added {
                break;
            }
            added += 1;
        }
        self.fs.note_listed(directory, after, &page.entries[..added]);
        Ok(listing.into())
    }
}

fn number_and_type(inode: InodeId, mode: u32) -> abi::Attr {
    abi::Attr { inode: inode.0, mode, ..Default::default() }
}
