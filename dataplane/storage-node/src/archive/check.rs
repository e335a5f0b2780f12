//! Each storage node's check that it can use the archive. Every node makes it, since each reads the archive for clients.

use std::{sync::Arc, time::Duration};

use millrace_metadata::{archive::Archive, catalog::Catalog, membership::Membership};
use tokio::time::sleep;

const CHECK_INTERVAL: Duration = Duration::from_secs(30);

/// Keeps the node's report up to date with any trouble in reaching the archive, or else with the last scrub's damage.
pub(crate) async fn keep_checking(archive: Archive, catalog: Catalog, membership: Arc<Membership>) {
    loop {
        if let Ok(scrubbed) = catalog.archive_scrub().await {
            let trouble = match archive.check(&catalog).await {
                Ok(_) => scrubbed.damage,
                Err(error) => Some(format!("{:.500}", error.to_string())),
            };
            if let Some(trouble) = &trouble {
                tracing::warn!("cannot use the archive: {trouble}");
            }
            membership.set_archive(trouble.map_or(Ok(()), Err));
        }
        sleep(CHECK_INTERVAL).await;
    }
}
