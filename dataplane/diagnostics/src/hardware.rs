//! Metrics of what a node runs on: its RDMA ports and power meters, where it has them.

use std::{collections::HashMap, path::Path, time::Duration};

use millrace_telemetry::metrics::{Gauge, Scoped, Sum, Total};
use millrace_transport::rdma::{
    ports,
    ports::{Port, attribute, names},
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

/// The standard error counters, and those of the mlx5 and rxe drivers.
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

/// The exported copy of one of the hardware's counters.
struct Mirrored {
    series: Scoped<Sum>,
    last_reading: f64,
}

/// Copies the hardware's counters, which may wrap or start again, into series that only rise.
#[derive(Default)]
struct Mirror {
    /// By their labels' values.
    counters: HashMap<String, Mirrored>,
}

impl Mirror {
    /// Adds what a counter has gained. One that has fallen has wrapped at `wraps_at`, or else has started from zero.
    fn follow<const LABELS: usize>(
        &mut self,
        total: &'static Total<LABELS>,
        labels: [&str; LABELS],
        reading: f64,
        wraps_at: Option<f64>,
    ) {
        let new = || Mirrored { series: total.scoped(labels), last_reading: 0.0 };
        let counter = self.counters.entry(labels.join("/")).or_insert_with(new);
        let step = reading - counter.last_reading;
        let gain = match wraps_at {
            _ if step >= 0.0 => step,
            Some(range) => (range + step).max(0.0),
            None => reading,
        };
        counter.series.inc_by(gain);
        counter.last_reading = reading;
    }

    fn read_port_counters(&mut self, port: &Port, total: &'static Total<3>, counters: &[&str]) {
        for name in counters {
            let read = |folder| number(port.folder.join(folder).join(name));
            if let Some(reading) = read("counters").or_else(|| read("hw_counters")) {
                self.follow(total, [&port.device, &port.number, name], reading, None);
            }
        }
    }

    fn read_ports(&mut self, root: &Path) {
        let ports = ports::all(root);
        PORT_UP.replace(
            ports.iter().map(|port| ([port.device.clone(), port.number.clone()], port.is_active().into())),
        );
        for port in &ports {
            self.read_port_counters(port, &PORT_ERRORS, &ERROR_COUNTERS);
            self.read_port_counters(port, &CONGESTION, &CONGESTION_COUNTERS);
        }
    }

    fn read_energy(&mut self, root: &Path) {
        let zones = root.join("sys/class/powercap");
        for zone in names(&zones).iter().filter_map(|zone| zone.strip_prefix("intel-rapl:")) {
            let folder = zones.join(format!("intel-rapl:{zone}"));
            let joules = |file| number(folder.join(file)).map(|microjoules| microjoules / 1e6);
            // Cores are part of their package, and would be counted twice.
            if let Some(name) = attribute(folder.join("name"))
                && (name.starts_with("package") || name == "dram")
                && let Some(reading) = joules("energy_uj")
            {
                self.follow(&ENERGY, [&format!("{name}:{zone}")], reading, joules("max_energy_range_uj"));
            }
        }
    }

    fn read(&mut self, root: &Path) {
        self.read_ports(root);
        self.read_energy(root);
        read_power(root);
    }
}

fn read_power(root: &Path) {
    let sensors = root.join("sys/class/hwmon");
    POWER.replace(names(&sensors).into_iter().filter_map(|sensor| {
        let folder = sensors.join(&sensor);
        let microwatts =
            number(folder.join("power1_average")).or_else(|| number(folder.join("power1_input")))?;
        let name = attribute(folder.join("name"))?;
        Some(([format!("{name}:{sensor}")], microwatts / 1e6))
    }));
}

/// Keeps this node's metrics up to date. It has a thread of its own, since a sensor can take seconds to read.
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
    use millrace_telemetry::metrics;

    use super::*;
    use crate::{fixture::lay_out, samples};

    /// Each series of a metric, as the values of these labels and then its own.
    fn series(name: &str, labels: &[&str]) -> Vec<String> {
        let text = metrics::render();
        let show = |sample| {
            let values: Vec<&str> = labels.iter().map(|label| samples::label(&sample, label)).collect();
            format!("{} {}", values.join(","), sample.number())
        };
        samples::parse(&text, name).map(show).collect()
    }

    #[test]
    fn counters_go_on_across_wraps_and_resets_and_cores_are_not_counted_twice() {
        let root = tempfile::tempdir().unwrap();
        let classes = root.path().join("sys/class");
        lay_out(
            &classes,
            &[
                ("powercap/intel-rapl:0/name", "package-0"),
                ("powercap/intel-rapl:0/max_energy_range_uj", "10000000"),
                ("powercap/intel-rapl:0:0/name", "core"),
                ("powercap/intel-rapl:0:0/energy_uj", "5"),
                ("hwmon/hwmon3/name", "a \"power\\ meter\""),
                ("hwmon/hwmon3/power1_average", "350000000"),
            ],
        );

        let mut mirror = Mirror::default();
        for (energy, sent) in [("9000000", "7"), ("2000000", "1")] {
            lay_out(&classes, &[("powercap/intel-rapl:0/energy_uj", energy)]);
            lay_out(&classes, &[("infiniband/mlx5_0/ports/1/hw_counters/np_cnp_sent", sent)]);
            mirror.read(root.path());
        }

        let energy = || series("millrace_node_energy_joules_total", &["zone"]);
        let congestion = series("millrace_rdma_port_congestion_total", &["counter", "device", "port"]);
        assert_eq!(energy(), ["package-0:0 12"]);
        assert_eq!(congestion, ["np_cnp_sent,mlx5_0,1 8"]);
        assert_eq!(series("millrace_node_power_watts", &["sensor"]), ["a \"power\\ meter\":hwmon3 350"]);
        drop(mirror);
        assert!(energy().is_empty());
    }
}
