//! A storage node's wait for metadata that it may serve.
//!
//! Meanwhile the node takes part in any restore, and answers every request with the cause and the way out. It opens no
//! drive for writing, and deletes nothing.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use millrace_client::persist::persist;
use millrace_core::ids::PoolId;
use millrace_metadata::{
    catalog::{Catalog, trust::Halt},
    server::Standby,
};
use millrace_transport::Service;
use tokio::time::sleep;

use crate::{
    config::{Config, Hardware},
    restore,
    restore::Inventory,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A listener gives up its port a moment after it is dropped.
const PORT_RELEASE_DELAY: Duration = Duration::from_millis(100);

enum Outlook {
    Serve(PoolId),
    /// The node must wait, for this reason.
    Wait(String),
}

/// Decides whether the node may serve. If it may, the pool has been created or upgraded as needed.
async fn look(catalog: &Catalog, hardware: &Hardware, config: &Config) -> Result<Outlook> {
    // A restore is looked for first, since it ends by replacing its own key with the pool's.
    if let Some(restore) = catalog.restore().await? {
        return Ok(Outlook::Wait(format!(
            "a restore is under way; if `millrace restore --pool {}` has ended, run it again",
            restore.pool
        )));
    }
    if let Some(Halt { pool, cause }) = catalog.halted().await? {
        return Ok(Outlook::Wait(format!(
            "{cause}. Nothing has been deleted. Put the current metadata back, or run `millrace restore \
             --pool {pool}`"
        )));
    }

    // Opening empty metadata would make a new pool, which would enrol any blank drives.
    if let Some(pool) = &config.known_pool
        && catalog.head().await?.is_none()
    {
        return Ok(Outlook::Wait(format!(
            "the metadata is empty, and the drives are untouched. Run `millrace restore --pool {pool}`"
        )));
    }
    let Some(pool) = catalog.open_pool().await? else {
        return Ok(Outlook::Wait("the metadata is changing".into()));
    };

    let has_drive = async || {
        restore::find_drives(catalog, hardware, config, pool.uuid).await.is_ok_and(|found| !found.is_empty())
    };
    if !catalog.admits(config.keys.cluster_key.fingerprints(), has_drive).await? {
        return Ok(Outlook::Wait(format!(
            "this metadata belongs to the pool {}, which runs with other keys, and this node has none of \
             its drives. If that is another cluster's pool, give this cluster a database or a name of its \
             own",
            pool.uuid
        )));
    }

    catalog.upgrade().await?;
    Ok(Outlook::Serve(pool))
}

/// Waits until this node may serve, and returns the pool.
pub(crate) async fn await_pool(catalog: &Catalog, hardware: &Hardware, config: &Config) -> Result<PoolId> {
    let standby = Arc::new(Standby::default());
    let mut listener = None;
    let mut inventory: Option<Inventory> = None;
    loop {
        let reason = match persist("open the pool", async || look(catalog, hardware, config).await).await? {
            Outlook::Wait(reason) => reason,
            Outlook::Serve(pool) => {
                if listener.take().is_some() {
                    sleep(PORT_RELEASE_DELAY).await;
                }
                return Ok(pool);
            }
        };

        let earlier_reason = std::mem::replace(&mut *standby.reason.lock(), reason.clone());
        if reason != earlier_reason {
            tracing::warn!("not serving: {reason}");
        }
        if listener.is_none() {
            let service = Service::new(config.keys.cluster_key.clone(), standby.clone());
            let listening = hardware.tls.listen(config.metadata_address, service).await;
            listener =
                Some(listening.with_context(|| format!("cannot listen on {}", config.metadata_address))?);
        }

        persist("restore metadata", async || {
            restore::take_part(catalog, hardware, config, &mut inventory).await
        })
        .await?;
        sleep(POLL_INTERVAL).await;
    }
}
