//! `millrace volume undelete`: brings a volume, a snapshot or a Dataset back from the trash.

use anyhow::Result;
use clap::Args;
use millrace_admin::trash;
use millrace_client::pool::DEFAULT_IO_TIMEOUT;
use millrace_local::datasets;

use super::entry::Entry;
use crate::{options::values, output::print};

#[derive(Args)]
pub struct Undelete {
    #[command(flatten)]
    entry: Entry,
    /// A new name for it, if its own has been taken
    #[arg(long = "as", value_name = "NAME", value_parser = values::volume_name, help_heading = None)]
    new_name: Option<String>,
    /// In Kubernetes: the claim to make [default: the one that had it]
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = object_name, conflicts_with = "state")]
    claim: Option<String>,
}

fn object_name(text: &str) -> Result<String, &'static str> {
    let is_name = |part: &str| {
        (1..=253).contains(&part.len())
            && !part.starts_with('-')
            && part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
    };
    let is_valid = text.split_once('/').is_some_and(|(namespace, name)| is_name(namespace) && is_name(name));
    if is_valid { Ok(text.into()) } else { Err("write it as NAMESPACE/NAME, in lower case") }
}

impl Undelete {
    pub async fn run(self) -> Result<()> {
        let selector = self.entry.selector();
        let location = &self.entry.location;
        if let Some(cluster) = location.cluster_to_change().await? {
            let undelete = millrace_plugin::Undelete {
                selector,
                new_name: self.new_name.as_deref(),
                claim: self.claim.as_deref(),
            };
            return undelete.run(&cluster, print).await;
        }

        let pool = location.connect(DEFAULT_IO_TIMEOUT).await?;
        let found = selector.find(&pool.metadata).await?;
        let name = match self.new_name {
            Some(new) if found.is_dataset && location.is_local() => datasets::volume_name(&new),
            Some(new) => new,
            None => found.status.name,
        };
        trash::undelete(&pool.metadata, found.id, &name).await?;
        print(&format!("{name} is back\n"))
    }
}
