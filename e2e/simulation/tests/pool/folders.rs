//! Folders' sizes are those that a walk finds, and their quotas hold, whether or not the volume is split.

use std::{collections::BTreeMap, time::Duration};

use millrace_admin::volumes::{self, CopyKind};
use millrace_client::{error::Result, fs::FileSystem};
use millrace_core::ids::InodeId;
use millrace_protocol::{
    folder::FolderXattr,
    inode::{Attr, Name, cookie},
    metadata::{Changes, DirectoryName, NewInode, RenameMode},
    volume::Durability,
};
use millrace_simulation::{
    bed::Bed,
    client::{Client, cx},
};

const FILE: NewInode = NewInode::with_mode(0o100_644);
const FOLDER: NewInode = NewInode::with_mode(0o040_755);

fn named(parent: InodeId, name: &str) -> DirectoryName<'_> {
    DirectoryName { parent, name: name.as_bytes() }
}

async fn make(client: &Client, parent: InodeId, name: &str, new: NewInode) -> Result<InodeId> {
    Ok(client.0.create(&mut cx(), named(parent, name), new, 0, None).await?.id)
}

async fn write(client: &Client, file: InodeId, offset: usize, len: usize) -> Result<()> {
    let handle = client.0.open(file, true).await?.handle;
    let written = client.write(handle, offset, &vec![7; len]).await;
    written.and(client.0.release(handle).await)
}

async fn number(client: &Client, folder: InodeId, xattr: FolderXattr) -> u64 {
    let value = client.0.get_xattr(folder, xattr.name().as_bytes()).await.unwrap();
    str::from_utf8(&value).unwrap().parse().unwrap()
}

async fn set(client: &Client, folder: InodeId, xattr: FolderXattr, value: Option<&str>) -> Result<()> {
    client.0.set_xattr(&mut cx(), folder, xattr.name().as_bytes(), value.map(Name::from), None).await
}

/// Each inode beneath a folder, with how many names it has there.
async fn walk(fs: &FileSystem, top: InodeId) -> BTreeMap<InodeId, (Attr, u32)> {
    let mut found = BTreeMap::new();
    let mut pages = vec![(top, 0)];
    while let Some((folder, after)) = pages.pop() {
        let page = fs.list_with_attrs(&mut cx(), folder, after, 256).await.unwrap();
        pages.extend(page.entries.last().map(|entry| (folder, cookie(&entry.name))));
        for attr in page.attrs {
            found.entry(attr.id).or_insert((attr, 0)).1 += 1;
            pages.extend(attr.is_directory().then_some((attr.id, 0)));
        }
    }
    found
}

/// A file that also has names elsewhere may count in either place.
async fn expect_true_sizes(client: &Client, top: InodeId, context: &str) {
    let everything = walk(&client.0, top).await;
    for folder in
        everything.values().filter(|(attr, _)| attr.is_directory()).map(|(attr, _)| attr.id).chain([top])
    {
        let beneath = walk(&client.0, folder).await;
        let wholly = || beneath.values().filter(|(attr, names)| attr.is_directory() || *names == attr.links);
        let bytes = wholly().map(|(attr, _)| attr.stored_bytes).sum()
            ..=beneath.values().map(|(attr, _)| attr.stored_bytes).sum();
        let files = wholly().count() as u64..=beneath.len() as u64;
        let shown = (
            number(client, folder, FolderXattr::Bytes).await,
            number(client, folder, FolderXattr::Files).await,
        );
        assert!(
            bytes.contains(&shown.0) && files.contains(&shown.1),
            "{context}: {shown:?}, not {bytes:?} and {files:?}"
        );
    }
}

