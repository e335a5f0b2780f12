//! The metadata of large files, with no payload: blobs are committed as a client commits them, but never stored.

use std::{cell::Cell, collections::BTreeSet, time::Instant};

use anyhow::Result;
use futures::future::try_join_all;
use millrace_client::{fs::FileSystem, pool::PoolClient};
use millrace_core::{
    blob::{Blob, Encoding, Location},
    ids::{BlobId, InodeId},
    pool_map::{Group, PoolMap},
};
use millrace_protocol::{
    inode::{Attr, Extent},
    metadata::{Call, Commit, Mutation, Piece, Request, Ticket, Written},
    volume::Volume,
};

use crate::pool::{make, volume};

const BLOB_BYTES: u64 = 1 << 30;
const BLOBS_PER_FILE: u64 = 16;
const WRITERS: u16 = 32;

/// A full blob, in a run of groups from a random one on.
fn written(map: &PoolMap, volume: &Volume, id: BlobId) -> Written {
    let (layout, group_count) = volume.spec.striped(Default::default());
    let start = fastrand::usize(..map.groups.len());
    let groups: Vec<&Group> = (start..start + usize::from(group_count))
        .map(|place| &map.groups[place % map.groups.len()])
        .collect();
    let blob = Blob {
        id,
        len: BLOB_BYTES,
        encoding: Encoding::ReedSolomonV1,
        layout,
        location: Location::Groups(groups.iter().map(|group| group.id).collect()),
        abandoned: Vec::new(),
        is_banded: false,
    };
    Written {
        blob,
        missing: Vec::new(),
        generations: groups.iter().map(|group| group.generation).collect(),
        targets: BTreeSet::from_iter(groups.iter().flat_map(|group| group.targets.iter().copied())),
    }
}

pub async fn fill(fs: &FileSystem, pool: &PoolClient, petabytes: f64) -> Result<()> {
    let volume = volume(pool).await?;
    let view = pool.refresh().await?;
    let call = |call| Request::Namespace(volume.id, call);
    let opened = pool.metadata.open_session(volume.id, "blobs", false).await?;
    let tenure = opened.tenure;

    let files = (petabytes * 1e15 / (BLOBS_PER_FILE * BLOB_BYTES) as f64).ceil() as u64;
    let next = Cell::new(0);
    let write = async |slot| {
        while next.get() < files {
            let file = next.replace(next.get() + 1);
            let inode = make(fs, InodeId::ROOT, format!("shard-{file:08}.safetensors"), 0o100_644).await?;
            let mut commit = Commit {
                inode,
                blobs: Vec::new(),
                pieces: Vec::new(),
                ownership: None,
                replaces: None,
                unchanged_since: None,
            };
            for number in 0..BLOBS_PER_FILE {
                let serial = file * BLOBS_PER_FILE + number;
                let blob = BlobId {
                    volume: volume.id,
                    incarnation: view.map.pool.incarnation,
                    writer: tenure.writer,
                    serial,
                };
                let extent = Extent { offset: number * BLOB_BYTES, len: BLOB_BYTES, blob, blob_offset: 0 };
                commit.blobs.push(written(&view.map, &volume, blob));
                commit.pieces.push(Piece { extent, append: false });
            }
            let ticket = Ticket { slot, sequence: file + 1, origin: None, time: None };
            let _: Attr =
                pool.metadata.call(call(Call::Mutate(tenure, ticket, Mutation::Commit(commit)))).await?;
        }
        anyhow::Ok(())
    };
    let began = Instant::now();
    try_join_all((0..WRITERS).map(write)).await?;

    let stored = pool.metadata.volume(volume.id).await?.usage.stored_bytes as f64;
    println!(
        "{:.2} PB in {files} files of 16 GiB were committed at {:.0} GB/s",
        stored / 1e15,
        stored / 1e9 / began.elapsed().as_secs_f64()
    );
    Ok(())
}
