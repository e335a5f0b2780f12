//! The manager's work of keeping space bounded: rewriting the files that [`millrace_metadata::catalog::compaction`] finds.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use millrace_client::{
    fs::{FileSystem, Options},
    pool::PoolClient,
};
use millrace_core::{ids::VolumeId, layout::Layout};
use millrace_metadata::catalog::{Catalog, compaction::Note};
use millrace_protocol::metadata::COMPACTOR;
use tokio::time::{Instant, sleep};

/// Merging many small extents leaves blobs that are still small, so a file may take a few rounds.
const MAX_ROUNDS: usize = 4;
const LONGEST_REST: Duration = Duration::from_secs(10);

pub struct Compactor<'a> {
    pub catalog: &'a Catalog,
    pub pool: &'a Arc<PoolClient>,
}

/// The volume that is being worked on. A session costs a lone client its kernel cache, so there is none until needed.
type Mounted = Option<(VolumeId, Arc<FileSystem>)>;

/// Ending the session lets the sweep find what it did not commit.
async fn unmount(mounted: &mut Mounted) {
    if let Some((_, fs)) = mounted.take() {
        let _ = fs.unmount().await;
    }
}

impl Compactor<'_> {
    /// Looks at every file that has been noted.
    pub async fn pass(&self) -> Result<bool> {
        let mut mounted = None;
        let outcome = self.visit_all(&mut mounted).await;
        unmount(&mut mounted).await;
        outcome.map(|()| false)
    }

    async fn visit_all(&self, mounted: &mut Mounted) -> Result<()> {
        let mut after = None;
        while let notes @ [.., last] = &self.catalog.compaction_notes(after).await?[..] {
            for &note in notes {
                let began = Instant::now();
                match self.compact(note, mounted).await {
                    Ok(true) => self.catalog.strike_note(note).await?,
                    Ok(false) => {}
                    Err(error) => {
                        tracing::debug!(volume = %note.volume, inode = %note.inode, "cannot compact a file yet: {error:#}");
                        unmount(mounted).await;
                    }
                }
                if self.pool.view().activities().any(|activity| activity.is_busy) {
                    sleep(began.elapsed().min(LONGEST_REST)).await;
                }
            }
            after = Some(*last);
        }
        Ok(())
    }

    /// Returns whether the file needs nothing more.
    async fn compact(&self, note: Note, mounted: &mut Mounted) -> Result<bool> {
        let mut stored_bytes = u64::MAX;
        for _ in 0..MAX_ROUNDS {
            let can_write = |layout: Layout| self.pool.view().has_whole_group(layout.protection);
            let plan = self.catalog.plan_compaction(note, can_write).await?;
            if plan.blobs.is_empty() || plan.stored_bytes >= stored_bytes {
                return Ok(!plan.must_wait);
            }
            stored_bytes = plan.stored_bytes;
            if mounted.as_ref().is_some_and(|(volume, _)| *volume != note.volume) {
                unmount(mounted).await;
            }
            let (_, fs) = match mounted {
                Some(mounted) => mounted,
                None => {
                    let options = Options { client: COMPACTOR.into(), journal: None };
                    mounted.insert((
                        note.volume,
                        FileSystem::mount(self.pool.clone(), note.volume, options).await?,
                    ))
                }
            };
            if !fs.relocate(note.inode, &plan.blobs).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
