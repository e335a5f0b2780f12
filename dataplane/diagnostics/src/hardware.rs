//! Metrics of what a node runs on: its NVMe drives, RDMA ports and power meters, where it has them.

use std::{collections::HashMap, path::Path, time::Duration};

use millrace_telemetry::metrics::{Gauge, Scoped, Sum, Total};
use millrace_transport::rdma::{
    ports,
    ports::{attribute, names},
};

const INTERVAL: Duration = Duration::from_secs(10);

static PORT_UP: Gauge<2> = Gauge::new("rdma_port_up", "Whether an RDMA port is active", ["device", "port"]);
static PORT_ERRORS: Total<3> = Total::new(
    "rdma_port_errors",
    "An RDMA port's error counters, by their names in sysfs",
    ["device", "port", "counter"],
);
static CONGESTION: Total<3> = Total::new(
    "rdma_port_congestion",
    "An RDMA port's congestion counters, by their names in sysfs",
    ["device", "port", "counter"],
);
static ENERGY: Total<1> = Total::new("node_energy_joules", "Energy that a RAPL zone has used", ["zone"]);
static POWER: Gauge<1> = Gauge::new("node_power_watts", "What a hwmon power sensor reads", ["sensor"]);

/// The standard ones, and those of the mlx5 and rxe drivers.
const ERROR_COUNTERS: [&str; 14] = [
    "symbol_error",
    "link_downed",
    "link_error_recovery",
    "port_rcv_errors",
    "port_xmit_discards",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "out_of_sequence",
    "packet_seq_err",
    "local_ack_timeout_err",
    "out_of_seq_request",
    "rcvd_seq_err",
    "retry_exceeded_err",
    "send_err",
];
const CONGESTION_COUNTERS: [&str; 6] = [
    "port_xmit_wait",
    "np_cnp_sent",
    "np_ecn_marked_roce_packets",
    "rp_cnp_handled",
    "out_of_buffer",
    "rcvd_rnr_err",
];

fn number(path: impl AsRef<Path>) -> Option<f64> {
    attribute(path)?.parse().ok()
}

/// Counters of the hardware's, which wrap or start again. Each has its last reading.
#[derive(Default)]
struct Mirror(HashMap<String, (Scoped<Sum>, f64)>);

impl Mirror {
    fn follow<const LABELS: usize>(
        &mut self,
        total: &'static Total<LABELS>,
        labels: [&str; LABELS],
        now: f64,
        wraps_at: Option<f64>,
    ) {
        let (series, last) = self.0.entry(labels.join("/")).or_insert_with(|| (total.scoped(labels), 0.0));
        let step = now - std::mem::replace(last, now);
        series.inc_by(if step >= 0.0 { step } else { wraps_at.map_or(now, |range| (range + step).max(0.0)) });
    }

    fn read(&mut self, root: &Path) {
        let ports = ports::all(root);
        PORT_UP.replace(
            ports.iter().map(|port| ([port.device.clone(), port.number.clone()], port.is_active().into())),
        );
        let counters = ERROR_COUNTERS
            .map(|name| (&PORT_ERRORS, name))
            .into_iter()
            .chain(CONGESTION_COUNTERS.map(|name| (&CONGESTION, name)));
        for (total, name) in counters {
            for port in &ports {
                let now = ["counters", "hw_counters"]
                    .into_iter()
                    .find_map(|folder| number(port.folder.join(folder).join(name)));
                now.inspect(|now| self.follow(total, [&port.device, &port.number, name], *now, None));
            }
        }

        let zones = root.join("sys/class/powercap");
        let sensors = root.join("sys/class/hwmon");
        // Cores are part of their package, and would be counted twice.
        for zone in names(&zones).iter().filter_map(|zone| zone.strip_prefix("intel-rapl:")) {
            let folder = zones.join(format!("intel-rapl:{zone}"));
            let joules = |file| number(folder.join(file)).map(|microjoules| microjoules / 1e6);
            let name =
                attribute(folder.join("name")).filter(|name| name.starts_with("package") || name == "dram");
            if let Some((name, now)) = name.zip(joules("energy_uj")) {
                self.follow(&ENERGY, [&format!("{name}:{zone}")], now, joules("max_energy_range_uj"));
            }
        }
        POWER.replace(names(&sensors).into_iter().filter_map(|sensor| {
            let folder = sensors.join(&sensor);
            let microwatts =
                number(folder.join("power1_average")).or_else(|| number(folder.join("power1_input")))?;
            Some(([format!("{}:{sensor}", attribute(folder.join("name"))?)], microwatts / 1e6))
        }));
    }
}

/// On a thread of its own, since a sensor can take seconds to read.
pub fn watch_node() {
    std::thread::spawn(|| {
        let mut mirror = Mirror::default();
        loop {
            mirror.read(Path::new("/"));
            std::thread::sleep(INTERVAL);
        }
    });
}

#[cfg(test)]
mod tests {
    use millrace_telemetry::{metrics, scrape};

    use super::*;
    use crate::fixture::lay_out;

    #[test]
    fn counters_go_on_across_wraps_and_resets_and_cores_are_not_counted_twice() {
        let root = tempfile::tempdir().unwrap();
        let mut mirror = Mirror::default();
        lay_out(
            root.path(),
            "sys/class/powercap/intel-rapl:0/name=package-0;sys/class/powercap/intel-rapl:0/max_energy_range_uj=10000000;\
             sys/class/powercap/intel-rapl:0:0/name=core;sys/class/powercap/intel-rapl:0:0/energy_uj=5;\
             sys/class/hwmon/hwmon3/name=a \"power\\ meter\";sys/class/hwmon/hwmon3/power1_average=350000000",
        );
        for (energy, sent) in [(9_000_000, 7), (2_000_000, 1)] {
            lay_out(
                root.path(),
                &format!(
                    "sys/class/powercap/intel-rapl:0/energy_uj={energy};sys/class/infiniband/mlx5_0/ports/1/hw_counters/np_cnp_sent={sent}"
                ),
            );
            mirror.read(root.path());
        }
        let series = |name: &str| -> Vec<String> {
            let text = metrics::render();
            scrape::parse(&text)
                .filter(|sample| sample.name == name)
                .map(|sample| {
                    format!("{} {}", Vec::from_iter(sample.labels.into_values()).join(","), sample.value)
                })
                .collect()
        };
        assert_eq!(series("millrace_node_energy_joules_total"), ["package-0:0 12"]);
        assert_eq!(series("millrace_rdma_port_congestion_total"), ["np_cnp_sent,mlx5_0,1 8"]);
        assert_eq!(series("millrace_node_power_watts"), ["a \"power\\ meter\":hwmon3 350"]);
        drop(mirror);
        assert!(series("millrace_node_energy_joules_total").is_empty());
    }
}
