//! Verifying every shard that the drive should have, group by group.
//!
//! A scrub goes by the metadata and not by the drive's files, so it finds missing shards too. It saves its progress in
//! the metadata, and goes on from there after a restart.

use std::time::Duration;

use anyhow::Result;
use millrace_core::{
    clock::unix_seconds,
    ids::{BlobId, GroupId},
};
use millrace_metadata::catalog::queues::{List, Scrub};
use millrace_telemetry::metrics::Counter;
use tokio::time::Instant;

use super::{BLOBS_PER_TURN, Backlog, Maintenance, holdings::Holdings, rebuild::IfSound};

/// How often a scrub saves its progress.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

static SCRUBS: Counter<0> =
    Counter::new("storage_scrubs", "Scrubs of a whole drive that this node has finished", []);

/// Where the drive's scrub has come to.
pub(super) struct Scrubber {
    scrub: Scrub,
    /// When a rest ends or, during a scrub, when its progress is next saved.
    due: Instant,
}

impl Maintenance {
    /// Takes one turn of the scrub. `state` is `None` until it has been loaded from the metadata.
    pub(super) async fn scrub(&self, state: &mut Option<Scrubber>, holdings: &Holdings) -> Result<Backlog> {
        let state = match state {
            Some(state) => state,
            None => state.insert(self.load_scrubber().await?),
        };
        let Scrub::Checking { group, after } = state.scrub else {
            if state.due > Instant::now() {
                return Ok(Backlog::Empty);
            }
            state.scrub = Scrub::START;
            return Ok(Backlog::More);
        };

        let mut remaining = holdings.groups().skip_while(|held| held.id < group);
        let Some(next) = remaining.find(|group| group.targets.contains(&self.target)) else {
            *state = self.begin_rest().await?;
            self.activity.lock().is_unverified = false;
            SCRUBS.with([]).inc();
            return Ok(Backlog::Empty);
        };
        let after = if next.id == group { after } else { None };
        state.scrub = self.scrub_page(next.id, after).await?;

        if state.due <= Instant::now() {
            self.catalog.set_scrub(self.target, state.scrub).await?;
            state.due = Instant::now() + SAVE_INTERVAL;
        }
        Ok(Backlog::More)
    }

    async fn load_scrubber(&self) -> Result<Scrubber> {
        match self.catalog.scrub(self.target).await? {
            None => self.begin_rest().await,
            Some(scrub @ Scrub::Resting(since_s)) => {
                let rested = Duration::from_mins(unix_seconds().saturating_sub(since_s) / 60);
                Ok(Scrubber {
                    scrub,
                    due: Instant::now() + self.timing.scrub_interval.saturating_sub(rested),
                })
            }
            Some(scrub) => Ok(Scrubber { scrub, due: Instant::now() }),
        }
    }

    async fn begin_rest(&self) -> Result<Scrubber> {
        let scrub = Scrub::Resting(unix_seconds());
        self.catalog.set_scrub(self.target, scrub).await?;
        Ok(Scrubber { scrub, due: Instant::now() + self.timing.scrub_interval })
    }

    /// Scrubs the next few blobs of a group, and returns where to go on. What it cannot rebuild is listed for repair.
    async fn scrub_page(&self, group: GroupId, after: Option<BlobId>) -> Result<Scrub> {
        let blobs = self.catalog.page(List::Group(group), after, BLOBS_PER_TURN).await?;
        if blobs.is_empty() {
            return Ok(Scrub::Checking { group: GroupId(group.0 + 1), after: None });
        }

        let rebuilt = self.rebuild(&blobs, Some(group), IfSound::Leave).await?;
        self.catalog.list_repairs(self.target, &rebuilt.failed).await?;
        Ok(Scrub::Checking { group, after: Some(blobs[rebuilt.count - 1]) })
    }
}
