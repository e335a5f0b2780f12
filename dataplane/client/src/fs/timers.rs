//! The timers of a mount. Each task ends when the mount is dropped.

use std::{sync::Weak, time::Duration};

use millrace_core::ids::InodeId;
use millrace_protocol::{error::Error as MetadataError, metadata::Call};

use super::{Context, FileSystem};
use crate::error::Error;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(200);

/// Keeps the session alive, and tells the owner which nameless files this client does not have open.
pub async fn send_heartbeats(fs: Weak<FileSystem>) {
    let mut released = Vec::new();
    loop {
        if released.is_empty() {
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        }
        let Some(fs) = fs.upgrade() else { return };
        let round = async {
            let session = fs.session().await?;
            let call = Call::Heartbeat { tenure: session.tenure, released: std::mem::take(&mut released) };
            let nameless: Vec<InodeId> = session.call(&mut Context::default(), call).await?;
            session.forget_nameless(&nameless);
            session.tidy_cache();
            fs.report_use().await?;
            session.settle_doubts().await.map(|()| nameless)
        };
        match round.await {
            Ok(nameless) if nameless.is_empty() => fs.table.lock().releasing.clear(),
            Ok(nameless) => {
                if let Ok(_none_is_being_made) = tokio::time::timeout(TICK, fs.creating.write()).await {
                    let mut table = fs.table.lock();
                    released =
                        nameless.into_iter().filter(|inode| !table.files.contains_key(inode)).collect();
                    table.releasing = released.iter().copied().collect();
                }
            }
            Err(Error::Metadata(MetadataError::NoSuchVolume)) => return,
            Err(_) if *fs.closed.lock().await => return,
            Err(error) => tracing::warn!(%error, "a heartbeat failed"),
        }
    }
}

/// Seals old batches, purges pages that are due, and drops read-ahead that nobody has used.
pub async fn tend_files(fs: Weak<FileSystem>) {
    loop {
        tokio::time::sleep(TICK).await;
        let Some(fs) = fs.upgrade() else { return };
        for file in fs.open_files() {
            fs.seal_if_overdue(&file);
            fs.purge_if_wanted(&file);
            file.reads.lock().drop_unused();
        }
    }
}
