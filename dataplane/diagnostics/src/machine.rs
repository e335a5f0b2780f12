//! Whether a node has what Millrace needs. Nothing here changes anything, and all of it blocks.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::Command,
};

use millrace_core::size;
use millrace_transport::rdma::{
    ports,
    ports::{Port, attribute, names},
};

use crate::Finding;

const CAP_IPC_LOCK: u32 = 14;
/// A client's buffers, with room to spare.
const LOCKED_BYTES: u64 = 1 << 30;
/// RoCE's largest packet, with its headers.
const ROCE_MTU: u32 = 4200;
/// `f_type` of XFS and ext4.
const GDS_FILE_SYSTEMS: [u64; 2] = [0x5846_5342, 0xef53];

pub struct Machine {
    /// Where `/` is.
    pub root: PathBuf,
    /// `None` in a pod, which cannot see it.
    pub kubelet_dir: Option<PathBuf>,
    pub cache_dir: PathBuf,
    pub may_use_rdma: bool,
}

impl Machine {
    fn read(&self, path: &str) -> Option<String> {
        attribute(self.root.join(path))
    }

    pub fn examine(&self) -> Vec<Finding> {
        let ports = if self.may_use_rdma { ports::all(&self.root) } else { Vec::new() };
        let mut findings = vec![self.fuse(), self.kernel(), self.io_uring()];
        findings.extend(self.kubelet_dir.as_deref().map(|folder| self.propagation(folder)));
        if !self.may_use_rdma {
            findings.push(Finding::skipped("rdma", "the transport is TCP"));
        } else if ports.is_empty() {
            findings.push(Finding::skipped(
                "rdma",
                "there is no RDMA device, so this node uses TCP; if it has one, load its driver",
            ));
        } else {
            findings.push(self.verbs());
        }
        findings.push(self.locked_memory(!ports.is_empty()));
        findings.extend(ports.iter().flat_map(|port| self.port(port)));
        findings.push(self.gpu_direct());
        findings
    }

    fn fuse(&self) -> Finding {
        match File::options().read(true).write(true).open(self.root.join("dev/fuse")) {
            Ok(_) => Finding::ok("fuse", "/dev/fuse opens"),
            Err(error) => Finding::error(
                "fuse",
                format!("/dev/fuse: {error}"),
                "run `modprobe fuse`, add fuse to /etc/modules-load.d, and give the device mode 666",
            ),
        }
    }

    fn kernel(&self) -> Finding {
        let release = self.read("proc/sys/kernel/osrelease").unwrap_or_default();
        let version: Vec<u32> =
            release.split(['.', '-']).take(2).map_while(|part| part.parse().ok()).collect();
        let upgrade = "upgrade to Linux 6.9 or later";
        let lacks = |what| format!("Linux {release}: {what}");
        match &version[..] {
            old if old < &[5, 14] => Finding::error("kernel", lacks("Millrace needs 5.14"), upgrade),
            old if old < &[6, 6] => Finding::warning(
                "kernel",
                lacks(
                    "streams go through the page cache, and a client daemon's crash fails the requests in progress",
                ),
                upgrade,
            ),
            old if old < &[6, 9] => Finding::warning(
                "kernel",
                lacks("a client daemon's crash fails the requests in progress"),
                upgrade,
            ),
            _ => Finding::ok("kernel", lacks("FUSE can resend requests, and stream past the page cache")),
        }
    }

    fn io_uring(&self) -> Finding {
        match millrace_target::try_io_uring() {
            Ok(()) => Finding::ok("io_uring", "it is allowed"),
            Err(error) => Finding::warning(
                "io_uring",
                format!("drives would use threads, which are slower: {error}"),
                "on storage nodes, run `sysctl kernel.io_uring_disabled=0`, and allow it in any seccomp profile",
            ),
        }
    }

    fn propagation(&self, folder: &Path) -> Finding {
        let check = "propagation";
        let shown = folder.display();
        let Ok(folder) = self.root.join(folder.strip_prefix("/").unwrap_or(folder)).canonicalize() else {
            return Finding::skipped(
                check,
                format!("there is no {shown}; --kubelet-dir names another folder"),
            );
        };
        let table = self.read("proc/self/mountinfo").unwrap_or_default();
        let mounts =
            table.lines().filter_map(|line| Some((line.split(' ').nth(4)?, line.contains(" shared:"))));
        match mounts
            .filter(|(point, _)| folder.starts_with(self.root.join(&point[1..])))
            .max_by_key(|(point, _)| point.len())
        {
            Some((point, false)) => Finding::error(
                check,
                format!("{shown} is on {point}, which is not a shared mount"),
                format!("run `mount --make-rshared {point}`, at each boot too"),
            ),
            Some(_) => Finding::ok(check, format!("{shown} is on a shared mount")),
            None => Finding::skipped(check, "the mount table cannot be read"),
        }
    }

