//! `millrace offsite`: encrypted, incremental backups in S3.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, Subcommand, ValueHint, value_parser};
use millrace_admin::{status::DATASET_PREFIX, volumes};
use millrace_client::pool::{DEFAULT_IO_TIMEOUT, PoolClient};
use millrace_core::{clock::date, ids::VolumeId, size};
use millrace_crds::Interval;
use millrace_offsite::{
    Damaged, Pruned, Repository, Sending, Summary, prune, restore, salvage, send,
    source::{DatasetRevision, VolumeSnapshot},
    target::{Folder, Target},
    verify,
};

use crate::{
    options::{
        location::Location,
        s3::{from_environment, s3_url},
        values,
    },
    output::{Output, bytes, print, table},
    process::stop_on_signal,
};

const HEADER: [&str; 7] = ["BACKUP", "OF", "TIME", "SIZE", "INODES", "SENT", "LOCKED-UNTIL"];

#[derive(Args)]
pub struct Bucket {
    #[arg(value_name = "s3://BUCKET/PREFIX", value_parser = s3_url)]
    url: String,
}

impl Bucket {
    fn open(self) -> Result<Repository> {
        Repository::new(from_environment(self.url)?)
    }
}

fn any_duration(text: &str) -> Result<Duration, &'static str> {
    Interval::parse(text).ok_or("write a duration such as 30s or 5m")
}

/// How a backup is sent, by a user or by a Job.
#[derive(Args)]
pub struct SendOptions {
    /// Have S3 Object Lock keep the backup for this long, such as 720h; nobody can lift that
    #[arg(long, value_name = "DURATION", value_parser = values::interval)]
    lock_for: Option<Duration>,
    /// How often to record what has been sent, for the next attempt to go on from
    #[arg(long, value_name = "DURATION", value_parser = any_duration, default_value = "1m")]
    save_interval: Duration,
    /// A Dataset's revision [default: the newest]
    #[arg(long, value_name = "DIGEST")]
    revision: Option<String>,
}

impl SendOptions {
    /// Backs up a snapshot or a Dataset.
    pub async fn send(
        &self,
        pool: &Arc<PoolClient>,
        volume: VolumeId,
        repository: &Repository,
    ) -> Result<Summary> {
        let sending = Sending { lock_for: self.lock_for, save_interval: self.save_interval };
        if pool.metadata.volume(volume).await?.volume.spec.is_dataset {
            let source = DatasetRevision::open(pool, volume, self.revision.as_deref()).await?;
            let sent = send(repository, &source, sending).await;
            source.close().await;
            return sent;
        }
        ensure!(self.revision.is_none(), "only a Dataset has revisions: leave --revision out");
        let source = VolumeSnapshot::open(pool, volume).await?;
        let sent = send(repository, &source, sending).await;
        source.close().await;
        sent
    }
}

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    bucket: Bucket,
    #[arg(value_hint = ValueHint::DirPath)]
    folder: PathBuf,
    /// [default: the newest]
    #[arg(long, value_name = "NAME")]
    backup: Option<String>,
    /// Restore the files that are whole, and list the others; it reads the backup twice
    #[arg(long)]
    skip_damaged: bool,
}

impl Restore {
    async fn run(self) -> Result<()> {
        let repository = self.bucket.open()?;
        let target = Folder::new(self.folder);
        let name = self.backup.as_deref();
        let restoring = async {
            if self.skip_damaged {
                return salvage(&repository, name, &target).await;
            }
            Ok((restore(&repository, name, &target).await.map_err(advise)?, Vec::new()))
        };
        let Some(outcome) = stop_on_signal()?.run_until_cancelled(restoring).await else {
            target.undo().await.context("stopped, and the folder has files that lack bytes: delete it")?;
            bail!("stopped before it was done, so nothing was restored");
        };
        let (restored, damaged) = outcome?;

        if target.not_owned() > 0 {
            eprintln!(
                "{} inodes belong to you and have no set-id bits: restore as root to keep those",
                target.not_owned()
            );
        }
        let damaged = damaged.iter().map(|path| format!("{}: it is damaged", path.display()));
        let left_out = Vec::from_iter(damaged.chain(target.left_out()));
        for item in &left_out {
            eprintln!("left out {item}");
        }
        ensure!(left_out.is_empty(), "restored {}, except for what is listed above", contents(&restored));
        print(&format!("restored {}\n", contents(&restored)))
    }
}

