//! The rates of I/O between two readings of a pool's mounts.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use serde::Serialize;

use crate::usage::{Reading, Usage};

/// What a row stands for.
#[derive(Clone, Copy)]
pub enum Grouping {
    PodAndVolume,
    Volume,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    /// Empty if the row is a whole volume's.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub pod: String,
    pub volume: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    pub read_bytes_per_second: f64,
    pub write_bytes_per_second: f64,
    pub requests_per_second: f64,
    pub mean_request_seconds: f64,
    /// The part of the time in which a request was unanswered. For a volume, that of the pod that waits most.
    pub waiting_ratio: f64,
}

/// Which rows to make.
pub struct Query<'a> {
    pub grouping: Grouping,
    /// Leaves out the pods of other namespaces.
    pub namespace: Option<&'a str>,
    /// The pause between the readings. No rate is taken over less.
    pub interval: Duration,
    /// Each volume's claim, as NAMESPACE/NAME.
    pub claims: &'a HashMap<String, String>,
}

/// One run of a mount's counters. A daemon that restarts counts afresh, from a new start time.
#[derive(PartialEq, Eq, Hash)]
struct CounterRun<'a> {
    namespace: &'a str,
    pod: &'a str,
    volume: &'a str,
    start_time_bits: u64,
}

impl<'a> CounterRun<'a> {
    fn of(usage: &'a Usage) -> Self {
        Self {
            namespace: &usage.namespace,
            pod: &usage.pod,
            volume: &usage.volume,
            start_time_bits: usage.start_time_seconds.to_bits(),
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RowName {
    pod: String,
    volume: String,
}

/// The sums of the rates of a row's mounts.
#[derive(Default)]
struct Rates {
    read_bytes: f64,
    write_bytes: f64,
    requests: f64,
    request_seconds: f64,
    /// The greatest, not the sum.
    waiting_seconds: f64,
}

impl Rates {
    fn add(&mut self, old: &Usage, new: &Usage, seconds: f64) {
        let rate = |counter: fn(&Usage) -> f64| (counter(new) - counter(old)) / seconds;
        self.read_bytes += rate(|usage| usage.read_bytes as f64);
        self.write_bytes += rate(|usage| usage.written_bytes as f64);
        self.requests += rate(|usage| usage.requests as f64);
        self.request_seconds += rate(|usage| usage.request_seconds);
        self.waiting_seconds = self.waiting_seconds.max(rate(|usage| usage.waiting_seconds).min(1.0));
    }
}

impl Query<'_> {
    fn row_name(&self, usage: &Usage) -> RowName {
        let pod = match self.grouping {
            Grouping::Volume => String::new(),
            Grouping::PodAndVolume if usage.namespace.is_empty() => usage.pod.clone(),
            Grouping::PodAndVolume => format!("{}/{}", usage.namespace, usage.pod),
        };
        RowName { pod, volume: usage.volume.clone() }
    }

    fn row(&self, RowName { pod, volume }: RowName, rates: &Rates) -> Row {
        Row {
            pod,
            claim: self.claims.get(&volume).cloned(),
            volume,
            read_bytes_per_second: rates.read_bytes,
            write_bytes_per_second: rates.write_bytes,
            requests_per_second: rates.requests,
            mean_request_seconds: rates.request_seconds / rates.requests.max(f64::MIN_POSITIVE),
            waiting_ratio: rates.waiting_seconds,
        }
    }

    /// The rows, busiest first. A mount that is not in `before` is counted from its start.
    pub fn rows(&self, before: &[Reading], after: &[Reading]) -> Vec<Row> {
        let before: HashMap<_, _> =
            before.iter().map(|reading| (CounterRun::of(&reading.usage), reading)).collect();
        let mut rates = BTreeMap::<_, Rates>::new();
        for new in after {
            if self.namespace.is_some_and(|namespace| namespace != new.usage.namespace) {
                continue;
            }
            let start = Reading { usage: Usage::default(), at_seconds: new.usage.start_time_seconds };
            let old = before.get(&CounterRun::of(&new.usage)).copied().unwrap_or(&start);
            let seconds = (new.at_seconds - old.at_seconds).max(self.interval.as_secs_f64());
            rates.entry(self.row_name(&new.usage)).or_default().add(&old.usage, &new.usage, seconds);
        }

        let mut rows: Vec<Row> = rates.into_iter().map(|(name, rates)| self.row(name, &rates)).collect();
        rows.sort_by_key(|row| {
            let bytes_per_second = row.read_bytes_per_second + row.write_bytes_per_second;
            Reverse([bytes_per_second as u64, row.requests_per_second as u64])
        });
        rows
    }
}
