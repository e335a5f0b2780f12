//! How many threads, connections and bytes a process uses. Every size that depends on the machine is decided here.
//!
//! A link stays full only if the bytes in flight cover the time that a request takes, tails included. Budgets are
//! therefore a link's rate times [`FLIGHT_TIME`], within a share of the memory. They are limits: memory is taken only
//! when traffic needs it.
//!
//! A daemon [installs](Sizes::install) its sizes when it starts. Until then a process has those of a small machine,
//! whatever it runs on, so that tests and the simulation behave alike everywhere.

use std::{sync::LazyLock, time::Duration};

use parking_lot::RwLock;

use crate::buffer;

/// How long a budget lasts at the links' full rate. A write is in flight until its slowest drive has flushed.
pub const FLIGHT_TIME: Duration = Duration::from_millis(10);
/// The most calls that an RDMA connection may have in flight. A server accepts as many from any client.
pub const MAX_RAIL_CALLS: usize = 128;

const MIB: usize = 1 << 20;
const GBIT_BYTES: u64 = 125_000_000;
/// What one thread is counted on to move, with its checksums, parity and copies.
const THREAD_BYTES_PER_SECOND: u64 = 1_500_000_000;
/// What one TCP connection is counted on to carry. One core receives it.
const CONNECTION_GBIT: u64 = 20;
/// What one of a mount's FUSE threads is counted on to copy.
const FUSE_THREAD_GBIT: u64 = 25;
/// What one of a native caller's threads is counted on to copy.
const COPY_THREAD_GBIT: u64 = 32;
/// A shard's header in memory, with its checksums.
const HEADER_BYTES: usize = 1200;

/// What a process has to work with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resources {
    /// Those that the process may run on, within its CPU limit.
    pub cores: usize,
    /// The machine's memory, or the process's limit if that is less.
    pub memory_bytes: usize,
    /// The speed of all the links together.
    pub link_gbit: u64,
    pub links: u64,
    pub drives: usize,
}

impl Resources {
    pub const SMALL: Self = Self { cores: 2, memory_bytes: 8 << 30, link_gbit: 10, links: 1, drives: 1 };

    pub fn link_bytes_per_second(&self) -> u64 {
        self.link_gbit * GBIT_BYTES
    }
}

/// What an administrator has chosen, in place of what the resources would give.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overrides {
    pub threads: Option<usize>,
    /// The size of each budget of bytes in flight.
    pub buffer_bytes: Option<usize>,
    pub tcp_connections: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    pub resources: Resources,
    /// The runtime's threads.
    pub threads: usize,
    /// The threads that read each mount's FUSE requests.
    pub fuse_threads: usize,
    /// The threads with which a native caller copies to and from its window.
    pub copy_threads: usize,
    /// Each of a client's budgets: for writes that are not yet stored, for read-ahead, and for native calls.
    pub client_bytes: usize,
    /// The most that one stream has in flight.
    pub stream_bytes: usize,
    /// The payloads of the requests that a server is working on. One connection may have half.
    pub server_bytes: usize,
    /// A server's further memory, for requests that are stuck.
    pub reserve_bytes: usize,
    /// Freed buffers that are kept for reuse.
    pub idle_bytes: usize,
    /// The connections for large calls to each address of a peer. They are made as they are needed.
    pub tcp_connections: usize,
    /// The calls in flight on each RDMA connection.
    pub rail_calls: usize,
    /// The receives that a server's clients share on each RDMA device.
    pub shared_receives: usize,
    /// The requests in flight on each drive.
    pub drive_depth: usize,
    /// The shard headers that each drive caches.
    pub drive_headers: usize,
}

static CURRENT: LazyLock<RwLock<Sizes>> =
    LazyLock::new(|| Sizes::new(Resources::SMALL, Overrides::default()).into());

