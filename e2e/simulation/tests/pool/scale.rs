//! Many clients at once.

use std::sync::atomic::Ordering;

use futures::future::try_join_all;
use millrace_core::ids::InodeId;
use millrace_simulation::{bed::Bed, client::cx};

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_creates_in_one_directory_commit_in_batches() {
    let bed = Bed::new(3, "2+1", None).await;
    let clients =
        futures::future::join_all((0..8).map(async |number| bed.client(&format!("c{number}")).await)).await;
    // So rare that it only counts.
    bed.engine.commits.store(1, Ordering::Relaxed);
    bed.engine.one_in.store(1 << 20, Ordering::Relaxed);
    try_join_all((0..1000).map(async |number| clients[number % 8].create(&format!("f{number}")).await))
        .await
        .unwrap();
    let commits = bed.engine.commits.load(Ordering::Relaxed) - 1;
    println!("measured: 1,000 creates took {commits} commits");
    assert!(commits < 500, "{commits}");
    let listing = clients[0].0.list_with_attrs(&mut cx(), InodeId::ROOT, 0, 4096).await.unwrap();
    assert!(listing.entries.iter().map(|entry| entry.inode).eq(listing.attrs.iter().map(|attr| attr.id)));
    assert_eq!(clients[0].0.attr(&mut cx(), InodeId::ROOT).await.unwrap().size, 1000);
}
