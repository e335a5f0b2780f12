//! The sizes that a daemon takes on this machine, and the rate that they allow.

use millrace_core::{
    size,
    sizes::{Bottleneck, Resources, Sizes},
};

use crate::finding::Finding;

/// Sizes that allow less of the links than this are worth a warning.
const ENOUGH_PERCENT: u64 = 90;

pub fn examine(sizes: &Sizes) -> [Finding; 3] {
    let Resources { cores, memory_bytes, link_gbit, links, drives } = sizes.resources;
    let shown = |bytes: usize| size::display(bytes as u64);
    let found = format!(
        "cores: {cores}; memory: {}; links: {links}, of {link_gbit} Gbit/s in all; NVMe drives: {drives}",
        shown(memory_bytes)
    );
    let chosen = format!(
        "{} threads, and {} for each mount; {} each for writes, read-ahead and native calls, {} for a stream, and {} \
         for a storage daemon; {} TCP connections or {} RDMA calls for each address; {} requests for each drive",
        sizes.threads,
        sizes.fuse_threads,
        shown(sizes.client_bytes),
        shown(sizes.stream_bytes),
        shown(sizes.server_bytes),
        sizes.tcp_connections,
        sizes.rail_calls,
        sizes.drive_depth,
    );
    [Finding::ok("resources", found), Finding::ok("sizes", chosen), rate(sizes)]
}

fn rate(sizes: &Sizes) -> Finding {
    let (allowed, bottleneck) = sizes.ceiling();
    let percent = 100 * allowed / sizes.resources.link_bytes_per_second();
    let message =
        format!("the sizes allow about {:.1} GB/s, which is {percent}% of the links", allowed as f64 / 1e9);
    let fix = match bottleneck {
        _ if percent >= ENOUGH_PERCENT => return Finding::ok("rate", message),
        Bottleneck::Threads if sizes.threads >= sizes.resources.cores => "give the daemon more cores",
        Bottleneck::Threads | Bottleneck::Links => "raise sizes.threads, or --threads",
        Bottleneck::Buffers => "raise the daemon's memory limit, sizes.buffers, or --buffers",
    };
    let links =
        "if Millrace uses only some of the links, set sizes.linkGbps, or --link-gbps before the command";
    Finding::warning("rate", message, format!("{fix}; {links}"))
}
