//! Two clients against a small reference model of names, bytes and times. They write and map files, and give up calls
//! as killed processes do, while replies are dropped, commits end in doubt, and
//! nodes and clients restart. Odd seeds also split the volume and merge it. `MODEL_SEEDS=from..to` runs other seeds. A seed fixes the operations and the
//! restarts; which request a fault lands on also depends on timing.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    task::Poll,
    time::Duration,
};

use async_trait::async_trait;
use millrace_admin::connection::MetadataClient;
use millrace_client::{
    error::Result,
    fs::{HandleOffset, Placement},
};
use millrace_core::{endpoint::Endpoint, ids::InodeId};
use millrace_metadata::{
    membership::Membership,
    mirror::{Follower, Mirror},
    server::{Server, Settings},
};
use millrace_protocol::{
    inode::Time,
    metadata::{Allocation, Changes, DirectoryName, RenameMode, SetTime},
    view::NodeReport,
};
use millrace_transport::{Handler, Message, Service, credential::Permissions, tcp::Tcp};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    bed::{Bed, CELL_BYTES},
    client::{Client, cx},
    helpers::{eventually, random_bytes},
    page_cache::PageCache,
};

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
const STEPS: usize = 150;
const SPAN: usize = 5 * CELL_BYTES;

/// A real metadata server, every fifth of whose replies is lost.
struct Lossy(Arc<Server>, AtomicU32);

#[async_trait]
impl Handler for Lossy {
    async fn handle(&self, peer: Permissions, request: Message) -> Message {
        let reply = self.0.handle(peer, request).await;
        if self.1.fetch_add(1, Ordering::Relaxed) % 5 == 4 { Message::default() } else { reply }
    }
}

#[derive(Default)]
struct Model {
    names: BTreeMap<&'static str, usize>,
    files: Vec<Vec<u8>>,
    /// The modification time that a `stat` has shown, or a program set, since the file was last written.
    times: BTreeMap<usize, Time>,
}

fn overwrite(file: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    if !bytes.is_empty() {
        file.resize(file.len().max(offset + bytes.len()), 0);
        file[offset..offset + bytes.len()].copy_from_slice(bytes);
    }
}

fn errno<T>(result: Result<T>) -> Option<i32> {
    result.err().map(|error| error.errno())
}

async fn change_contents(
    rng: &mut fastrand::Rng,
    client: &Client,
    model: &mut Model,
    name: &str,
    other: &str,
) {
    let fs = &client.0;
    let handle = client.open(name).await.unwrap();
    let index = model.names[name];
    for _ in 0..rng.usize(1..6) {
        let offset = rng.usize(..SPAN);
        let len = if rng.bool() { rng.usize(1..5000) } else { rng.usize(1..SPAN) };
        let bytes = random_bytes(rng.u64(..), len);
        let source = model.names.get(other).map(|&source| model.files[source].clone());
        let file = &mut model.files[index];
        match (rng.u8(..10), source) {
            (0, _) => {
                let inode = client.stat(name).await.unwrap().id;
                let changes = Changes { size: Some(offset as u64), ..Changes::default() };
                fs.set_attr(&mut cx(), inode, Some(handle), changes).await.unwrap();
                file.resize(offset, 0);
            }
            (1, _) => {
                fs.allocate(
                    &mut cx(),
                    handle,
                    Allocation { offset: offset as u64, len: len as u64, punch: true, keep_size: true },
                )
                .await
                .unwrap();
                for byte in file.iter_mut().skip(offset).take(len) {
                    *byte = 0;
                }
            }
            (2 | 3, _) => {
                fs.write(&mut cx(), handle, Placement::End, &bytes).await.unwrap();
                file.extend(bytes);
            }
            (4, Some(source)) => {
                let from = client.open(other).await.unwrap();
                let start = rng.usize(..=source.len());
                let copied = fs
                    .copy(
                        &mut cx(),
                        HandleOffset { handle: from, offset: start as u64 },
                        HandleOffset { handle, offset: offset as u64 },
                        len as u64,
                    )
                    .await
                    .unwrap() as usize;
                fs.release(from).await.unwrap();
                assert_eq!(copied, len.min(source.len() - start));
                overwrite(file, offset, &source[start..start + copied]);
            }
            (5, _) => assert!(client.read(handle).await.unwrap() == *file, "own writes to {name}"),
            _ => {
                client.write(handle, offset, &bytes).await.unwrap();
                overwrite(file, offset, &bytes);
            }
        }
    }
    // Before the buffered writes are committed.
    model.times.insert(index, client.stat(name).await.unwrap().modified);
    give_up(rng, fs.sync(handle)).await;
    fs.release(handle).await.unwrap();
}

