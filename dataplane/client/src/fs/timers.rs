//! The timers of a mount. Each task ends when the mount is dropped.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::{join, join_all};
use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::Error as MetadataError,
    metadata::{Beat, Call},
    teams::{Audience, Terms},
};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{Context, FileSystem};
use crate::{
    error::{Error, Result},
    session::Session,
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const PART_TIMEOUT: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(200);

/// What the volume's parts have answered to a heartbeat.
struct Answers {
    nameless: Vec<InodeId>,
    terms: Terms,
    /// Whether all have. If not, a release may still be on its way.
    are_all_in: bool,
}

/// Sends each part of the volume a heartbeat. The first part keeps the session alive, and must not wait long for the
/// others.
async fn beat(session: &Session, released: Vec<InodeId>, audience: Audience) -> Result<Answers> {
    let parts = session.parts();
    let call = |index: u8, audience| {
        let released =
            released.iter().copied().filter(|inode| parts.division.home(*inode) == index).collect();
        Call::Heartbeat { tenure: session.tenure, released, audience }
    };
    let first = async {
        session.call_part::<Beat>(&mut Context::default(), &parts.all[0], call(0, Some(audience))).await
    };
    let others = parts.all[1..].iter().map(async |part| {
        let context = &mut Context::default();
        let answer = session.call_part::<Vec<InodeId>>(context, part, call(part.index, None));
        timeout(PART_TIMEOUT, answer).await.ok().transpose()
    });
    // A refusal by one part must not cut short the first part's heartbeat.
    let (first, others) = join(first, join_all(Vec::from_iter(others))).await;
    let Beat { mut nameless, terms } = first?;
    let others = others.into_iter().collect::<Result<Vec<_>>>()?;
    let are_all_in = others.iter().all(Option::is_some);
    nameless.extend(others.into_iter().flatten().flatten());
    Ok(Answers { nameless, terms, are_all_in })
}

/// Keeps the session alive, and tells the owner which nameless files this client does not have open.
pub async fn send_heartbeats(fs: Weak<FileSystem>) {
    let mut released = Vec::new();
    let mut chores: Option<AbortOnDropHandle<()>> = None;
    loop {
        if released.is_empty() {
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        }
        let Some(fs) = fs.upgrade() else { return };
        let round = async {
            let session = fs.session().await?;
            let audience = fs.audience.lock().clone();
            let answers = beat(&session, std::mem::take(&mut released), audience).await?;
            fs.adopt_terms(answers.terms);
            session.forget_nameless(&answers.nameless);
            session.tidy_cache();
            if chores.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
                chores = Some(AbortOnDropHandle::new(tokio::spawn(do_chores(fs.clone(), session))));
            }
            Result::Ok(answers)
        };
        match round.await {
            Ok(Answers { nameless, are_all_in, .. }) => {
                if are_all_in && nameless.is_empty() {
                    fs.table.lock().releasing.clear();
                } else if let Ok(_none_is_being_made) = timeout(TICK, fs.creating.write()).await {
                    let mut table = fs.table.lock();
                    released =
                        nameless.into_iter().filter(|inode| !table.files.contains_key(inode)).collect();
                    if are_all_in {
                        table.releasing.clear();
                    }
                    table.releasing.extend(&released);
                }
            }
            Err(Error::Metadata(MetadataError::NoSuchVolume)) => return,
            Err(error) if error.is_redivision() => {}
            Err(_) if *fs.closed.lock().await => return,
            Err(error) => tracing::warn!(%error, "a heartbeat failed"),
        }
    }
}

/// These can wait long for a part that is out of reach, so they run beside the heartbeats.
async fn do_chores(fs: Arc<FileSystem>, session: Arc<Session>) {
    if let Err(error) = fs.report_use().await.and(session.settle_doubts().await) {
        tracing::debug!(%error, "a mount's chores are left for its next heartbeat");
    }
}

/// Seals old batches, purges pages that are due, and drops read-ahead that nobody has used.
pub async fn tend_files(fs: Weak<FileSystem>) {
    loop {
        tokio::time::sleep(TICK).await;
        let Some(fs) = fs.upgrade() else { return };
        for file in fs.open_files() {
            fs.seal_if_overdue(&file);
            fs.purge_if_wanted(&file);
            file.reads.lock().drop_unused();
        }
    }
}
