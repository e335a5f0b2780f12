//! The commands that act on a whole volume.

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use futures::{StreamExt, stream};
use millrace_client::{
    fs::{FileSystem, Options},
    pool::{DEFAULT_IO_TIMEOUT, PoolClient},
};
use millrace_local::{DEFAULT_VOLUME, StateDir};
use millrace_protocol::volume::{Volume, VolumeCopy, VolumeInfo, VolumeSpec};
use millrace_transport::peers::Mode;
use serde_json::Value;

use crate::{
    kubectl::{Kubectl, full_name, text},
    local::volume_name,
    output::print,
    place::Place,
};

const CONCURRENT_RECALLS: usize = 2;

#[derive(Subcommand)]
pub enum Command {
    /// Make an empty volume in a local pool
    Create {
        #[arg(value_parser = volume_name)]
        name: String,
        /// The pool's folder
        #[arg(long, value_name = "DIR")]
        state: PathBuf,
        /// Move files that go unused for this long to the pool's archive
        #[arg(long, value_name = "DURATION", value_parser = crate::interval)]
        archive_after: Option<Duration>,
    },
    /// Bring archived files back into the pool, ahead of their use
    Recall {
        /// As `millrace volumes` names it, or a claim as NAMESPACE/NAME
        name: String,
        /// A file or a folder, counted from the volume's root
        #[arg(default_value = "/")]
        path: String,
        #[command(flatten)]
        place: Place,
    },
    /// Keep a volume as it is now, read-only, without copying its data
    Snapshot(Copy),
    /// Make a new volume from a volume or a snapshot, without copying its data
    Clone(Copy),
    /// Move a volume or a snapshot to the trash, unless it is mounted; its copies are not harmed
    ///
    /// In Kubernetes, only one that no claim or PersistentVolume names.
    Remove(Remove),
    /// Bring a volume, a snapshot or a Dataset back from the trash; in Kubernetes, a volume comes back as a claim
    Undelete(crate::trash::Undelete),
    /// Delete what is in the trash at once, and for good
    Purge(crate::trash::Entry),
}

#[derive(Args)]
pub struct Remove {
    /// As `millrace volumes` names it
    name: String,
    /// How the plugin tells a storage pod, which cannot ask Kubernetes, that nothing there refers to the volume
    #[arg(long, hide = true, conflicts_with = "state")]
    unclaimed: bool,
    #[command(flatten)]
    place: Place,
}

#[derive(Args)]
pub struct Copy {
    /// As `millrace volumes` names it, or a claim as NAMESPACE/NAME
    source: String,
    /// The copy's name
    #[arg(value_parser = volume_name)]
    new: String,
    #[command(flatten)]
    place: Place,
}

fn is_from_kubernetes(name: &str) -> bool {
    name.starts_with("pvc-") || name.starts_with("snapshot-")
}

pub async fn find(pool: &PoolClient, name: &str) -> Result<Volume> {
    if let Some(VolumeInfo { volume, .. }) = pool.metadata.find_volume(name).await? {
        return Ok(volume);
    }
    let hint = crate::trash::hint(pool, name).await?;
    bail!("there is no volume {name}: {}", hint.as_deref().unwrap_or("`millrace volumes` lists them"))
}

/// The volume behind a claim's name; any other name is returned as it is.
async fn volume_behind(place: &Place, name: String) -> Result<String> {
    match place.remote().zip(name.split_once('/')) {
        Some((kubectl, (namespace, claim))) => kubectl.volume_of(namespace, claim).await,
        None => Ok(name),
    }
}

/// For commands that change a pool, which must not reach Kubernetes just because --state was left out.
pub fn chosen_cluster(place: &Place) -> Result<Option<&Kubectl>> {
    ensure!(
        place.remote().is_none() || place.names_kubernetes(),
        "say where: --state DIR, or --cluster NAME"
    );
    Ok(place.remote())
}

/// The name of a Dataset object's volume.
pub fn dataset_volume(dataset: &Value) -> String {
    format!("dataset-{}", text(&dataset["metadata"]["uid"]))
}

/// Claims are read first, so that one that gets its PersistentVolume meanwhile is seen one way or the other.
async fn ensure_unclaimed(kubectl: &Kubectl, name: &str) -> Result<()> {
    let cluster = &kubectl.storage_pods().await?[0].cluster;
    let claims = kubectl.list(&["persistentvolumeclaims", "--all-namespaces"]).await?;
    let wants = |claim: &&Value| {
        claim["spec"]["volumeName"] == name || name == format!("pvc-{}", text(&claim["metadata"]["uid"]))
    };
    if let Some(claim) = claims.iter().find(wants) {
        bail!("{name} belongs to {}: delete its claim", full_name(claim));
    }
    if name.starts_with("dataset-") {
        let datasets = kubectl.list(&["datasets.storage.millrace.dev", "--all-namespaces"]).await?;
        if let Some(dataset) = datasets.iter().find(|dataset| name == dataset_volume(dataset)) {
            bail!("{name} belongs to the Dataset {}: delete that", full_name(dataset));
        }
    }
    if let Some((holder, _)) =
        kubectl.persistent_volumes(cluster).await?.iter().find(|(_, volume)| volume == name)
    {
        bail!("the PersistentVolume {holder} names {name}: delete it first, after any claim on it");
    }
    Ok(())
}