    fn locked_memory(&self, has_rdma: bool) -> Finding {
        let field = |file: &str, name: &str, column| {
            Some(
                self.read(file)?
                    .lines()
                    .find_map(|line| line.strip_prefix(name))?
                    .split_whitespace()
                    .nth(column)?
                    .to_owned(),
            )
        };
        let capabilities =
            field("proc/self/status", "CapEff:", 0).and_then(|bits| u64::from_str_radix(&bits, 16).ok());
        let limit =
            field("proc/self/limits", "Max locked memory", 1).and_then(|hard| hard.parse::<u64>().ok());
        match limit.filter(|_| capabilities.unwrap_or(0) >> CAP_IPC_LOCK & 1 == 0) {
            None => Finding::ok("memlock", "locked memory is not limited"),
            Some(limit) if limit < LOCKED_BYTES && has_rdma => Finding::error(
                "memlock",
                format!("only {} can be locked, and RDMA needs 1Gi", size::display(limit)),
                "run as root, or set memlock to unlimited in /etc/security/limits.conf",
            ),
            Some(limit) => Finding::ok(
                "memlock",
                format!("{} can be locked, which is enough here", size::display(limit)),
            ),
        }
    }

    fn verbs(&self) -> Finding {
        let devices = names(self.root.join("dev/infiniband"));
        match devices.contains("rdma_cm") && devices.iter().any(|name| name.starts_with("uverbs")) {
            true => Finding::ok("rdma", "/dev/infiniband has the verbs devices and rdma_cm"),
            false => Finding::error(
                "rdma",
                "/dev/infiniband lacks rdma_cm or a verbs device",
                "run `modprobe -a ib_uverbs rdma_ucm`, and restart Millrace's pods on this node",
            ),
        }
    }

    fn port(&self, port: &Port) -> Vec<Finding> {
        let name = format!("{} port {}", port.device, port.number);
        let read = |file: &str| attribute(port.folder.join(file)).unwrap_or_default();
        if !port.is_active() {
            return vec![Finding::warning(
                "rdma",
                format!("{name} is down"),
                "if it should be in use, check its cable, its interface and, on InfiniBand, the subnet manager",
            )];
        }
        let mut findings =
            vec![Finding::ok("rdma", format!("{name} is active: {}, {}", read("link_layer"), read("rate")))];
        if read("link_layer") != "Ethernet" {
            return findings;
        }
        let is_routable = |index: &String| {
            read(&format!("gid_attrs/types/{index}")) == "RoCE v2"
                && read(&format!("gids/{index}")).starts_with("0000:0000:0000:0000:0000:ffff:")
        };
        let Some(index) = names(port.folder.join("gids")).into_iter().find(is_routable) else {
            findings.push(Finding::warning(
                "gid",
                format!("{name} has no RoCE v2 GID for an IPv4 address"),
                "if it should be in use, give its interface an IPv4 address",
            ));
            return findings;
        };
        let interface = read(&format!("gid_attrs/ndevs/{index}"));
        let mode = self.read(&format!(
            "sys/kernel/config/rdma_cm/{}/ports/{}/default_roce_mode",
            port.device, port.number
        ));
        findings.push(match mode.filter(|mode| mode != "RoCE v2") {
            Some(mode) => Finding::warning(
                "gid",
                format!("{name} connects with {mode}, which no router passes"),
                format!("run `cma_roce_mode -d {} -p {} -m 2`", port.device, port.number),
            ),
            None => Finding::ok("gid", format!("{name} has the RoCE v2 GID {index}, on {interface}")),
        });
        findings.push(
            match self.read(&format!("sys/class/net/{interface}/mtu")).and_then(|mtu| mtu.parse::<u32>().ok())
            {
                Some(mtu) if mtu < ROCE_MTU => Finding::warning(
                    "mtu",
                    format!("{interface} has an MTU of {mtu}, so RoCE cannot use 4 KiB packets"),
                    format!("run `ip link set {interface} mtu 9000`, after raising it on the switches"),
                ),
                Some(mtu) => Finding::ok("mtu", format!("{interface} has an MTU of {mtu}")),
                None => Finding::skipped("mtu", format!("{interface} is in another network namespace")),
            },
        );
        let shown = Command::new("dcb").args(["pfc", "show", "dev", &interface]).output();
        findings.push(flow_control(
            &interface,
            &shown.map(|shown| String::from_utf8_lossy(&shown.stdout).into_owned()).unwrap_or_default(),
        ));
        findings.push(self.congestion_control(&interface));
        findings
    }

    /// Only the mlx5 driver shows it, for each side and priority.
    fn congestion_control(&self, interface: &str) -> Finding {
        let folder = format!("sys/class/net/{interface}/ecn");
        let is_on = |side: &str| {
            (0..8).any(|priority| {
                self.read(&format!("{folder}/{side}/enable/{priority}")).as_deref() == Some("1")
            })
        };
        match self.root.join(&folder).exists().then(|| is_on("roce_np") && is_on("roce_rp")) {
            None => Finding::skipped("ecn", format!("the driver of {interface} does not show it")),
            Some(true) => Finding::ok("ecn", format!("{interface} answers and heeds congestion marks")),
            Some(false) => Finding::warning(
                "ecn",
                format!("{interface} ignores congestion marks"),
                format!("write 1 to /{folder}/roce_np/enable/PRIORITY, and the same under roce_rp"),
            ),
        }
    }

