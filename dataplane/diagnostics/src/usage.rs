//! What each mount has done, from its process's metrics.

use std::{collections::BTreeMap, io, time::UNIX_EPOCH};

use millrace_telemetry::socket;
use nom_openmetrics::Sample;

use crate::samples::{self, label};

const METRIC_PREFIX: &str = "millrace_mount_";

/// What one pod has done on one volume, since `start_time_seconds`.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// Empty for a local pool.
    pub namespace: String,
    /// For a local pool, the mount's folder.
    pub pod: String,
    pub volume: String,
    /// When counting began, since the Unix epoch. A daemon that restarts counts afresh.
    pub start_time_seconds: f64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// How many requests there were, of every kind.
    pub requests: u64,
    /// The sum of those requests' times.
    pub request_seconds: f64,
    /// The time in which any request was unanswered.
    pub waiting_seconds: f64,
}

/// A mount's usage at one instant.
pub struct Reading {
    pub usage: Usage,
    /// When it was read, since the Unix epoch.
    pub at_seconds: f64,
}

/// The labels that tell one mount's series from another's.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct MountLabels {
    namespace: String,
    pod: String,
    volume: String,
}

impl Usage {
    /// Takes in one sample of this mount's.
    fn add(&mut self, sample: &Sample) {
        let value = sample.number();
        let count = value as u64;
        let is_read = label(sample, "operation") == "read";

        match sample.name().trim_start_matches(METRIC_PREFIX) {
            "start_time_seconds" => self.start_time_seconds = value,
            "request_bytes_sum" if is_read => self.read_bytes = count,
            "request_bytes_sum" => self.written_bytes = count,
            "request_seconds_sum" => self.request_seconds += value,
            "request_seconds_count" => self.requests += count,
            "waiting_seconds_total" => self.waiting_seconds = value,
            _ => {}
        }
    }
}

/// The usage of each mount in one process's metrics, which must have just been fetched.
pub fn readings(metrics: &str) -> Vec<Reading> {
    let at_seconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    let mut mounts = BTreeMap::<_, Usage>::new();
    for sample in samples::parse(metrics, METRIC_PREFIX) {
        let labels = MountLabels {
            namespace: label(&sample, "workload_namespace").into(),
            pod: label(&sample, "workload_pod").into(),
            volume: label(&sample, "volume").into(),
        };
        mounts.entry(labels).or_default().add(&sample);
    }

    let reading = |(MountLabels { namespace, pod, volume }, usage)| Reading {
        usage: Usage { namespace, pod, volume, ..usage },
        at_seconds,
    };
    mounts.into_iter().map(reading).collect()
}

/// The usage of each mount whose process, on this machine, offers its metrics under `group`.
pub fn gather(group: &str) -> io::Result<Vec<Reading>> {
    Ok(socket::gather(group)?.iter().flat_map(|metrics| readings(metrics)).collect())
}

#[cfg(test)]
mod tests {
    use millrace_telemetry::metrics::{self, Histogram};

    use super::*;

    #[test]
    fn a_mount_is_read_back_whatever_its_folder_is_called() {
        const FOLDER: &str = "/a \"b\",c=\"d\"} 1\n{e}\\n\\";
        // The manual lists every metric that is declared in the usual way, which this one avoids.
        let labels = ["volume", "workload_namespace", "workload_pod", "operation"];
        let sizes = Box::leak(Box::new(Histogram::<4>::bytes("mount_request_bytes", "Sizes", labels)));
        let reads = sizes.scoped(["v", "", FOLDER, "read"]);
        reads.observe(100.0);
        reads.observe(2e6);

        let readings = readings(&metrics::render());
        let [Reading { usage, .. }] = &readings[..] else { panic!("{} mounts", readings.len()) };
        assert_eq!([&*usage.namespace, &*usage.pod, &*usage.volume], ["", FOLDER, "v"]);
        assert_eq!([usage.read_bytes, usage.written_bytes], [2_000_100, 0]);
    }
}
