//! Choosing a cluster's metadata engine.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use clap::Args;
use millrace_engine::{
    Engine,
    etcd::Etcd,
    movable::{self, Movable},
    postgres::{Postgres, Settings},
};
use millrace_metadata::catalog::Catalog;
use millrace_protocol::error::Error;
use millrace_transport::keys::Keys;

const RETRY_DELAY: Duration = Duration::from_secs(2);

/// The flags that name the engine. In a storage pod, the environment gives them.
#[derive(Args)]
pub struct EngineChoice {
    /// An etcd member
    #[arg(long, env = "MILLRACE_ETCD", value_name = "URL", value_delimiter = ',')]
    etcd: Vec<String>,
    /// A folder with a PostgreSQL server's `uri`, and perhaps `ca.crt`. With --etcd too, the metadata moves there
    #[arg(long, env = "MILLRACE_POSTGRES", value_name = "DIR")]
    postgres: Option<PathBuf>,
    /// The pool's schema in that database
    #[arg(long, env = "MILLRACE_POSTGRES_SCHEMA", value_name = "NAME", default_value = "millrace")]
    postgres_schema: String,
    /// Go on after a failover to an asynchronous standby, as long as no loss is seen
    #[arg(long, env = "MILLRACE_POSTGRES_ACCEPT_ASYNCHRONOUS_FAILOVER")]
    postgres_accept_asynchronous_failover: bool,
}

impl EngineChoice {
    fn settings(&self) -> Option<Settings> {
        self.postgres.clone().map(|folder| Settings {
            folder,
            schema: self.postgres_schema.clone(),
            accepts_asynchronous_failover: self.postgres_accept_asynchronous_failover,
        })
    }

    fn postgres(&self) -> Result<Option<Arc<Postgres>>> {
        Ok(self.settings().map(Postgres::new).transpose()?.map(Arc::new))
    }

    pub async fn connect(&self, keys: &Keys) -> Result<Arc<dyn Engine>> {
        if self.etcd.is_empty()
            && let Some(postgres) = self.postgres()?
        {
            while let Err(error) = movable::check_arrived(&*postgres).await {
                tracing::warn!(%error, "waiting for PostgreSQL");
                tokio::time::sleep(RETRY_DELAY).await;
            }
            return Ok(postgres);
        }
        // A mistake in the destination's settings must not stop a pool that runs on etcd.
        let destination = self.settings().map(|settings| Arc::new(Postgres::unchecked(settings)) as _);
        Ok(Arc::new(Movable::new(Arc::new(Etcd::connect(&self.etcd, keys).await?), destination)))
    }

    /// Destroys the metadata if it is that pool's. etcd's members erase their own.
    pub async fn erase(&self, pool: uuid::Uuid) -> Result<()> {
        let Some(postgres) = self.postgres()? else { return Ok(()) };
        let catalog = Catalog::new(postgres.clone());
        let stored = match catalog.find_map().await? {
            Some(map) => Some(map.pool.uuid),
            None => catalog.halted().await?.map(|halt| halt.pool),
        };
        // A move that is under way may not have copied the pool's map yet.
        let is_partial = !self.etcd.is_empty()
            && matches!(movable::check_arrived(&*postgres).await, Err(Error::Conflict(_)));
        if stored == Some(pool) || (stored.is_none() && is_partial) {
            postgres.erase().await?;
        }
        Ok(())
    }
}
