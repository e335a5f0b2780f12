//! Directing a restore: gathering the nodes' offers, and choosing the backup to load.
//!
//! Unless it is told to accept an incomplete restore, it refuses when the absent drives could have a later backup, or
//! shards that parity cannot make up for.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use millrace_client::persist::persist;
use millrace_core::{
    clock::unix_seconds,
    ids::{DriveId, TargetId},
    pool_map::{PoolMap, Target},
};
use millrace_metadata::catalog::{
    Catalog,
    restore::{Choice, Cut, Offer},
};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long a restore waits for the drives that the pool needs.
const GATHERING_TIMEOUT: Duration = Duration::from_secs(120);

/// Reads a pool's id: a whole UUID, or its first half, which is all that a block device shows.
pub fn parse_pool(text: &str) -> Result<Uuid, &'static str> {
    let digits = text.trim().replace('-', "");
    let parsed = Uuid::try_parse(&format!("{digits:0<32}")).ok().filter(|_| digits.len() >= 16);
    parsed.ok_or(
        "give the pool's UUID, or at least its first 16 digits, as the StorageCluster's Ready condition \
         shows it",
    )
}

/// Chooses the backup to load. It also returns the drives that the pool needs and no node offers, as `node:path`.
///
/// With `incomplete`, it fails only if there is no backup at all.
pub fn decide(offers: &[Offer], incomplete: bool) -> Result<(Choice, Vec<String>)> {
    let choice = Choice::among(offers).context(
        "none of the drives that are here has a whole backup of metadata, which only `parity + 1` of them \
         keep: bring back any that are absent",
    )?;

    let map = &choice.map;
    let needed: BTreeSet<&TargetId> = map.groups.iter().flat_map(|group| &group.targets).collect();
    let offered = offered_drives(offers);
    let absent: Vec<&Target> = map
        .targets
        .iter()
        .filter(|target| needed.contains(&target.id) && !offered.contains(&target.drive))
        .collect();
    if !incomplete {
        ensure_current(&choice, offers, &absent)?;
        ensure_readable(map, offers, &absent)?;
    }

    let absent = names(&absent);
    Ok((choice, absent))
}

fn offered_drives(offers: &[Offer]) -> BTreeSet<DriveId> {
    offers.iter().flat_map(|offer| &offer.drives).copied().collect()
}

/// Fails unless every stripe can be read from the drives that are offered.
fn ensure_readable(map: &PoolMap, offers: &[Offer], absent: &[&Target]) -> Result<()> {
    let protections = Vec::from_iter(map.protections());
    let offered = offered_drives(offers);
    let margin =
        map.can_lose(&protections, |id| map.target(id).is_some_and(|target| offered.contains(&target.drive)));
    ensure!(
        margin.is_some_and(|domains| domains >= 0),
        "more drives are absent than parity covers ({}): bring them back, or give --incomplete to restore \
         what can be read without them",
        names(absent).join(", ")
    );
    Ok(())
}

/// Fails if every current backup may be out of reach. A drive that once kept the backup still has it, as it was then.
fn ensure_current(choice: &Choice, offers: &[Offer], absent: &[&Target]) -> Result<()> {
    let is_damaged = |target: &&Target| offers.iter().any(|offer| offer.damaged.contains(&target.drive));
    let unread: Vec<&Target> =
        choice.map.targets.iter().filter(is_damaged).chain(absent.iter().copied()).collect();
    let domains: BTreeSet<&String> = unread.iter().map(|target| &target.domain).collect();
    let parity = choice.map.groups.iter().map(|group| usize::from(group.protection.parity())).min();
    ensure!(
        domains.len() <= parity.unwrap_or(0),
        "more drives are absent, or have a damaged backup, than parity covers ({}). They may have every \
         current backup, and the best other one is {} s old: bring them back, or give --incomplete to \
         restore that one without them",
        names(&unread).join(", "),
        unix_seconds().saturating_sub(choice.backup.unix_s)
    );
    Ok(())
}

fn names(drives: &[&Target]) -> Vec<String> {
    drives.iter().map(|target| format!("{}:{}", target.node, target.path)).collect()
}

/// Directs a cluster's restore, and returns the instant that it restored. `say` is told of each step.
pub async fn direct(catalog: &Catalog, pool: Uuid, incomplete: bool, say: impl Fn(&str)) -> Result<Cut> {
    persist("begin the restore", async || Ok(catalog.begin_restore(pool).await?)).await?;
    say("waiting for the storage pods to look at their drives");
    let choice = gather_offers(catalog, incomplete).await?;

    say(&format!("loading the backup on {}", choice.node));
    let cut = choice.backup;
    catalog.choose(pool, choice).await.context("run this command again")?;

    // The pool map appears with the last batch of the load.
    while persist("follow the restore", async || Ok(catalog.head().await?)).await?.is_none() {
        sleep(POLL_INTERVAL).await;
    }
    Ok(cut)
}

/// Waits until every drive that the pool needs is offered, or else chooses among those that came in time.
async fn gather_offers(catalog: &Catalog, incomplete: bool) -> Result<Choice> {
    let began = Instant::now();
    loop {
        sleep(POLL_INTERVAL).await;
        let offers = persist("read the offers", async || Ok(catalog.offers().await?)).await?;
        let is_overdue = began.elapsed() > GATHERING_TIMEOUT;
        match decide(&offers, incomplete) {
            Ok((choice, absent)) if absent.is_empty() || is_overdue => return Ok(choice),
            Err(error) if is_overdue => {
                bail!("{error}; the storage pods wait for this command to be run again")
            }
            Ok(_) | Err(_) => {}
        }
    }
}
