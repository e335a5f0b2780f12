//! Taking in a file's attributes.
//!
//! An answer from the owner may be older than this mount's latest commit, and knows nothing of its uncommitted writes.
//! Both are laid over the answer, so that a program never sees its own writes undone. Taking in attributes of a later
//! data version is also what empties the file's read cache.

use std::sync::atomic::Ordering;

use millrace_protocol::inode::Attr;

use super::{FileSystem, state::OpenFile};

impl FileSystem {
    /// Notes the result of a change that the kernel has made to its own pages too.
    pub(super) fn changed_by_kernel(&self, file: &OpenFile, attr: Attr) {
        self.changed(attr);
        file.pages.lock().advance(&attr);
    }

    /// Notes the result of this client's own change to a file.
    pub(super) fn changed(&self, attr: Attr) -> Attr {
        let mut table = self.table.lock();
        if table.committed.peek(&attr.id).is_none_or(|known| known.data_version <= attr.data_version) {
            table.committed.put(attr.id, attr);
        }
        drop(table);
        self.observe(attr)
    }

    /// Does what [`observe`](Self::observe) does, for attributes that go to the kernel.
    pub(super) fn show(&self, attr: Attr) -> Attr {
        let attr = self.observe(attr);
        if let Some(file) = self.file(attr.id) {
            file.kernel_size.store(attr.size, Ordering::Relaxed);
            file.pages.lock().note_size(attr.size);
        }
        attr
    }

    /// Notes attributes from the owner, and returns them as this client's own writes have changed them.
    pub(super) fn observe(&self, mut attr: Attr) -> Attr {
        if attr.is_directory() {
            self.table.lock().directories.put(attr.id, attr);
            return attr;
        }

        let file = self.file(attr.id);
        // In this order: a commit is remembered before its writes stop being pending.
        let pending = file.as_ref().and_then(|file| file.writes.lock().pending);
        if let Some(newer) =
            self.table.lock().committed.peek(&attr.id).filter(|newer| newer.data_version > attr.data_version)
        {
            attr = Attr {
                mode: attr.mode,
                uid: attr.uid,
                gid: attr.gid,
                links: attr.links,
                acls: attr.acls,
                ..*newer
            };
        }
        if let Some(file) = file {
            *file.striping.lock() = attr.striping;
            file.has_set_id.store(attr.has_set_id(), Ordering::Relaxed);
            file.reads.lock().observe(&attr);
        }

        let spooled =
            self.spool_of(attr.id, attr.ownership, attr.data_version).and_then(|spool| spool.unsynced());
        for writes in [spooled, pending].into_iter().flatten() {
            writes.apply_to(&mut attr);
        }
        attr
    }
}