/// Adds to an error about a damaged object what can be done.
fn advise(error: anyhow::Error) -> anyhow::Error {
    if !error.is::<Damaged>() {
        return error;
    }
    anyhow!(
        "{error:#}, and `restore --skip-damaged` brings back the files that are. If you then delete the object, the next \
         backup sends everything again"
    )
}

#[derive(Subcommand)]
pub enum Command {
    /// Back up a snapshot or a Dataset of a local pool; in Kubernetes, a Backup does this
    Send {
        /// A snapshot as `millrace volumes` names it, or a Dataset as `millrace datasets` does
        source: String,
        #[command(flatten)]
        bucket: Bucket,
        #[command(flatten)]
        options: SendOptions,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        location: Location,
    },
    /// List the backups, oldest first
    List {
        #[command(flatten)]
        bucket: Bucket,
        #[command(flatten)]
        output: Output,
    },
    /// Write a backup's files into a new or empty folder of any file system; it needs no pool
    Restore(Restore),
    /// Read and check every byte of a backup
    Verify {
        #[command(flatten)]
        bucket: Bucket,
        /// [default: the newest]
        #[arg(long, value_name = "NAME")]
        backup: Option<String>,
    },
    /// Remove all but the newest backups and those that are locked; backups can be sent meanwhile
    Prune {
        #[command(flatten)]
        bucket: Bucket,
        /// How many to keep of each volume or Dataset
        #[arg(long, value_name = "COUNT", value_parser = value_parser!(u16).range(1..))]
        keep: u16,
    },
}

fn contents(backup: &Summary) -> String {
    let Summary { name, source, inodes, bytes, .. } = backup;
    format!("the backup {name} of {source}, with {} in {inodes} inodes", size::in_full(*bytes))
}

fn row(backup: &Summary) -> [String; HEADER.len()] {
    [
        backup.name.clone(),
        backup.source.clone(),
        date(backup.time),
        bytes(Some(backup.bytes)),
        backup.inodes.to_string(),
        bytes(Some(backup.sent_bytes)),
        backup.locked_until.map(date).unwrap_or_default(),
    ]
}

async fn find_source(pool: &PoolClient, name: &str) -> Result<VolumeId> {
    for dataset in [format!("{DATASET_PREFIX}{name}"), format!("{DATASET_PREFIX}default/{name}")] {
        if pool.metadata.find_volume(name).await?.is_none()
            && let Some(found) = pool.metadata.find_volume(&dataset).await?
        {
            return Ok(found.volume.id);
        }
    }
    Ok(volumes::find(&pool.metadata, name).await?.id)
}

async fn list(repository: &Repository, output: &Output) -> Result<()> {
    let (backups, damaged): (Vec<_>, Vec<_>) = repository.list().await?.into_iter().partition(Result::is_ok);
    let backups = Vec::from_iter(backups.into_iter().flatten());
    output.show(&backups, || table(HEADER, backups.iter().map(row)))?;
    damaged.into_iter().try_for_each(|head| head.map(drop))
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Send { source, bucket, options, output, location } => {
                ensure!(
                    location.is_local(),
                    "give --state DIR for a local pool; in Kubernetes, apply a Backup"
                );
                let repository = bucket.open()?;
                let pool = location.connect(DEFAULT_IO_TIMEOUT).await?;
                let sent = options.send(&pool, find_source(&pool, &source).await?, &repository).await?;
                output.show(&sent, || {
                    format!("sent {} for {}\n", size::in_full(sent.sent_bytes), contents(&sent))
                })
            }
            Self::List { bucket, output } => list(&bucket.open()?, &output).await,
            Self::Restore(restore) => restore.run().await,
            Self::Verify { bucket, backup } => {
                let verified = verify(&bucket.open()?, backup.as_deref()).await.map_err(advise)?;
                print(&format!("verified {}\n", contents(&verified)))
            }
            Self::Prune { bucket, keep } => {
                let Pruned { backups, packs } = prune(&bucket.open()?, keep.into()).await?;
                print(&format!("removed {backups} backups and {packs} objects of data\n"))
            }
        }
    }
}
