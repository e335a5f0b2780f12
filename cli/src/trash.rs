//! The commands that bring deleted volumes back, purge them, and give a Dataset its earlier data.

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use millrace_admin::status::{DATASET_PREFIX, VolumeStatus};
use millrace_client::pool::{DEFAULT_IO_TIMEOUT, PoolClient};
use millrace_core::ids::VolumeId;
use millrace_csi::{DRIVER_NAME, handle::Handle};
use millrace_protocol::{
    error::Error,
    volume::{Volume, VolumeInfo},
};
use serde_json::json;

use crate::{
    kubectl::{Kubectl, full_name},
    local::volume_name,
    output::print,
    place::Place,
    volume::{chosen_cluster, dataset_volume, find},
};

/// A claim must ask for a size, and a volume need not have one.
const SMALLEST_CLAIM_BYTES: u64 = 1 << 30;

#[derive(Args)]
pub struct Entry {
    /// As `millrace volumes` lists it, or the claim or Dataset that had it as NAMESPACE/NAME
    name: String,
    /// Its ID in that list, if the trash has several of this name
    #[arg(long, value_name = "ID")]
    id: Option<u64>,
    #[command(flatten)]
    place: Place,
}

#[derive(Args)]
pub struct Undelete {
    #[command(flatten)]
    entry: Entry,
    /// A new name for it, if its own has been taken
    #[arg(long = "as", value_name = "NAME", value_parser = volume_name, help_heading = None)]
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

/// What to add to a message about a missing volume, if the trash has one of that name.
pub async fn hint(pool: &PoolClient, name: &str) -> Result<Option<String>> {
    let trash = pool.metadata.trash().await?;
    let is_there = trash.iter().any(|VolumeInfo { volume, .. }| volume.spec.name == name);
    Ok(is_there
        .then(|| "one of that name is in the trash, and `millrace volume undelete` brings it back".into()))
}

/// What to add to the failure of a local Dataset, if the revision that it pins went to the trash with a namesake.
pub async fn revision_hint(pool: &PoolClient, volume: VolumeId, pin: Option<&str>) -> Result<Option<String>> {
    let VolumeInfo { volume: Volume { spec, dataset, .. }, .. } = pool.metadata.volume(volume).await?;
    if pin.is_none() || dataset.revision(pin).is_some() {
        return Ok(None);
    }
    let trash = pool.metadata.trash().await?;
    let found = trash.iter().rfind(|VolumeInfo { volume: old, .. }| {
        old.spec.name == spec.name && old.dataset.revision(pin).is_some()
    });
    let name = spec.name.strip_prefix(DATASET_PREFIX).unwrap_or(&spec.name);
    Ok(found.map(|VolumeInfo { volume: old, .. }| {
        format!(
            "its pinned revision is in the trash: run `millrace dataset remove {name}`, and then `millrace volume undelete {name} --id {}`",
            old.id
        )
    }))
}

/// A volume in the trash.
struct Trashed {
    id: u64,
    is_dataset: bool,
    status: VolumeStatus,
}

impl Entry {
    fn choose(&self, listed: Vec<VolumeStatus>) -> Result<Trashed> {
        let name = &self.name;
        let mut found = Vec::new();
        for status in listed {
            let dataset = status.name.strip_prefix(DATASET_PREFIX);
            let in_default = dataset.and_then(|dataset| dataset.strip_prefix("default/"));
            let names = [Some(&*status.name), status.claim.as_deref(), dataset, in_default];
            if let Some(trash) = &status.trash
                && names.contains(&Some(name))
            {
                found.push(Trashed { id: trash.id, is_dataset: trash.is_dataset, status });
            }
        }
        let ids: Vec<String> = found.iter().map(|trashed| trashed.id.to_string()).collect();
        if let Some(id) = self.id.filter(|_| !ids.is_empty()) {
            let chosen = found.into_iter().find(|trashed| trashed.id == id);
            return chosen.with_context(|| {
                format!("the trash has no {name} with ID {id}, only with {}", ids.join(", "))
            });
        }
        ensure!(
            ids.len() < 2,
            "the trash has several called {name}: choose with --id, of {} (the last is the newest)",
            ids.join(", ")
        );
        found.pop().with_context(|| format!("{name} is not in the trash: `millrace volumes` lists what is"))
    }

    async fn in_pool(&self, pool: &PoolClient) -> Result<Trashed> {
        let trash = pool.metadata.trash().await?;
        self.choose(trash.into_iter().map(VolumeStatus::new).collect())
    }

    async fn in_cluster(&self, kubectl: &Kubectl) -> Result<Trashed> {
        self.choose(kubectl.ask_any(&kubectl.storage_pods().await?, &["volumes"]).await?)
    }

    pub async fn purge(self) -> Result<()> {
        if let Some(kubectl) = chosen_cluster(&self.place)? {
            let Trashed { id, status, .. } = self.in_cluster(kubectl).await?;
            return kubectl.forward(&["volume", "purge", &format!("--id={id}"), "--", &status.name]).await;
        }
        let pool = self.place.connect(DEFAULT_IO_TIMEOUT).await?;
        let Trashed { id, status, .. } = self.in_pool(&pool).await?;
        pool.metadata.purge_volume(VolumeId(id)).await?;
        print(&format!("{} is deleted for good\n", status.name))
    }
}

impl Undelete {
    pub async fn run(self) -> Result<()> {
        if let Some(kubectl) = chosen_cluster(&self.entry.place)? {
            return self.in_cluster(kubectl).await;
        }
        let pool = self.entry.place.connect(DEFAULT_IO_TIMEOUT).await?;
        let Trashed { id, is_dataset, status } = self.entry.in_pool(&pool).await?;
        let name = match self.new_name {
            Some(new) if is_dataset && self.entry.place.state.is_some() => {
                format!("{DATASET_PREFIX}default/{new}")
            }
            Some(new) => new,
            None => status.name,
        };
        match pool.metadata.undelete_volume(VolumeId(id), name.clone()).await {
            Err(Error::Conflict(reason)) => bail!("{reason}: give --as NAME, with a name that is free"),
            other => other?,
        }
        print(&format!("{name} is back\n"))
    }

