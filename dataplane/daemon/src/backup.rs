//! Copying metadata onto a drive, when the manager or a user has asked and the drive is one of the holders.

use std::{io, path::Path, sync::Arc, time::Duration};

use anyhow::Result;
use millrace_client::pool::Pool;
use millrace_core::{
    ids::{PoolId, TargetId},
    unix_seconds,
};
use millrace_meta::{
    catalog::Catalog,
    view::{Activity, Stamp},
};
use millrace_telemetry::metrics::{Counter, outcome};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    task::spawn_blocking,
};

use crate::archive;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

static BACKUPS: Counter<1> =
    Counter::new("storage_backups", "Backups of metadata written to this node's drives", ["result"]);

async fn save(catalog: &Catalog, pool: PoolId, root: &Path, serial: u64) -> Result<Stamp> {
    let stamp = Stamp { incarnation: pool.incarnation, serial, unix_s: unix_seconds() };
    let ((sender, mut pages), (finish, finished), root) =
        (mpsc::channel(2), oneshot::channel(), root.to_owned());
    let writer = spawn_blocking(move || {
        let verdict = std::iter::once_with(|| {
            finished
                .blocking_recv()
                .map(|()| Vec::new())
                .map_err(|_| io::Error::other("the export did not finish"))
        });
        archive::save_backup(
            &root,
            stamp,
            std::iter::from_fn(|| pages.blocking_recv()).map(Ok).chain(verdict),
        )
    });
    let export = async {
        catalog.engine.export(sender).await?;
        // An engine that has been emptied must not replace the one thing that can bring it back.
        catalog.locate(pool, &[]).await.map(|_| finish.send(()))
    };
    let (exported, written) = (export.await, writer.await?);
    match (exported, written) {
        (Ok(_), written) => Ok(written.map(|()| stamp)?),
        (Err(error), written) => {
            Err(written.err().filter(|error| error.raw_os_error().is_some()).map_or(error.into(), Into::into))
        }
    }
}

pub(crate) async fn run(
    catalog: Catalog,
    pool: Arc<Pool>,
    id: PoolId,
    target: TargetId,
    root: &Path,
    activity: &Mutex<Activity>,
) {
    let folder = root.to_owned();
    let found = spawn_blocking(move || archive::verify(&folder).ok()).await.ok().flatten();
    activity.lock().backup = found.filter(|stamp| stamp.incarnation == id.incarnation);
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let (view, held) = (pool.view(), activity.lock().backup.map_or(0, |stamp| stamp.serial));
        if held < view.notices.backup_wanted && view.backup_holders().contains(&target) {
            let saved = save(&catalog, id, root, view.notices.backup_wanted).await;
            BACKUPS.with([outcome(&saved)]).inc();
            match saved {
                Ok(stamp) => activity.lock().backup = Some(stamp),
                Err(error) => {
                    tracing::warn!(%target, "cannot back up metadata: {error:#}");
                    tokio::time::sleep(RETRY_INTERVAL).await;
                }
            }
        }
    }
}
