//! Snapshots and clones of volumes, and removing them.

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use millrace_client::pool::{DEFAULT_PATIENCE, Pool};
use millrace_daemon::local::DEFAULT_VOLUME;
use millrace_meta::{
    protocol::Request,
    volume::{Fork, Volume, VolumeSpec},
};

use crate::{local::volume_name, output::print, place::Place};

#[derive(Subcommand)]
pub enum Command {
    /// Keep a volume as it is now, read-only, without copying its data
    Snapshot(Copy),
    /// Make a new volume from a volume or a snapshot, without copying its data
    Clone(Copy),
    /// Delete a volume or a snapshot, with all its files; its copies are not harmed
    Remove {
        /// As `millrace volumes` names it
        name: String,
        #[command(flatten)]
        place: Place,
    },
}

#[derive(Args)]
pub struct Copy {
    /// As `millrace volumes` names it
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

async fn find(pool: &Pool, name: &str) -> Result<Volume> {
    Ok(pool
        .metadata
        .find_volume(name)
        .await?
        .with_context(|| format!("there is no volume {name}: `millrace volumes` lists them"))?
        .0)
}

/// Returns whether the command was for Kubernetes.
async fn forward(place: &Place, arguments: &[&str]) -> Result<bool> {
    let Some(kubectl) = place.remote() else { return Ok(false) };
    ensure!(place.names_kubernetes(), "say where: --state DIR, or --cluster NAME");
    kubectl.forward(&[&["volume", arguments[0], "--"], &arguments[1..]].concat()).await.map(|()| true)
}

impl Copy {
    async fn run(self, verb: &str, is_snapshot: bool) -> Result<()> {
        let Self { source, new, place } = self;
        if forward(&place, &[verb, &source, &new]).await? {
            return Ok(());
        }
        ensure!(
            place.state.is_some() || !is_from_kubernetes(&new),
            "names that begin with pvc- or snapshot- are for Kubernetes: choose another"
        );
        let pool = place.connect(DEFAULT_PATIENCE).await?;
        let original = find(&pool, &source).await?;
        // Or an earlier copy would pass for one made now.
        ensure!(
            pool.metadata.find_volume(&new).await?.is_none(),
            "the name {new} is taken: choose another, or remove that volume"
        );
        let spec = VolumeSpec { name: new.clone(), ..original.spec };
        let (copy, usage) =
            pool.metadata.fork(original.id, Fork { spec, quota_bytes: None, is_snapshot }).await?;
        let (size, paused_ms) = (
            millrace_core::size::display(usage.stored_bytes),
            copy.origin.map_or(0, |origin| origin.paused_ms),
        );
        print(&format!(
            "{new} is a {verb} of {source}, with {size}B in {} inodes; changes waited for {paused_ms} ms\n",
            usage.inodes
        ))
    }
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let (name, place) = match self {
            Self::Snapshot(copy) => return copy.run("snapshot", true).await,
            Self::Clone(copy) => return copy.run("clone", false).await,
            Self::Remove { name, place } => (name, place),
        };
        if forward(&place, &["remove", &name]).await? {
            return Ok(());
        }
        let pool = place.connect(DEFAULT_PATIENCE).await?;
        let volume = find(&pool, &name).await?;
        ensure!(!volume.spec.is_dataset, "{name} is a Dataset's: remove the Dataset");
        match place.state {
            Some(_) => ensure!(
                name != DEFAULT_VOLUME,
                "the pool itself has {name} mounted: delete its files instead"
            ),
            None => ensure!(
                volume.origin.is_some() && !is_from_kubernetes(&name),
                "Kubernetes made {name}: delete its claim or its VolumeSnapshot"
            ),
        }
        Ok(pool.metadata.call(Request::DeleteVolume(volume.id)).await?)
    }
}
