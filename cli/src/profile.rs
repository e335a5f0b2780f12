//! `millrace profile`: how one pod uses its storage, and what it could do better.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use millrace_core::size;
use millrace_diagnostics::{
    advice::{Advice, advise},
    usage::Usage,
};
use serde::Serialize;
use serde_json::Value;

use crate::{
    kubectl::text,
    mounts::{Mounts, Reading},
    output::Output,
    place::Place,
};

/// A pod that waits less than this is not held up by its storage.
const NEGLIGIBLE_RATIO: f64 = 0.1;

#[derive(Args)]
pub struct Profile {
    /// A running pod; or with --state, a mount's folder
    pod: String,
    /// The pod's namespace [default: the context's]
    #[arg(short, long, value_name = "NAME", conflicts_with = "state")]
    namespace: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    place: Place,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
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
    fn new(
        pod: &str,
        job: Vec<Reading>,
        claims: &HashMap<String, String>,
        mut unseen_claims: BTreeSet<String>,
    ) -> Self {
        let usages: Vec<Usage> = job.iter().map(|(usage, _)| usage.clone()).collect();
        let mounts = job.into_iter().filter(|(usage, _)| usage.pod == pod).map(|(usage, at)| {
            let seconds = (at - usage.start_time_seconds).max(usage.waiting_seconds).max(1e-3);
            let claim = claims.get(&usage.volume).cloned();
            unseen_claims.retain(|other| Some(other) != claim.as_ref());
            Mount {
                claim,
                seconds,
                waiting_ratio: usage.waiting_seconds / seconds,
                advice: advise(&usage, &usages),
                usage,
            }
        });
        Self { mounts: mounts.collect(), unseen_claims }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Mount { usage, claim, seconds, waiting_ratio, advice } in &self.mounts {
            writeln!(f, "{}, over {seconds:.0} s", claim.as_ref().unwrap_or(&usage.volume))?;
            let verdict = if *waiting_ratio < NEGLIGIBLE_RATIO {
                "so this mount is not what holds it up"
            } else {
                "so this mount may be holding it up"
            };
            writeln!(f, "  waiting  {:.0}% of the time, {verdict}", 100.0 * waiting_ratio)?;
            for (name, flow) in [("read", &usage.read), ("written", &usage.write)] {
                let [all, each] = [flow.bytes, flow.bytes / flow.requests.max(1)].map(size::display);
                writeln!(f, "  {name:8} {all}B in {} requests, of {each}B on average", flow.requests)?;
            }
            writeln!(f, "  files    {} opened or created", usage.files)?;
            advice.iter().try_for_each(|advice| writeln!(f, "  advice   {}", advice.text))?;
        }
        self.unseen_claims.iter().try_for_each(|claim| writeln!(f, "{claim} is not measured: it is a warm Dataset, read from the node's own disk, or not Millrace's"))
    }
}

impl Profile {
    async fn report(&self) -> Result<Report> {
        let Mounts::Cluster(kubectl, mut daemons) = Mounts::of(&self.place).await? else {
            let folder = std::fs::canonicalize(&self.pod)
                .with_context(|| format!("with --state, give a mount's folder: {}", self.pod))?;
            let readings = Mounts::of(&self.place).await?.read().await?;
            let report = Report::new(&folder.to_string_lossy(), readings, &HashMap::new(), BTreeSet::new());
            ensure!(
                !report.mounts.is_empty(),
                "{} is not a mount of this pool: `millrace top` lists them",
                self.pod
            );
            return Ok(report);
        };
        let name = self.pod.trim_start_matches("pod/");
        let scope = format!("--namespace={}", self.namespace.as_deref().unwrap_or_default());
        let pod = kubectl.get(&["pods", name, &scope]).await?;
        ensure!(
            pod["status"]["phase"] == "Running",
            "the pod {name} is not running, and its mounts' figures last only while it does; Prometheus keeps them"
        );
        let namespace = text(&pod["metadata"]["namespace"]);
        let owner = |pod: &Value| pod["metadata"]["ownerReferences"][0]["uid"].clone();
        let mut job =
            if owner(&pod).is_null() { vec![pod.clone()] } else { kubectl.list(&["pods", &scope]).await? };
        job.retain(|other| owner(other) == owner(&pod));
        daemons.retain(|daemon| job.iter().any(|pod| pod["spec"]["nodeName"] == daemon.node));

        let mut readings = Mounts::Cluster(kubectl, daemons).read().await?;
        readings.retain(|(usage, _)| {
            usage.namespace == namespace && job.iter().any(|pod| pod["metadata"]["name"] == usage.pod)
        });
        let volumes = pod["spec"]["volumes"].as_array().into_iter().flatten();
        let own = volumes.filter_map(|volume| {
            Some(format!("{namespace}/{}", volume["persistentVolumeClaim"]["claimName"].as_str()?))
        });
        let report =
            Report::new(name, readings, &kubectl.claims(&scope).await.unwrap_or_default(), own.collect());
        ensure!(report.mounts.len() + report.unseen_claims.len() > 0, "the pod {name} mounts no claim");
        Ok(report)
    }

    pub async fn run(self) -> Result<()> {
        let report = self.report().await?;
        self.output.show(&report, || report.to_string())
    }
}
