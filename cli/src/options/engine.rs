//! Choosing a cluster's metadata engine.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use clap::Args;
use millrace_engine::{
    Engine,
    etcd::Etcd,
    postgres::{Postgres, Settings},
};
use millrace_metadata::catalog::Catalog;
use millrace_transport::keys::Keys;

/// The flags that name the engine. In a storage pod, the environment gives them.
#[derive(Args)]
pub struct EngineChoice {
    /// An etcd member
    #[arg(long, env = "MILLRACE_ETCD", value_name = "URL", value_delimiter = ',')]
    etcd: Vec<String>,
    /// In place of etcd: a folder with a PostgreSQL server's `uri`, and perhaps `ca.crt`
    #[arg(long, env = "MILLRACE_POSTGRES", value_name = "DIR", conflicts_with = "etcd")]
    postgres: Option<PathBuf>,
    /// The pool's schema in that database
    #[arg(long, env = "MILLRACE_POSTGRES_SCHEMA", value_name = "NAME", default_value = "millrace")]
    postgres_schema: String,
    /// Go on after a failover to an asynchronous standby, as long as no loss is seen
    #[arg(long, env = "MILLRACE_POSTGRES_ACCEPT_ASYNCHRONOUS_FAILOVER")]
    postgres_accept_asynchronous_failover: bool,
}

impl EngineChoice {
    fn postgres(&self) -> Result<Option<Arc<Postgres>>> {
        let settings = self.postgres.clone().map(|folder| Settings {
            folder,
            schema: self.postgres_schema.clone(),
            accepts_asynchronous_failover: self.postgres_accept_asynchronous_failover,
        });
        Ok(settings.map(Postgres::new).transpose()?.map(Arc::new))
    }

    pub async fn connect(&self, keys: &Keys) -> Result<Arc<dyn Engine>> {
        Ok(match self.postgres()? {
            Some(postgres) => postgres,
            None => Arc::new(Etcd::connect(&self.etcd, keys).await?),
        })
    }

    /// Destroys the metadata if it is that pool's. etcd's members erase their own.
    pub async fn erase(&self, pool: uuid::Uuid) -> Result<()> {
        let Some(postgres) = self.postgres()? else { return Ok(()) };
        let catalog = Catalog::new(postgres.clone());
        let stored = match catalog.find_map().await? {
            Some(map) => Some(map.pool.uuid),
            None => catalog.halted().await?.map(|halt| halt.pool),
        };
        if stored == Some(pool) {
            postgres.erase().await?;
        }
        Ok(())
    }
}
