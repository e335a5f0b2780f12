//! The same random calls on a relaxed and a strict volume give the same results, and another client sees them all.

use std::collections::BTreeMap;

use futures::future::join_all;
use millrace_client::{error::Result, fs::Placement};
use millrace_core::ids::{InodeId, VolumeId};
use millrace_protocol::{
    inode::{Attr, Name, Time, cookie},
    metadata::{Changes, DirectoryName, NewInode, RenameMode, SetTime},
    volume::Durability,
};
use millrace_simulation::{
    bed::{Bed, CELL_BYTES},
    client::{Client, cx},
    helpers::random_bytes,
};

use super::delegate;

const NAMES: [&[u8]; 4] = [b"a", b"b", b"c", b"d"];
const ROUNDS: u64 = 3;
const CALLS: u64 = 150;

/// A file's attributes, and its bytes or its link's target.
#[derive(Debug, PartialEq)]
struct Found {
    attr: Attr,
    contents: Vec<u8>,
}

/// The attributes that two volumes agree on. Their clocks and their packing differ.
fn comparable(attr: Attr) -> Attr {
    let time = Time(0, 0);
    let modified = if attr.modified.0 < 1000 { attr.modified } else { time };
    Attr { accessed: time, modified, changed: time, born: None, extents: 0, ..attr }
}

/// A random name in a random directory.
async fn pick(rng: &mut fastrand::Rng, client: &Client) -> DirectoryName<'static> {
    let mut at = DirectoryName { parent: InodeId::ROOT, name: NAMES[rng.usize(..NAMES.len())] };
    while rng.u8(..3) > 0
        && let Ok(attr) = client.0.lookup(&mut cx(), at.parent, at.name).await
        && attr.is_directory()
    {
        at = DirectoryName { parent: attr.id, name: NAMES[rng.usize(..NAMES.len())] };
    }
    at
}

async fn write(rng: &mut fastrand::Rng, client: &Client, file: Attr) -> Result<()> {
    let handle = client.0.open(file.id, true).await?.handle;
    let len = if rng.u8(..8) == 0 { 3 * CELL_BYTES } else { rng.usize(1..3000) };
    let placement =
        [Placement::End, Placement::At(file.size), Placement::At(rng.u64(..3000))][rng.usize(..3)];
    client.0.write(&mut cx(), handle, placement, &random_bytes(rng.u64(..), len)).await?;
    client.0.release(handle).await
}

async fn contents(client: &Client, attr: Attr) -> Result<Vec<u8>> {
    match attr.format() {
        libc::S_IFREG => {
            let handle = client.0.open(attr.id, false).await?.handle;
            let bytes = client.read(handle).await?;
            client.0.release(handle).await.map(|()| bytes)
        }
        libc::S_IFLNK => Ok(client.0.read_link(attr.id).await?.into_vec()),
        _ => Ok(Vec::new()),
    }
}

/// Makes the call that a seed chooses, and describes its result.
async fn call(seed: u64, client: &Client) -> Result<String> {
    let rng = &mut fastrand::Rng::with_seed(seed);
    let fs = &client.0;
    let context = &mut cx();
    let at = pick(rng, client).await;
    let to = pick(rng, client).await;
    let kind = rng.u8(..24);
    let attr = match kind {
        0..=6 => {
            let format =
                [libc::S_IFREG, libc::S_IFREG, libc::S_IFDIR, libc::S_IFDIR, libc::S_IFLNK][rng.usize(..5)];
            let new = NewInode {
                mode: format | rng.u32(..0o10000),
                uid: rng.u32(..3),
                gid: rng.u32(..3),
                umask: 0o022,
            };
            let target = (format == libc::S_IFLNK).then(|| Name::from(seed.to_string()));
            fs.create(context, at, new, 0, target).await?
        }
        7..=9 => return fs.remove(context, at.parent, at.name, rng.bool()).await.map(|()| "removed".into()),
        10..=12 => {
            let mode = [RenameMode::Replace, RenameMode::NoReplace, RenameMode::Exchange][rng.usize(..3)];
            return fs.rename(context, at, to, mode).await.map(|()| "renamed".into());
        }
        13 => {
            let listing = fs.list(at.parent, rng.u64(..1 << 62), rng.u32(1..5)).await?;
            return Ok(format!("{} {:?}", listing.parent, listing.entries));
        }
        _ => fs.lookup(context, at.parent, at.name).await?,
    };

    match kind {
        14 => _ = fs.link(context, attr.id, to.parent, to.name).await?,
        15 | 16 => {
            let changes = Changes {
                permissions: rng.bool().then(|| rng.u32(..0o10000)),
                gid: rng.bool().then(|| rng.u32(..3)),
                size: (rng.u8(..3) == 0).then(|| rng.u64(..2000)),
                modified: rng.bool().then(|| SetTime::To(Time(rng.i64(1..1000), 0))),
                ..Changes::default()
            };
            fs.set_attr(context, attr.id, None, changes).await?;
        }
        17 => fs.set_xattr(context, attr.id, b"user.x", Some(Name::from("y")), Some(rng.bool())).await?,
        18 => return Ok(format!("{:?}", millrace_core::checksum::crc32c(&contents(client, attr).await?))),
        0..=4 | 19.. if attr.is_file() => write(rng, client, attr).await?,
        _ => {}
    }
    Ok(format!("{:?}", comparable(fs.attr(context, attr.id).await?)))
}

