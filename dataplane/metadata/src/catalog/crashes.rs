//! Notices of the writers that have lately crashed, by which each drive looks at just the blobs that they sent it.
//!
//! A notice is written in the batch that ends the writer id. It is only a hint: a drive that misses one finds the same
//! orphans in its next sweep.

use millrace_core::ids::{VolumeId, WriterId};
use millrace_engine::{Batch, MAX_BATCH_WRITES};
use millrace_protocol::error::Result;
use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::keys;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Crash {
    pub volume: VolumeId,
    pub writer: WriterId,
}

impl Catalog {
    pub fn known_crashes(&self) -> Result<Vec<Crash>> {
        self.known(|picture| picture.records(keys::CRASHES))
    }

    pub async fn forget_crashes(&self, crashes: &[Crash]) -> Result<()> {
        for crashes in crashes.chunks(MAX_BATCH_WRITES) {
            let writes =
                crashes.iter().map(|crash| (keys::crash(crash.volume, crash.writer), None)).collect();
            self.apply(Batch { writes, ..Batch::default() }).await?;
        }
        Ok(())
    }
}
