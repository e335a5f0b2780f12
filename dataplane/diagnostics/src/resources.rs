//! Finding what a process has to work with, from which its [sizes](millrace_core::sizes) follow.

use std::path::Path;

use millrace_core::sizes::Resources;
use millrace_transport::{
    peers::Mode,
    rdma::ports::{self, attribute, names},
};

/// What is assumed where no link reports its speed, as in most clouds. They give a machine about this much for each core.
const GBIT_PER_CORE: u64 = 1;
const LEAST_ASSUMED_GBIT: u64 = 10;

/// What this process has. `root` is where `/` is.
pub fn of_process(root: &Path, transport: Mode) -> Resources {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let machine = rustix::system::sysinfo();
    let machine_bytes = machine.totalram as usize * machine.mem_unit as usize;
    let speeds = link_speeds(root, transport);
    let assumed_gbit = (cores as u64 * GBIT_PER_CORE).max(LEAST_ASSUMED_GBIT);
    let is_namespace = |name: &&String| name.starts_with("nvme") && !name.contains('c');
    Resources {
        cores,
        memory_bytes: machine_bytes.min(memory_limit(root).unwrap_or(usize::MAX)),
        link_gbit: if speeds.is_empty() { assumed_gbit } else { speeds.iter().sum() },
        links: speeds.len().max(1) as u64,
        drives: names(root.join("sys/block")).iter().filter(is_namespace).count(),
    }
}

/// The least limit of the process's control group and of those above it, in either version of the hierarchy.
fn memory_limit(root: &Path) -> Option<usize> {
    let groups = attribute(root.join("proc/self/cgroup"))?;
    let limits = groups.lines().filter_map(|line| {
        let (hierarchy, file, group) = match line.split_once(':')?.1.split_once(':')? {
            ("", group) => ("", "memory.max", group),
            ("memory", group) => ("memory", "memory.limit_in_bytes", group),
            _ => return None,
        };
        let top = root.join("sys/fs/cgroup").join(hierarchy);
        let limit = |group: &Path| attribute(top.join(group).join(file))?.parse().ok();
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(limit).min()
    });
    limits.min()
}

/// The speed in Gbit/s of each RDMA port that can be used or, if there is none, of each physical interface that is up.
fn link_speeds(root: &Path, transport: Mode) -> Vec<u64> {
    let usable = ports::all(root).into_iter().filter(ports::Port::is_usable);
    let rdma = Vec::from_iter(usable.filter_map(|port| port.gbit()).map(|gbit| gbit.ceil() as u64));
    if !rdma.is_empty() && transport != Mode::Tcp {
        return rdma;
    }
    let class = root.join("sys/class/net");
    let speed = |name: String| {
        let interface = class.join(name);
        let is_up = interface.join("device").exists() && attribute(interface.join("operstate"))? == "up";
        let mbit: u64 = attribute(interface.join("speed"))?.parse().ok()?;
        (is_up && mbit > 0).then(|| mbit.div_ceil(1000))
    };
    names(&class).into_iter().filter_map(speed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::lay_out;

    #[test]
    fn links_drives_and_the_memory_limit_are_read_from_the_kernel() {
        let root = tempfile::tempdir().unwrap();
        let with = |files: &[(&str, &str)]| {
            lay_out(root.path(), files);
            of_process(root.path(), Mode::Auto)
        };
        let link = |name: &str, speed: &str| {
            let files = [("device/x", ""), ("operstate", "up"), ("speed", speed)];
            lay_out(&root.path().join("sys/class/net").join(name), &files);
        };
        link("cloud0", "-1");
        let unknown =
            with(&[("sys/class/net/veth0/operstate", "up"), ("sys/class/net/veth0/speed", "10000")]);
        assert_eq!((unknown.link_gbit, unknown.links), ((unknown.cores as u64).max(10), 1));

        link("eth0", "100000");
        link("eth1", "100000");
        let efa = [
            ("sys/class/infiniband/efa_0/node_type", "7: unspecified"),
            ("sys/class/infiniband/efa_0/ports/1/state", "4: ACTIVE"),
            ("sys/class/infiniband/efa_0/ports/1/rate", "100 Gb/sec (4X EDR)"),
        ];
        assert_eq!((with(&efa).link_gbit, with(&[]).links), (200, 2));

        let found = with(&[
            ("sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE"),
            ("sys/class/infiniband/mlx5_0/ports/1/rate", "400 Gb/sec (4X NDR)"),
            ("sys/block/nvme0n1/x", ""),
            ("sys/block/nvme0c0n1/x", ""),
            ("sys/block/loop0/x", ""),
            ("proc/self/cgroup", "0::/pod/container"),
            ("sys/fs/cgroup/pod/memory.max", "536870912"),
            ("sys/fs/cgroup/pod/container/memory.max", "max"),
        ]);
        assert_eq!((found.link_gbit, found.links, found.drives, found.memory_bytes), (400, 1, 1, 512 << 20));

        assert_eq!(of_process(root.path(), Mode::Tcp).link_gbit, 200);

        let older =
            [("proc/self/cgroup", "4:memory:/pod"), ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4096")];
        assert_eq!(with(&older).memory_bytes, 4096);
    }
}
