//! Large pools on the simulated clock, with no faults but those asked for, to count what they send.
//!
//! Each node has one drive, and a message takes up to 2 ms. Processes take no time to think, except in [`servers`].

pub mod rebuild;
pub mod servers;

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use millrace_client::fs::{FileSystem, Options};
use millrace_core::{layout::Protection, pool_map::PoolMap};
use millrace_protocol::{view::Health, volume::VolumeSpec};
use millrace_storage_node::config::Timing;
use tokio::time::{Instant, sleep};

use super::{
    Traffic, World,
    cluster::{Cluster, FIRST_CLIENT_HOST, VOLUME, connect},
    simulate,
    workload::Model,
    world::{ENGINE_HOST, HostId, Process},
};
use crate::{client::Client, helpers::random_bytes};

const MOUNTS_PER_HOST: usize = 100;
const CELL_BYTES: u32 = 4096;
const IDLE: Duration = Duration::from_secs(60);
/// Long enough for what a phase has set off to have ended.
const QUIETING: Duration = Duration::from_secs(20);
/// Long enough for every drive to have looked into a crash.
const AFTERMATH: Duration = Duration::from_secs(5);
const REBUILD_DELAY: Duration = Duration::from_secs(60);

/// What one phase sent, what it would have sent at rest included.
#[derive(Clone, Copy, Debug)]
pub struct Phase {
    pub traffic: Traffic,
    pub took: Duration,
}

/// What a run reports, in this order.
pub enum Figure {
    Idle(Phase),
    /// Every mount saves one file, at once.
    Burst(Phase),
    /// The time after the burst, in which each drive that took shards advances its witness.
    Settling(Phase),
    /// One mount has died, and is replaced.
    Death(Phase),
    /// From a drive's death until the pool is whole again.
    Rebuild(Phase, rebuild::Duties),
    /// Of every 1,000 nodes, 256 crash at once and start again. The roots are among them.
    Restart(Phase),
}

async fn start(world: &Arc<World>, nodes: usize, protection: Protection, timing: Timing) -> Cluster {
    let outsider = Process::new(world, ENGINE_HOST);
    let mut cluster = Cluster::new(&outsider, protection, timing, Model::new(world.clone(), true));
    for _ in 0..nodes {
        cluster.add_node();
        sleep(Duration::from_millis(10)).await;
    }
    while cluster.catalog.view().await.unwrap().drives_up() < nodes as _ {
        sleep(Duration::from_secs(1)).await;
    }
    let mut spec = VolumeSpec::new("test", protection);
    spec.layout.cell_bytes = CELL_BYTES;
    cluster.catalog.create_volume(spec, None).await.unwrap();
    cluster
}

async fn mount_many(world: &Arc<World>, count: usize, name: impl Fn(usize) -> String) -> Vec<Client> {
    let mut clients = Vec::new();
    for first in (0..count).step_by(MOUNTS_PER_HOST) {
        let pool =
            connect(&Process::new(world, FIRST_CLIENT_HOST + (first / MOUNTS_PER_HOST) as HostId)).await;
        let mount = async |number| {
            let options = Options { client: name(number), journal: None };
            Client(FileSystem::mount(pool.clone(), VOLUME, options).await.unwrap())
        };
        clients.extend(join_all((first..count.min(first + MOUNTS_PER_HOST)).map(mount)).await);
    }
    clients
}

async fn phase(world: &World, work: impl Future<Output = ()>) -> Phase {
    let began = Instant::now();
    *world.traffic.lock() = Traffic::default();
    work.await;
    Phase { traffic: *world.traffic.lock(), took: began.elapsed() }
}

/// Waits until the pool is healthy with a map that `is_wanted`, and sends nothing to find that out.
async fn until_whole(cluster: &Cluster, is_wanted: impl Fn(&PoolMap) -> bool) {
    loop {
        sleep(Duration::from_secs(1)).await;
        let view = cluster.world.store.lock().view();
        if view.health() == Health::Healthy
            && view.map.groups.iter().all(|group| group.is_open())
            && is_wanted(&view.map)
        {
            return;
        }
    }
}

async fn scenario(
    world: Arc<World>,
    nodes: usize,
    mounts: usize,
    protection: Protection,
    report: impl Fn(Figure),
) {
    let timing = Timing { rebuild_delay: REBUILD_DELAY, ..Timing::default() };
    let mut cluster = start(&world, nodes, protection, timing).await;
    let mut clients = mount_many(&world, mounts, |number| number.to_string()).await;
    sleep(QUIETING).await;
    report(Figure::Idle(phase(&world, sleep(IDLE)).await));

    let bytes = random_bytes(1, usize::from(protection.data()) * CELL_BYTES as usize);
    let save =
        async |(number, client): (usize, &Client)| client.save(&number.to_string(), &bytes).await.unwrap();
    let burst = phase(&world, async { drop(join_all(clients.iter().enumerate().map(save)).await) }).await;
    report(Figure::Burst(burst));
    report(Figure::Settling(phase(&world, sleep(QUIETING)).await));

    clients.pop();
    let replace = async {
        clients.extend(mount_many(&world, 1, |_| (mounts - 1).to_string()).await);
        sleep(AFTERMATH).await;
    };
    report(Figure::Death(phase(&world, replace).await));

    let before = world.store.lock().map();
    let disk = cluster.disks.last().unwrap();
    let lost = before.targets.iter().find(|target| target.drive == disk.id).unwrap().id;
    *disk.is_dead.lock() = true;
    let is_replaced = |map: &PoolMap| map.groups.iter().all(|group| !group.targets.contains(&lost));
    let rebuild = phase(&world, until_whole(&cluster, is_replaced)).await;
    let duties = rebuild::Duties::between(&before, &world.store.lock().map(), lost, protection);

    report(Figure::Rebuild(rebuild, duties));

    let restart = phase(&world, async {
        for node in 0..nodes * 256 / 1000 {
            cluster.crash(node, false, Instant::now() + Duration::from_secs(10));
        }
        sleep(Duration::from_secs(10) + QUIETING).await;
        until_whole(&cluster, |_| true).await;
    })
    .await;
    report(Figure::Restart(restart));

    for number in (0..mounts).step_by(mounts.div_ceil(100)) {
        assert!(clients[0].load(&number.to_string()).await.unwrap() == bytes, "file {number}");
    }
}

pub fn measure(nodes: usize, mounts: usize, protection: Protection, report: impl Fn(Figure)) {
    let (world, ended) =
        simulate(1, None, async |world| scenario(world, nodes, mounts, protection, report).await);
    assert!(ended.is_some(), "{:?}", world.violation.lock());
}
