//! Waiting, as a daemon starts, for the metadata to become available.

use std::time::Duration;

use anyhow::Result;

/// Repeats a step for as long as it fails for want of metadata.
pub async fn persist<T>(what: &str, mut step: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    use millrace_protocol::error::Error::{Halted, Unavailable};

    use crate::error::Error as ClientError;
    loop {
        let error = match step().await {
            Ok(done) => return Ok(done),
            Err(error) => error,
        };
        if !matches!(error.downcast_ref(), Some(Unavailable(_) | Halted(_)))
            && !matches!(error.downcast_ref(), Some(ClientError::Metadata(Unavailable(_) | Halted(_))))
        {
            return Err(error.context(format!("cannot {what}")));
        }
        tracing::warn!(%error, "waiting to {what}");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
