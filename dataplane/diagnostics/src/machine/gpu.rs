//! Whether GPUDirect Storage can read staged Datasets.

use std::path::Path;

use millrace_transport::rdma::ports::{attribute, names};

use crate::finding::Finding;

// The `f_type`s of the file systems that GPUDirect Storage supports.
const XFS: u64 = 0x5846_5342;
const EXT4: u64 = 0xef53;

/// Whether a folder is on XFS or ext4, or would be once it is made.
fn is_on_supported_file_system(folder: &Path) -> bool {
    let stats = folder.ancestors().find_map(|folder| rustix::fs::statfs(folder).ok());
    stats.is_some_and(|stats| matches!(stats.f_type as u64, XFS | EXT4))
}

fn iommu_translates(root: &Path) -> bool {
    let groups = root.join("sys/kernel/iommu_groups");
    let mut kinds = names(&groups).into_iter().filter_map(|group| attribute(groups.join(group).join("type")));
    kinds.any(|kind| kind.starts_with("DMA"))
}

pub fn direct_storage(root: &Path, cache_dir: &Path) -> Finding {
    let check = Finding::GPU_DIRECT_CHECK;
    let cache = cache_dir.display();
    if !root.join("sys/module/nvidia").exists() {
        Finding::skipped(check, "no NVIDIA driver is loaded")
    } else if !root.join("sys/module/nvidia_fs").exists() {
        Finding::warning(
            check,
            "nvidia_fs is not loaded, so cuFile may copy through the CPU",
            "if you use GPUDirect Storage, install nvidia-fs, or set gds.enabled in the GPU Operator",
        )
    } else if !is_on_supported_file_system(cache_dir) {
        Finding::warning(
            check,
            format!("{cache} is not on XFS or ext4"),
            "put spec.clients.cache.directory on XFS or ext4, on local NVMe",
        )
    } else if iommu_translates(root) {
        Finding::warning(
            check,
            "the IOMMU translates DMA, which slows or stops it",
            "boot with iommu=off, or at least iommu=pt",
        )
    } else {
        Finding::ok(check, format!("nvidia_fs is loaded, and {cache} is on XFS or ext4"))
    }
}
