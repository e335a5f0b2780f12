//! `millrace volumes`: lists a pool's volumes, and its trash.

use anyhow::{Context, Result};
use clap::Args;
use millrace_admin::status::VolumeStatus;
use millrace_core::clock::date;
use millrace_protocol::volume::Durability;

use crate::{
    options::listing::NamespacedListing,
    output::{bytes, table},
};

const HEADER: [&str; 14] = [
    "VOLUME",
    "CLAIM",
    "LAYOUT",
    "USED",
    "SIZE",
    "INODES",
    "MAX-BANDWIDTH",
    "MAX-IOPS",
    "DURABILITY",
    "SNAPSHOT-OF",
    "TAKEN",
    "LOCKED-UNTIL",
    "IN-TRASH-UNTIL",
    "ID",
];

#[derive(Args)]
pub struct Volumes {
    #[command(flatten)]
    options: NamespacedListing,
}

fn row(volume: &VolumeStatus) -> [String; HEADER.len()] {
    [
        volume.name.clone(),
        volume.claim.clone().unwrap_or_default(),
        volume.protection.clone(),
        bytes(Some(volume.used_bytes)),
        bytes(volume.quota_bytes),
        volume.inodes.to_string(),
        bytes(volume.max_bandwidth),
        volume.max_iops.map(|most| most.to_string()).unwrap_or_default(),
        if volume.durability == Durability::Strict { String::new() } else { volume.durability.to_string() },
        volume.snapshot_of.clone().unwrap_or_default(),
        volume.taken.map(date).unwrap_or_default(),
        volume.locked_until.map(date).unwrap_or_default(),
        volume.trash.as_ref().map(|trash| date(trash.kept_until)).unwrap_or_default(),
        volume.trash.as_ref().map(|trash| trash.id.to_string()).unwrap_or_default(),
    ]
}

impl Volumes {
    pub async fn run(self) -> Result<()> {
        let NamespacedListing { namespace, listing } = self.options;
        let status = listing.inventory(namespace.as_deref()).await.context("cannot list the volumes")?;
        let volumes: Vec<_> = status.volumes.into_iter().chain(status.trash).collect();
        listing.output.show(&volumes, || table(HEADER, volumes.iter().map(row)))
    }
}
