//! The timers of a mount. Each task ends when the mount is dropped.

use std::{sync::Weak, time::Duration};

use futures::future::try_join_all;
use millrace_core::ids::InodeId;
use millrace_protocol::{error::Error as MetadataError, metadata::Call};
use tokio::time::timeout;

use super::{Context, FileSystem};
use crate::{
    error::{Error, Result},
    session::Session,
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const PART_TIMEOUT: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(200);

/// Sends each part of the volume a heartbeat, and returns their nameless files. The first part keeps the session alive,
/// and must not wait long for the others.
async fn beat(session: &Session, released: Vec<InodeId>) -> Result<Vec<InodeId>> {
    let parts = session.parts();
    let mut calls = Vec::new();
    for part in &parts.all {
        let released =
            released.iter().copied().filter(|inode| parts.division.home(*inode) == part.index).collect();
        let call = Call::Heartbeat { tenure: session.tenure, released };
        calls.push(async move {
            let context = &mut Context::default();
            let answer = session.call_part::<Vec<InodeId>>(context, part, call);
            match part.index {
                0 => answer.await,
                _ => timeout(PART_TIMEOUT, answer).await.unwrap_or(Ok(Vec::new())),
            }
        });
    }
    Ok(try_join_all(calls).await?.concat())
}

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
            let nameless = beat(&session, std::mem::take(&mut released)).await?;
            session.forget_nameless(&nameless);
            session.tidy_cache();
            fs.report_use().await?;
            session.settle_doubts().await.map(|()| nameless)
        };
        match round.await {
            Ok(nameless) if nameless.is_empty() => fs.table.lock().releasing.clear(),
            Ok(nameless) => {
                if let Ok(_none_is_being_made) = timeout(TICK, fs.creating.write()).await {
                    let mut table = fs.table.lock();
                    released =
                        nameless.into_iter().filter(|inode| !table.files.contains_key(inode)).collect();
                    table.releasing = released.iter().copied().collect();
                }
            }
            Err(Error::Metadata(MetadataError::NoSuchVolume)) => return,
            Err(error) if error.is_redivision() => {}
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
