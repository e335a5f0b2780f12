//! Measuring what work costs this machine, on the real clock.

use std::{
    hint::black_box,
    io::Write,
    time::{Duration, Instant},
};

use futures::future::try_join_all;
use millrace_core::{
    checksum::Checksums,
    codec,
    ids::{BlobId, ShardId, VolumeId, WriterId},
    shared::Span,
    sizes::Resources,
};
use millrace_native::wire::MAX_PIECE_BYTES;
use tokio::task::unconstrained;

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
        ..Costs::default()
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
async fn time_channel(client: &Client, request_bytes: usize) -> Duration {
    // Each batch also has the cost of beginning a blob.
    const BATCH_BYTES: usize = 256 << 20;
    let name = request_bytes.to_string();
    client.create(&name).await.unwrap();
    let handle = client.open(&name).await.unwrap();
    let place = Span::private(request_bytes);
    let mut null = std::fs::File::create("/dev/null").unwrap();
    let mut times = Vec::new();
    for start in (0..9).map(|batch| batch * BATCH_BYTES) {
        let offsets = (start..start + BATCH_BYTES).step_by(request_bytes);
        let writes = Vec::from_iter(offsets.map(|offset| (offset, client.0.take_native_bytes(&place))));
        let began = Instant::now();
        for (offset, parts) in writes {
            let _share = client.0.pool().native_budget.take(request_bytes).await;
            tokio::spawn(async {});
            client.0.write_native(&mut cx(), handle, offset as u64, parts).await.unwrap().await.unwrap();
            null.write_all(&[0]).unwrap();
        }
        times.push(began.elapsed() / (BATCH_BYTES / request_bytes) as u32);
        client.0.sync(handle).await.unwrap();
    }
    median(times)
}

impl Costs {
    /// What this machine takes.
    pub fn measure() -> Self {
        let scenario = Scenario {
            client: Resources { link_gbit: 400, ..Resources::SMALL },
            storage_nodes: 6,
            sizing: Sizing::FromHardware,
            streams: 1,
            bytes: 0,
        };
        let of_bytes = time_bytes();
        on_pool(scenario, Self::default(), async move |client, _| {
            // Tokio would otherwise run other tasks in the middle of a batch.
            let small_request = unconstrained(time_channel(&client, MIB)).await;
            let large_request = unconstrained(time_channel(&client, MAX_PIECE_BYTES)).await;
            Self { call: time_call(&client).await, small_request, large_request, ..of_bytes }
        })
    }
}
