//! Deleting the orphans that the sweep has set aside on one drive.
//!
//! # Before it deletes
//!
//! `Catalog::expired_orphans` has returned the blob in this same turn, which it does only if all of these are true:
//!
//! 1. The blob was set aside at least the trash's retention ago.
//! 2. A full backup that was asked for after that has been made.
//! 3. A second look has found that the blob still has no record, and that its writer id is not live.
//! 4. After that look, the backup drives have vouched that the metadata is not an old copy.

use std::time::Duration;

use anyhow::Result;
use millrace_core::ids::BlobId;
use millrace_metadata::catalog::orphans::Location;
use tokio::time::Instant;

use super::{Backlog, Maintenance};

/// The longest rest between passes over the drive's orphans.
const PASS_INTERVAL: Duration = Duration::from_secs(60);

/// Where a pass over the drive's orphans has come to, or when the next begins.
#[derive(Default)]
pub(super) struct Expiry {
    after: Option<BlobId>,
    resting_until: Option<Instant>,
    /// Whether the list is known to be empty. Only this drive's own tasks add to it.
    pub is_list_empty: bool,
}

impl Maintenance {
    /// Looks at one page of the drive's orphans, and deletes those whose grace period is over.
    pub(super) async fn delete_expired_orphans(&self, state: &mut Expiry) -> Result<Backlog> {
        if state.is_list_empty || state.resting_until.is_some_and(|until| until > Instant::now()) {
            return Ok(Backlog::Empty);
        }

        let location = Location::Drive(self.target);
        let grace = self.timing.trash_retention;
        let expired = self.catalog.expired_orphans(self.pool, location, grace, state.after).await?;
        self.drive.remove(&expired.blobs).await?;
        self.catalog.forget_orphans(location, &expired.blobs).await?;

        let has_ended = expired.last.is_none();
        state.is_list_empty = expired.is_empty && state.after.is_none();
        state.after = expired.last;
        state.resting_until = has_ended.then(|| Instant::now() + PASS_INTERVAL.min(grace));
        Ok(Backlog::more_if(!has_ended))
    }
}