/// Drops a call at some wait, unless it is done by then.
async fn give_up<T>(rng: &mut fastrand::Rng, call: impl Future<Output = T>) -> Option<T> {
    let mut call = std::pin::pin!(call);
    let mut waits = rng.u8(..3);
    std::future::poll_fn(|context| match call.as_mut().poll(context) {
        Poll::Pending if waits > 0 => {
            waits -= 1;
            Poll::Pending
        }
        Poll::Pending => Poll::Ready(None),
        Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
    })
    .await
}

/// What a killed process had asked for may be done or not, but never after what is asked next.
async fn interrupt(rng: &mut fastrand::Rng, client: &Client, model: &mut Model, name: &str) {
    let fs = &client.0;
    let inode = client.stat(name).await.unwrap().id;
    if let Some(opened) = give_up(rng, fs.open(inode, true)).await {
        fs.release(opened.unwrap().handle).await.unwrap();
    }
    let set_to = |time| Changes { modified: Some(SetTime::To(time)), ..Changes::default() };
    give_up(rng, fs.set_attr(&mut cx(), inode, None, set_to(Time(0, 0)))).await;
    let time = Time(rng.i64(1..1 << 32), rng.u32(..1_000_000_000));
    fs.set_attr(&mut cx(), inode, None, set_to(time)).await.unwrap();
    model.times.insert(model.names[name], time);
}

/// Both clients map a file, and change runs of bytes that take turns between them.
async fn map_together(
    rng: &mut fastrand::Rng,
    clients: &[Client; 2],
    caches: &[Arc<PageCache>; 2],
    model: &mut Model,
) {
    let name = NAMES[rng.usize(..NAMES.len())];
    let Some(&index) = model.names.get(name).filter(|index| !model.files[**index].is_empty()) else { return };
    let file = &mut model.files[index];
    let span = file.len().min(rng.usize(1..20_000));
    let first = rng.usize(..=file.len() - span);
    let run = 1 << rng.u32(..13);
    for (cache, client) in caches.iter().zip(clients) {
        cache.map(client, name).await;
    }
    for _ in 0..rng.usize(1..60) {
        let offset = first + rng.usize(..span);
        let cache = &caches[offset / run % 2];
        file[offset] = rng.u8(..4);
        cache.store(offset, file[offset]).await;
        if rng.u8(..20) == 0 {
            cache.sync().await.unwrap();
        }
    }
    tokio::try_join!(caches[0].sync(), caches[1].sync()).unwrap();
    for cache in caches {
        // A client that is looking for the volume's new owner is not waited for long.
        eventually("a mapping shows the other's bytes", async || {
            let mut seen = Vec::new();
            for offset in first..first + span {
                seen.push(cache.load(offset).await);
            }
            seen == file[first..first + span]
        })
        .await;
        cache.unmap().await.unwrap();
    }
    model.times.remove(&index);
}

async fn step(rng: &mut fastrand::Rng, client: &Client, model: &mut Model) {
    let name = NAMES[rng.usize(..NAMES.len())];
    let other = NAMES[rng.usize(..NAMES.len())];
    let fs = &client.0;
    let file = model.names.get(name).copied();
    let other_file = model.names.get(other).copied();
    match (rng.u8(..12), file) {
        (0, _) => assert_eq!(
            errno(client.remove(name).await),
            model.names.remove(name).is_none().then_some(libc::ENOENT)
        ),
        (1, Some(file)) => {
            let linked = fs
                .link(&mut cx(), client.stat(name).await.unwrap().id, InodeId::ROOT, other.as_bytes())
                .await;
            assert_eq!(errno(linked), other_file.map(|_| libc::EEXIST));
            model.names.entry(other).or_insert(file);
        }
        (2 | 3, Some(file)) => {
            let mode = [RenameMode::Replace, RenameMode::NoReplace, RenameMode::Exchange][rng.usize(..3)];
            let refusal = match (mode, other_file) {
                (RenameMode::NoReplace, Some(_)) => Some(libc::EEXIST),
                (RenameMode::Exchange, None) => Some(libc::ENOENT),
                _ => None,
            };
            assert_eq!(
                errno(
                    fs.rename(
                        &mut cx(),
                        DirectoryName { parent: InodeId::ROOT, name: name.as_bytes() },
                        DirectoryName { parent: InodeId::ROOT, name: other.as_bytes() },
                        mode
                    )
                    .await
                ),
                refusal
            );
            if refusal.is_none() && other_file != Some(file) {
                model.names.remove(name);
                model.names.insert(other, file);
                model.names.extend(
                    other_file.filter(|_| mode == RenameMode::Exchange).map(|swapped| (name, swapped)),
                );
            }
        }
        (4, Some(_)) => assert_eq!(errno(client.create(name).await), Some(libc::EEXIST)),
        (5 | 6, Some(file)) => {
            let attr = client.stat(name).await.unwrap();
            let links = model.names.values().filter(|&&index| index == file).count();
            assert_eq!((attr.size as usize, attr.links as usize), (model.files[file].len(), links));
            assert_eq!(
                attr.modified,
                *model.times.entry(file).or_insert(attr.modified),
                "the time of {name}"
            );
            assert!(client.load(name).await.unwrap() == model.files[file], "contents of {name}");
        }
        (7, Some(_)) => interrupt(rng, client, model, name).await,
        (_, Some(_)) => change_contents(rng, client, model, name, other).await,
        (_, None) => {
            client.create(name).await.unwrap();
            model.names.insert(name, model.files.len());
            model.files.push(Vec::new());
        }
    }
}