impl Copy {
    async fn run(self, verb: &str, is_snapshot: bool) -> Result<()> {
        let Self { source, new, place } = self;
        let source = volume_behind(&place, source).await?;
        if let Some(kubectl) = chosen_cluster(&place)? {
            return kubectl.forward(&["volume", verb, "--", &source, &new]).await;
        }
        ensure!(
            place.state.is_some() || !is_from_kubernetes(&new),
            "names that begin with pvc- or snapshot- are for Kubernetes: choose another"
        );
        let pool = place.connect(DEFAULT_IO_TIMEOUT).await?;
        let original = find(&pool, &source).await?;
        // Or an earlier copy would pass for one made now.
        ensure!(
            pool.metadata.find_volume(&new).await?.is_none(),
            "the name {new} is taken: choose another, or remove that volume"
        );
        let spec = VolumeSpec { name: new.clone(), ..original.spec };
        let VolumeInfo { volume: copy, usage } = pool
            .metadata
            .copy_volume(original.id, VolumeCopy { spec, quota_bytes: None, is_snapshot })
            .await?;
        let size = millrace_core::size::display(usage.stored_bytes);
        let paused_ms = copy.origin.map_or(0, |origin| origin.paused_ms);
        print(&format!(
            "{new} is a {verb} of {source}, with {size}B in {} inodes; changes waited for {paused_ms} ms\n",
            usage.inodes
        ))
    }
}

async fn create(state: StateDir, name: String, archive_after: Option<Duration>) -> Result<()> {
    let pool = state.connect(Mode::Tcp, DEFAULT_IO_TIMEOUT).await?;
    let mut spec = VolumeSpec::new(name, state.protection()?);
    spec.tiers.archive_after_s = archive_after.map(|after| after.as_secs());
    Ok(pool.metadata.create_volume(spec, None).await.map(drop)?)
}

async fn recall(place: Place, name: String, path: String) -> Result<()> {
    let name = volume_behind(&place, name).await?;
    if let Some(kubectl) = place.remote() {
        return kubectl.forward(&["volume", "recall", "--", &name, &path]).await;
    }
    let pool = place.connect(DEFAULT_IO_TIMEOUT).await?;
    let client = format!("recall-{:x}", fastrand::u64(..));
    let fs = FileSystem::mount(pool.clone(), find(&pool, &name).await?.id, Options { client, journal: None })
        .await?;
    let work = async {
        let top = crate::stripe::resolve(&fs, path.as_ref()).await?;
        let mut files = BTreeSet::new();
        fs.walk(top.id, |file| {
            files.extend((file.extents > 0 && !file.ownership.exists()).then_some(file.id))
        })
        .await?;
        let mut recalls =
            stream::iter(files).map(|file| fs.recall(file)).buffer_unordered(CONCURRENT_RECALLS);
        let mut bytes = 0;
        while let Some(outcome) = recalls.next().await {
            match outcome {
                // It has been removed meanwhile.
                Err(error) if error.errno() == rustix::io::Errno::STALE.raw_os_error() => {}
                outcome => bytes += outcome?,
            }
        }
        anyhow::Ok(bytes)
    };
    let recalled = work.await;
    fs.unmount().await?;
    let bytes = recalled.with_context(|| format!("{path}, counted from the root of the volume {name}"))?;
    print(&format!("recalled {}B\n", millrace_core::size::display(bytes)))
}

impl Remove {
    async fn run(self) -> Result<()> {
        let Self { name, unclaimed, place } = self;
        if let Some(kubectl) = chosen_cluster(&place)? {
            ensure_unclaimed(kubectl, &name).await?;
            return kubectl.forward(&["volume", "remove", "--unclaimed", "--", &name]).await;
        }
        let pool = place.connect(DEFAULT_IO_TIMEOUT).await?;
        let volume = find(&pool, &name).await?;
        if place.state.is_some() {
            ensure!(!volume.spec.is_dataset, "{name} is a Dataset's: remove the Dataset");
            ensure!(name != DEFAULT_VOLUME, "the pool itself has {name} mounted: delete its files instead");
        } else {
            ensure!(
                !volume.is_snapshot() || !is_from_kubernetes(&name),
                "Kubernetes made {name}: delete its VolumeSnapshot"
            );
            ensure!(
                unclaimed,
                "a pod cannot tell whether {name} is claimed: use `kubectl millrace volume remove`"
            );
        }
        pool.metadata.delete_volume(volume.id).await?;
        eprintln!(
            "{name} is in the trash: `millrace volume undelete` brings it back, and `purge` deletes it for good"
        );
        Ok(())
    }
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Create { name, state, archive_after } => create(StateDir(state), name, archive_after).await,
            Self::Recall { name, path, place } => recall(place, name, path).await,
            Self::Snapshot(copy) => copy.run("snapshot", true).await,
            Self::Clone(copy) => copy.run("clone", false).await,
            Self::Remove(remove) => remove.run().await,
            Self::Undelete(undelete) => undelete.run().await,
            Self::Purge(entry) => entry.purge().await,
        }
    }
}
