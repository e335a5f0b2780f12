//! Reaching the limits that the manual gives for a volume, and what happens beyond each.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::Error,
    metadata::{Call, DirectoryName, NewInode, Request},
    volume::{VolumeCopy, VolumeSpec},
};
use millrace_simulation::{bed::Bed, client::cx};

async fn spec_of(bed: &Bed) -> VolumeSpec {
    bed.catalog.volume(bed.volume).await.unwrap().volume.spec
}

fn copy_named(spec: &VolumeSpec, name: String, is_snapshot: bool) -> VolumeCopy {
    VolumeCopy {
        spec: VolumeSpec { name, ..spec.clone() },
        quota_bytes: None,
        is_snapshot,
        label: Default::default(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_volume_has_up_to_65536_mounts_and_each_can_still_restart() {
    let bed = Bed::new(1, "1+0", None).await;
    let pool = bed.pool(Duration::from_secs(60)).await;
    let open = async |number: u32| pool.metadata.open_session(bed.volume, &number.to_string(), true).await;
    let opened = stream::iter(0..65_536).map(open).buffer_unordered(512);
    opened.try_for_each(async |_| Ok(())).await.unwrap();

    assert!(matches!(open(65_536).await, Err(Error::Invalid(why)) if why.contains("65536 mounts")));
    let resumed = open(0).await.unwrap();
    pool.metadata.call::<()>(Request::Namespace(bed.volume, Call::Close(resumed.tenure))).await.unwrap();
    open(65_536).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_volume_has_up_to_10000_copies() {
    let bed = Bed::new(1, "1+0", None).await;
    let pool = bed.pool(Duration::from_secs(60)).await;
    let spec = spec_of(&bed).await;
    let copy = async |number: u32| {
        pool.metadata.copy_volume(bed.volume, copy_named(&spec, number.to_string(), true)).await
    };
    for number in 0..10_000 {
        copy(number).await.unwrap();
    }
    assert!(matches!(copy(10_000).await, Err(Error::Invalid(why)) if why.contains("10000 snapshots")));
}

#[tokio::test(flavor = "multi_thread")]
async fn clones_of_clones_go_on_beyond_the_deepest_chain() {
    const CLONES: usize = 24;
    let mut bed = Bed::new(1, "1+0", None).await;
    let pool = bed.pool(Duration::from_secs(60)).await;
    let spec = spec_of(&bed).await;
    for depth in 0..CLONES {
        bed.client("a").await.save(&depth.to_string(), &[depth as u8]).await.unwrap();
        let clone = pool.metadata.copy_volume(bed.volume, copy_named(&spec, depth.to_string(), false)).await;
        bed.volume = clone.unwrap().volume.id;
    }
    let client = bed.client("a").await;
    for depth in 0..CLONES {
        assert_eq!(client.load(&depth.to_string()).await.unwrap(), [depth as u8]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_17th_wide_folder_takes_the_place_of_the_oldest_which_keeps_its_names() {
    let bed = Bed::new(3, "2+1", None).await;
    let pool = bed.pool(Duration::from_secs(60)).await;
    let client = bed.client("a").await;
    let make = async |parent, number: usize| {
        let name = number.to_string();
        let at = DirectoryName { parent, name: name.as_bytes() };
        client.0.create(&mut cx(), at, NewInode::with_mode(0o40_755), 0, None).await.unwrap().id
    };
    let mut folders = Vec::new();
    for number in 0..17 {
        folders.push(make(InodeId::ROOT, number).await);
    }
    pool.metadata.divide_volume(bed.volume, 3, folders[..16].to_vec()).await.unwrap();
    for number in 0..20 {
        make(folders[0], number).await;
    }

    pool.metadata.divide_volume(bed.volume, 3, folders[16..].to_vec()).await.unwrap();
    assert_eq!(bed.catalog.volume(bed.volume).await.unwrap().volume.division.wide, folders[1..]);
    let reader = bed.client("b").await;
    assert_eq!(reader.0.list(folders[0], 0, 99).await.unwrap().entries.len(), 20);
    assert_eq!(reader.0.attr(&mut cx(), folders[0]).await.unwrap().links, 22);
}
