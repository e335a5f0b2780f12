//! The process's threads: where they run, and how many there are.

use std::time::Duration;

use anyhow::Result;
use millrace_transport::{peers::Mode, rdma};
use tokio::runtime::{self, Runtime};

use crate::options::sizes::SizeOptions;

/// Buffers that have not been needed for this long are freed.
const BUFFER_LIFE: Duration = Duration::from_secs(30);

/// Moves the process to the NUMA node of the RDMA devices if it may use them, and then sizes it for what it has there.
pub fn start(transport: Option<Mode>, options: &SizeOptions) -> Result<Runtime> {
    if transport.is_some_and(|transport| transport != Mode::Tcp)
        && let Err(error) = rdma::ports::run_nearby()
    {
        tracing::warn!(%error, "cannot move to the NUMA node of the RDMA devices");
    }
    rdma::set_relaxed_ordering(options.relaxed_ordering);
    let sizes = options.sizes(transport.unwrap_or(Mode::Tcp));
    sizes.install();

    let runtime = runtime::Builder::new_multi_thread().worker_threads(sizes.threads).enable_all().build()?;
    runtime.spawn(async {
        loop {
            tokio::time::sleep(BUFFER_LIFE).await;
            millrace_core::buffer::release_unused();
        }
    });
    Ok(runtime)
}
