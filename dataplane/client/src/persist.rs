//! Waiting, as a daemon starts, for the metadata to become available.

use std::time::Duration;

use anyhow::Result;
use millrace_protocol::error::Error as MetadataError;

use crate::error::Error as ClientError;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Repeats a step for as long as it fails for want of metadata. `what` follows "cannot" and "waiting to" in messages.
pub async fn persist<T>(what: &str, mut step: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    loop {
        let error = match step().await {
            Ok(done) => return Ok(done),
            Err(error) => error,
        };
        if !lacks_metadata(&error) {
            return Err(error.context(format!("cannot {what}")));
        }
        tracing::warn!(%error, "waiting to {what}");
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

fn lacks_metadata(error: &anyhow::Error) -> bool {
    use MetadataError::{Halted, Unavailable};

    matches!(error.downcast_ref(), Some(Unavailable(_) | Halted(_)))
        || matches!(error.downcast_ref(), Some(ClientError::Metadata(Unavailable(_) | Halted(_))))
}
