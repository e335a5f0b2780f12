//! What a pod could change, judging by its use of a mount.

use millrace_core::size;
use serde::Serialize;

use crate::usage::Usage;

/// Below these, there is too little to judge by.
const MANY: u64 = 200;
const CHECKPOINT_BYTES: u64 = 64 << 20;
const TINY_FILE_BYTES: u64 = 256 << 10;
const SMALL_REQUEST_BYTES: u64 = 16 << 10;

#[derive(Debug, Serialize)]
pub struct Advice {
    pub topic: &'static str,
    pub text: String,
}

/// `job` has the mounts of all the pods that work with this one, its own among them.
pub fn advise(usage: &Usage, job: &[Usage]) -> Vec<Advice> {
    let mut all = Vec::new();
    let mut give = |topic, text: String| all.push(Advice { topic, text });
    if usage.is_dataset {
        give("DatasetNotWarm", "The Dataset was not warm on this node when the pod started, so reads go through FUSE. Set its spec.warm, and require its status.nodeLabel in the pod's nodeSelector.".into());
    }

    let per_file = (usage.read.bytes + usage.write.bytes) / usage.files.max(1);
    if usage.files >= MANY && per_file < TINY_FILE_BYTES {
        give(
            "TinyFiles",
            format!(
                "Many tiny files: {} were opened, for {}B each. Pack them into shards of 100 MiB or more, such as WebDataset tars or Parquet.",
                usage.files,
                size::display(per_file)
            ),
        );
    } else {
        for (verb, flow) in [("reads", &usage.read), ("writes", &usage.write)] {
            let small = flow.up_to_bytes.get(&SMALL_REQUEST_BYTES).copied().unwrap_or(0);
            if small >= 5 * MANY && 2 * small > flow.requests {
                give(
                    "SmallRequests",
                    format!(
                        "{}% of {verb} are of 16 KiB or less. Use a buffer of 1 MiB or more.",
                        100 * small / flow.requests.max(1)
                    ),
                );
            }
        }
    }

    let ranks: Vec<&Usage> = job.iter().filter(|other| other.volume == usage.volume).collect();
    let written: u64 = ranks.iter().map(|rank| rank.write.bytes).sum();
    if let Some(writer) = ranks
        .iter()
        .find(|rank| ranks.len() > 1 && written >= CHECKPOINT_BYTES && rank.write.bytes > written / 10 * 9)
    {
        give(
            "OneWriter",
            format!(
                "One rank writes the checkpoint: {} wrote {}B, and the other {} next to nothing. Shard it, as torch.distributed.checkpoint does, so that every node's link is used.",
                writer.pod,
                size::display(writer.write.bytes),
                ranks.len() - 1
            ),
        );
    }

    if usage.throttled_seconds > 1f64.max(usage.request_seconds / 10.0) {
        give("Throttled", "Requests wait for the maxBandwidth or maxIops of the volume's StorageClass. Use a class with higher limits.".into());
    }
    all
}
