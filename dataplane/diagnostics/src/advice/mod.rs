//! What a pod could change, judging by its use of a mount.
//!
//! Each rule knows one way of working, and says nothing unless that way stands out. What counts as many is given for a
//! minute, and grows with a longer window, so that an hour's odds and ends do not add up to advice. Rules go by counts
//! rather than by times where they can, so that the same work gets the same advice on any hardware.
//!
//! `files` has the rules on names and small files, `transfers` those on reads and writes, and `neighbours` those that
//! compare pods.

mod files;
mod neighbours;
mod rule;
#[cfg(test)]
mod tests;
mod transfers;

use millrace_telemetry::activity::Activity;

use self::rule::Topic;
pub use self::{neighbours::Neighbour, rule::Advice};

fn dataset_not_warm(activity: &Activity) -> Option<Advice> {
    let text = "The Dataset was not warm on this node when the pod started, so reads go through FUSE. Set \
                its spec.warm, and require its status.nodeLabel in the pod's nodeSelector.";
    activity.is_dataset.then(|| Advice { topic: Topic::DatasetNotWarm, text: text.into() })
}

fn throttled(Activity { tally, .. }: &Activity) -> Option<Advice> {
    let text = "Requests wait for the maxBandwidth or maxIops of the volume's StorageClass. Use a class \
                with higher limits.";
    let is_throttled = tally.throttled_seconds > 1f64.max(tally.request_seconds() / 10.0);
    is_throttled.then(|| Advice { topic: Topic::Throttled, text: text.into() })
}

/// The advice for one mount. `neighbours` has the other pods' mounts of the same volume.
pub fn advise(activity: &Activity, neighbours: &[Neighbour]) -> Vec<Advice> {
    // Opens of a Dataset's files are not seen, and warming it cures whatever else its reads suffer from.
    if let Some(advice) = dataset_not_warm(activity) {
        return vec![advice];
    }

    let throttled = throttled(activity);
    let mut advice = Vec::new();
    advice.extend(neighbours::contended_folder(activity, neighbours));
    // Code comes in small files and is read in small pieces, and neither shards nor buffers can change that.
    if let Some(environment) = files::environment(activity) {
        advice.push(environment);
    } else {
        advice.extend(files::small_samples(activity));
        advice.extend(files::tiny_files(activity));
        advice.extend(files::many_stats(activity));
        advice.extend(transfers::random_reads(activity).or_else(|| transfers::small_reads(activity)));
        advice.extend(transfers::small_writes(activity));
    }
    // A relaxed volume is no faster while several mounts are at work in it.
    if !neighbours::are_at_work(activity, neighbours) {
        advice.extend(files::many_changes(activity));
    }
    // More streams would not get past a limit.
    if throttled.is_none() {
        advice.extend(transfers::streaming(activity));
    }
    advice.extend(files::append_loop(activity));
    advice.extend(neighbours::one_writer(activity, neighbours));
    advice.extend(throttled);
    advice
}
