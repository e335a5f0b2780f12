//! How one pod has used its storage, and what it could do better.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
};

use millrace_core::size;
use serde::Serialize;

use crate::{
    advice::{Advice, advise},
    usage::{Reading, Usage},
};

/// A pod that waits for less of its time than this is not slowed by its storage.
const NEGLIGIBLE_RATIO: f64 = 0.1;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    mounts: Vec<Mount>,
    /// Claims whose I/O does not pass through Millrace.
    unseen_claims: BTreeSet<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    #[serde(flatten)]
    usage: Usage,
    #[serde(skip_serializing_if = "Option::is_none")]
    claim: Option<String>,
    seconds: f64,
    waiting_ratio: f64,
    advice: Vec<Advice>,
}

impl Report {
    /// Reports on `pod`. `job` has the mounts of all the pods that work with it, its own among them. `claims` has each
    /// volume's claim, and `pod_claims` those that the pod mounts, all as NAMESPACE/NAME.
    pub fn new(
        pod: &str,
        job: Vec<Reading>,
        claims: &HashMap<String, String>,
        pod_claims: BTreeSet<String>,
    ) -> Self {
        let usages: Vec<Usage> = job.iter().map(|reading| reading.usage.clone()).collect();
        let mut report = Self { mounts: Vec::new(), unseen_claims: pod_claims };
        for Reading { usage, at_seconds } in job.into_iter().filter(|reading| reading.usage.pod == pod) {
            // The two times may come from different machines' clocks.
            let seconds = (at_seconds - usage.start_time_seconds).max(usage.waiting_seconds).max(1e-3);
            let claim = claims.get(&usage.volume).cloned();
            if let Some(claim) = &claim {
                report.unseen_claims.remove(claim);
            }
            report.mounts.push(Mount {
                claim,
                seconds,
                waiting_ratio: usage.waiting_seconds / seconds,
                advice: advise(&usage, &usages),
                usage,
            });
        }
        report
    }

    /// Whether the pod has neither a mount nor a claim.
    pub fn is_empty(&self) -> bool {
        self.mounts.is_empty() && self.unseen_claims.is_empty()
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { usage, claim, seconds, waiting_ratio, advice } = self;
        writeln!(f, "{}, over {seconds:.0} s", claim.as_ref().unwrap_or(&usage.volume))?;

        let verdict = if *waiting_ratio < NEGLIGIBLE_RATIO {
            "so this mount is not what holds it up"
        } else {
            "so this mount may be holding it up"
        };
        writeln!(f, "  waiting  {:.0}% of the time, {verdict}", 100.0 * waiting_ratio)?;

        for (name, flow) in [("read", &usage.read), ("written", &usage.write)] {
            let total = size::display(flow.bytes);
            let mean = size::display(flow.bytes / flow.requests.max(1));
            writeln!(f, "  {name:8} {total}B in {} requests, of {mean}B on average", flow.requests)?;
        }
        writeln!(f, "  files    {} opened or created", usage.files)?;
        for advice in advice {
            writeln!(f, "  advice   {}", advice.text)?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for mount in &self.mounts {
            write!(f, "{mount}")?;
        }
        for claim in &self.unseen_claims {
            writeln!(
                f,
                "{claim} is not measured: it is a warm Dataset, read from the node's own disk, or not \
                 Millrace's"
            )?;
        }
        Ok(())
    }
}
