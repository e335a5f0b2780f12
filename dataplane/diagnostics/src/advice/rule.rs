//! What every rule has in common: its result, and its measure of "many".

use millrace_telemetry::activity::Activity;
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Advice {
    pub topic: Topic,
    pub text: String,
}

/// These names are in the JSON, and in the manual.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Topic {
    AppendLoop,
    ContendedFolder,
    DatasetNotWarm,
    Environment,
    ManyStats,
    OneWriter,
    RandomReads,
    RelaxedDurability,
    SmallRequests,
    SmallSamples,
    Streaming,
    Throttled,
    TinyFiles,
}

/// Whether `count` is at least `per_minute` for each whole minute of the window, or for one if it is shorter.
pub fn is_many(activity: &Activity, count: u64, per_minute: u64) -> bool {
    let minutes = (activity.seconds / 60.0) as u64;
    count / minutes.max(1) >= per_minute
}
