//! `millrace fsck`: checks every file against the drives.

use anyhow::{Result, ensure};
use clap::Args;
use millrace_client::fs::{Checked, Finding};
use millrace_files::fsck::{self, Observer};

use crate::{
    options::location::{Location, MAINTENANCE_TIMEOUT},
    output::print,
};

/// Exits with 1 if any file cannot be read, or could not be checked.
#[derive(Args)]
pub struct Fsck {
    #[command(flatten)]
    location: Location,
    /// After a restore: also give up the shards that the restored metadata does not know, once the trash's retention has passed
    #[arg(long)]
    reclaim: bool,
}

struct Printer;

impl Observer for Printer {
    fn found(&self, volume: &str, path: &str, finding: &Finding) {
        let (word, reason) = match finding {
            Finding::Degraded(reason) => ("degraded", reason),
            Finding::Unreadable(reason) => ("UNREADABLE", reason),
            Finding::Unreachable(reason) => ("UNREACHABLE", reason),
        };
        let _ = print(&format!("{word}  {volume}:{}  ({reason})\n", path.escape_debug()));
    }

    fn checked(&self, volume: &str, checked: &Checked) -> Result<()> {
        let Checked { files, shards, degraded, unreadable, unreachable, .. } = checked;
        let unchecked = if *unreachable > 0 { format!(", {unreachable} not checked") } else { String::new() };
        print(&format!(
            "{volume}: {files} files, {shards} shards; {degraded} degraded, {unreadable} \
             unreadable{unchecked}\n"
        ))
    }
}

impl Fsck {
    pub async fn run(self) -> Result<()> {
        if self.location.is_remote() {
            ensure!(
                !self.reclaim || self.location.names_kubernetes(),
                "--reclaim deletes for good, so say where: --state DIR, or --cluster NAME"
            );
            let arguments: &[&str] = if self.reclaim { &["--reclaim"] } else { &[] };
            return self.location.cluster().await?.forward("fsck", arguments).await;
        }

        let pool = self.location.connect(MAINTENANCE_TIMEOUT).await?;
        let damage = fsck::check(&pool, &Printer).await?;
        if self.reclaim && damage.is_none() {
            pool.metadata.reclaim().await?;
            print(
                "the drives will set aside what the restored metadata does not know, and delete it after \
                 the trash's retention\n",
            )?;
        } else if self.reclaim {
            print("nothing is given up while any file cannot be read\n")?;
        }
        damage.ensure_none()
    }
}
