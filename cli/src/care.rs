//! The commands that look after a pool.

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Args;
use millrace_client::fs::{FileSystem, Finding, Options};
use millrace_core::clock::unix_seconds;
use millrace_local::StateDir;
use millrace_metadata::catalog::Catalog;
use millrace_protocol::volume::{Volume, VolumeInfo};
use millrace_storage_node::restore;
use millrace_transport::peers::Mode;
use tokio::time::Instant;

use crate::{
    output::print,
    place::{Place, pod_keys},
};

const PATIENCE: Duration = Duration::from_secs(30);
const BACKUP_DEADLINE: Duration = Duration::from_secs(600);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Drain {
    /// The pool's folder
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// The drive's path, as status shows it
    drive: PathBuf,
    /// Let the drive take shards again
    #[arg(long)]
    undo: bool,
}

impl Drain {
    pub async fn run(self) -> Result<()> {
        let pool = StateDir(self.state).connect(Mode::Tcp, PATIENCE).await?;
        let view = pool.view();
        let name = self.drive.display();
        let paths = [Ok(self.drive.clone()), self.drive.canonicalize(), std::path::absolute(&self.drive)];
        let named =
            view.map.targets.iter().rfind(|target| paths.iter().flatten().any(|path| *path == target.path));
        let named = named
            .with_context(|| format!("{name} is not one of the pool's drives: `millrace status` lists them"))?
            .id;
        ensure!(
            !self.undo || view.served(named).is_some(),
            "{name} is not working, so it cannot take shards: see `millrace status`"
        );
        let is_draining = |target: &&millrace_core::pool_map::Target| {
            if target.id == named { !self.undo } else { target.draining }
        };
        let draining: BTreeSet<_> =
            view.map.targets.iter().filter(is_draining).map(|target| target.id).collect();
        let left = view
            .map
            .targets
            .iter()
            .filter(|target| view.served(target.id).is_some() && !draining.contains(&target.id))
            .count();
        let width = view
            .map
            .protections()
            .iter()
            .map(|protection| usize::from(protection.width()))
            .max()
            .unwrap_or(0);
        ensure!(
            self.undo || left >= width,
            "a stripe needs {width} drives, and {left} would be left: first add one, by raising --drives"
        );
        pool.metadata.set_draining(draining).await?;
        if self.undo {
            return print(&format!("{name} takes shards again\n"));
        }
        let mut said = None;
        loop {
            let view = pool.refresh().await?;
            if !view.is_needed(named) {
                return print(&format!("{name} is drained, and can be removed\n"));
            }
            if let Some(progress) = view.progress().filter(|progress| said.as_ref() != Some(progress)) {
                eprintln!("{}", said.insert(progress));
            }
            tokio::time::sleep(4 * POLL_INTERVAL).await;
        }
    }
}

/// Exits with 1 if any file cannot be read, or could not be checked.
#[derive(Args)]
pub struct Fsck {
    #[command(flatten)]
    place: Place,
    /// After a restore: also give up the shards that the restored metadata does not know, once the trash's retention has passed
    #[arg(long)]
    reclaim: bool,
}