/// Every file and directory, by its path.
async fn tree(client: &Client) -> BTreeMap<Vec<u8>, Found> {
    let mut tree = BTreeMap::new();
    let mut unlisted = vec![(Vec::new(), InodeId::ROOT, 0)];
    while let Some((path, directory, after)) = unlisted.pop() {
        let listing = client.0.list_with_attrs(&mut cx(), directory, after, 256).await.unwrap();
        unlisted.extend(listing.entries.last().map(|last| (path.clone(), directory, cookie(&last.name))));
        for (entry, attr) in listing.entries.iter().zip(listing.attrs) {
            let path = [&path[..], b"/", &entry.name].concat();
            if attr.is_directory() {
                unlisted.push((path.clone(), attr.id, 0));
            }
            let contents = contents(client, attr).await.unwrap();
            tree.insert(path, Found { attr: Attr { extents: 0, ..attr }, contents });
        }
    }
    tree
}

struct Mounts {
    seed: u64,
    strict: Client,
    relaxed: Client,
    /// Another mount of the relaxed volume.
    observer: Client,
    volume: VolumeId,
}

async fn compare(bed: &Bed, Mounts { seed, strict, relaxed, observer, volume }: Mounts) {
    let mut rng = fastrand::Rng::with_seed(seed);
    for round in 0..ROUNDS {
        delegate(bed, volume, &relaxed).await;
        let mut seeds = Vec::new();
        let mut results = Vec::new();
        for _ in 0..CALLS {
            seeds.push(rng.u64(..));
            results.push(call(seeds[seeds.len() - 1], &relaxed).await.map_err(|error| error.errno()));
        }
        // The mount's own picture, times and all, must be what the owner makes of the log.
        let predicted = if rng.bool() { Some(tree(&relaxed).await) } else { None };
        let seen = tree(&observer).await;
        assert!(predicted.is_none_or(|predicted| predicted == seen), "seed {seed}, round {round}");

        for (step, (call_seed, result)) in seeds.into_iter().zip(results).enumerate() {
            let expected = call(call_seed, &strict).await.map_err(|error| error.errno());
            assert_eq!(result, expected, "seed {seed}, round {round}, call {step}");
        }
        let plain = |(path, found): (Vec<u8>, Found)| (path, Found { attr: comparable(found.attr), ..found });
        let expected = tree(&strict).await;
        assert!(
            seen.into_iter().map(plain).eq(expected.into_iter().map(plain)),
            "seed {seed}, round {round}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn random_calls_give_what_they_do_on_a_strict_volume_and_another_client_sees_them() {
    let mut bed = Bed::new(3, "2+1", None).await;
    let mut runs = Vec::new();
    for seed in 0..4 {
        bed.use_new_volume(&format!("strict{seed}"), None, |spec| spec.tiers.durability = Durability::Strict)
            .await;
        let strict = bed.client("a").await;
        bed.use_new_volume(&format!("relaxed{seed}"), None, |spec| {
            spec.tiers.durability = Durability::Relaxed
        })
        .await;
        let relaxed = bed.client("a").await;
        runs.push(Mounts { seed, strict, relaxed, observer: bed.client("b").await, volume: bed.volume });
    }
    join_all(runs.into_iter().map(|mounts| compare(&bed, mounts))).await;
}
