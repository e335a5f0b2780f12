//! Splitting the volume, widening its folder and merging it again, amid the faults.

use std::sync::Arc;

use millrace_core::ids::InodeId;
use tokio::time::{Instant, sleep};

use super::{
    cluster::{VOLUME, metadata},
    seconds,
    world::Process,
};

pub async fn make(process: Arc<Process>, until: Instant) {
    let metadata = metadata(&process);
    let mut rest = seconds(0..4);
    while Instant::now() + rest < until {
        sleep(rest).await;
        let parts = fastrand::u8(1..=5);
        let widen = Vec::from_iter((fastrand::u8(..4) > 0).then_some(InodeId::ROOT));
        let outcome = metadata.divide_volume(VOLUME, parts, widen.clone()).await;
        process.world.note(format!("divide into {parts}, with {widen:?} wide: {outcome:?}"));
        rest = seconds(2..20);
    }
}
