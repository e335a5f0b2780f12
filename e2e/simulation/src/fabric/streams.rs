//! Native callers that stream a file each. They follow `millrace_native`'s rounds, and the daemon's channel.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use millrace_client::fs::FileSystem;
use millrace_core::shared::Span;
use millrace_native::sizes::{CELL_BYTES, ROUND_BYTES, piece_bytes, window_bytes};
use tokio::sync::mpsc;

use super::{
    Scenario,
    costs::{MIB, scaled},
    network::{Host, LATENCY},
};
use crate::client::{Client, cx};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Write,
    Read,
}

/// What the client did while the middle half of the bytes crossed its links.
#[derive(Clone, Copy, Debug)]
pub struct Measured {
    /// Payload and parity, as a part of the links' rate.
    pub link_share: f64,
    /// The files' own bytes.
    pub bytes_per_second: f64,
    /// Those of the daemon and of the callers that were busy.
    pub cores: f64,
}

#[derive(Clone)]
struct Stream {
    fs: Arc<FileSystem>,
    host: Arc<Host>,
    handle: u64,
    direction: Direction,
    bytes: usize,
    window_bytes: usize,
    piece_bytes: usize,
    copy_threads: usize,
}

impl Stream {
    /// The caller: it keeps its window full, and copies in rounds.
    async fn call(self) {
        let (request, requests) = mpsc::unbounded_channel();
        let (reply, mut replies) = mpsc::unbounded_channel();
        tokio::spawn(self.clone().serve(requests, reply));

        let pieces = self.bytes / self.piece_bytes;
        let round = (self.copy_threads * ROUND_BYTES / self.piece_bytes).max(1);
        let slots = self.window_bytes / self.piece_bytes;
        let mut sent = 0;
        let mut done = 0;
        while done < pieces {
            while let count @ 1.. = round.min(pieces - sent).min(slots - (sent - done)) {
                self.copy_if(Direction::Write, count).await;
                for piece in sent..sent + count {
                    request.send((piece * self.piece_bytes) as u64).unwrap();
                }
                sent += count;
            }
            let count = replies.recv_many(&mut Vec::new(), round).await;
            self.host.fabric.clock.wait(LATENCY).await;
            self.copy_if(Direction::Read, count).await;
            done += count;
        }
        self.fs.release(self.handle).await.unwrap();
    }

    async fn copy_if(&self, direction: Direction, pieces: usize) {
        if self.direction == direction {
            let copy = self.host.fabric.costs.copy;
            let cells = pieces * self.piece_bytes / CELL_BYTES;
            self.host.fabric.clock.wait(LATENCY + copy * cells.div_ceil(self.copy_threads) as u32).await;
            self.host.charge(copy * cells as u32);
        }
    }

    /// The daemon's channel.
    async fn serve(self, mut requests: mpsc::UnboundedReceiver<u64>, replies: mpsc::UnboundedSender<()>) {
        let costs = self.host.fabric.costs;
        let place = Span::private(self.piece_bytes);
        let is_large = self.direction == Direction::Write && self.piece_bytes > MIB;
        let channel_cost = if is_large { costs.large_request } else { costs.small_request };
        let (write, mut writes) = mpsc::unbounded_channel();
        let receive = async {
            let write = write;
            while let Some(offset) = requests.recv().await {
                self.host.fabric.clock.wait(channel_cost).await;
                self.host.charge(channel_cost);
                let share = self.fs.pool().native_budget.take(place.len()).await;
                let Self { fs, host, handle, .. } = self.clone();
                let place = place.clone();
                let replies = replies.clone();
                match self.direction {
                    Direction::Read => drop(tokio::spawn(async move {
                        assert_eq!(fs.read_native(handle, offset, &place).await.unwrap(), place.len());
                        drop(share);
                        replies.send(()).unwrap();
                    })),
                    Direction::Write => {
                        let copying =
                            tokio::spawn(async move { host.work(scaled(costs.copy, place.len())).await });
                        write.send((offset, copying, share)).unwrap();
                    }
                }
            }
        };
        let accept = async {
            while let Some((offset, copying, _share)) = writes.recv().await {
                copying.await.unwrap();
                let parts = self.fs.take_native_bytes(&place);
                self.fs.write_native(&mut cx(), self.handle, offset, parts).await.unwrap().await.unwrap();
                replies.send(()).unwrap();
            }
        };
        tokio::join!(receive, accept);
    }
}

/// Writes or reads all of a scenario's files at once.
pub async fn measure(
    client: &Client,
    host: &Arc<Host>,
    scenario: Scenario,
    direction: Direction,
) -> Measured {
    let bytes = scenario.bytes / scenario.streams;
    let window_bytes = window_bytes(bytes, host.sizes.stream_bytes);
    let mut streams = Vec::new();
    for name in (0..scenario.streams).map(|number| number.to_string()) {
        let is_writing = direction == Direction::Write;
        let attr = if is_writing { client.create(&name).await } else { client.stat(&name).await };
        let handle = client.0.open(attr.unwrap().id, is_writing).await.unwrap().handle;
        streams.push(Stream {
            fs: client.0.clone(),
            host: host.clone(),
            handle,
            direction,
            bytes,
            window_bytes,
            piece_bytes: piece_bytes(window_bytes),
            copy_threads: host.sizes.copy_threads.div_ceil(scenario.streams),
        });
    }
    host.history.lock().clear();
    for stream in join_all(streams.into_iter().map(|stream| tokio::spawn(stream.call()))).await {
        stream.unwrap();
    }

    let history = host.history.lock();
    let first = history[history.len() / 4];
    let last = history[3 * history.len() / 4];
    let took: Duration = last.at - first.at;
    let rate = (last.link_bytes - first.link_bytes) as f64 / took.as_secs_f64();
    Measured {
        link_share: rate / host.sizes.resources.link_bytes_per_second() as f64,
        bytes_per_second: rate * scenario.bytes as f64 / history[history.len() - 1].link_bytes as f64,
        cores: (last.cpu - first.cpu).div_duration_f64(took),
    }
}
