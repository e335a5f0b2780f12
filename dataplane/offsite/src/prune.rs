//! Removing old backups, and the packs that nothing needs, with no lock and while backups are being made.
//!
//! A run names in its head all that it builds on, and then checks that its parent is still there. Its own packs have its
//! number in their names. So a prune lists the packs first, and then the backups, the runs, and the backups again. If
//! those have stayed the same, each listed pack that anything needs is named by a head that it has read, or is a live
//! run's own.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use futures::{TryStreamExt, stream};
use millrace_core::clock::unix_seconds;

use crate::{
    repository::{BACKUPS, Damaged, PACKS, RUNNING, Repository},
    rows::PackId,
};

/// A run that has not saved its head for this long has ended, and is given up once a later backup exists.
const ABANDONED_AFTER_S: u64 = 24 * 3600;
const ATTEMPTS: usize = 8;
const DELETIONS_IN_FLIGHT: usize = 16;

#[derive(Default)]
pub struct Pruned {
    pub backups: usize,
    pub packs: usize,
}

/// Keeps the newest `keep` backups of each volume or Dataset, at least one, and those that are locked.
///
/// After a disaster a claim may be made again, empty, with its Backup. Its backups must not displace the lost one's.
pub async fn prune(repository: &Repository, keep: usize) -> Result<Pruned> {
    let keep = keep.max(1);
    let mut pruned = Pruned::default();
    let mut seen = HashMap::new();
    for name in repository.some_backups().await?.iter().rev() {
        let key = format!("{BACKUPS}{name}");
        let is_kept = match repository.read_head(&key).await {
            // It does not count as one of those that are kept, and may be of any volume.
            Err(error) if error.is::<Damaged>() => {
                seen.is_empty() || seen.values().any(|&count| count < keep)
            }
            read => {
                let head = read?.head;
                let count = seen.entry((head.provenance.pool.uuid, head.provenance.original)).or_insert(0);
                *count += 1;
                head.locked_until_s > unix_seconds() || *count <= keep
            }
        };
        if !is_kept {
            repository.vault.delete(&key).await?;
            pruned.backups += 1;
        }
    }

    for _ in 0..ATTEMPTS {
        if let Some(unused) = unused_packs(repository).await.context("no pack was removed")? {
            pruned.packs = unused.len();
            let deleting = stream::iter(unused.into_iter().map(Ok));
            deleting
                .try_for_each_concurrent(DELETIONS_IN_FLIGHT, async |pack| {
                    repository.vault.delete(&pack.key()).await
                })
                .await?;
            break;
        }
    }
    Ok(pruned)
}

/// `None` if a backup came or went meanwhile.
async fn unused_packs(repository: &Repository) -> Result<Option<Vec<PackId>>> {
    let packs = repository.names(PACKS).await?;
    let backups = repository.names(BACKUPS).await?;
    let runs = repository.names(RUNNING).await?;
    // With no backup, there is also nothing by which to check the key.
    if backups.is_empty() {
        return Ok(Some(Vec::new()));
    }

    let mut needed = HashSet::new();
    let mut live_runs = HashSet::new();
    let mut newest_s = 0;
    let keys = backups.iter().map(|name| (BACKUPS, name)).chain(runs.iter().map(|name| (RUNNING, name)));
    for (folder, name) in keys {
        let key = format!("{folder}{name}");
        let head = match repository.read_head(&key).await {
            Err(_) if !repository.names(folder).await?.contains(name) => return Ok(None),
            read => read?.head,
        };
        if folder == BACKUPS {
            newest_s = newest_s.max(head.written_s);
        } else if head.written_s + ABANDONED_AFTER_S < newest_s {
            repository.vault.delete(&key).await?;
            continue;
        } else {
            live_runs.extend(u64::from_str_radix(name, 16));
        }
        needed.extend(head.packs.keys().copied());
    }

    let unused = packs
        .iter()
        .filter_map(|name| PackId::parse(name))
        .filter(|pack| !needed.contains(pack) && !live_runs.contains(&pack.run));
    Ok((repository.names(BACKUPS).await? == backups).then(|| unused.collect()))
}
