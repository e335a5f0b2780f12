//! A Dataset's record in its pool.

use millrace_admin::connection::MetadataClient;
use millrace_protocol::{dataset::DatasetUpdate, error::Error, volume::Volume};

/// The volume that has a Dataset's files, as the pool last described it.
pub struct Record<'a> {
    pub metadata: &'a MetadataClient,
    pub volume: Volume,
}

impl Record<'_> {
    /// Changes the record in the pool, and reads the outcome back.
    pub async fn update(&mut self, update: DatasetUpdate) -> Result<(), Error> {
        self.metadata.update_dataset(self.volume.id, update).await?;
        self.volume = self.metadata.volume(self.volume.id).await?.volume;
        Ok(())
    }
}
