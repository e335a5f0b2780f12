//! Bringing a backup back, or only reading all of it.
//!
//! The tree is made first, with empty files. The bytes then come in the order of the packs, so that small files share
//! their requests. Modes, owners and times come last, each folder's after those of its contents.

use std::{collections::HashMap, path::PathBuf};

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use millrace_protocol::names::check_name;

use crate::{
    head::Summary,
    repository::{Damaged, Opened, Repository},
    rows::{NodeId, ROOT, Span},
    target::{Nowhere, Target},
    tree::{Naming, Range, Tree},
};

const CHANGES_IN_FLIGHT: usize = 32;
const FETCHES_IN_FLIGHT: usize = 6;
const FETCH_BYTES: u32 = 16 << 20;
/// Reading past this much costs less than another request.
const SKIPPED_BYTES: u32 = 1 << 20;

fn are_near(a: &Range, b: &Range) -> bool {
    let is_close = b.span.start <= a.span.start + a.span.len + SKIPPED_BYTES;
    a.span.pack == b.span.pack && a.span.start / FETCH_BYTES == b.span.start / FETCH_BYTES && is_close
}

/// The one span that has all of some ranges, which are of one pack and in order.
fn covering(ranges: &[Range]) -> Span {
    let Span { pack, start, .. } = ranges[0].span;
    let end = ranges.iter().map(|range| range.span.start + range.span.len).max().unwrap_or(start);
    Span { pack, start, len: end - start }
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
        let ranges = self.tree.ranges_by_pack();
        let fetches = stream::iter(ranges.chunk_by(are_near).map(Ok));
        fetches.try_for_each_concurrent(FETCHES_IN_FLIGHT, |near| self.fill(backup, near)).await
    }

    /// Fetches ranges that are near one another in a pack, and writes them.
    async fn fill(&self, backup: &Opened, ranges: &[Range]) -> Result<()> {
        let start = ranges[0].span.start;
        let bytes = backup.read(covering(ranges)).await?;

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

async fn restore_tree<T: Target>(backup: &Opened, tree: &Tree, target: &T) -> Result<()> {
    let made = HashMap::from([(ROOT, target.begin().await?)]);
    let outcome = Restoring { tree, target, made }.run(backup).await;
    if outcome.is_err()
        && let Err(left) = target.undo().await
    {
        tracing::warn!("what had been restored is still there: {left:#}");
    }
    outcome
}

/// Restores the backup of a name, or the newest. After an error, the target is as it was.
pub async fn restore<T: Target>(repository: &Repository, name: Option<&str>, target: &T) -> Result<Summary> {
    let (name, backup) = repository.choose_to_restore(name).await?;
    restore_tree(&backup, &Tree::load(&backup).await?, target).await?;
    Ok(backup.head.summary(&name))
}

/// Like [`restore`], but leaves out the files that have bytes which the bucket has lost, and returns their paths. It
/// reads the backup twice.
pub async fn salvage<T: Target>(
    repository: &Repository,
    name: Option<&str>,
    target: &T,
) -> Result<(Summary, Vec<PathBuf>)> {
    let (name, backup) = repository.choose_to_restore(name).await?;
    let mut tree = Tree::load(&backup).await?;
    let is_whole = async |ranges: &[Range]| match backup.read(covering(ranges)).await {
        Err(error) if error.is::<Damaged>() => Ok(false),
        read => read.map(|_| true),
    };
    let damaged_among = async |near: &[Range]| {
        let mut nodes = Vec::new();
        if !is_whole(near).await? {
            for of_one in near.chunk_by(|a, b| a.node == b.node) {
                nodes.extend((!is_whole(of_one).await?).then_some(of_one[0].node));
            }
        }
        anyhow::Ok(nodes)
    };
    let ranges = tree.ranges_by_pack();
    let checks = stream::iter(ranges.chunk_by(are_near)).map(damaged_among).buffered(FETCHES_IN_FLIGHT);
    let damaged = checks.try_concat().await?;

    let lost = tree.remove_files(&damaged.into_iter().collect());
    restore_tree(&backup, &tree, target).await?;
    Ok((backup.head.summary(&name), lost))
}

/// Reads and checks every byte of the backup of a name, or of the newest.
pub async fn verify(repository: &Repository, name: Option<&str>) -> Result<Summary> {
    let (name, _) = repository.choose(name).await?;
    restore(repository, Some(&name), &Nowhere).await
}
