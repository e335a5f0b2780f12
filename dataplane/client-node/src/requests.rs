//! Answering the CSI plugin's requests. Any failure becomes [`Reply::Unavailable`], and the plugin tries again.

use std::{
    fs, io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use millrace_core::ids::VolumeId;
use millrace_dataset::cache::Tree;
use millrace_handover::{
    bind,
    messages::{Description, Reply, Request},
    run_dir::mount_name,
    socket::{Listener, Packet, Socket},
};
use millrace_protocol::{
    view::Room,
    volume::{Usage, VolumeInfo},
};
use tokio::runtime::Handle;

use crate::{serving, state::Daemon};

/// How long a request waits on the pool. The plugin waits for longer, and so learns the reason.
const POOL_TIMEOUT: Duration = Duration::from_secs(15);
const RETRY_ACCEPT_AFTER: Duration = Duration::from_millis(100);

/// Answers requests until the process exits, each on a blocking thread of the current runtime.
pub fn listen(daemon: Arc<Daemon>, listener: Listener) {
    let runtime = Handle::current();
    std::thread::spawn(move || {
        loop {
            let Ok(caller) = listener.accept() else {
                std::thread::sleep(RETRY_ACCEPT_AFTER);
                continue;
            };
            let daemon = daemon.clone();
            let handle = runtime.clone();
            runtime.spawn_blocking(move || take_call(&daemon, &caller, &handle));
        }
    });
}

fn take_call(daemon: &Arc<Daemon>, caller: &Socket, runtime: &Handle) -> io::Result<()> {
    let request = caller.receive()?;
    let reply = match runtime.block_on(answer(daemon, request)) {
        Ok(reply) => reply,
        Err(error) => Packet::bare(Reply::Unavailable(format!("{error:#}"))),
    };
    caller.send(&reply.message, reply.descriptor.as_ref().map(AsFd::as_fd))
}

async fn answer(daemon: &Arc<Daemon>, request: Packet<Request>) -> Result<Packet<Reply>> {
    match request.message {
        Request::Sync { connections, is_leaving } => {
            Ok(Packet::bare(daemon.connections.sync(&connections, is_leaving)))
        }
        Request::Attach(attachment) => {
            let device = request.descriptor.context("no descriptor came with the mount")?;
            daemon.connections.attach(*attachment, device, |kept| {
                tokio::spawn(serving::serve(daemon.clone(), kept));
            })?;
            Ok(Packet::bare(Reply::Done))
        }
        Request::Fetch(id) => Ok(daemon.connections.fetch(id)?),
        Request::Describe(name) => {
            let reply = match ask_pool(find_volume(daemon, &name)).await? {
                Some(found) => Reply::Described(describe(daemon, &name, found)),
                None => Reply::NotFound,
            };
            Ok(Packet::bare(reply))
        }
        Request::AddMountReference { volume, claim, target, must_be_unwritable } => {
            add_mount_reference(daemon, volume, &claim, &target, must_be_unwritable).await
        }
    }
}

async fn ask_pool<T, E: Into<anyhow::Error>>(question: impl Future<Output = Result<T, E>>) -> Result<T> {
    match tokio::time::timeout(POOL_TIMEOUT, question).await {
        Ok(answer) => answer.map_err(Into::into),
        Err(_) => bail!("the pool's metadata servers do not answer"),
    }
}

/// The volume of this name, or else the Dataset that has a claim of this name, or the volume that has such a guest.
async fn find_volume(daemon: &Daemon, name: &str) -> Result<Option<VolumeInfo>> {
    let metadata = &daemon.pool.metadata;
    if let Some(found) = metadata.find_volume(name).await? {
        return Ok(Some(found));
    }
    let datasets = metadata.datasets().await?;
    let found = datasets.into_iter().find(|volume| volume.dataset.claim(name).is_some());
    match found {
        Some(volume) => Ok(Some(VolumeInfo { volume, usage: Usage::default() })),
        None => Ok(metadata.find_host(name).await?),
    }
}

/// Describes what was found under `name`. A Dataset's claim shows as full, with the size of the revision that it has.
fn describe(daemon: &Daemon, name: &str, VolumeInfo { volume, usage }: VolumeInfo) -> Description {
    let view = daemon.pool.view();
    let Room { total_bytes, free_bytes } = view.room(volume.spec.layout.protection, usage);
    let description = Description {
        pool: view.map.pool,
        id: volume.id,
        is_dataset: volume.spec.is_dataset,
        total_bytes,
        used_bytes: usage.stored_bytes,
        free_bytes,
        inodes: usage.inodes,
        trouble: view.trouble(),
        can_share: !volume.spec.is_dataset,
        guest: volume.guests.iter().find(|guest| guest.name == name).cloned(),
    };

    match volume.dataset.claim(name).and_then(|claim| volume.dataset.served(claim)) {
        Some(revision) => Description {
            total_bytes: revision.bytes,
            used_bytes: revision.bytes,
            free_bytes: 0,
            inodes: revision.files,
            ..description
        },
        None => description,
    }
}

/// Keeps the claim's revision from eviction until the plugin has unmounted `target`.
async fn add_mount_reference(
    daemon: &Daemon,
    volume: VolumeId,
    claim: &str,
    target: &Path,
    must_be_unwritable: bool,
) -> Result<Packet<Reply>> {
    let dataset = ask_pool(daemon.pool.metadata.volume(volume)).await?.volume.dataset;
    let open_claim = dataset.claim(claim).filter(|claim| claim.closed_s.is_none());
    let revision = open_claim
        .and_then(|claim| dataset.served(claim))
        .context("the Dataset is changing its revision, or is no longer shared: see its conditions")?;

    let tree = daemon.cache.tree(volume, revision)?;
    let is_whole = daemon.cache.add_mount_reference(&tree, &mount_name(target))?;
    daemon.wake_stager.notify_one();

    // With no mount of the tree, the plugin mounts FUSE, which serves the same files.
    let mut reply = Packet::bare(Reply::ReferenceAdded(revision.clone()));
    if is_whole {
        match mount_tree(daemon, &tree, must_be_unwritable) {
            Ok(mount) => reply.descriptor = Some(mount),
            Err(error) => tracing::warn!(%error, guarded = must_be_unwritable, "cannot mount a staged tree"),
        }
    }
    Ok(reply)
}

/// A detached mount of a whole tree.
fn mount_tree(daemon: &Daemon, tree: &Tree, must_be_unwritable: bool) -> io::Result<OwnedFd> {
    if must_be_unwritable {
        let empty = daemon.cache_dir.empty_layer();
        fs::create_dir_all(&empty)?;
        bind::detached_unwritable(&tree.files(), &empty)
    } else {
        bind::detached_read_only(&tree.files())
    }
}
