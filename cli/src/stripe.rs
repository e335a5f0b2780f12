//! `millrace stripe`: where a file lives.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result, bail, ensure};
use clap::Args;
use millrace_client::{
    fs::{Context, FileSystem, Options},
    pool::PoolClient,
};
use millrace_core::{ids::InodeId, size};
use millrace_handover::mount_table::mount_at;
use millrace_protocol::{
    inode::Attr,
    volume::{Volume, VolumeInfo},
};
use serde::{Deserialize, Serialize};

use crate::{
    kubectl::Kubectl,
    output::{Output, bytes, table},
    place::{Place, local_name},
};

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Stripe {
    /// A file on a mount of a local pool; or, with --volume or --claim, its path from the volume's root
    path: PathBuf,
    /// The volume, as `millrace volumes` names it
    #[arg(long, value_name = "NAME")]
    volume: Option<String>,
    /// The volume's PersistentVolumeClaim
    #[arg(long, value_name = "NAME", conflicts_with_all = ["volume", "state"])]
    claim: Option<String>,
    /// The claim's namespace [default: the context's]
    #[arg(short, long, value_name = "NAME", requires = "claim")]
    namespace: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    place: Place,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layout {
    volume: String,
    bytes: u64,
    extents: u64,
    stripes: usize,
    #[serde(default)]
    archived_bytes: u64,
    protection: String,
    stripe_size: u32,
    drives: Vec<Holder>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Holder {
    node: String,
    path: String,
    is_up: bool,
    data_bytes: u64,
    parity_bytes: u64,
}

/// The volume that a path is on, and the path within it.
fn on_mount(pool: &PoolClient, path: &Path) -> Result<(String, PathBuf)> {
    let hint = "give a file on one of the pool's mounts, or --volume and its path from the volume's root";
    let resolved = path.canonicalize().with_context(|| format!("{hint}: {}", path.display()))?;
    let (root, mount) =
        resolved.ancestors().find_map(|folder| Some((folder, mount_at(folder).ok()??))).context(hint)?;
    let volume = mount
        .source
        .strip_prefix(local_name(pool))
        .ok()
        .with_context(|| format!("{} is on another file system: {hint}", path.display()))?;
    Ok((volume.display().to_string(), resolved.strip_prefix(root)?.into()))
}

/// `path` is counted from the volume's root.
pub async fn resolve(fs: &FileSystem, path: &Path) -> Result<Attr> {
    let mut attr = fs.attr(&mut Context::default(), InodeId::ROOT).await?;
    for component in path.components() {
        match component {
            Component::Normal(name) => {
                attr = fs.lookup(&mut Context::default(), attr.id, name.as_bytes()).await?
            }
            Component::ParentDir => bail!("write it without .."),
            _ => {}
        }
    }
    Ok(attr)
}

async fn locate(pool: &PoolClient, fs: &FileSystem, volume: &Volume, path: &Path) -> Result<Layout> {
    let attr = resolve(fs, path).await?;
    ensure!(attr.is_file(), "only a regular file has stripes");
    ensure!(
        !attr.ownership.exists(),
        "it is still in a node's local tier: `millrace wait` says when it is in the pool"
    );
    let found = fs.locate(attr.id).await?;
    let view = pool.view();
    let (layout, _) = volume.spec.striped(attr.striping);
    let drives = found.targets.into_iter().filter_map(|(id, [data_bytes, parity_bytes])| {
        let target = view.map.target(id)?;
        Some(Holder {
            node: target.node.clone(),
            path: target.path.clone(),
            is_up: view.served(id).is_some(),
            data_bytes,
            parity_bytes,
        })
    });
    Ok(Layout {
        volume: volume.spec.name.clone(),
        bytes: attr.size,
        extents: attr.extents,
        stripes: found.stripes,
        archived_bytes: found.archived_bytes,
        protection: layout.protection.to_string(),
        stripe_size: layout.cell_bytes,
        drives: drives.collect(),
    })
}

impl Stripe {
    async fn here(&self) -> Result<Layout> {
        ensure!(self.claim.is_none(), "--claim needs kubectl; in a pod, give --volume");
        let pool = self.place.connect(PATIENCE).await?;
        let (name, path) = self
            .volume
            .clone()
            .map_or_else(|| on_mount(&pool, &self.path), |name| Ok((name, self.path.clone())))?;
        let VolumeInfo { volume, .. } = pool
            .metadata
            .find_volume(&name)
            .await?
            .with_context(|| format!("there is no volume {name}: `millrace volumes` lists them"))?;
        ensure!(
            !volume.spec.is_dataset,
            "a Dataset's files are packed together, and have no stripes of their own"
        );
        let options = Options { client: format!("stripe-{:x}", fastrand::u64(..)), journal: None };
        let fs = FileSystem::mount(pool.clone(), volume.id, options).await?;
        let layout = locate(&pool, &fs, &volume, &path).await;
        fs.unmount().await?;
        layout.with_context(|| format!("{}, counted from the root of the volume {name}", path.display()))
    }

    async fn through(&self, kubectl: &Kubectl) -> Result<Layout> {
        let volume = match (&self.volume, &self.claim) {
            (Some(volume), _) => volume.clone(),
            (None, Some(claim)) => {
                kubectl.volume_of(self.namespace.as_deref().unwrap_or_default(), claim).await?
            }
            (None, None) => {
                bail!("give --state DIR for a local pool, or --claim or --volume for one in Kubernetes")
            }
        };
        let path = self.path.to_str().context("kubectl needs a path in UTF-8")?;
        kubectl.ask_any(&kubectl.storage_pods().await?, &["stripe", "--volume", &volume, "--", path]).await
    }

    pub async fn run(self) -> Result<()> {
        let layout = match self.place.remote() {
            Some(kubectl) => self.through(kubectl).await?,
            None => self.here().await?,
        };
        let rows = layout.drives.iter().map(|drive| {
            let state = if drive.is_up { "Up" } else { "Down" };
            [
                drive.node.clone(),
                drive.path.clone(),
                state.into(),
                bytes(Some(drive.data_bytes)),
                bytes(Some(drive.parity_bytes)),
            ]
        });
        self.output.show(&layout, || {
            let Layout { volume, extents, stripes, protection, .. } = &layout;
            let [size, cell] = [layout.bytes, layout.stripe_size.into()].map(size::display);
            let table = if layout.drives.is_empty() { String::new() } else { table(["NODE", "DRIVE", "STATE", "DATA", "PARITY"], rows) };
            let archived = Some(layout.archived_bytes).filter(|bytes| *bytes > 0).map(|bytes| format!(", and {}B in the archive", size::display(bytes))).unwrap_or_default();
            format!("{size}B in the volume {volume}: {extents} extents, {stripes} stripes of {protection} cells of {cell}B{archived}\n{table}")
        })
    }
}
