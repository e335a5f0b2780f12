//! `millrace volume split`: chooses how many metadata servers share a volume.

use anyhow::Result;
use clap::{Args, value_parser};
use millrace_admin::volumes;
use millrace_client::pool::DEFAULT_IO_TIMEOUT;
use millrace_protocol::division::MAX_PARTS;

use crate::{options::location::Location, output::print};

#[derive(Args)]
pub struct Split {
    /// As `millrace volumes` names it, or a claim as NAMESPACE/NAME
    name: String,
    /// How many parts it keeps; 1 merges it, and lets it split by itself again
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u8).range(1..=i64::from(MAX_PARTS)))]
    parts: u8,
    #[command(flatten)]
    location: Location,
}

impl Split {
    pub async fn run(self) -> Result<()> {
        let Self { name, parts, location } = self;
        if let Some(cluster) = location.cluster_to_change().await? {
            let volume = cluster.volume_behind(&name).await?;
            return cluster.forward("volume", &["split", &format!("--parts={parts}"), "--", &volume]).await;
        }

        let pool = location.connect(DEFAULT_IO_TIMEOUT).await?;
        let volume = volumes::find(&pool.metadata, &name).await?;
        pool.metadata.divide_volume(volume.id, parts, Vec::new()).await?;
        print(&format!("{name} has {parts} {}\n", if parts == 1 { "part" } else { "parts" }))
    }
}