/// Makes a change, which may be refused.
async fn change(client: &Client, random: &mut fastrand::Rng, folders: &mut Vec<InodeId>) -> Result<()> {
    let fs = &client.0;
    let [from, to] = [(); 2].map(|()| folders[random.usize(..folders.len())]);
    let new_name = random.u8(..6).to_string();
    let entries = fs.list(from, 0, 64).await?.entries;
    let kind = random.u8(..12);
    let Some(entry) = random.choice(&entries).filter(|_| kind >= 4) else {
        let made = make(client, to, &new_name, if kind.is_multiple_of(2) { FOLDER } else { FILE }).await?;
        folders.extend(kind.is_multiple_of(2).then_some(made));
        return if kind.is_multiple_of(2) {
            Ok(())
        } else {
            write(client, made, 0, random.usize(..3000)).await
        };
    };
    let at = DirectoryName { parent: from, name: &entry.name };
    match kind {
        4 | 5 => write(client, entry.inode, random.usize(..5000), random.usize(..3000)).await,
        6 => fs
            .set_attr(
                &mut cx(),
                entry.inode,
                None,
                Changes { size: Some(random.u64(..2000)), ..Changes::default() },
            )
            .await
            .map(drop),
        7 => fs.link(&mut cx(), entry.inode, to, new_name.as_bytes()).await.map(drop),
        8 => fs.remove(&mut cx(), from, &entry.name, entry.format == libc::S_IFDIR).await,
        9 => fs.rename(&mut cx(), at, named(to, &new_name), RenameMode::Exchange).await,
        _ => fs.rename(&mut cx(), at, named(to, &new_name), RenameMode::Replace).await,
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sizes_are_those_of_a_walk_through_splits_restarts_and_copies() {
    let mut bed = Bed::new(3, "2+1", None).await;
    let pool = bed.pool(Duration::from_secs(60)).await;
    for (seed, durability) in [(1, Durability::Strict), (2, Durability::Relaxed)] {
        let name = format!("volume-{seed}");
        bed.use_new_volume(&name, None, |spec| spec.tiers.durability = durability).await;
        let mut random = fastrand::Rng::with_seed(seed);
        let client = bed.client("a").await;
        let top = make(&client, InodeId::ROOT, "top", FOLDER).await.unwrap();
        let mut folders = vec![top];
        for parts in [1, 4, 3, 1] {
            if durability == Durability::Strict {
                pool.metadata.divide_volume(bed.volume, parts, vec![top]).await.unwrap();
            }
            for _ in 0..200 {
                let outcome = change(&client, &mut random, &mut folders).await;
                assert!(outcome.as_ref().err().is_none_or(|error| error.errno() != libc::EIO), "{outcome:?}");
            }
            expect_true_sizes(&client, top, &format!("seed {seed}, {parts} parts")).await;
        }
        assert!(number(&client, top, FolderXattr::Files).await > 100);

        bed.restart_owner(&client).await;
        let clone =
            volumes::copy(&pool.metadata, &name, &format!("clone-{seed}"), CopyKind::Clone).await.unwrap();
        bed.volume = clone.volume.id;
        let cloned = bed.client("b").await;
        for _ in 0..100 {
            let _ = change(&cloned, &mut random, &mut folders).await;
        }
        expect_true_sizes(&cloned, top, "the clone").await;
        expect_true_sizes(&client, top, "its source").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quota_refuses_growth_from_any_side_and_lets_a_full_folder_be_tidied() {
    let mut bed = Bed::new(3, "2+1", None).await;
    for (parts, durability) in [(1, Durability::Strict), (4, Durability::Strict), (1, Durability::Relaxed)] {
        bed.use_new_volume(&format!("{parts}-{durability}"), None, |spec| spec.tiers.durability = durability)
            .await;
        let client = bed.client("a").await;
        let fs = &client.0;
        fs.pool().metadata.divide_volume(bed.volume, parts, Vec::new()).await.unwrap();
        let team = make(&client, InodeId::ROOT, "team", FOLDER).await.unwrap();
        let inner = make(&client, team, "inner", FOLDER).await.unwrap();
        let outside = make(&client, InodeId::ROOT, "outside", FOLDER).await.unwrap();
        write(&client, make(&client, outside, "large", FILE).await.unwrap(), 0, 5000).await.unwrap();
        set(&client, team, FolderXattr::MaxBytes, Some("10k")).await.unwrap();
        set(&client, team, FolderXattr::MaxFiles, Some("4")).await.unwrap();

        let file = make(&client, inner, "f", FILE).await.unwrap();
        write(&client, file, 0, 8000).await.unwrap();
        // Each part of a split volume hears of the others' changes twice a second.
        let settle = || tokio::time::sleep(Duration::from_millis(if parts > 1 { 600 } else { 0 }));
        settle().await;
        let is_full = |outcome: Result<()>| outcome.is_err_and(|error| error.errno() == libc::ENOSPC);
        assert!(is_full(write(&client, file, 8000, 2001).await));
        let rename = async |from, to| fs.rename(&mut cx(), from, to, RenameMode::Replace).await;
        assert!(is_full(rename(named(InodeId::ROOT, "outside"), named(inner, "moved")).await));
        assert!(is_full(rename(named(outside, "large"), named(team, "moved")).await));
        write(&client, file, 0, 10_000).await.unwrap();

        for name in ["g", "h"] {
            make(&client, inner, name, FILE).await.unwrap();
        }
        settle().await;
        assert!(is_full(make(&client, team, "i", FILE).await.map(drop)));
        let space = fs.space_at(file).await.unwrap();
        assert_eq!((space.total_bytes, space.free_bytes, space.inodes, space.free_inodes), (10_000, 0, 4, 0));
        rename(named(inner, "g"), named(team, "g")).await.unwrap();
        rename(named(outside, "large"), named(inner, "f")).await.unwrap();
        assert_eq!(number(&client, team, FolderXattr::Bytes).await, 5000);

        set(&client, team, FolderXattr::MaxFiles, None).await.unwrap();
        make(&client, team, "i", FILE).await.unwrap();
        for (folder, value) in [(InodeId::ROOT, "1Gi"), (team, "lots")] {
            assert_eq!(
                set(&client, folder, FolderXattr::MaxBytes, Some(value)).await.unwrap_err().errno(),
                libc::EINVAL
            );
        }
    }
}
