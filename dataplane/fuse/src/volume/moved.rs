//! Folders that another mount has moved.
//!
//! The kernel keeps one name for a folder, even after that name has expired, and moves it when a lookup finds the folder
//! elsewhere. It cannot do so for a lookup that is part of a rename, and fails the rename with ESTALE, however often that
//! is tried. The old name is therefore dropped before such a lookup is answered.

use std::time::Duration;

use millrace_client::fs::{KernelNames, StaleName};
use millrace_core::ids::InodeId;
use millrace_protocol::{
    inode::{Attr, Name},
    metadata::DirectoryName,
};

use super::VolumeHandler;

/// The rename itself may have the old name's folder locked. The name then goes before the kernel's second attempt.
const LONGEST_WAIT: Duration = Duration::from_millis(50);

impl VolumeHandler {
    pub(super) async fn drop_former_name(&self, found: &Attr, at: DirectoryName<'_>) {
        if !found.is_directory() || matches!(at.name, b"." | b"..") {
            return;
        }
        let here = self.top.in_kernel(at.parent);
        let Some((parent, name)) = self.pods.places().elsewhere(found.id.0, here.0) else { return };
        let former =
            StaleName { parent: InodeId(parent), name: Name::from(name.into_vec()), is_missing: false };
        let kernel = self.page_cache.clone();
        let dropping = tokio::spawn(async move { kernel.forget_names(vec![former]).await });
        let _ = tokio::time::timeout(LONGEST_WAIT, dropping).await;
    }
}
