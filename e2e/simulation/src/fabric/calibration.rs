//! Measuring what work costs this machine, on the real clock.

use std::{
    hint::black_box,
    io::Write,
    time::{Duration, Instant},
};

use futures::future::try_join_all;
use millrace_core::{
    buffer::Buffer,
    checksum::Checksums,
    codec,
    ids::{BlobId, ShardId, VolumeId, WriterId},
    shared::Span,
    sizes::Resources,
};

use super::{
    Scenario, Sizing,
    costs::{Costs, MIB},
    on_pool,
};
use crate::client::{Client, cx};

/// Far more than a processor's caches, since bytes from a network card are not in them.
const SAMPLE_BYTES: usize = 512 * MIB;

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// Times the work that is done for each byte, as the median of three passes.
fn time_bytes() -> Costs {
    let source = vec![1_u8; SAMPLE_BYTES];
    let mut copy = vec![2_u8; SAMPLE_BYTES];
    let time = |mebibytes: usize, work: &mut dyn FnMut()| {
        let passes = [(); 3].map(|()| {
            let began = Instant::now();
            work();
            began.elapsed()
        });
        median(passes.into()) / mebibytes as u32
    };
    let blob = BlobId { volume: VolumeId(1), incarnation: 1, writer: WriterId(1), serial: 1 };
    let cells = SAMPLE_BYTES / MIB;
    Costs {
        call: Duration::ZERO,
        channel: Duration::ZERO,
        copy: time(cells, &mut || {
            for (from, to) in source.chunks(MIB).zip(copy.chunks_mut(MIB)) {
                black_box(to).copy_from_slice(from);
            }
        }),
        checksum: time(cells, &mut || {
            for cell in source.chunks(MIB) {
                black_box(Checksums::of(ShardId { blob, stripe: 0, index: 0 }, 0, cell));
            }
        }),
        parity: time(cells / 2, &mut || {
            for stripe in source.chunks(4 * MIB) {
                let cells = Vec::from_iter((0..).zip(stripe.chunks(MIB)));
                black_box([4, 5].map(|index| codec::derive("4+2".parse().unwrap(), &cells, index, MIB)));
            }
        }),
    }
}

/// The real time that this machine takes over a small read, in the client, the target and the model. It has the
/// model's code in place of verbs and io_uring.
async fn time_call(client: &Client) -> Duration {
    const BATCH: u32 = 100;
    client.save("small", &vec![0; 4 * MIB]).await.unwrap();
    let handle = client.0.open(client.stat("small").await.unwrap().id, false).await.unwrap().handle;
    let place = Span::private(4096);
    let mut times = Vec::new();
    for _ in 0..200 {
        let began = Instant::now();
        let reads =
            (0..BATCH).map(|number| client.0.read_native(handle, u64::from(number % 4) << 20, &place));
        try_join_all(reads).await.unwrap();
        times.push(began.elapsed() / BATCH);
    }
    median(times)
}

/// The real time that a channel's task takes over a write, which costs it more than a read: it takes a share, starts the
/// copy, has the write accepted, and makes a system call.
async fn time_channel(client: &Client) -> Duration {
    const BATCH: u32 = 64;
    client.create("large").await.unwrap();
    let handle = client.open("large").await.unwrap();
    let mut null = std::fs::File::create("/dev/null").unwrap();
    let mut times = Vec::new();
    for batch in 0..15 {
        let cells =
            Vec::from_iter((batch * BATCH..(batch + 1) * BATCH).map(|number| (number, Buffer::new(MIB))));
        let began = Instant::now();
        for (number, cell) in cells {
            let _share = client.0.pool().native_budget.take(MIB).await;
            tokio::spawn(async {});
            client.0.write_native(&mut cx(), handle, u64::from(number) << 20, cell).await.unwrap();
            null.write_all(&[0]).unwrap();
        }
        times.push(began.elapsed() / BATCH);
        client.0.sync(handle).await.unwrap();
    }
    median(times)
}

impl Costs {
    /// What this machine takes.
    pub fn measure() -> Self {
        let scenario = Scenario {
            client: Resources::SMALL,
            storage_nodes: 6,
            sizing: Sizing::FromHardware,
            streams: 1,
            bytes: 0,
        };
        let of_bytes = time_bytes();
        on_pool(scenario, Self::default(), async move |client, _| {
            // Tokio would otherwise run other tasks in the middle of a batch.
            let channel = tokio::task::unconstrained(time_channel(&client)).await;
            Self { call: time_call(&client).await, channel, ..of_bytes }
        })
    }
}
