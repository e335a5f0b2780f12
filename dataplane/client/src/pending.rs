//! How writes that a volume's owner has not heard of show in a file's attributes.

use millrace_protocol::inode::{Attr, Time};

/// The effect of a file's uncommitted writes, whether they are in batches or in a spool.
#[derive(Clone, Copy)]
pub struct PendingWrites {
    /// The least size that the file will have.
    pub size: u64,
    /// When the last of them was made.
    pub written: Time,
}

impl PendingWrites {
    pub fn apply_to(self, attr: &mut Attr) {
        attr.stored_bytes += self.size.saturating_sub(attr.size);
        attr.size = attr.size.max(self.size);
        attr.touch(self.written);
    }
}
