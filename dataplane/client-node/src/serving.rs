//! The task that serves one connection, and the folders that the connection has on the node.
//!
//! A connection's journal and baselines are for its next server, so they are removed only once it has ended.

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use millrace_client::fs::{BaselineFolder, FileSystem, LocalTier, Options};
use millrace_core::ids::InodeId;
use millrace_fuse::{PluginAddress, Pods, ServedConnection, VolumeSettings};
use millrace_handover::{
    messages::Attachment,
    pod_mounts::{PodMount, PodMounts},
    run_dir::connection_name,
};
use millrace_protocol::{dataset::Revision, teams::Audience};

use crate::{connections::KeptConnection, state::Daemon};

const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Serves a connection for as long as it lives, and then forgets it.
pub async fn serve(daemon: Arc<Daemon>, kept: Arc<KeptConnection>) {
    let Attachment { id, volume, ref target, .. } = kept.attachment;
    while kept.connection.is_alive() && !kept.has_server() {
        if let Err(error) = try_to_serve(&daemon, &kept).await {
            tracing::warn!(%volume, target = %target.display(), "cannot serve a mount: {error:#}");
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    if !kept.connection.is_alive() {
        let _ = fs::remove_dir_all(journal_folder(&daemon, id));
        let _ = fs::remove_dir_all(baseline_folder(&daemon, id));
    }
    daemon.connections.remove(id);
}

/// Removes the baselines of connections that have no journal. The journals go when the node restarts, as the
/// connections do, but the disk keeps the baselines.
pub fn remove_stale_baselines(daemon: &Daemon) {
    let Ok(folders) = fs::read_dir(daemon.cache_dir.baselines()) else { return };
    for folder in folders.flatten() {
        if !daemon.run_dir.journals().join(folder.file_name()).exists() {
            let _ = fs::remove_dir_all(folder.path());
        }
    }
}

/// Starts the connection's server, and returns when the connection ends.
async fn try_to_serve(daemon: &Daemon, kept: &KeptConnection) -> Result<()> {
    let Attachment { pool, ref revision, .. } = kept.attachment;
    anyhow::ensure!(
        pool == daemon.pool.view().map.pool,
        "it belongs to another pool, {}: recreate its pod",
        pool.uuid
    );
    match revision {
        Some(revision) => serve_dataset(daemon, kept, revision).await,
        None => serve_volume(daemon, kept).await,
    }
}

async fn serve_dataset(daemon: &Daemon, kept: &KeptConnection, revision: &Revision) -> Result<()> {
    let Attachment { id, volume, ref subject, .. } = kept.attachment;
    let journal = journal_folder(daemon, id);
    let contents = daemon.cache.contents(&daemon.cache.tree(volume, revision)?, revision).await?;

    let start = || ServedConnection::dataset(&kept.connection, &journal, contents, subject);
    let served = daemon.connections.start_server(kept, start)?;
    served.ended().await;
    Ok(())
}

async fn serve_volume(daemon: &Daemon, kept: &KeptConnection) -> Result<()> {
    let Attachment { id, volume, ref target, ref subject, ref guest, .. } = kept.attachment;
    let journal = journal_folder(daemon, id);

    // A successor has the same name for the session, and so resumes it.
    let options = Options { client: format!("{}:{id:016x}", daemon.node), journal: Some(journal.clone()) };
    let fs = FileSystem::mount(daemon.pool.for_team(&subject.namespace), volume, options).await?;
    let team = Some(subject.namespace.clone()).filter(|namespace| !namespace.is_empty());
    fs.serve(Audience { team, guest: guest.clone() }).await?;
    let mut terms = fs.watch_terms();
    let mut tier_user = None;
    use_local_tier(daemon, &fs, &mut tier_user);

    let settings = volume_settings(daemon, kept);
    let start = || ServedConnection::volume(&kept.connection, Some(&journal), fs.clone(), settings);
    let served = daemon.connections.start_server(kept, start)?;
    tracing::info!(%volume, target = %target.display(), "serving a mount");

    let follow_tiers = async {
        while terms.changed().await.is_ok() {
            use_local_tier(daemon, &fs, &mut tier_user);
        }
    };
    tokio::select! {
        () = served.ended() => {}
        () = follow_tiers => {}
    }
    Ok(fs.unmount().await?)
}

/// Gives the file system as much of the local tier as its volume now has. Once it has had any, the tier counts as in use
/// until `user` is dropped.
fn use_local_tier(daemon: &Daemon, fs: &Arc<FileSystem>, user: &mut Option<Arc<()>>) {
    let limit_bytes = fs.terms().tiers.local_bytes;
    if limit_bytes.is_some() || user.is_some() {
        user.get_or_insert_with(|| daemon.tier.add_user());
        fs.use_tier(LocalTier { tier: daemon.tier.clone(), limit_bytes: limit_bytes.unwrap_or(0) });
    }
}

fn volume_settings(daemon: &Daemon, kept: &KeptConnection) -> VolumeSettings {
    let Attachment { id, group, ref target, ref subject, .. } = kept.attachment;
    let pods = kept.pods.get_or_init(|| {
        let first = PodMount { target: target.clone(), subject: subject.clone() };
        Pods::new(first, Some(PodMounts::of(&daemon.run_dir, id)), daemon.incidents.clone())
    });
    VolumeSettings {
        group,
        top: kept.attachment.guest.as_ref().map_or(InodeId::ROOT, |guest| guest.folder),
        pods: pods.clone(),
        baselines: BaselineFolder::Lasting(baseline_folder(daemon, id)),
        plugin: Some(PluginAddress { socket: daemon.run_dir.plugin_socket(), connection: id }),
    }
}

fn journal_folder(daemon: &Daemon, connection: u64) -> PathBuf {
    daemon.run_dir.journals().join(connection_name(connection))
}

fn baseline_folder(daemon: &Daemon, connection: u64) -> PathBuf {
    daemon.cache_dir.baselines().join(connection_name(connection))
}