    fn gpu_direct(&self) -> Finding {
        let check = "gpudirect";
        let cache = self.cache_dir.display();
        if !self.root.join("sys/module/nvidia").exists() {
            return Finding::skipped(check, "no NVIDIA driver is loaded");
        }
        let kind = self
            .cache_dir
            .ancestors()
            .find_map(|folder| rustix::fs::statfs(folder).ok())
            .map(|stats| stats.f_type as u64);
        let groups = self.root.join("sys/kernel/iommu_groups");
        let translates = names(&groups).iter().any(|group| {
            attribute(groups.join(group).join("type")).is_some_and(|kind| kind.starts_with("DMA"))
        });
        if !self.root.join("sys/module/nvidia_fs").exists() {
            Finding::warning(
                check,
                "nvidia_fs is not loaded, so cuFile may copy through the CPU",
                "if you use GPUDirect Storage, install nvidia-fs, or set gds.enabled in the GPU Operator",
            )
        } else if !kind.is_some_and(|kind| GDS_FILE_SYSTEMS.contains(&kind)) {
            Finding::warning(
                check,
                format!("{cache} is not on XFS or ext4"),
                "put spec.clients.cache.directory on XFS or ext4, on local NVMe",
            )
        } else if translates {
            Finding::warning(
                check,
                "the IOMMU translates DMA, which slows or stops it",
                "boot with iommu=off, or at least iommu=pt",
            )
        } else {
            Finding::ok(check, format!("nvidia_fs is loaded, and {cache} is on XFS or ext4"))
        }
    }
}

/// `shown` is what `dcb pfc show` prints.
fn flow_control(interface: &str, shown: &str) -> Finding {
    let Some(line) = shown.lines().find_map(|line| line.strip_prefix("prio-pfc ")) else {
        return Finding::skipped("pfc", format!("`dcb pfc show dev {interface}` does not show it"));
    };
    match &line.split_whitespace().filter_map(|entry| entry.strip_suffix(":on")).collect::<Vec<_>>()[..] {
        [] => Finding::warning(
            "pfc",
            format!("{interface} has no lossless priority"),
            format!(
                "if the fabric is lossless, run `dcb pfc set dev {interface} prio-pfc 3:on`, and set spec.network.dscp to match"
            ),
        ),
        on => Finding::ok("pfc", format!("{interface} is lossless for priority {}", on.join(", "))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Level, fixture::lay_out};

    #[test]
    fn each_fault_of_a_node_is_found_and_goes_when_it_is_mended() {
        let root = tempfile::tempdir().unwrap();
        let machine = Machine {
            root: root.path().into(),
            kubelet_dir: Some("/var/kubelet".into()),
            cache_dir: "/proc".into(),
            may_use_rdma: true,
        };
        let faults = |files: &str| {
            lay_out(root.path(), &files.replace("PORT", "sys/class/infiniband/mlx5_0/ports/1"));
            let findings = machine
                .examine()
                .into_iter()
                .filter(|finding| finding.fix.is_some() && finding.check != "io_uring");
            findings.map(|finding| finding.check).collect::<Vec<_>>().join(" ")
        };
        let broken = "proc/sys/kernel/osrelease=5.4.0-1;var/kubelet/x=;proc/self/mountinfo=1 0 8:1 / / rw shared:1 -\n2 1 8:2 / /var rw -;\
            proc/self/limits=Max locked memory 65536 65536 bytes;PORT/state=4: ACTIVE;PORT/link_layer=Ethernet;sys/module/nvidia/x=";
        assert_eq!(faults(broken), "fuse kernel propagation rdma memlock gid gpudirect");
        let half = "dev/fuse=;proc/sys/kernel/osrelease=6.12.1;proc/self/mountinfo=1 0 8:1 / / rw shared:1 -;proc/self/status=CapEff:\t4000;\
            dev/infiniband/rdma_cm=;dev/infiniband/uverbs0=;PORT/gids/3=0000:0000:0000:0000:0000:ffff:c000:0201;PORT/gid_attrs/types/3=RoCE v2;\
            PORT/gid_attrs/ndevs/3=absent0;sys/class/net/absent0/mtu=1500;sys/class/net/absent0/ecn/roce_np/enable/3=1;sys/module/nvidia_fs/x=";
        assert_eq!(faults(half), "mtu ecn gpudirect");
        assert_eq!(
            faults("sys/class/net/absent0/mtu=9000;sys/class/net/absent0/ecn/roce_rp/enable/3=1"),
            "gpudirect"
        );
        assert_eq!(
            ["", "prio-pfc 0:off 3:off", "delay 0\nprio-pfc 0:off 3:on "]
                .map(|shown| flow_control("x", shown).level),
            [Level::Skipped, Level::Warning, Level::Ok]
        );
    }
}