impl Sizes {
    pub fn new(resources: Resources, overrides: Overrides) -> Self {
        let Resources { cores, memory_bytes, link_gbit, links, drives } = resources;
        let rate = resources.link_bytes_per_second();
        let gbit_per_link = link_gbit / links.max(1);
        let in_flight = (rate as f64 * FLIGHT_TIME.as_secs_f64()) as usize;
        // A budget always has room for the widest stripe.
        let budget = |wanted: usize| {
            let affordable = (memory_bytes / 12).max(64 * MIB);
            overrides.buffer_bytes.unwrap_or(wanted.max(128 * MIB).min(affordable)).next_multiple_of(MIB)
        };
        let client_bytes = budget(in_flight);
        let server_bytes = budget(in_flight.max(drives * 32 * MIB));

        // Metadata and small requests need threads too, however slow the links are.
        let useful_threads = (rate.div_ceil(THREAD_BYTES_PER_SECOND) as usize).max(16);
        let threads = overrides.threads.unwrap_or(useful_threads.min(cores));
        let rail_calls = (gbit_per_link as usize).clamp(32, MAX_RAIL_CALLS);
        Self {
            resources,
            threads,
            fuse_threads: ((link_gbit / FUSE_THREAD_GBIT) as usize).min(threads / 2).clamp(4, 32),
            copy_threads: (link_gbit.div_ceil(COPY_THREAD_GBIT) as usize).min(threads),
            client_bytes,
            stream_bytes: (client_bytes / 4).min(1024 * MIB),
            server_bytes,
            reserve_bytes: (4 * server_bytes).min(memory_bytes / 4).max(server_bytes),
            // Writes with their parity, and reads.
            idle_bytes: 5 * client_bytes.max(server_bytes) / 2,
            tcp_connections: overrides
                .tcp_connections
                .unwrap_or(gbit_per_link.div_ceil(CONNECTION_GBIT).clamp(2, 16) as usize),
            rail_calls,
            shared_receives: (16 * gbit_per_link as usize).clamp(256, 2048).next_power_of_two(),
            drive_depth: (32 * threads).clamp(128, 1024).next_power_of_two(),
            drive_headers: (memory_bytes / 256 / drives.max(1) / HEADER_BYTES).clamp(2048, 1 << 18),
        }
    }

    /// The sizes of this process.
    pub fn current() -> Self {
        *CURRENT.read()
    }

    /// Makes these the sizes of whatever the process makes from now on.
    pub fn install(self) {
        *CURRENT.write() = self;
        buffer::set_idle_limit(self.idle_bytes);
    }

    /// The bytes a second that the sizes are meant to allow, parity included, and what sets that figure.
    pub fn ceiling(&self) -> (u64, Bottleneck) {
        let by_buffers = self.client_bytes.min(self.server_bytes) as f64 / FLIGHT_TIME.as_secs_f64();
        let limits = [
            (self.resources.link_bytes_per_second(), Bottleneck::Links),
            (self.threads.min(self.resources.cores) as u64 * THREAD_BYTES_PER_SECOND, Bottleneck::Threads),
            (by_buffers as u64, Bottleneck::Buffers),
        ];
        limits.into_iter().min().expect("there are three")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bottleneck {
    Links,
    Threads,
    Buffers,
}

#[cfg(test)]
mod tests {
    use super::*;

    const GPU_NODE: Resources =
        Resources { cores: 112, memory_bytes: 2 << 40, link_gbit: 400, links: 2, drives: 8 };

    #[test]
    fn only_the_links_limit_a_large_node_until_it_is_given_less() {
        let ceiling = |resources, overrides| Sizes::new(resources, overrides).ceiling();
        let none = Overrides::default();
        assert_eq!(ceiling(GPU_NODE, none), (50_000_000_000, Bottleneck::Links));
        assert_eq!(ceiling(Resources { cores: 4, ..GPU_NODE }, none), (6_000_000_000, Bottleneck::Threads));
        assert_eq!(ceiling(Resources { memory_bytes: 1 << 30, ..GPU_NODE }, none).1, Bottleneck::Buffers);
        assert_eq!(ceiling(GPU_NODE, Overrides { threads: Some(2), ..none }).1, Bottleneck::Threads);
        let small_buffers = Overrides { buffer_bytes: Some(128 * MIB), ..none };
        assert_eq!(ceiling(GPU_NODE, small_buffers), (13_421_772_800, Bottleneck::Buffers));
    }

    #[test]
    fn any_machine_gets_usable_sizes_that_fit_its_memory() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let resources = Resources {
                cores: random.usize(1..512),
                memory_bytes: 1 << random.u8(30..44),
                link_gbit: random.u64(1..13_000),
                links: random.u64(1..17),
                drives: random.usize(0..100),
            };
            let sizes = Sizes::new(resources, Overrides::default());
            assert!((1..=resources.cores).contains(&sizes.threads), "{sizes:?}");
            assert!(sizes.stream_bytes >= 16 * MIB && sizes.client_bytes >= 64 * MIB, "{sizes:?}");
            assert!(4 * sizes.client_bytes + sizes.idle_bytes < resources.memory_bytes * 2 / 3, "{sizes:?}");
            assert!(sizes.server_bytes + sizes.reserve_bytes < resources.memory_bytes / 2, "{sizes:?}");
        }
    }
}
