//! A backup's table in memory, as a restore needs it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use anyhow::{Context, Result};
use millrace_protocol::inode::Name;

use crate::{
    repository::Opened,
    rows::{Inode, NodeId, Part, ROOT, Row, Span},
    table::Table,
};

/// All the rows of a backup.
#[derive(Default)]
pub struct Tree {
    pub inodes: HashMap<NodeId, Box<Inode>>,
    names: BTreeMap<(NodeId, Name), NodeId>,
    ranges: BTreeMap<(NodeId, u64), Span>,
}

/// A name that is to be made.
pub struct Naming<'a> {
    pub parent: NodeId,
    pub name: &'a Name,
    pub node: NodeId,
}

/// A range of a file, and where its bytes are.
#[derive(Clone, Copy)]
pub struct Range {
    pub span: Span,
    pub node: NodeId,
    pub offset: u64,
}

impl Tree {
    pub async fn load(backup: &Opened) -> Result<Self> {
        let mut tree = Self::default();
        let table = Table::new(backup.clone());
        table
            .scan(|key, row| match (key.part, row) {
                (Part::Inode, Some(Row::Inode(inode))) => _ = tree.inodes.insert(key.node, inode),
                (Part::Name(name), Some(Row::Name(child))) => _ = tree.names.insert((key.node, name), child),
                (Part::Range(offset), Some(Row::Range(_, span))) => {
                    _ = tree.ranges.insert((key.node, offset), span)
                }
                (Part::Inode, _) => _ = tree.inodes.remove(&key.node),
                (Part::Name(name), _) => _ = tree.names.remove(&(key.node, name)),
                (Part::Range(offset), _) => _ = tree.ranges.remove(&(key.node, offset)),
            })
            .await?;
        Ok(tree)
    }

    pub fn inode(&self, node: NodeId) -> Result<&Inode> {
        self.inodes
            .get(&node)
            .map(|inode| &**inode)
            .with_context(|| format!("the backup lacks its inode {node}"))
    }

    pub fn names_in(&self, parent: NodeId) -> impl Iterator<Item = Naming<'_>> {
        let names =
            self.names.range((parent, Name::new())..).take_while(move |((folder, _), _)| *folder == parent);
        names.map(move |((_, name), node)| Naming { parent, name, node: *node })
    }

    pub fn ranges_by_pack(&self) -> Vec<Range> {
        let ranges = self.ranges.iter().map(|(&(node, offset), &span)| Range { span, node, offset });
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_unstable_by_key(|range| range.span);
        ranges
    }

    /// Forgets some regular files, and returns every path that they had.
    pub fn remove_files(&mut self, files: &HashSet<NodeId>) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        let mut seen = HashSet::from([ROOT]);
        let mut folders = vec![(ROOT, PathBuf::new())];
        while let Some((folder, above)) = folders.pop() {
            for Naming { name, node, .. } in self.names_in(folder) {
                let path = || above.join(OsStr::from_bytes(name));
                if files.contains(&node) {
                    paths.push(path());
                } else if self.names_in(node).next().is_some() && seen.insert(node) {
                    folders.push((node, path()));
                }
            }
        }
        self.inodes.retain(|node, _| !files.contains(node));
        self.names.retain(|_, node| !files.contains(node));
        self.ranges.retain(|(node, _), _| !files.contains(node));
        paths.sort();
        paths
    }
}
