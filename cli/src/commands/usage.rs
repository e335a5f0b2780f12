//! `millrace usage`: what each namespace has of a pool's space, of the nodes' caches and of the I/O.

use std::{collections::HashMap, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;
use millrace_admin::accounts::{self, TeamUsage};
use millrace_diagnostics::top::{Grouping, Query};
use millrace_plugin::{Cluster, usage::ClientDaemons};

use crate::{
    options::location::{Location, MAINTENANCE_TIMEOUT},
    output::{Output, bytes, table},
};

const HEADER: [&str; 9] =
    ["NAMESPACE", "CLAIMED", "USED", "DATASETS", "SNAPSHOTS", "CACHE", "READ/S", "WRITE/S", "REQUESTS/S"];
/// How long I/O is measured for.
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Usage {
    /// Only this namespace
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    location: Location,
}

fn row(team: &TeamUsage) -> [String; HEADER.len()] {
    [
        team.namespace.clone(),
        bytes(Some(team.claimed_bytes)),
        bytes(Some(team.used_bytes)),
        bytes(Some(team.dataset_bytes)),
        bytes(Some(team.snapshot_bytes)),
        bytes(Some(team.cache_bytes)),
        bytes(team.io.map(|io| io.read_bytes_per_second as u64)),
        bytes(team.io.map(|io| io.write_bytes_per_second as u64)),
        team.io.map(|io| format!("{:.0}", io.requests_per_second)).unwrap_or_default(),
    ]
}

/// Measures the I/O of each namespace's pods, and adds the namespaces that store nothing themselves.
async fn add_io(cluster: &Cluster, teams: &mut Vec<TeamUsage>) -> Result<()> {
    let daemons = ClientDaemons::find(cluster).await?;
    let before = daemons.read().await?;
    tokio::time::sleep(INTERVAL).await;
    let query = Query {
        grouping: Grouping::PodAndVolume,
        namespace: None,
        interval: INTERVAL,
        claims: &HashMap::new(),
    };
    for mount in query.rows(&before, &daemons.read().await?) {
        let namespace = mount.pod.split('/').next().unwrap_or_default();
        let place =
            teams.binary_search_by(|team| team.namespace.as_str().cmp(namespace)).unwrap_or_else(|place| {
                teams.insert(place, TeamUsage { namespace: namespace.into(), ..TeamUsage::default() });
                place
            });
        let io = teams[place].io.get_or_insert_default();
        io.read_bytes_per_second += mount.read_bytes_per_second;
        io.write_bytes_per_second += mount.write_bytes_per_second;
        io.requests_per_second += mount.requests_per_second;
    }
    for team in teams {
        team.io.get_or_insert_default();
    }
    Ok(())
}

impl Usage {
    pub async fn run(self) -> Result<()> {
        ensure!(!self.location.is_local(), "a local pool has no namespaces: use `millrace volumes`");
        let mut teams: Vec<TeamUsage>;
        if self.location.is_remote() {
            let cluster = self.location.cluster().await?;
            teams = cluster.query("usage", &[]).await?;
            if let Err(error) = add_io(&cluster, &mut teams).await {
                eprintln!("the I/O is left out: {error:#}");
            }
        } else {
            teams = accounts::usage(&self.location.connect(MAINTENANCE_TIMEOUT).await?.metadata).await?;
        }
        teams.retain(|team| self.namespace.as_ref().is_none_or(|wanted| team.namespace == *wanted));
        self.output.show(&teams, || table(HEADER, teams.iter().map(row)))
    }
}
