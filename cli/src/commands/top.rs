//! `millrace top`: shows I/O as it happens.

use std::{collections::HashMap, io::IsTerminal, time::Duration};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use millrace_diagnostics::{
    top::{Grouping, Query, Row},
    usage::{self, Reading},
};
use millrace_local::mount::pool_name;
use millrace_plugin::usage::ClientDaemons;

use crate::{
    options::location::{Location, REPORT_TIMEOUT},
    output::{Format, Output, bytes, print, table},
};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum By {
    /// A row for each pod and volume
    Pod,
    Volume,
}

#[derive(Args)]
pub struct Top {
    /// What a row is
    #[arg(long, value_enum, default_value_t = By::Pod)]
    by: By,
    /// Only the pods of this namespace
    #[arg(short, long, value_name = "NAME", conflicts_with = "state")]
    namespace: Option<String>,
    /// The seconds that each table covers
    #[arg(long, value_name = "SECONDS", default_value_t = 2, value_parser = value_parser!(u64).range(1..=3600))]
    interval: u64,
    /// How many tables to print [default: one, or without end on a terminal]
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    location: Location,
}

fn cells(row: &Row) -> [String; 7] {
    [
        row.pod.clone(),
        row.claim.as_ref().unwrap_or(&row.volume).clone(),
        bytes(Some(row.read_bytes_per_second as u64)),
        bytes(Some(row.write_bytes_per_second as u64)),
        format!("{:.0}", row.requests_per_second),
        format!("{:.1}ms", 1e3 * row.mean_request_seconds),
        format!("{:.0}%", 100.0 * row.waiting_ratio),
    ]
}

impl Top {
    /// Prints the tables. `claims` has each volume's claim, and `read` reads every mount's usage.
    async fn watch(
        &self,
        claims: &HashMap<String, String>,
        read: impl AsyncFn() -> Result<Vec<Reading>>,
    ) -> Result<()> {
        let query = Query {
            grouping: match self.by {
                By::Pod => Grouping::PodAndVolume,
                By::Volume => Grouping::Volume,
            },
            namespace: self.namespace.as_deref(),
            interval: Duration::from_secs(self.interval),
            claims,
        };
        let subject = if self.location.is_local() { "MOUNT" } else { "POD" };
        let header = [subject, "VOLUME", "READ/S", "WRITE/S", "REQUESTS/S", "LATENCY", "WAITING"];
        let is_live =
            std::io::stdout().is_terminal() && self.output.format == Format::Text && self.count.is_none();

        let mut before = read().await?;
        for _ in 0..self.count.unwrap_or(if is_live { u64::MAX } else { 1 }) {
            tokio::time::sleep(query.interval).await;
            let after = read().await?;
            let rows = query.rows(&before, &after);
            if is_live {
                print(CLEAR_SCREEN)?;
            }
            self.output.show(&rows, || table(header, rows.iter().map(cells)))?;
            before = after;
        }
        Ok(())
    }

    pub async fn run(self) -> Result<()> {
        if self.location.is_local() {
            let pool_name = pool_name(&*self.location.connect(REPORT_TIMEOUT).await?);
            return self.watch(&HashMap::new(), async || Ok(usage::gather(&pool_name)?)).await;
        }

        ensure!(self.location.is_remote(), "run this where kubectl works, not in a pod");
        let cluster = self.location.cluster().await?;
        let daemons = ClientDaemons::find(&cluster).await?;
        let claims = cluster.claim_names(self.namespace.as_deref()).await.unwrap_or_default();
        self.watch(&claims, async || daemons.read().await).await
    }
}
