//! Reused answers: they cost no request, and are never out of date.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use futures::FutureExt;
use millrace_client::fs::{Context, FileSystem, HandleOffset};
use millrace_core::ids::InodeId;
use millrace_protocol::metadata::{
    Allocation, Changes, DirectoryName, Lock, LockMode, NewInode, RenameMode, drainer,
};
use millrace_simulation::{
    bed::Bed,
    client::{Client, cx},
    helpers::eventually,
    name_cache::NameCache,
};

/// Whether `work` neither waits nor asks the owner. Not waiting is no proof alone, since an owner on another thread can
/// answer before the caller looks.
async fn is_answered_locally(work: impl Future) -> bool {
    let mut is_ready = false;
    let used = trips(async { is_ready = work.now_or_never().is_some() }).await;
    is_ready && used == 0
}

/// Until the client answers for itself.
async fn lease(client: &Client, name: &str) {
    eventually("a lease is granted", async || {
        let _ = client.stat(name).await;
        is_answered_locally(client.stat(name)).await
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repeated_stat_or_open_waits_for_nothing_and_sees_every_kind_of_change() {
    let bed = Bed::new(3, "2+1", None).await;
    let reader = bed.client("a").await;
    let writer = bed.client("b").await;
    lease(&reader, "f").await;
    writer.save("f", b"one").await.unwrap();
    eventually("an open has a cache grant", async || {
        assert_eq!(reader.load("f").await.unwrap(), b"one");
        is_answered_locally(reader.open("f")).await
    })
    .await;
    let id = writer.stat("f").await.unwrap().id;
    let handle = writer.open("f").await.unwrap();
    let root = InodeId::ROOT;
    for change in 0..8 {
        lease(&reader, "f").await;
        let fs = if change == 1 { &reader.0 } else { &writer.0 };
        let before = reader.stat("f").await;
        match change {
            0 => writer.write(handle, 3, b"two").await.and(fs.sync(handle).await),
            1 => fs
                .set_attr(&mut cx(), id, None, Changes { uid: Some(7), ..Changes::default() })
                .await
                .map(drop),
            2 => {
                fs.allocate(
                    &mut cx(),
                    handle,
                    Allocation { offset: 0, len: 100, punch: false, keep_size: false },
                )
                .await
            }
            3 => fs
                .copy(&mut cx(), HandleOffset { handle, offset: 0 }, HandleOffset { handle, offset: 100 }, 6)
                .await
                .map(drop),
            4 => fs.link(&mut cx(), id, root, b"g").await.map(drop),
            5 => writer.remove("g").await,
            6 => fs.set_xattr(&mut cx(), id, b"user.x", Some(b"y".to_vec().into()), None).await,
            _ => {
                fs.rename(
                    &mut cx(),
                    DirectoryName { parent: root, name: b"f" },
                    DirectoryName { parent: root, name: b"h" },
                    RenameMode::Replace,
                )
                .await
            }
        }
        .unwrap();
        assert_ne!(reader.stat("f").await, before, "change {change}");
        assert_eq!(reader.load("f").await, writer.load("f").await, "change {change}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_answer_is_older_than_one_already_given_whatever_becomes_of_the_owner() {
    let mut bed = Bed::new(3, "2+1", None).await;
    let writer = bed.client("w").await;
    let seen = Arc::new(AtomicU64::new(0));
    let id = writer.create("f").await.unwrap().id;
    let mut readers = tokio::task::JoinSet::new();
    for name in ["a", "b"] {
        let reader = bed.client(name).await;
        let seen = seen.clone();
        readers.spawn(async move {
            loop {
                let least = seen.load(Ordering::SeqCst);
                let size = reader.stat("f").await.unwrap().size;
                assert!(size >= least);
                seen.fetch_max(size, Ordering::SeqCst);
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        });
    }
    for size in 1..10 {
        lease(&writer, "f").await;
        match size % 3 {
            0 => {
                let owner = bed.owner().await;
                bed.stop(owner).await;
                bed.start(owner).await;
            }
            // The owner stops in doubt of another commit, and starts again on the same server.
            1 => {
                let lock = Lock {
                    is_flock: true,
                    mode: LockMode::Shared,
                    owner: size,
                    handle: writer.open("f").await.unwrap(),
                    pid: 0,
                    start: 0,
                    end: 0,
                    guards_memory: false,
                };
                bed.engine.commits.store(0, Ordering::Relaxed);
                bed.engine.one_in.store(1000, Ordering::Relaxed);
                writer.0.set_lock(&mut cx(), lock, None).await.unwrap();
            }
            _ => {}
        }
        writer
            .0
            .set_attr(&mut cx(), id, None, Changes { size: Some(size), ..Changes::default() })
            .await
            .unwrap();
        seen.fetch_max(size, Ordering::SeqCst);
        assert_eq!(writer.stat("f").await.unwrap().size, size);
    }
    assert!(readers.try_join_next().is_none(), "a reader saw an old size");
}

const FILE: NewInode = NewInode::with_mode(0o100_644);
const FOLDER: NewInode = NewInode::with_mode(0o040_755);

fn at(parent: InodeId, name: &str) -> DirectoryName<'_> {
    DirectoryName { parent, name: name.as_bytes() }
}

async fn make(fs: &FileSystem, at: DirectoryName<'_>, new: NewInode) -> InodeId {
    fs.create(&mut cx(), at, new, 0, None).await.unwrap().id
}

async fn trips(work: impl Future<Output = ()>) -> u32 {
    let mut context = Context::default();
    context.including(work).await;
    context.round_trips()
}

/// The trips that renew a term, at one a second, however slow the machine is.
fn renewals(since: Instant) -> u32 {
    since.elapsed().as_secs() as u32 + 1
}

#[tokio::test(flavor = "multi_thread")]
async fn a_create_in_a_folder_of_ones_own_is_one_trip_beside_another_client() {
    let bed = Bed::new(3, "2+1", None).await;
    let other = bed.client("other").await;
    let client = bed.client("a").await;
    lease(&other, "f").await;
    lease(&client, "f").await;
    let fs = &client.0;
    let folder = make(fs, at(InodeId::ROOT, "d"), FOLDER).await;

    let began = Instant::now();
    let used = trips(async {
        for name in (0..200).map(|number| number.to_string()) {
            // What a kernel asks before a create, and before an unlink.
            fs.attr(&mut cx(), folder).await.unwrap();
            assert!(fs.lookup(&mut cx(), folder, name.as_bytes()).await.is_err());
            make(fs, at(folder, &name), FILE).await;
            fs.lookup(&mut cx(), folder, name.as_bytes()).await.unwrap();
        }
        assert_eq!(fs.list_with_attrs(&mut cx(), folder, 0, 256).await.unwrap().attrs.len(), 200);
        for name in (0..200).map(|number| number.to_string()) {
            fs.attr(&mut cx(), folder).await.unwrap();
            fs.remove(&mut cx(), folder, name.as_bytes(), false).await.unwrap();
        }
    })
    .await;
    assert!((400..=400 + renewals(began)).contains(&used), "{used} trips");
}

#[tokio::test(flavor = "multi_thread")]
async fn cold_reads_of_a_folder_of_small_files_share_a_few_trips() {
    let bed = Bed::new(3, "2+1", None).await;
    let writer = bed.client("w").await;
    let names: Vec<_> = (0..300).map(|number| number.to_string()).collect();
    for names in names.chunks(30) {
        futures::future::try_join_all(names.iter().map(|name| writer.save(name, name.as_bytes())))
            .await
            .unwrap();
    }
    // A rewrite in the background can recall some of the files, so any of several new clients will do.
    eventually("a new client reads them all with few trips", async || {
        let reader = bed.client(&format!("r{}", fastrand::u64(..))).await;
        lease(&reader, "missing").await;
        reader.0.attr(&mut cx(), InodeId::ROOT).await.unwrap();
        let began = Instant::now();
        let used = trips(async {
            for name in &names {
                assert_eq!(reader.load(name).await.unwrap(), name.as_bytes());
            }
        })
        .await;
        reader.0.unmount().await.unwrap();
        used < 30 + renewals(began)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_was_just_written_is_cached_unless_it_changes_under_its_reader() {
    let bed = Bed::new(3, "2+1", None).await;
    let writer = bed.client("w").await;
    let reader = bed.client("r").await;
    // A stall of the machine can end a term or a contention early, so any of several files will do.
    eventually("a new file costs one trip, and one that changes a trip each time", async || {
        lease(&reader, "missing").await;
        let name = fastrand::u64(..).to_string();
        let began = Instant::now();
        writer.save(&name, b"one").await.unwrap();
        let inode = writer.stat(&name).await.unwrap().id;
        let look_thrice = async |size: u64| {
            for _ in 0..3 {
                assert_eq!(reader.0.attr(&mut cx(), inode).await.unwrap().size, size);
            }
        };
        let when_new = trips(look_thrice(3)).await;

        let shorten = Changes { size: Some(1), ..Changes::default() };
        writer.0.set_attr(&mut cx(), inode, None, shorten).await.unwrap();
        let when_changing = trips(look_thrice(1)).await;
        began.elapsed() < Duration::from_secs(1) && (when_new, when_changing) == (1, 3)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kernel_that_cannot_forget_a_name_is_waited_out() {
    let bed = Bed::new(3, "2+1", None).await;
    let scratch = tempfile::tempdir().unwrap();
    let writer = bed.client("w").await;
    let reader = bed.client("r").await;
    let kernel = NameCache::of(&reader.0, scratch.path().into());
    let name = at(InodeId::ROOT, "f");
    eventually("the kernel keeps the name", async || {
        let _ = writer.create("f").await;
        kernel.stat(&reader.0, name).await.unwrap();
        kernel.cached(name).flatten().is_some()
    })
    .await;

    let _locked = kernel.directory_lock.lock().await;
    writer.remove("f").await.unwrap();
    assert_eq!(kernel.stat(&reader.0, name).await.unwrap(), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn renames_in_a_contended_folder_ask_nothing_of_a_kernel_that_was_promised_nothing() {
    let bed = Bed::new(3, "2+1", None).await;
    let scratch = tempfile::tempdir().unwrap();
    let clients = [bed.client("a").await, bed.client("b").await];
    let kernels = clients.each_ref().map(|client| NameCache::of(&client.0, scratch.path().into()));
    for client in [&clients[0], &clients[1]].repeat(10) {
        client.create("draft").await.unwrap();
        let root = InodeId::ROOT;
        client.0.rename(&mut cx(), at(root, "draft"), at(root, "status"), RenameMode::Replace).await.unwrap();
    }
    assert_eq!(kernels.map(|kernel| kernel.forgotten_names.load(Ordering::SeqCst)), [0, 0]);
}

/// One change to a random name of the folders, which may well be refused.
async fn change_something(fs: &Arc<FileSystem>, folders: &[InodeId], random: &mut fastrand::Rng) {
    let mut pick = || at(folders[random.usize(..folders.len())], NAMES[random.usize(..NAMES.len())]);
    let from = pick();
    let to = pick();
    let context = &mut cx();
    let Ok(found) = fs.lookup(context, from.parent, from.name).await else {
        let _ = fs.create(context, from, if random.bool() { FILE } else { FOLDER }, 0, None).await;
        return;
    };
    let size = Some(random.u64(..100)).filter(|_| found.is_file());
    let changes = Changes { uid: Some(random.u32(..)), size, ..Changes::default() };
    let _ = match random.u8(..5) {
        0 => fs.remove(context, from.parent, from.name, found.is_directory()).await,
        1 => fs.rename(context, from, to, RenameMode::Replace).await,
        2 => fs.rename(context, from, to, RenameMode::Exchange).await,
        3 => fs.link(context, found.id, to.parent, to.name).await.map(drop),
        _ => fs.set_attr(context, found.id, None, changes).await.map(drop),
    };
}

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

#[tokio::test(flavor = "multi_thread")]
async fn after_any_changes_the_writer_and_a_caching_kernel_see_what_a_client_with_no_cache_sees() {
    let bed = Bed::new(3, "2+1", None).await;
    let scratch = tempfile::tempdir().unwrap();
    let truth = bed.client(&drainer("truth")).await.0;
    let writer = bed.client("w").await.0;
    let reader = bed.client("r").await.0;
    let kernel = NameCache::of(&reader, scratch.path().into());
    let mut folders = Vec::new();
    for number in 0..24 {
        folders.push(make(&writer, at(InodeId::ROOT, &number.to_string()), FOLDER).await);
    }

    let compare = async |folders: &[InodeId]| {
        for &folder in folders {
            let wanted = truth.list_with_attrs(&mut cx(), folder, 0, 99).await.unwrap();
            for fs in [&writer, &reader] {
                assert_eq!(fs.list(folder, 0, 99).await.unwrap().entries, wanted.entries);
                assert_eq!(fs.attr(&mut cx(), folder).await, truth.attr(&mut cx(), folder).await);
            }
            // A missing name is promised only after several misses.
            for name in [NAMES; 3].concat() {
                let position = wanted.entries.iter().position(|entry| entry.name == name.as_bytes());
                let attr = position.map(|position| wanted.attrs[position]);
                assert_eq!(writer.lookup(&mut cx(), folder, name.as_bytes()).await.ok(), attr);
                assert_eq!(kernel.stat(&reader, at(folder, name)).await.unwrap(), attr);
            }
        }
    };
    for round in 0..3 {
        for (seed, pair) in (100 * round..).zip(folders.chunks(2)) {
            eventually("the kernel keeps the folders' names", async || {
                compare(pair).await;
                pair.iter().all(|folder| kernel.cached(at(*folder, "a")).is_some())
            })
            .await;
            let mut random = fastrand::Rng::with_seed(seed);
            for _ in 0..4 {
                // Three at once, so that their answers can arrive in any order.
                let mut randoms = [(); 3].map(|()| random.fork());
                futures::future::join_all(
                    randoms.iter_mut().map(|random| change_something(&writer, pair, random)),
                )
                .await;
                compare(pair).await;
            }
        }
    }
}
