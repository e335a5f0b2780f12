//! A volume that is split among the servers keeps the promises of one that is not.

use std::{collections::BTreeSet, time::Duration};

use futures::future::join_all;
use millrace_client::fs::HandleOffset;
use millrace_core::ids::InodeId;
use millrace_engine::{
    Batch, Engine,
    keys::{under, with},
};
use millrace_protocol::{
    division::Division,
    error::Error,
    inode::cookie,
    metadata::{Call, DirectoryName, Lock, LockMode, NewInode, Opened, RenameMode, Request},
    volume::{VolumeCopy, VolumeSpec},
};
use millrace_simulation::{
    bed::Bed,
    client::{Client, cx},
    helpers::{eventually, random_bytes},
};
use millrace_storage_node::config::Timing;

async fn divide(bed: &Bed, parts: u8) -> Result<Division, Error> {
    let pool = bed.pool(Duration::from_secs(60)).await;
    pool.metadata.divide_volume(bed.volume, parts, vec![InodeId::ROOT]).await?;
    Ok(division(bed).await)
}

async fn division(bed: &Bed) -> Division {
    bed.catalog.volume(bed.volume).await.unwrap().volume.division
}

fn named(parent: InodeId, name: &str) -> DirectoryName<'_> {
    DirectoryName { parent, name: name.as_bytes() }
}

async fn make_folder(client: &Client, parent: InodeId, name: &str) -> InodeId {
    let folder = NewInode::with_mode(0o40_755);
    client.0.create(&mut cx(), named(parent, name), folder, 0, None).await.unwrap().id
}

async fn names(client: &Client, folder: InodeId) -> BTreeSet<Vec<u8>> {
    let mut names = BTreeSet::new();
    let mut after = 0;
    loop {
        let page = client.0.list(folder, after, 7).await.unwrap().entries;
        let Some(last) = page.last() else { return names };
        after = cookie(&last.name);
        assert!(page.iter().all(|entry| names.insert(entry.name.to_vec())), "a name is listed twice");
    }
}

