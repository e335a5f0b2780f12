//! How many creates and lookups a volume's parts serve together, when each server's processor is the limit.
//!
//! A server takes a fixed time over every request that it is sent, by a client or by another server. All the names are
//! in one folder, which is the hardest case.

use std::{cell::Cell, time::Duration};

use futures::future::join_all;
use millrace_core::ids::InodeId;
use millrace_protocol::metadata::drainer;
use millrace_storage_node::config::Timing;
use tokio::time::{Instant, sleep};

use super::{mount_many, start};
use crate::{
    client::Client,
    simulation::{
        cluster::{VOLUME, metadata},
        simulate,
        world::{ENGINE_HOST, Process},
    },
};

const NODES: usize = 8;
const MOUNTS: usize = 32;
/// Enough that eight servers never wait for work.
const CALLS_IN_FLIGHT: usize = 32;

/// A second's operations.
#[derive(Debug)]
pub struct Rates {
    pub creates: f64,
    pub lookups: f64,
}

/// Shares out the numbers below `count` among the clients' calls.
async fn rate(clients: &[Client], count: usize, call: impl AsyncFn(&Client, &str)) -> f64 {
    let next = Cell::new(0);
    let work = async |client| {
        while next.get() < count {
            call(client, &next.replace(next.get() + 1).to_string()).await;
        }
    };
    let began = Instant::now();
    join_all(clients.iter().cycle().take(clients.len() * CALLS_IN_FLIGHT).map(work)).await;
    count as f64 / began.elapsed().as_secs_f64()
}

pub fn measure(parts: u8, files: usize, service_time: Duration) -> Rates {
    let (_, rates) = simulate(1, None, async |world| {
        let timing = Timing { busy_calls_per_second: u32::MAX, ..Timing::default() };
        let _cluster = start(&world, NODES, "2+1".parse().unwrap(), timing).await;
        let writers = mount_many(&world, MOUNTS, |number| number.to_string()).await;
        // Such sessions keep no answers, so each lookup is a server's.
        let readers = mount_many(&world, MOUNTS, |number| drainer(&number.to_string())).await;
        let administrator = metadata(&Process::new(&world, ENGINE_HOST));
        administrator.divide_volume(VOLUME, parts, vec![InodeId::ROOT]).await.unwrap();
        sleep(Duration::from_secs(10)).await;

        *world.service_time.lock() = service_time;
        Rates {
            creates: rate(&writers, files, async |client, name| _ = client.create(name).await.unwrap()).await,
            lookups: rate(&readers, files, async |client, name| _ = client.stat(name).await.unwrap()).await,
        }
    });
    rates.unwrap()
}
