//! Making a full backup of the metadata on demand.

use std::{sync::Arc, time::Duration};

use millrace_protocol::{error::Error as MetadataError, view::PoolView};
use tokio::time::Instant;

use crate::connection::MetadataClient;

const TIMEOUT: Duration = Duration::from_mins(10);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum Error<ViewError> {
    #[error(transparent)]
    Request(MetadataError),
    #[error(transparent)]
    View(ViewError),
    #[error("the backup has not finished in ten minutes: see the storage daemons' logs")]
    TimedOut,
}

/// Asks for a full backup, waits for it, and returns the view that first shows it. `refresh` fetches a current view.
pub async fn back_up<ViewError>(
    metadata: &MetadataClient,
    refresh: impl AsyncFn() -> Result<Arc<PoolView>, ViewError>,
) -> Result<Arc<PoolView>, Error<ViewError>> {
    let began = Instant::now();
    let serial = metadata.request_backup().await.map_err(Error::Request)?;
    loop {
        let view = refresh().await.map_err(Error::View)?;
        if view.backup().is_some_and(|stamp| stamp.serial >= serial) {
            return Ok(view);
        }
        if began.elapsed() >= TIMEOUT {
            return Err(Error::TimedOut);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
