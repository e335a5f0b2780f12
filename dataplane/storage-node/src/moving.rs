//! A node's part in moving the metadata to another engine. Each node reports whether it can reach that engine, and the
//! manager moves the metadata once all can.

use std::{sync::Arc, time::Duration};

use millrace_engine::{
    Engine,
    movable::{Movable, mover::Progress},
};
use millrace_metadata::{membership::Membership, mirror::Mirror};
use millrace_protocol::{error::Result, picture::Picture, view::Moving};
use tokio::time::sleep;

const INTERVAL: Duration = Duration::from_secs(1);
/// How long a failure is shown before the next attempt.
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// Returns when the metadata has moved, or at once if it is to stay.
pub async fn run(engine: Arc<dyn Engine>, membership: Arc<Membership>, mirror: Arc<Mirror>) {
    let Some(movable) = Movable::with_destination(&*engine) else { return };
    while !movable.has_moved() {
        match step(movable, &membership, &mirror).await {
            // The destination is refused once the move has been decided, which any read of the origin shows.
            Err(error) if engine.position().await.is_err() || !movable.has_moved() => {
                tracing::warn!(%error, "cannot move the metadata yet");
                membership.set_moving(Moving::Failing(error.to_string()));
                sleep(RETRY_DELAY).await;
            }
            _ => sleep(INTERVAL).await,
        }
    }
    membership.set_moving(Moving::Done);
}

fn is_manager(membership: &Membership, mirror: &Mirror) -> bool {
    mirror.read(|picture| Ok(membership.is_manager_in(picture))) == Ok(true)
}

async fn step(movable: &Movable, membership: &Membership, mirror: &Mirror) -> Result<()> {
    movable.check_destination().await?;
    membership.set_moving(Moving::Ready);

    if !is_manager(membership, mirror)
        || mirror.read(Picture::view)?.nodes.iter().any(|node| node.moving != Some(Moving::Ready))
    {
        return Ok(());
    }
    let report = |progress| {
        membership.set_moving(Moving::Working(match progress {
            Progress::Copied(count) => format!("{count} keys are copied"),
            Progress::Compared(count) => format!("all keys are copied, and {count} are verified"),
        }));
    };
    tokio::select! {
        biased;
        paused = movable.move_over(report) => tracing::info!(paused = ?paused?, "moved the metadata"),
        () = membership.until_deposed(mirror) => {}
    }
    Ok(())
}
