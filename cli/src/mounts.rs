//! Reading what a pool's mounts have done, from the processes that serve them.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, ensure};
use futures::{StreamExt, stream};
use millrace_diagnostics::{usage, usage::Usage};
use millrace_telemetry::scrape;

use crate::{
    kubectl::{Kubectl, Pod},
    place::{Place, is_in_pod, local_name},
};

const PATIENCE: Duration = Duration::from_secs(3);
const CONCURRENT_NODES: usize = 16;

pub enum Mounts<'a> {
    Local(String),
    /// With the client daemons to ask.
    Cluster(&'a Kubectl, Vec<Pod>),
}

/// With when it was read, in seconds since the Unix epoch.
pub type Reading = (Usage, f64);

fn stamped(metrics: &str) -> Vec<Reading> {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    usage::parse(metrics).into_iter().map(|usage| (usage, now)).collect()
}

impl<'a> Mounts<'a> {
    pub async fn of(place: &'a Place) -> Result<Self> {
        if place.state.is_some() {
            return Ok(Self::Local(local_name(&*place.connect(PATIENCE).await?)));
        }
        ensure!(!is_in_pod(), "run this where kubectl works, not in a pod");
        Ok(Self::Cluster(&place.kubectl, place.kubectl.pods("client").await?))
    }

    /// A node that does not answer is mentioned and left out, unless none does.
    pub async fn read(&self) -> Result<Vec<Reading>> {
        let (kubectl, daemons) = match self {
            Self::Local(name) => {
                return Ok(scrape::gather(name)?.iter().flat_map(|metrics| stamped(metrics)).collect());
            }
            Self::Cluster(kubectl, daemons) => (kubectl, daemons),
        };
        let reads = stream::iter(daemons)
            .map(async |pod| kubectl.metrics(pod).await.map(|metrics| stamped(&metrics)));
        let mut outcomes: Vec<_> = reads.buffered(CONCURRENT_NODES).collect().await;
        if outcomes.iter().all(Result::is_err) {
            return outcomes.pop().unwrap_or(Ok(Vec::new()));
        }
        Ok(outcomes
            .into_iter()
            .flat_map(|outcome| outcome.inspect_err(|error| eprintln!("{error:#}")).unwrap_or_default())
            .collect())
    }
}
