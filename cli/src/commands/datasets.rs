//! `millrace datasets`: lists a pool's Datasets.

use anyhow::{Context, Result};
use clap::Args;
use millrace_admin::status::DatasetStatus;

use crate::{
    options::{listing::NamespacedListing, location::Location},
    output::{bytes, table},
};

const HEADER: [&str; 9] =
    ["DATASET", "SIZE", "FILES", "REVISION", "KEPT", "STORED", "WARM-NODES", "LAST-OBJECT", "FAILURE"];

#[derive(Args)]
pub struct Datasets {
    #[command(flatten)]
    options: NamespacedListing,
}

fn row(dataset: &DatasetStatus, location: &Location) -> [String; HEADER.len()] {
    [
        dataset.name.clone(),
        bytes(Some(dataset.bytes)),
        dataset.files.to_string(),
        format!("{:.12}", dataset.revision.as_deref().unwrap_or("none")),
        dataset.revisions.len().to_string(),
        bytes(Some(dataset.stored_bytes)),
        if location.is_local() { String::new() } else { dataset.warm_nodes.len().to_string() },
        dataset.last_object.clone().unwrap_or_default(),
        dataset.failure.clone().unwrap_or_default(),
    ]
}

impl Datasets {
    pub async fn run(self) -> Result<()> {
        let NamespacedListing { namespace, listing } = self.options;
        let datasets =
            listing.inventory(namespace.as_deref()).await.context("cannot list the Datasets")?.datasets;
        let rows = datasets.iter().map(|dataset| row(dataset, &listing.location));
        listing.output.show(&datasets, || table(HEADER, rows))
    }
}
