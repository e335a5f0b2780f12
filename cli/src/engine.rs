//! Choosing a cluster's metadata engine.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use clap::Args;
use millrace_meta::{
    catalog::Catalog,
    engine::{
        Engine,
        etcd::Etcd,
        postgres::{Postgres, Settings},
    },
};
use millrace_transport::keys::Keys;

/// In a storage pod, the environment gives these.
#[derive(Args)]
pub struct Choice {
    /// An etcd member
    #[arg(long, env = "MILLRACE_ETCD", value_name = "URL", value_delimiter = ',')]
    etcd: Vec<String>,
    /// In place of etcd: a folder with a PostgreSQL server's `uri`, and perhaps `ca.crt`
    #[arg(long, env = "MILLRACE_POSTGRES", value_name = "DIR", conflicts_with = "etcd")]
    postgres: Option<PathBuf>,
    /// The pool's schema in that database
    #[arg(long, env = "MILLRACE_POSTGRES_SCHEMA", value_name = "NAME", default_value = "millrace")]
    postgres_schema: String,
}

impl Choice {
    fn postgres(&self) -> Result<Option<Arc<Postgres>>> {
        let settings =
            self.postgres.clone().map(|folder| Settings { folder, schema: self.postgres_schema.clone() });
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
        if let Some(postgres) = self.postgres()?
            && (Catalog { engine: postgres.clone() })
                .find_map()
                .await?
                .is_some_and(|map| map.pool.uuid == pool)
        {
            postgres.erase().await?;
        }
        Ok(())
    }
}
