//! What an import's token can do to a locked revision.

use std::time::Duration;

use millrace_client::{
    fs::{FileSystem, Options},
    pool::PoolClient,
};
use millrace_core::{clock::unix_seconds, ids::InodeId};
use millrace_dataset::source::directory::Directory;
use millrace_protocol::{
    dataset::DatasetUpdate,
    metadata::{Changes, DirectoryName, RenameMode},
};
use millrace_simulation::{
    client::{Client, cx},
    helpers::random_bytes,
};
use millrace_transport::{
    credential::{CredentialSource, Permissions},
    keys::Identity,
    peers::Mode,
};

use crate::{
    dataset::{dataset_bed, imported},
    trees::{Files, write_tree},
};

#[tokio::test(flavor = "multi_thread")]
async fn an_import_can_build_on_a_locked_revision_and_cannot_change_it() {
    let bed = dataset_bed().await;
    let first = Files::from([("large".into(), random_bytes(1, 9 << 20))]);
    let (mut dataset, locked) = imported(&bed, "d", &first).await;
    dataset
        .update(DatasetUpdate::Lock { digest: locked.digest.clone(), until_s: unix_seconds() + 1000 })
        .await;
    let token =
        bed.keys.cluster_key.issue(Permissions::Volume { volume: dataset.volume, expires_unix_s: u64::MAX });
    let identity = Identity { credential: CredentialSource::Fixed(token), ..bed.keys.identity() };
    dataset.pool =
        PoolClient::connect(bed.seed(), &identity, Mode::Tcp, Duration::from_secs(60)).await.unwrap();

    let options = Options { client: "editor".into(), journal: None };
    let client = Client(FileSystem::mount(dataset.pool.clone(), dataset.volume, options).await.unwrap());
    let fs = &client.0;
    let directory = client.stat(&locked.directory).await.unwrap().id;
    let in_root = |name| DirectoryName { parent: InodeId::ROOT, name };
    let moved =
        fs.rename(&mut cx(), in_root(locked.directory.as_bytes()), in_root(b"x"), RenameMode::Replace).await;
    assert_eq!(moved.unwrap_err().errno(), libc::EPERM);
    let entries = fs.list(directory, 0, 100).await.unwrap().entries;
    assert!(entries.len() >= 2);
    for entry in entries {
        let inode = fs.lookup(&mut cx(), directory, &entry.name).await.unwrap().id;
        fs.link(&mut cx(), inode, InodeId::ROOT, b"alias").await.unwrap();
        let handle = client.open("alias").await.unwrap();
        let refusals = [
            fs.remove(&mut cx(), directory, &entry.name, false).await.map(drop),
            fs.set_attr(&mut cx(), inode, None, Changes { size: Some(0), ..Changes::default() })
                .await
                .map(drop),
            client.write(handle, 0, b"rot").await.and(fs.sync(handle).await),
        ];
        assert!(refusals.iter().all(Result::is_err), "{refusals:?}");
        let _ = fs.release(handle).await;
        client.remove("alias").await.unwrap();
    }

    // The same bytes with another time, and then more.
    let folder = bed.dir.path().join("source-d");
    let source = || Directory::local(folder.to_str().unwrap()).unwrap();
    std::fs::File::open(folder.join("large")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    let again = dataset.import(source()).await.unwrap();
    assert!(again.digest == locked.digest && again.listing != locked.listing);
    let mut second = first.clone();
    second.insert("new".into(), b"new".into());
    write_tree(&folder, &second);
    let next = dataset.import(source()).await.unwrap();
    assert!(dataset.staged(&next).await == second && dataset.staged(&locked).await == first);
}
