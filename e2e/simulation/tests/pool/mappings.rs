//! Shared mappings, through a model of the kernel's page cache.

use millrace_client::fs::Conflict;
use millrace_core::buffer::Buffer;
use millrace_simulation::{bed::Bed, client::cx, helpers::eventually, page_cache::PageCache};

#[tokio::test(flavor = "multi_thread")]
async fn a_mapping_that_cannot_be_merged_fails_and_says_why() {
    let bed = Bed::new(3, "2+1", None).await;
    let writer = bed.client("writer").await;
    writer.save("f", &[1; 10_000]).await.unwrap();
    let handle = writer.open("f").await.unwrap();
    let unusable = bed.dir.path().join("absent");
    for (folder, their_offset, conflict) in [
        (bed.dir.path().into(), 5000, Some(Conflict::SameByte { offset: 5000 })),
        (unusable.clone(), 5001, Some(Conflict::SamePage { offset: 4096 })),
        // With no baseline, pages that nobody else has written are still committed.
        (unusable, 9000, None),
    ] {
        let mapper = bed.client("mapper").await;
        let cache = PageCache::of(&mapper, folder);
        cache.map(&mapper, "f").await;
        cache.store(5000, 7).await;
        writer.write(handle, their_offset, &[9]).await.and(writer.0.sync(handle).await).unwrap();
        assert_eq!(cache.unmap().await.is_err(), conflict.is_some());
        let bytes = writer.load("f").await.unwrap();
        assert_eq!((bytes[their_offset], bytes[5000] == 7), (9, conflict.is_none()));
        assert_eq!(*cache.conflicts.lock(), Vec::from_iter(conflict));
        mapper.0.unmount().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_page_that_was_read_while_a_native_write_waited_is_dropped_though_the_writer_has_died() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    let cache = PageCache::of(&client, bed.dir.path().into());
    client.save("f", &[1; 100]).await.unwrap();
    let handle = client.open("f").await.unwrap();
    cache.map(&client, "f").await;
    assert_eq!(cache.load(0).await, 1);

    drop(client.0.write_native(&mut cx(), handle, 0, vec![Buffer::copy_of(&[2])]).await.unwrap());
    eventually("the page is read again", async || cache.load(0).await == 2).await;
}
