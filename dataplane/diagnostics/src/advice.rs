//! What a pod could change, judging by its use of a mount.

use millrace_core::size;
use serde::Serialize;

use crate::usage::{Flow, Usage};

// Below these three, there is too little to judge by.
const MANY_FILES: u64 = 200;
const MANY_REQUESTS: u64 = 1000;
const CHECKPOINT_BYTES: u64 = 64 << 20;

const TINY_FILE_BYTES: u64 = 256 << 10;
/// It must be the bound of one of the buckets that count requests' sizes.
const SMALL_REQUEST_BYTES: u64 = 16 << 10;

#[derive(Debug, Serialize)]
pub struct Advice {
    pub topic: &'static str,
    pub text: String,
}

fn dataset_not_warm(usage: &Usage) -> Option<Advice> {
    let text = "The Dataset was not warm on this node when the pod started, so reads go through FUSE. Set \
                its spec.warm, and require its status.nodeLabel in the pod's nodeSelector.";
    usage.is_dataset.then(|| Advice { topic: "DatasetNotWarm", text: text.into() })
}

fn tiny_files(usage: &Usage) -> Option<Advice> {
    let bytes_per_file = (usage.read.bytes + usage.write.bytes) / usage.files.max(1);
    if usage.files < MANY_FILES || bytes_per_file >= TINY_FILE_BYTES {
        return None;
    }
    let text = format!(
        "Many tiny files: {} were opened, for {}B each. Pack them into shards of 100 MiB or more, such as \
         WebDataset tars or Parquet.",
        usage.files,
        size::display(bytes_per_file)
    );
    Some(Advice { topic: "TinyFiles", text })
}

fn small_requests(kind: &str, flow: &Flow) -> Option<Advice> {
    let small = flow.up_to_bytes.get(&SMALL_REQUEST_BYTES).copied().unwrap_or(0);
    if small < MANY_REQUESTS || 2 * small <= flow.requests {
        return None;
    }
    let percent = 100 * small / flow.requests.max(1);
    let text = format!("{percent}% of {kind} are of 16 KiB or less. Use a buffer of 1 MiB or more.");
    Some(Advice { topic: "SmallRequests", text })
}

fn one_writer(usage: &Usage, job: &[Usage]) -> Option<Advice> {
    let ranks: Vec<&Usage> = job.iter().filter(|other| other.volume == usage.volume).collect();
    let written: u64 = ranks.iter().map(|rank| rank.write.bytes).sum();
    if ranks.len() < 2 || written < CHECKPOINT_BYTES {
        return None;
    }
    let writer = ranks.iter().find(|rank| rank.write.bytes > written / 10 * 9)?;
    let text = format!(
        "One rank writes the checkpoint: {} wrote {}B, and the other {} next to nothing. Shard it, as \
         torch.distributed.checkpoint does, so that every node's link is used.",
        writer.pod,
        size::display(writer.write.bytes),
        ranks.len() - 1
    );
    Some(Advice { topic: "OneWriter", text })
}

fn throttled(usage: &Usage) -> Option<Advice> {
    let text = "Requests wait for the maxBandwidth or maxIops of the volume's StorageClass. Use a class \
                with higher limits.";
    let is_throttled = usage.throttled_seconds > 1f64.max(usage.request_seconds / 10.0);
    is_throttled.then(|| Advice { topic: "Throttled", text: text.into() })
}

/// The advice for one mount. `job` has the mounts of all the pods that work with this one, its own among them.
pub(crate) fn advise(usage: &Usage, job: &[Usage]) -> Vec<Advice> {
    // Tiny files make small requests, and a larger buffer would not help them.
    let on_sizes = match tiny_files(usage) {
        Some(advice) => vec![Some(advice)],
        None => vec![small_requests("reads", &usage.read), small_requests("writes", &usage.write)],
    };
    let on_the_rest = [one_writer(usage, job), throttled(usage)];
    [dataset_not_warm(usage)].into_iter().chain(on_sizes).chain(on_the_rest).flatten().collect()
}
