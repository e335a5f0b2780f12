//! `millrace guard`: the process of a guard pod, which only has to exist.

use anyhow::Result;
use tokio_util::sync::CancellationToken;

pub async fn run(stop: CancellationToken) -> Result<()> {
    stop.cancelled().await;
    Ok(())
}