impl Fsck {
    pub async fn run(self) -> Result<()> {
        if let Some(kubectl) = self.place.remote() {
            ensure!(
                !self.reclaim || self.place.names_kubernetes(),
                "--reclaim deletes for good, so say where: --state DIR, or --cluster NAME"
            );
            return kubectl.forward(if self.reclaim { &["fsck", "--reclaim"] } else { &["fsck"] }).await;
        }
        let pool = self.place.connect(PATIENCE).await?;
        let mut unreadable = 0;
        let mut unreachable = 0;
        for VolumeInfo { volume: Volume { id, spec, .. }, .. } in pool.metadata.volumes().await? {
            let fs = FileSystem::mount(
                pool.clone(),
                id,
                Options { client: format!("fsck-{:x}", fastrand::u64(..)), journal: None },
            )
            .await?;
            let report = |path: &str, finding: &Finding| {
                let (word, reason) = match finding {
                    Finding::Degraded(reason) => ("degraded", reason),
                    Finding::Unreadable(reason) => ("UNREADABLE", reason),
                    Finding::Unreachable(reason) => ("UNREACHABLE", reason),
                };
                let _ = print(&format!("{word}  {}:{}  ({reason})\n", spec.name, path.escape_debug()));
            };
            let checked = fs.check(report).await;
            let unmounted = fs.unmount().await;
            let checked = unmounted.and(checked)?;
            print(&format!(
                "{}: {} files, {} shards; {} degraded, {} unreadable{}\n",
                spec.name,
                checked.files,
                checked.shards,
                checked.degraded,
                checked.unreadable,
                if checked.unreachable > 0 {
                    format!(", {} not checked", checked.unreachable)
                } else {
                    String::new()
                },
            ))?;
            unreadable += checked.unreadable;
            unreachable += checked.unreachable;
        }
        if self.reclaim && unreadable + unreachable > 0 {
            print("nothing is given up while any file cannot be read\n")?;
        } else if self.reclaim {
            pool.metadata.reclaim().await?;
            print(
                "the drives will set aside what the restored metadata does not know, and delete it after the trash's retention\n",
            )?;
        }
        let advice = [
            (unreadable > 0).then(|| format!("files that cannot be read: {unreadable}. If `millrace status` shows drives that are down, bring them back; otherwise the data is gone, and the files marked UNREADABLE can only be deleted")),
            (unreachable > 0).then(|| format!("files that could not be checked, and may be whole: {unreachable}. Do not delete them: bring back the drive or node that is named, or mend the archive's settings, and check again")),
        ];
        let advice: Vec<String> = advice.into_iter().flatten().collect();
        ensure!(advice.is_empty(), advice.join("\n"));
        Ok(())
    }
}

#[derive(Args)]
pub struct Backup {
    #[command(flatten)]
    place: Place,
}

impl Backup {
    pub async fn run(self) -> Result<()> {
        if let Some(kubectl) = self.place.remote() {
            return kubectl.forward(&["backup"]).await;
        }
        let pool = self.place.connect(PATIENCE).await?;
        let began = Instant::now();
        let serial: u64 = pool.metadata.request_backup().await?;
        while pool.refresh().await?.backup().is_none_or(|stamp| stamp.serial < serial) {
            ensure!(
                began.elapsed() < BACKUP_DEADLINE,
                "the backup has not finished in ten minutes: see the storage daemons' logs"
            );
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        print(&format!("metadata is backed up on {} drives\n", pool.view().backup_drives().len()))
    }
}

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    place: Place,
    /// In Kubernetes: the pool's UUID, as the StorageCluster's Ready condition or status.poolId gives it
    #[arg(long, value_name = "UUID", conflicts_with = "state", value_parser = restore::parse_pool)]
    pool: Option<uuid::Uuid>,
    /// Go on even if more drives are absent than parity covers. Changes that only they have are then lost
    #[arg(long, help_heading = None)]
    incomplete: bool,
    #[command(flatten, next_help_heading = "Set for you in a storage pod")]
    engine: crate::engine::Choice,
}

impl Restore {
    pub async fn run(self) -> Result<()> {
        let pool = || {
            self.pool.context("give --state DIR for a local pool, or --pool UUID, which is status.poolId of the StorageCluster")
        };
        if let Some(kubectl) = self.place.remote() {
            let pool = pool()?.to_string();
            return kubectl
                .forward(
                    &["restore", "--pool", &pool]
                        .into_iter()
                        .chain(self.incomplete.then_some("--incomplete"))
                        .collect::<Vec<_>>(),
                )
                .await;
        }
        let cut = match self.place.state {
            Some(state) => StateDir(state).restore(self.incomplete).await?,
            None => {
                let catalog = Catalog { engine: self.engine.connect(&pod_keys()?).await? };
                restore::direct(&catalog, pool()?, self.incomplete, |step| eprintln!("{step}")).await?
            }
        };
        let age_s = unix_seconds().saturating_sub(cut.unix_s);
        print(&format!(
            "restored metadata up to its last logged change, {age_s} s ago; once the pool runs, check it with `millrace fsck`\n"
        ))
    }
}
