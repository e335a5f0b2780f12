//! What sysfs says of this machine's RDMA ports, and running beside them.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub struct Port {
    pub device: String,
    pub number: String,
    /// Its folder in sysfs.
    pub folder: PathBuf,
}

/// A one-line file of sysfs or procfs.
pub fn attribute(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().into())
}

/// The names in a folder, in order. One that cannot be read has none.
pub fn names(folder: impl AsRef<Path>) -> BTreeSet<String> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name().to_string_lossy().into())
        .collect()
}

/// Every port of every device. `root` is where `/` is.
pub fn all(root: &Path) -> Vec<Port> {
    let class = root.join("sys/class/infiniband");
    let mut ports = Vec::new();
    for device in names(&class) {
        let folder = class.join(&device).join("ports");
        ports.extend(names(&folder).into_iter().map(|number| Port {
            device: device.clone(),
            folder: folder.join(&number),
            number,
        }));
    }
    ports
}

impl Port {
    pub fn is_active(&self) -> bool {
        attribute(self.folder.join("state")).is_some_and(|state| state.ends_with(": ACTIVE"))
    }

    /// Why Millrace cannot use the port for RDMA, if it cannot.
    pub fn obstacle(&self) -> Option<&'static str> {
        let node_type = attribute(self.folder.parent()?.with_file_name("node_type"))?;
        match node_type.split(':').next()? {
            "4" => Some("it is an iWARP device"),
            "5" | "6" | "7" => Some("like AWS's EFA, it has no reliable connections"),
            _ => None,
        }
    }

    pub fn is_usable(&self) -> bool {
        self.is_active() && self.obstacle().is_none()
    }

    /// Its speed in Gbit/s.
    pub fn gbit(&self) -> Option<f64> {
        attribute(self.folder.join("rate"))?.split(' ').next()?.parse().ok()
    }

    fn numa_node(&self) -> Option<u32> {
        attribute(self.folder.parent()?.with_file_name("device/numa_node"))?.parse().ok()
    }
}

/// The cores of the NUMA node that has all the active ports, if one does, of those that are `allowed`.
fn near(root: &Path, allowed: &CpuSet) -> Option<CpuSet> {
    let nodes: BTreeSet<_> = all(root).iter().filter(|port| port.is_usable()).map(Port::numa_node).collect();
    if nodes.len() != 1 {
        return None;
    }
    let node = (*nodes.first()?)?;
    let mut cores = CpuSet::new();
    for range in attribute(root.join(format!("sys/devices/system/node/node{node}/cpulist")))?.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let range = first.parse().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1);
        for core in range.filter(|core| allowed.is_set(*core)) {
            cores.set(core);
        }
    }
    // A few cores that a cpuset happens to leave there would cost more than the distance does.
    (cores != *allowed && cores.count() >= (allowed.count() / 8).max(1)).then_some(cores)
}

/// Keeps this thread, and those that it starts, on the NICs' NUMA node. Their buffers follow, since the kernel puts a page
/// where it is first touched. It must come before the threads are counted.
pub fn run_nearby() -> io::Result<()> {
    let Some(cores) = near(Path::new("/"), &sched_getaffinity(None)?) else { return Ok(()) };
    sched_setaffinity(None, &cores)?;
    tracing::info!(cores = cores.count(), "running on the NUMA node of the RDMA devices");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_chosen_only_where_every_active_port_is_on_one_node() {
        let root = tempfile::tempdir().unwrap();
        let mut allowed = CpuSet::new();
        for core in 1..16 {
            allowed.set(core);
        }
        let write = |path: &str, text: &str| {
            let path = root.path().join("sys").join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        };
        let nic = |name: &str, node: &str, state: &str| {
            write(&format!("class/infiniband/{name}/device/numa_node"), node);
            write(&format!("class/infiniband/{name}/ports/1/state"), state);
            near(root.path(), &allowed)
                .map(|cores| (0..32).filter(|core| cores.is_set(*core)).collect::<Vec<_>>())
        };
        write("devices/system/node/node1/cpulist", "0-2,9,20-21\n");
        assert_eq!(nic("a", "-1", "4: ACTIVE"), None);
        assert_eq!(nic("a", "1", "4: ACTIVE"), Some(vec![1, 2, 9]));
        assert_eq!(nic("b", "0", "1: DOWN"), Some(vec![1, 2, 9]));
        assert_eq!(nic("b", "0", "4: ACTIVE"), None);
    }
}
