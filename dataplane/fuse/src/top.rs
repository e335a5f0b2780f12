//! The folder that a mount has as its root. The kernel always knows that by the number 1, so for a guest, who sees only
//! one folder of a volume, the two numbers are swapped on the way in and out.

use millrace_core::ids::InodeId;

use crate::kernel::{
    abi,
    request::{Operation, Request},
};

#[derive(Clone, Copy)]
pub struct Top(pub InodeId);

impl Top {
    pub fn in_volume(self, number: u64) -> InodeId {
        if number == abi::ROOT { self.0 } else { InodeId(number) }
    }

    pub fn in_kernel(self, inode: InodeId) -> InodeId {
        if inode == self.0 { InodeId(abi::ROOT) } else { inode }
    }

    /// The request with the volume's own numbers.
    pub fn translate(self, mut request: Request<'_>) -> Request<'_> {
        request.header.inode = self.in_volume(request.header.inode).0;
        if let Operation::Rename { new_parent, .. } = &mut request.operation {
            *new_parent = self.in_volume(*new_parent).0;
        }
        request
    }
}
