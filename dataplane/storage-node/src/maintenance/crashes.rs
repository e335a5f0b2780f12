//! Setting aside what a writer that crashed had sent the drive and never committed.
//!
//! The drive remembers whose blobs it has taken, so this costs in proportion to what that writer had written. Like the
//! sweep, it deletes nothing.

use std::collections::BTreeSet;

use anyhow::Result;
use millrace_core::ids::BlobId;
use millrace_metadata::catalog::{crashes::Crash, orphans::Standing};

use super::{BLOBS_PER_TURN, Backlog, Maintenance, sweep::Sweep};

#[derive(Default)]
pub(super) struct Aftermath {
    /// The blobs of crashed writers that have yet to be looked up.
    blobs: Vec<BlobId>,
    /// The crashes at the last turn.
    seen: BTreeSet<Crash>,
}

impl Maintenance {
    pub(super) async fn look_into_crashes(
        &self,
        state: &mut Aftermath,
        sweep: &mut Sweep,
    ) -> Result<Backlog> {
        let crashes: BTreeSet<Crash> = self.catalog.known_crashes()?.into_iter().collect();
        // Each is looked at again, since a shard can arrive after its writer id has ended.
        for crash in &crashes {
            state.blobs.extend(self.drive.unsettled.take(crash.volume, crash.writer));
        }
        sweep.is_wanted |= self.drive.unsettled.has_overflowed() && !crashes.is_subset(&state.seen);
        state.seen = crashes;

        let remaining = state.blobs.len().saturating_sub(BLOBS_PER_TURN);
        let mut present = Vec::new();
        for &blob in &state.blobs[remaining..] {
            // One bad file must not stop the rest.
            if self.drive.has(blob).await.unwrap_or(true) {
                present.push(blob);
            }
        }
        if !present.is_empty() {
            let (standings, _) = self.catalog.standings_after_crash(self.pool, &present).await?;
            let orphans = present
                .into_iter()
                .zip(standings)
                .filter(|(_, standing)| matches!(standing, Standing::Orphan));
            self.set_aside(sweep, &Vec::from_iter(orphans.map(|(blob, _)| blob))).await?;
        }
        state.blobs.truncate(remaining);
        Ok(Backlog::more_if(remaining > 0))
    }
}