    async fn in_cluster(&self, kubectl: &Kubectl) -> Result<()> {
        let Trashed { id, is_dataset, status } = self.entry.in_cluster(kubectl).await?;
        let name = self.new_name.as_ref().unwrap_or(&status.name);
        let is_claimable = !is_dataset && status.snapshot_of.is_none();
        ensure!(
            is_claimable || self.claim.is_none(),
            "a Dataset or a snapshot cannot be claimed: leave --claim out"
        );
        let claim = self.claim.as_ref().or(status.claim.as_ref()).filter(|_| is_claimable);
        if let Some(claim) = claim {
            let claims = kubectl.list(&["persistentvolumeclaims", "--all-namespaces"]).await?;
            ensure!(
                claims.iter().all(|other| full_name(other) != *claim),
                "the claim {claim} exists: give another with --claim NAMESPACE/NAME"
            );
            let namespace = claim.split('/').next().unwrap_or_default();
            kubectl
                .get(&["namespaces", namespace])
                .await
                .context("make the claim's namespace, or give --claim NAMESPACE/NAME")?;
        }
        ensure!(
            claim.is_some() || !is_claimable || !name.starts_with("pvc-"),
            "its claim is not known: give --claim NAMESPACE/NAME"
        );
        let mut arguments = vec!["volume".to_owned(), "undelete".into(), format!("--id={id}")];
        arguments.extend(self.new_name.iter().map(|new| format!("--as={new}")));
        arguments.extend(["--".into(), status.name.clone()]);
        kubectl.forward(&Vec::from_iter(arguments.iter().map(String::as_str))).await?;
        if is_dataset {
            return print(&format!(
                "apply its Dataset again; if that does not adopt it, run `kubectl millrace dataset adopt {name} NAMESPACE/NAME`\n"
            ));
        }
        let Some((namespace, claim)) = claim.and_then(|claim| claim.split_once('/')) else { return Ok(()) };
        let cluster = kubectl.storage_pods().await?.remove(0).cluster;
        let handle = Handle { cluster: cluster.clone(), name: name.clone() };
        let size = json!({"storage": status.quota_bytes.unwrap_or(status.used_bytes.max(SMALLEST_CLAIM_BYTES)).to_string()});
        let persistent_name = format!("undeleted-{cluster}-{id}");
        let volume = json!({
            "apiVersion": "v1", "kind": "PersistentVolume",
            "metadata": {"name": persistent_name, "annotations": {"pv.kubernetes.io/provisioned-by": DRIVER_NAME}},
            "spec": {
                "accessModes": ["ReadWriteMany"], "capacity": size, "storageClassName": cluster,
                "persistentVolumeReclaimPolicy": "Delete", "claimRef": {"namespace": namespace, "name": claim},
                "csi": {"driver": DRIVER_NAME, "volumeHandle": handle.to_string()},
            },
        });
        let claim = json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"namespace": namespace, "name": claim},
            "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": size}, "storageClassName": cluster, "volumeName": persistent_name},
        });
        let created =
            kubectl.create(&json!({"apiVersion": "v1", "kind": "List", "items": [volume, claim]})).await;
        created.with_context(|| format!("the volume is back, but has no claim: write a PersistentVolume with the volumeHandle {handle}"))
    }
}

#[derive(Args)]
pub struct Adopt {
    /// The Dataset with no object, as `millrace datasets` lists it
    volume: String,
    /// The Dataset that is to have it, which must not have imported anything
    #[arg(value_name = "NAMESPACE/NAME")]
    dataset: String,
    #[command(flatten)]
    place: Place,
}

impl Adopt {
    pub async fn run(self) -> Result<()> {
        let Self { volume, dataset, place } = self;
        ensure!(place.state.is_none(), "a local pool's Datasets go by their names, and need no adopting");
        if let Some(kubectl) = chosen_cluster(&place)? {
            let objects = kubectl.list(&["datasets.storage.millrace.dev", "--all-namespaces"]).await?;
            if let Some(owner) = objects.iter().find(|object| dataset_volume(object) == volume) {
                bail!("{volume} belongs to the Dataset {}", full_name(owner));
            }
            let heir = objects.iter().find(|object| full_name(object) == dataset);
            let heir = heir.with_context(|| {
                format!("there is no Dataset {dataset}: apply it first, and name it as NAMESPACE/NAME")
            })?;
            ensure!(
                heir["spec"]["source"]["dataset"].is_null(),
                "{dataset} reads another Dataset, and has no data of its own"
            );
            return kubectl.forward(&["dataset", "adopt", "--", &volume, &dataset_volume(heir)]).await;
        }
        // The plugin gives a storage pod the name of the Dataset's volume.
        ensure!(
            dataset.starts_with("dataset-"),
            "a pod cannot look Datasets up: use `kubectl millrace dataset adopt`"
        );
        let pool = place.connect(DEFAULT_IO_TIMEOUT).await?;
        let orphan = find(&pool, &volume).await?;
        pool.metadata.adopt_dataset(orphan.id, dataset).await?;
        print(&format!("{volume} is adopted, with {} revisions\n", orphan.dataset.revisions.len()))
    }
}
