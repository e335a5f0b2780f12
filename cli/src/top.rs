//! `millrace top`: I/O as it happens.

use std::{
    collections::{BTreeMap, HashMap},
    io::IsTerminal,
    time::Duration,
};

use anyhow::Result;
use clap::{Args, ValueEnum, value_parser};
use millrace_diagnostics::usage::Usage;
use serde::Serialize;

use crate::{
    mounts::{Mounts, Reading},
    output::{Format, Output, bytes, print, table},
    place::Place,
};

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
    place: Place,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    #[serde(skip_serializing_if = "String::is_empty")]
    pod: String,
    volume: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    claim: Option<String>,
    read_bytes_per_second: f64,
    write_bytes_per_second: f64,
    requests_per_second: f64,
    mean_request_seconds: f64,
    /// For a volume, that of the pod that waits most.
    waiting_ratio: f64,
}

fn pod(usage: &Usage) -> String {
    if usage.namespace.is_empty() { usage.pod.clone() } else { format!("{}/{}", usage.namespace, usage.pod) }
}

impl Top {
    fn rows(&self, before: &[Reading], after: &[Reading], claims: &HashMap<String, String>) -> Vec<Row> {
        // A daemon that restarts counts afresh, from a new start.
        let key = |usage: &Usage| (pod(usage), usage.volume.clone(), usage.start_time_seconds.to_bits());
        let before: HashMap<_, _> = before.iter().map(|(usage, at)| (key(usage), (usage, *at))).collect();
        let mut rows = BTreeMap::<_, Row>::new();
        let fresh = Usage::default();
        for (new, at) in after
            .iter()
            .filter(|(usage, _)| self.namespace.as_ref().is_none_or(|name| *name == usage.namespace))
        {
            let (old, since) = before.get(&key(new)).copied().unwrap_or((&fresh, new.start_time_seconds));
            let rate = |of: fn(&Usage) -> f64| (of(new) - of(old)) / (at - since).max(self.interval as f64);
            let row = rows
                .entry((if self.by == By::Pod { pod(new) } else { String::new() }, new.volume.clone()))
                .or_default();
            row.read_bytes_per_second += rate(|usage| usage.read.bytes as f64);
            row.write_bytes_per_second += rate(|usage| usage.write.bytes as f64);
            row.requests_per_second += rate(|usage| usage.requests as f64);
            row.mean_request_seconds += rate(|usage| usage.request_seconds);
            row.waiting_ratio = row.waiting_ratio.max(rate(|usage| usage.waiting_seconds).min(1.0));
        }
        let finish = |((pod, volume), row): ((String, String), Row)| Row {
            mean_request_seconds: row.mean_request_seconds / row.requests_per_second.max(f64::MIN_POSITIVE),
            claim: claims.get(&volume).cloned(),
            pod,
            volume,
            ..row
        };
        let mut rows: Vec<Row> = rows.into_iter().map(finish).collect();
        rows.sort_by_key(|row| {
            std::cmp::Reverse(
                [row.read_bytes_per_second + row.write_bytes_per_second, row.requests_per_second]
                    .map(|rate| rate as u64),
            )
        });
        rows
    }

    pub async fn run(self) -> Result<()> {
        let is_live =
            std::io::stdout().is_terminal() && self.output.format == Format::Text && self.count.is_none();
        let mounts = Mounts::of(&self.place).await?;
        let scope =
            self.namespace.as_ref().map_or("--all-namespaces".into(), |name| format!("--namespace={name}"));
        let claims = if let Mounts::Cluster(kubectl, _) = &mounts {
            kubectl.claims(&scope).await.unwrap_or_default()
        } else {
            HashMap::new()
        };
        let mut before = mounts.read().await?;
        for _ in 0..self.count.unwrap_or(if is_live { u64::MAX } else { 1 }) {
            tokio::time::sleep(Duration::from_secs(self.interval)).await;
            let after = mounts.read().await?;
            let rows = self.rows(&before, &after, &claims);
            let cells = rows.iter().map(|row| {
                let [read, write] = [row.read_bytes_per_second, row.write_bytes_per_second]
                    .map(|rate| bytes(Some(rate as u64)));
                let latency = format!("{:.1}ms", 1e3 * row.mean_request_seconds);
                let waiting = format!("{:.0}%", 100.0 * row.waiting_ratio);
                [
                    row.pod.clone(),
                    row.claim.clone().unwrap_or(row.volume.clone()),
                    read,
                    write,
                    format!("{:.0}", row.requests_per_second),
                    latency,
                    waiting,
                ]
            });
            print(if is_live { "\x1b[H\x1b[2J" } else { "" })?;
            let subject = if self.place.state.is_some() { "MOUNT" } else { "POD" };
            self.output.show(&rows, || {
                table([subject, "VOLUME", "READ/S", "WRITE/S", "REQUESTS/S", "LATENCY", "WAITING"], cells)
            })?;
            before = after;
        }
        Ok(())
    }
}