/// Runs the operations of one seed, and panics where the clients and the model differ.
///
/// The future is boxed so that its code is compiled once, in this library.
pub fn run(seed: u64) -> futures::future::LocalBoxFuture<'static, ()> {
    Box::pin(run_seed(seed))
}

async fn run_seed(seed: u64) {
    println!("seed {seed}");
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut model = Model::default();
    let mut bed = Bed::new(4, "2+1", None).await;

    // The lossy server owns the volume for the first half, and the nodes take over when it leaves.
    let address = "127.0.0.1:0".parse().unwrap();
    let member = NodeReport {
        node: "lossy".into(),
        metadata: address,
        data: Endpoint { address, rdma: false, tls: false },
        drives: Vec::new(),
        rails: Vec::new(),
        archive: None,
        moving: None,
    };
    let membership = Arc::new(Membership::new(bed.engine.clone(), member));
    let mirror = Arc::new(Mirror::default());
    let peers = || MetadataClient::new(bed.seed(), &bed.keys.identity(), Duration::from_secs(60)).unwrap();
    let server = Server::new(
        bed.catalog.mirrored(mirror.clone()),
        mirror.clone(),
        membership.clone(),
        peers(),
        Settings {
            session_timeout: Duration::from_secs(600),
            trash_retention: Duration::ZERO,
            busy_calls_per_second: u32::MAX,
        },
    );
    let lossy = Arc::new(Lossy(server.clone(), 0.into()));
    let tls = Tcp::tls_server(&bed.keys).unwrap();
    let service = Service::new(bed.keys.cluster_key.clone(), lossy.clone());
    let listener = server.listen(&tls, address, service).await.unwrap();
    let renewing = tokio::spawn(membership.clone().keep(mirror.clone()));
    let follower = Follower { mirror, engine: bed.engine.clone(), peers: peers(), address: listener.address };
    let _following = AbortOnDropHandle::new(tokio::spawn(follower.run()));
    std::fs::write(bed.dir.path().join("seed"), listener.address.to_string()).unwrap();
    let direct = peers();
    let call = millrace_protocol::metadata::Call::Expand { quota_bytes: 0 };
    let _: millrace_protocol::volume::Usage =
        direct.call(millrace_protocol::metadata::Request::Namespace(bed.volume, call)).await.unwrap();

    let mut clients = [bed.client("0").await, bed.client("1").await];
    let mut caches = clients.each_ref().map(|client| PageCache::of(client, bed.dir.path().into()));
    bed.engine.one_in.store(11, Ordering::Relaxed);
    for number in 0..STEPS {
        let who = rng.usize(..2);
        match rng.u8(..50) {
            _ if number == STEPS / 2 => {
                renewing.abort();
                membership.leave().await.unwrap();
            }
            0 => {
                let node = rng.usize(..4);
                bed.stop(node).await;
                step(&mut rng, &clients[who], &mut model).await;
                bed.start(node).await;
            }
            1 => {
                clients[who].0.unmount().await.unwrap();
                clients[who] = bed.client(&who.to_string()).await;
                caches[who] = PageCache::of(&clients[who], bed.dir.path().into());
            }
            12 | 13 if seed % 2 == 1 => {
                direct.divide_volume(bed.volume, rng.u8(1..5), vec![InodeId::ROOT]).await.unwrap();
            }
            2..6 => clients[who].0.compact().await,
            6..12 => map_together(&mut rng, &clients, &caches, &mut model).await,
            _ => step(&mut rng, &clients[who], &mut model).await,
        }
    }
    assert!(
        lossy.1.load(Ordering::Relaxed) > 100 && bed.engine.commits.load(Ordering::Relaxed) > 100,
        "the faults were not exercised"
    );

    assert_eq!(clients[0].0.list(InodeId::ROOT, 0, 99).await.unwrap().entries.len(), model.names.len());
    for (name, &file) in &model.names {
        assert!(clients[0].load(name).await.unwrap() == model.files[file], "final contents of {name}");
        clients[1].remove(name).await.unwrap();
    }
    bed.expect_no_shards().await;
    let usage = bed.catalog.volume(bed.volume).await.unwrap().usage;
    assert_eq!((usage.stored_bytes, usage.inodes), (0, 1));
}
