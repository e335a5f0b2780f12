//! A revision of a Dataset, as the plain files that pods see. Its manifest is kept in memory.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context as _, Result};
use bytes::Bytes;
use millrace_client::pool::PoolClient;
use millrace_core::{clock::unix_seconds, ids::VolumeId};
use millrace_dataset::{
    manifest::{Kind, Location, PIECE_BYTES, Piece},
    store::{Directory, MANIFEST, Packs, Readahead},
};
use millrace_protocol::inode::{Name, Time, cookie};

use super::{Described, Extent, Source};
use crate::{
    crypto::random,
    head::Provenance,
    rows::{Inode, NodeId, Origin, ROOT},
};

pub struct DatasetRevision {
    packs: Packs,
    nodes: HashMap<NodeId, Described<Location>>,
    provenance: Provenance,
}

/// A revision's digest covers no time, so none is kept.
fn empty(kind: Kind, size: u64) -> Described<Location> {
    let never = Time(0, 0);
    let inode = Inode {
        mode: kind.mode(),
        uid: 0,
        gid: 0,
        device: 0,
        size,
        accessed: never,
        modified: never,
        target: None,
        xattrs: Vec::new(),
    };
    Described { inode, names: Vec::new(), extents: Vec::new() }
}

/// A revision's tree while it is being read.
struct Tree {
    nodes: HashMap<NodeId, Described<Location>>,
    by_path: HashMap<Vec<u8>, NodeId>,
}

impl Tree {
    /// The node at a path, which is made with the folders above it if it is new. Its number follows from its path, so
    /// that another revision has the same.
    fn node_at(&mut self, path: &[u8], kind: Kind, size: u64) -> NodeId {
        if let Some(known) = self.by_path.get(path) {
            return *known;
        }
        let slash = path.iter().rposition(|byte| *byte == b'/');
        let parent = slash.map_or(ROOT, |slash| self.node_at(&path[..slash], Kind::Directory, 0));
        let mut node = cookie(path);
        while self.nodes.contains_key(&node) {
            node += 1;
        }
        self.nodes.insert(node, empty(kind, size));
        self.by_path.insert(path.into(), node);
        let name = Name::from(&path[slash.map_or(0, |slash| slash + 1)..]);
        self.nodes.entry(parent).and_modify(|folder| folder.names.push((name, node)));
        node
    }

    fn add(&mut self, Piece { object, number, place, .. }: Piece) -> Result<()> {
        let node = self.node_at(&object.path, object.kind, object.size);
        let offset = number * PIECE_BYTES;
        let len = object.size.saturating_sub(offset).min(PIECE_BYTES);
        if len > 0 {
            let place =
                place.with_context(|| format!("the manifest does not say where {} is", object.name()))?;
            let origin = Origin { id: place.digest.to_vec().into(), offset: 0 };
            self.nodes
                .entry(node)
                .and_modify(|file| file.extents.push(Extent { offset, len, origin, place }));
        }
        Ok(())
    }
}

impl DatasetRevision {
    /// Opens the revision whose digest starts with `wanted`, or the newest.
    pub async fn open(pool: &Arc<PoolClient>, dataset: VolumeId, wanted: Option<&str>) -> Result<Self> {
        let volume = pool.metadata.volume(dataset).await?.volume;
        let revision = volume.dataset.revision(wanted).context("the Dataset has no such revision")?;
        let root = Directory::root(pool, dataset, format!("backup:{}", hex::encode(random::<8>()))).await?;
        let directory =
            root.child(&revision.directory).await?.context("the revision is no longer in the pool")?;
        let manifest = directory.open(MANIFEST).await?.context("the revision has no manifest")?;

        let mut tree =
            Tree { nodes: HashMap::from([(ROOT, empty(Kind::Directory, 0))]), by_path: HashMap::new() };
        let mut offset = 0;
        while let Some(page) = manifest.next_page(&mut offset).await? {
            for piece in page.pieces {
                tree.add(piece)?;
            }
        }
        let name = format!("{}@{:.12}", volume.short_name(), revision.digest);
        let provenance = Provenance {
            pool: pool.view().map.pool,
            volume: dataset,
            original: dataset,
            name,
            time_s: unix_seconds(),
        };
        Ok(Self { packs: Packs::new(directory), nodes: tree.nodes, provenance })
    }

    pub async fn close(self) {
        self.packs.directory.close().await;
    }
}

impl Source for DatasetRevision {
    type Place = Location;

    fn provenance(&self) -> Provenance {
        self.provenance.clone()
    }

    async fn changed_since(&self, earlier: &Provenance) -> Result<Option<Vec<NodeId>>> {
        let is_same = *earlier == Provenance { time_s: earlier.time_s, ..self.provenance() };
        Ok(is_same.then(Vec::new))
    }

    async fn describe(&self, node: NodeId) -> Result<Option<Described<Location>>> {
        Ok(self.nodes.get(&node).cloned())
    }

    async fn read(&self, place: Location, skipped: u64, len: u32) -> Result<Vec<Bytes>> {
        self.packs.read(place.pack, place.offset + skipped, len, Readahead::Off).await
    }
}
