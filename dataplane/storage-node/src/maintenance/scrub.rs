//! Verifying every shard that the drive should have. It goes by metadata, so it finds missing ones too.

use std::time::Duration;

use anyhow::Result;
use millrace_core::{clock::unix_seconds, ids::GroupId};
use millrace_metadata::catalog::queues::{List, Scrub};
use millrace_protocol::view::PoolView;
use millrace_telemetry::metrics::Counter;
use tokio::time::Instant;

use super::{Maintenance, repair::BLOBS_PER_TURN};

const SAVE_INTERVAL: Duration = Duration::from_secs(60);

static SCRUBS: Counter<0> =
    Counter::new("storage_scrubs", "Scrubs of a whole drive that this node has finished", []);

/// Where the scrub is, and when it next rests no longer or saves its place.
pub type Scrubber = Option<(Scrub, Instant)>;

impl Maintenance {
    async fn rest(&self) -> Result<(Scrub, Instant)> {
        let scrub = Scrub::Resting(unix_seconds());
        self.catalog.set_scrub(self.target, scrub).await?;
        Ok((scrub, Instant::now() + self.timing.scrub_interval))
    }

    pub(super) async fn scrub(&self, state: &mut Scrubber, view: &PoolView) -> Result<bool> {
        let (scrub, due) = match state {
            Some(state) => state,
            None => state.insert(match self.catalog.scrub(self.target).await? {
                None => self.rest().await?,
                Some(scrub @ Scrub::Resting(since_s)) => {
                    let rested = Duration::from_mins(unix_seconds().saturating_sub(since_s) / 60);
                    (scrub, Instant::now() + self.timing.scrub_interval.saturating_sub(rested))
                }
                Some(scrub) => (scrub, Instant::now()),
            }),
        };
        let Scrub::Checking { group, after } = *scrub else {
            if *due <= Instant::now() {
                *scrub = Scrub::START;
            }
            return Ok(*scrub == Scrub::START);
        };
        let Some(next) =
            view.map.groups.iter().skip(group.0 as usize).find(|group| group.targets.contains(&self.target))
        else {
            (*scrub, *due) = self.rest().await?;
            self.activity.lock().is_unverified = false;
            SCRUBS.with([]).inc();
            return Ok(false);
        };
        let blobs = self
            .catalog
            .page(List::Group(next.id), after.filter(|_| next.id == group), BLOBS_PER_TURN)
            .await?;
        *scrub = if blobs.is_empty() {
            Scrub::Checking { group: GroupId(next.id.0 + 1), after: None }
        } else {
            let mended = self.mend(&blobs, Some(next.id), false).await?;
            self.catalog.enlist(List::Repairs(self.target), &mended.failed).await?;
            Scrub::Checking { group: next.id, after: Some(blobs[mended.count - 1]) }
        };
        if *due <= Instant::now() {
            self.catalog.set_scrub(self.target, *scrub).await?;
            *due = Instant::now() + SAVE_INTERVAL;
        }
        Ok(true)
    }
}
