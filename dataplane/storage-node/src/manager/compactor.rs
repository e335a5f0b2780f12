//! Compaction: rewriting the files that [`millrace_metadata::catalog::compaction`] finds, to keep space bounded.
//!
//! The compactor mounts a volume and rewrites blobs as a client would. A rewrite commits only where the file has not
//! changed meanwhile, and the old blobs then become garbage in the ordinary way.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use millrace_client::pool::PoolClient;
use millrace_core::layout::Layout;
use millrace_metadata::catalog::{Catalog, compaction::Note};
use millrace_protocol::metadata::COMPACTOR;
use tokio::time::{Instant, sleep};

use crate::lazy_mount::LazyMount;

/// Merging many small extents leaves blobs that are still small, so a file may take a few rounds.
const MAX_ROUNDS: usize = 4;
/// While clients are busy, the compactor rests after each file for as long as it worked, up to this limit.
const MAX_REST: Duration = Duration::from_secs(10);

pub(super) struct Compactor<'a> {
    pub catalog: &'a Catalog,
    pub client: &'a Arc<PoolClient>,
}

/// What becomes of a file's note after a visit.
enum Visit {
    Done,
    TryLater,
}

impl Compactor<'_> {
    /// Looks at every file that has been noted.
    pub async fn pass(&self) -> Result<()> {
        let mut mount = LazyMount::new(self.client, COMPACTOR);
        let outcome = self.visit_all(&mut mount).await;
        mount.unmount().await;
        outcome
    }

    async fn visit_all(&self, mount: &mut LazyMount) -> Result<()> {
        let mut after = None;
        while let notes @ [.., last] = &self.catalog.compaction_notes(after).await?[..] {
            for &note in notes {
                let began = Instant::now();
                match self.compact(note, mount).await {
                    Ok(Visit::Done) => self.catalog.strike_note(note).await?,
                    Ok(Visit::TryLater) => {}
                    Err(error) => {
                        tracing::debug!(volume = %note.volume, inode = %note.inode, "cannot compact a file yet: {error:#}");
                        mount.unmount().await;
                    }
                }

                if self.client.view().activities().any(|activity| activity.is_busy) {
                    sleep(began.elapsed().min(MAX_REST)).await;
                }
            }
            after = Some(*last);
        }
        Ok(())
    }

    /// Rewrites a file's blobs, round after round, for as long as that makes the file smaller.
    async fn compact(&self, note: Note, mount: &mut LazyMount) -> Result<Visit> {
        let mut stored_bytes = u64::MAX;
        for _ in 0..MAX_ROUNDS {
            let can_write = |layout: Layout| self.client.view().has_whole_group(layout.protection);
            let plan = self.catalog.plan_compaction(note, can_write).await?;
            if plan.blobs.is_empty() || plan.stored_bytes >= stored_bytes {
                self.catalog.pass_on(note, &plan.shared).await?;
                return Ok(if plan.must_wait { Visit::TryLater } else { Visit::Done });
            }
            stored_bytes = plan.stored_bytes;

            let fs = mount.mount(note.volume).await?;
            let is_relocated = fs.relocate(note.inode, &plan.blobs).await?;
            if !is_relocated {
                return Ok(Visit::TryLater);
            }
        }
        Ok(Visit::Done)
    }
}