async fn names_in_order(client: &Client, mut from: Vec<u8>) -> Vec<Vec<u8>> {
    let mut names = Vec::new();
    loop {
        let page = client.0.list_by_name(InodeId::ROOT, &from, 100, true).await.unwrap().entries;
        let Some(last) = page.last() else { return names };
        from = [&last.name[..], &[0]].concat();
        names.extend(page.iter().map(|entry| entry.name.to_vec()));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn names_move_and_link_between_parts_while_servers_crash_and_nothing_is_left() {
    let mut bed = Bed::new(4, "2+1", None).await;
    let [a, b] = [bed.client("a").await, bed.client("b").await];
    a.save("early", b"early").await.unwrap();
    let division = divide(&bed, 4).await.unwrap();
    let folders =
        join_all((0..8).map(async |number| make_folder(&a, InodeId::ROOT, &format!("d{number}")).await))
            .await;
    assert!(BTreeSet::from_iter(folders.iter().map(|folder| division.home(*folder))).len() > 1);

    for (number, &folder) in folders.iter().enumerate() {
        let name = format!("f{number}");
        let bytes = random_bytes(number as u64, 9000);
        a.save(&name, &bytes).await.unwrap();
        if number == 4 {
            bed.nodes[2] = None;
            bed.start(2).await;
        }
        let mode = RenameMode::NoReplace;
        b.0.rename(&mut cx(), named(InodeId::ROOT, &name), named(folder, "moved"), mode).await.unwrap();
        assert_eq!(a.stat(&name).await.unwrap_err().errno(), libc::ENOENT);
        let file = a.0.lookup(&mut cx(), folder, b"moved").await.unwrap().id;
        assert_eq!(a.0.link(&mut cx(), file, InodeId::ROOT, b"link").await.unwrap().links, 2);
        assert_eq!(
            a.0.remove(&mut cx(), InodeId::ROOT, format!("d{number}").as_bytes(), true)
                .await
                .unwrap_err()
                .errno(),
            libc::ENOTEMPTY
        );
        b.0.remove(&mut cx(), folder, b"moved", false).await.unwrap();
        assert!(b.load("link").await.unwrap() == bytes && b.stat("link").await.unwrap().links == 1);
        b.remove("link").await.unwrap();
    }
    assert_eq!(a.0.attr(&mut cx(), InodeId::ROOT).await.unwrap().links, 10);
    assert_eq!(b.load("early").await.unwrap(), b"early");
    assert_eq!(names(&b, InodeId::ROOT).await.len(), 9);

    b.remove("early").await.unwrap();
    for number in 0..8 {
        a.0.remove(&mut cx(), InodeId::ROOT, format!("d{number}").as_bytes(), true).await.unwrap();
    }
    bed.expect_no_shards().await;
    eventually("the usage is nothing", async || {
        let usage = bed.catalog.volume(bed.volume).await.unwrap().usage;
        (usage.stored_bytes, usage.inodes) == (0, 1)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn two_folders_are_never_moved_into_each_other() {
    let bed = Bed::new(4, "2+1", None).await;
    let [a, b] = [bed.client("a").await, bed.client("b").await];
    divide(&bed, 4).await.unwrap();
    for round in 0..8 {
        let [x, y] = ["x", "y"].map(|letter| format!("{letter}{round}"));
        let ids = [make_folder(&a, InodeId::ROOT, &x).await, make_folder(&b, InodeId::ROOT, &y).await];
        let put = async |client: &Client, name: &str, into| {
            client
                .0
                .rename(&mut cx(), named(InodeId::ROOT, name), named(into, "in"), RenameMode::Replace)
                .await
        };
        let (first, second) = tokio::join!(put(&a, &x, ids[1]), put(&b, &y, ids[0]));
        assert_eq!(
            Vec::from_iter([first, second].iter().filter_map(|moved| Some(moved.as_ref().err()?.errno()))),
            [libc::EINVAL]
        );
    }
    assert_eq!(names(&a, InodeId::ROOT).await.len(), 8);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_parts_together_fill_the_quota_and_no_more() {
    const FILE_BYTES: usize = 300_000;
    let bed = Bed::new(4, "2+1", Some(10 * FILE_BYTES as u64 + 100)).await;
    let clients = [bed.client("a").await, bed.client("b").await];
    divide(&bed, 4).await.unwrap();
    let bytes = random_bytes(1, FILE_BYTES);
    let saved =
        join_all((0..16).map(async |number| clients[number % 2].save(&number.to_string(), &bytes).await))
            .await;
    assert!(saved.iter().filter_map(|saved| saved.as_ref().err()).all(|error| error.errno() == libc::ENOSPC));
    assert_eq!(saved.iter().filter(|saved| saved.is_ok()).count(), 10);
    assert_eq!(bed.catalog.volume(bed.volume).await.unwrap().usage.stored_bytes, 10 * FILE_BYTES as u64);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_of_a_split_volume_is_of_one_instant() {
    let mut bed = Bed::new(4, "2+1", None).await;
    let client = bed.client("a").await;
    divide(&bed, 4).await.unwrap();
    let spec =
        VolumeSpec { name: "copy".into(), ..bed.catalog.volume(bed.volume).await.unwrap().volume.spec };
    let pool = bed.pool(Duration::from_secs(60)).await;
    let create = async {
        for number in 0..200 {
            client.create(&format!("{number:03}")).await.unwrap();
        }
    };
    let copy = async {
        while client.stat("020").await.is_err() {}
        pool.metadata
            .copy_volume(
                bed.volume,
                VolumeCopy { spec, quota_bytes: None, is_snapshot: true, label: Default::default() },
            )
            .await
    };
    let copy = tokio::join!(create, copy).1.unwrap();

    bed.volume = copy.volume.id;
    let found = names(&bed.client("b").await, InodeId::ROOT).await;
    assert!(found.len() > 20 && copy.usage.inodes == found.len() as u64 + 1);
    assert_eq!(found, (0..found.len()).map(|number| format!("{number:03}").into_bytes()).collect());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_folder_lists_in_order_of_name_from_any_name_as_it_grows_and_is_split() {
    let bed = Bed::new(4, "2+1", None).await;
    let [a, b] = [bed.client("a").await, bed.client("b").await];
    let mut random = fastrand::Rng::with_seed(1);
    let mut expected = BTreeSet::new();
    for (count, parts) in [(50, 1), (2500, 1), (300, 3), (50, 1)] {
        divide(&bed, parts).await.unwrap();
        let new = Vec::from_iter((0..count).map(|_| format!("{:x}", random.u64(..) >> random.u32(..20))));
        for some in new.chunks(100) {
            assert!(join_all(some.iter().map(|name| a.create(name))).await.iter().all(Result::is_ok));
        }
        expected.extend(new.into_iter().map(String::into_bytes));
        let gone = expected.pop_first().unwrap();
        a.remove(str::from_utf8(&gone).unwrap()).await.unwrap();

        for from in [Vec::new(), format!("{:x}", random.u8(..)).into_bytes()] {
            assert!(names_in_order(&b, from.clone()).await.iter().eq(expected.range(from..)));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_volume_splits_by_itself_and_merges_when_it_is_unmounted() {
    let bed = Bed::timed(4, "2+1", None, Timing { busy_calls_per_second: 5, ..Timing::default() }).await;
    let clients = join_all((0..8).map(async |number| bed.client(&number.to_string()).await)).await;
    let work = async |(number, client): (usize, &Client)| {
        let mut made = 0;
        while !division(&bed).await.is_wide(InodeId::ROOT) {
            client.create(&format!("{number}-{made}")).await.unwrap();
            made += 1;
        }
        made
    };
    let working = join_all(clients.iter().enumerate().map(work));
    let made: usize = tokio::time::timeout(Duration::from_secs(60), working).await.unwrap().into_iter().sum();
    assert_eq!(division(&bed).await.parts, 4);
    assert_eq!(bed.catalog.volume(bed.volume).await.unwrap().usage.inodes, made as u64 + 1);

    for client in &clients {
        client.0.unmount().await.unwrap();
    }
    eventually("the volume is merged", async || !division(&bed).await.is_split()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_volume_has_up_to_64_parts() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    assert_eq!(divide(&bed, 64).await.unwrap().parts, 64);
    client.save("f", b"bytes").await.unwrap();
    assert!(matches!(divide(&bed, 65).await, Err(Error::Invalid(why)) if why.contains("1 to 64 parts")));
    assert_eq!(bed.client("b").await.load("f").await.unwrap(), b"bytes");
}

async fn copy(client: &Client, from: &str, to: &str) {
    let [from, to] = [client.open(from).await.unwrap(), client.open(to).await.unwrap()];
    let at_start = |handle| HandleOffset { handle, offset: 0 };
    client.0.copy(&mut cx(), at_start(from), at_start(to), 1 << 20).await.unwrap();
    for handle in [from, to] {
        client.0.release(handle).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_blob_that_other_parts_have_passed_on_outlives_the_files_of_its_first_part() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    let division = divide(&bed, 3).await.unwrap();
    let in_part = |part, count| {
        let names = (0..).map(|number: u32| number.to_string());
        Vec::from_iter(
            names.filter(|name| division.part_of_name(InodeId::ROOT, name.as_bytes()) == part).take(count),
        )
    };
    let [between, first, last] = [in_part(0, 1), in_part(1, 60), in_part(2, 1)];
    let bytes = random_bytes(1, 300_000);
    client.save(&first[0], &bytes).await.unwrap();
    for name in first[1..].iter().chain(&between) {
        client.create(name).await.unwrap();
        copy(&client, &first[0], name).await;
    }
    client.create(&last[0]).await.unwrap();
    copy(&client, &between[0], &last[0]).await;

    for (names, inodes) in [(&between, 62), (&first, 2)] {
        for name in names {
            client.remove(name).await.unwrap();
        }
        let usage = async || bed.catalog.volume(bed.volume).await.unwrap().usage;
        eventually("the files are reaped", async || usage().await.inodes == inodes).await;
    }
    let reader = bed.client("b").await;
    assert!(reader.load(&last[0]).await.unwrap() == bytes);
    client.remove(&last[0]).await.unwrap();
    for mount in [client, reader] {
        mount.0.unmount().await.unwrap();
    }
    bed.expect_no_shards().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mount_does_not_hang_when_an_earlier_division_comes_back_without_its_session() {
    let mut bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    divide(&bed, 2).await.unwrap();
    divide(&bed, 3).await.unwrap();
    client.create("f").await.unwrap();

    for node in 0..3 {
        bed.nodes[node].take().unwrap().stop().await;
    }
    let mut volume = bed.catalog.volume(bed.volume).await.unwrap().volume;
    volume.division.generation = 1;
    let mut batch = Batch::default();
    batch.put(with(b"V", bed.volume.0), &volume);
    let sessions = under(&[&with(b"v", bed.volume.0)[..], b"s"].concat());
    batch.writes.extend(bed.engine.scan(sessions, 9).await.unwrap().into_iter().map(|(key, _)| (key, None)));
    assert!(bed.engine.commit(batch).await.unwrap());

    let recover = async {
        for node in 0..3 {
            bed.start(node).await;
        }
        let is_missing = async || client.stat("g").await.is_err_and(|error| error.errno() == libc::ENOENT);
        eventually("the mount answers again", is_missing).await;
    };
    tokio::time::timeout(Duration::from_secs(90), recover).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repeated_open_gets_the_same_session_and_a_later_one_replaces_it() {
    let bed = Bed::new(3, "2+1", None).await;
    let pool = bed.pool(Duration::from_secs(60)).await;
    let open = async |nonce| {
        let open = Call::Open { client: "a".into(), resume: false, nonce };
        pool.metadata.call::<Box<Opened>>(Request::Namespace(bed.volume, open)).await.unwrap().tenure
    };
    let first = open(1).await;
    assert_eq!(open(1).await, first);
    divide(&bed, 3).await.unwrap();
    assert_eq!(open(1).await, first);
    let (second, repeat) = tokio::join!(open(2), open(2));
    assert!(second == repeat && second.session != first.session);
}

async fn try_lock(client: &Client, handle: u64, mode: LockMode) -> Result<(), i32> {
    let lock =
        Lock { is_flock: true, mode, owner: handle, handle, pid: 0, start: 0, end: 0, guards_memory: false };
    client.0.set_lock(&mut cx(), lock, None).await.map_err(|error| error.errno())
}

#[tokio::test(flavor = "multi_thread")]
async fn locks_hold_through_splits_and_a_crash_and_end_with_their_session() {
    let mut bed = Bed::new(4, "2+1", None).await;
    let [a, b] = [bed.client("a").await, bed.client("b").await];
    let mut rivals = Vec::new();
    for parts in [1, 4, 3] {
        divide(&bed, parts).await.unwrap();
        for number in 0..6 {
            let name = format!("{parts}-{number}");
            a.create(&name).await.unwrap();
            try_lock(&a, a.open(&name).await.unwrap(), LockMode::Exclusive).await.unwrap();
            rivals.push(b.open(&name).await.unwrap());
        }
    }
    let owner = bed.owner().await;
    bed.nodes[owner] = None;
    bed.start(owner).await;
    for &handle in &rivals {
        assert_eq!(try_lock(&b, handle, LockMode::Shared).await, Err(libc::EAGAIN));
    }

    drop(a);
    let _successor = bed.client("a").await;
    for &handle in &rivals {
        let is_free = async || try_lock(&b, handle, LockMode::Exclusive).await.is_ok();
        eventually("every part knows that the session has ended", is_free).await;
    }
}
