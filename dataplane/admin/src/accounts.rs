//! What each team stores in a pool.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use millrace_core::ids::VolumeId;
use millrace_protocol::{
    dataset::cache_report::{CacheReport, StagedCopy},
    error::{Error, Result},
    volume::Volume,
};
use serde::{Deserialize, Serialize};

use crate::connection::MetadataClient;

/// One team's part of a pool. What is in the trash is not in it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holdings {
    pub volumes: Vec<Volume>,
    pub datasets: Vec<Volume>,
    pub snapshots: Vec<VolumeId>,
}

/// The bytes that a team has besides those of its claims.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Account {
    /// With their kept revisions, and the room that imports under way have been given.
    pub dataset_bytes: u64,
    pub snapshot_bytes: u64,
}

impl Account {
    pub fn total_bytes(self) -> u64 {
        self.dataset_bytes.saturating_add(self.snapshot_bytes)
    }
}

/// Sorts the records of a pool's volumes by team. A snapshot that has no object of its own is its source's team's.
pub fn by_team(records: &[Volume]) -> BTreeMap<String, Holdings> {
    let teams = BTreeMap::from_iter(records.iter().filter_map(|volume| Some((volume.id, volume.team()?))));
    let mut holdings: BTreeMap<String, Holdings> = BTreeMap::new();
    for volume in records.iter().filter(|volume| volume.exists()) {
        let source = volume.origin.as_ref().filter(|origin| origin.is_snapshot).map(|origin| origin.source);
        let Some(team) = volume.team().or_else(|| teams.get(&source?).copied()) else { continue };
        let own = holdings.entry(team.into()).or_default();
        match source {
            Some(_) => own.snapshots.push(volume.id),
            None if volume.spec.is_dataset => own.datasets.push(volume.clone()),
            None => own.volumes.push(volume.clone()),
        }
    }
    holdings
}

async fn dataset_bytes(metadata: &MetadataClient, dataset: VolumeId) -> Result<u64> {
    let found = match metadata.volume(dataset).await {
        Err(Error::NoSuchVolume) => return Ok(0),
        found => found?,
    };
    let promised = found.usage.quota_bytes.filter(|_| found.volume.dataset.requested.is_some());
    Ok(found.usage.stored_bytes.max(promised.unwrap_or(0)))
}

impl Holdings {
    pub async fn measure(&self, metadata: &MetadataClient) -> Result<Account> {
        let mut account = Account::default();
        for some in self.datasets.chunks(16) {
            let sizes = try_join_all(some.iter().map(|dataset| dataset_bytes(metadata, dataset.id))).await?;
            account.dataset_bytes = sizes.into_iter().fold(account.dataset_bytes, u64::saturating_add);
        }
        if !self.snapshots.is_empty() {
            account.snapshot_bytes = metadata.measure_snapshots(self.snapshots.clone()).await?;
        }
        Ok(account)
    }
}

/// The bytes of the whole copies that nodes have staged, by the team that owns each Dataset.
pub fn staged_bytes(datasets: &[Volume], reports: &[CacheReport]) -> BTreeMap<String, u64> {
    let by_id = BTreeMap::from_iter(datasets.iter().map(|dataset| (dataset.id, dataset)));
    let mut staged = BTreeMap::new();
    for (id, digest, copy) in reports.iter().flat_map(|report| &report.trees) {
        if *copy == StagedCopy::Whole
            && let Some(dataset) = by_id.get(id)
            && let Some((team, revision)) = dataset.team().zip(dataset.dataset.revision(Some(digest)))
        {
            *staged.entry(team.into()).or_default() += revision.bytes;
        }
    }
    staged
}

/// A row of `millrace usage`. Its JSON names are an interface.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TeamUsage {
    pub namespace: String,
    /// The sizes of its claims, and what their files take.
    pub claimed_bytes: u64,
    pub used_bytes: u64,
    pub dataset_bytes: u64,
    pub snapshot_bytes: u64,
    /// Over all nodes.
    pub cache_bytes: u64,
    /// The pool itself does not know it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub io: Option<TeamIo>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TeamIo {
    pub read_bytes_per_second: f64,
    pub write_bytes_per_second: f64,
    pub requests_per_second: f64,
}

/// Every team that stores anything, in the order of their names.
pub async fn usage(metadata: &MetadataClient) -> Result<Vec<TeamUsage>> {
    let records = metadata.volume_records().await?;
    let usages =
        BTreeMap::from_iter(metadata.volumes().await?.into_iter().map(|info| (info.volume.id, info.usage)));
    let staged = staged_bytes(&records, &metadata.cache_reports().await?);
    let mut teams = Vec::new();
    for (namespace, holdings) in by_team(&records) {
        let Account { dataset_bytes, snapshot_bytes } = holdings.measure(metadata).await?;
        let own = || holdings.volumes.iter().filter_map(|volume| usages.get(&volume.id));
        teams.push(TeamUsage {
            claimed_bytes: own().filter_map(|usage| usage.quota_bytes).fold(0, u64::saturating_add),
            used_bytes: own().map(|usage| usage.stored_bytes).sum(),
            dataset_bytes,
            snapshot_bytes,
            cache_bytes: staged.get(&namespace).copied().unwrap_or(0),
            io: None,
            namespace,
        });
    }
    Ok(teams)
}
