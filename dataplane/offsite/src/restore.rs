//! Bringing a backup back, or only reading all of it.
//!
//! The tree is made first, with empty files. The bytes then come in the order of the packs, so that small files share
//! their requests. Modes, owners and times come last, each folder's after those of its contents.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use millrace_protocol::{inode::Name, names::check_name};

use crate::{
    head::Summary,
    repository::{Opened, Repository},
    rows::{Inode, NodeId, Part, ROOT, Row, Span},
    table::Table,
    target::{Nowhere, Target},
};

const CHANGES_IN_FLIGHT: usize = 32;
const FETCHES_IN_FLIGHT: usize = 6;
const FETCH_BYTES: u32 = 16 << 20;
/// Reading past this much costs less than another request.
const SKIPPED_BYTES: u32 = 1 << 20;

/// All the rows of a backup.
#[derive(Default)]
struct Tree {
    inodes: HashMap<NodeId, Box<Inode>>,
    names: BTreeMap<(NodeId, Name), NodeId>,
    ranges: BTreeMap<(NodeId, u64), Span>,
}

/// A name that is to be made.
struct Naming<'a> {
    parent: NodeId,
    name: &'a Name,
    node: NodeId,
}

/// A range of a file, and where its bytes are.
#[derive(Clone, Copy)]
struct Range {
    span: Span,
    node: NodeId,
    offset: u64,
}

impl Tree {
    async fn load(backup: &Opened) -> Result<Self> {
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

    fn inode(&self, node: NodeId) -> Result<&Inode> {
        self.inodes
            .get(&node)
            .map(|inode| &**inode)
            .with_context(|| format!("the backup lacks its inode {node}"))
    }

    fn names_in(&self, parent: NodeId) -> impl Iterator<Item = Naming<'_>> {
        let names =
            self.names.range((parent, Name::new())..).take_while(move |((folder, _), _)| *folder == parent);
        names.map(move |((_, name), node)| Naming { parent, name, node: *node })
    }
}

/// One restore, and what the target calls each node that it has made.
struct Restoring<'a, T: Target> {
    tree: &'a Tree,
    target: &'a T,
    made: HashMap<NodeId, T::Node>,
}

impl<T: Target> Restoring<'_, T> {
    /// Makes every name, and returns the nodes of each depth.
    async fn make_tree(&mut self) -> Result<Vec<Vec<NodeId>>> {
        let Self { tree, target, .. } = *self;
        let mut levels = vec![vec![ROOT]];
        let mut seen = std::collections::HashSet::from([ROOT]);
        while let Some(level) = levels.last().filter(|level| !level.is_empty()) {
            let namings = level.iter().flat_map(|folder| tree.names_in(*folder));
            let (new, links): (Vec<_>, Vec<_>) = namings.partition(|naming| seen.insert(naming.node));
            for Naming { parent, name, .. } in new.iter().chain(&links) {
                let is_valid = check_name(name).is_ok() && tree.inode(*parent)?.format() == libc::S_IFDIR;
                ensure!(is_valid, "the backup has a name that no file can have: {}", name.escape_ascii());
            }

            let made = &self.made;
            let make = async |Naming { parent, name, node }| {
                anyhow::Ok((node, target.make(&made[&parent], name, tree.inode(node)?).await?))
            };
            let new: Vec<_> = stream::iter(new).map(make).buffered(CHANGES_IN_FLIGHT).try_collect().await?;
            levels.push(new.iter().map(|(node, _)| *node).collect());
            self.made.extend(new);

            let made = &self.made;
            let link =
                async |Naming { parent, name, node }| target.link(&made[&node], &made[&parent], name).await;
            stream::iter(links.into_iter().map(Ok)).try_for_each_concurrent(CHANGES_IN_FLIGHT, link).await?;
        }
        if self.made.len() != tree.inodes.len() {
            bail!("the backup has {} inodes, and names {}", tree.inodes.len(), self.made.len());
        }
        Ok(levels)
    }

    async fn fill_files(&self, backup: &Opened) -> Result<()> {
        let mut ranges = Vec::from_iter(self.tree.ranges.iter().map(|(&(node, offset), &span)| Range {
            span,
            node,
            offset,
        }));
        ranges.sort_unstable_by_key(|range| range.span);
        let are_near = |a: &Range, b: &Range| {
            let is_close = b.span.start <= a.span.start + a.span.len + SKIPPED_BYTES;
            a.span.pack == b.span.pack && a.span.start / FETCH_BYTES == b.span.start / FETCH_BYTES && is_close
        };
        let fetches = stream::iter(ranges.chunk_by(are_near).map(Ok));
        fetches.try_for_each_concurrent(FETCHES_IN_FLIGHT, |near| self.fill(backup, near)).await
    }

    /// Fetches ranges that are near one another in a pack, and writes them.
    async fn fill(&self, backup: &Opened, ranges: &[Range]) -> Result<()> {
        let Span { pack, start, .. } = ranges[0].span;
        let end = ranges.iter().map(|range| range.span.start + range.span.len).max().unwrap_or(start);
        let bytes = backup.read(Span { pack, start, len: end - start }).await?;

        let write = async |of_one: &[Range]| {
            let node = of_one[0].node;
            ensure!(
                self.tree.inode(node)?.format() == libc::S_IFREG,
                "the backup has bytes of what is no file"
            );
            let piece = |Range { span, offset, .. }: &Range| {
                (*offset, bytes.slice((span.start - start) as usize..).split_to(span.len as usize))
            };
            self.target.write(&self.made[&node], of_one.iter().map(piece).collect()).await
        };
        stream::iter(ranges.chunk_by(|a, b| a.node == b.node).map(Ok))
            .try_for_each_concurrent(CHANGES_IN_FLIGHT, write)
            .await
    }

    async fn run(mut self, backup: &Opened) -> Result<()> {
        let levels = self.make_tree().await?;
        self.fill_files(backup).await?;
        for level in levels.into_iter().rev() {
            let finish = async |node| self.target.finish(&self.made[&node], self.tree.inode(node)?).await;
            stream::iter(level.into_iter().map(Ok))
                .try_for_each_concurrent(CHANGES_IN_FLIGHT, finish)
                .await?;
        }
        self.target.commit().await
    }
}

/// Restores the backup of a name, or the newest. After an error, the target is as it was.
pub async fn restore<T: Target>(repository: &Repository, name: Option<&str>, target: &T) -> Result<Summary> {
    let (name, backup) = repository.choose(name).await?;
    let tree = Tree::load(&backup).await?;
    let made = HashMap::from([(ROOT, target.begin().await?)]);
    if let Err(error) = (Restoring { tree: &tree, target, made }).run(&backup).await {
        if let Err(left) = target.undo().await {
            tracing::warn!("what had been restored is still there: {left:#}");
        }
        return Err(error);
    }
    Ok(backup.head.summary(&name))
}

/// Reads and checks every byte of the backup of a name, or of the newest.
pub async fn verify(repository: &Repository, name: Option<&str>) -> Result<Summary> {
    restore(repository, name, &Nowhere).await
}
