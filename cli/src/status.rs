//! `millrace status`, and the commands that show one part of it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use millrace_admin::status::Status;
use millrace_local::StateDir;
use millrace_protocol::view::Health;

use crate::{
    kubectl::{Kubectl, text},
    output::{Output, bytes, table, time},
    place::Place,
};

const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct Show {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    place: Place,
}

#[derive(Args)]
pub struct List {
    /// Only those that are claimed in this namespace
    #[arg(short, long, value_name = "NAME", conflicts_with = "state")]
    namespace: Option<String>,
    #[command(flatten)]
    show: Show,
}

/// With the names that Kubernetes has for volumes and Datasets. If no pod answers, the operator's word stands in.
async fn from_cluster(kubectl: &Kubectl, namespace: Option<&str>) -> Result<Status> {
    let pods = kubectl.storage_pods().await?;
    let mut status: Status = match kubectl.ask_any(&pods, &["status"]).await {
        Ok(status) => status,
        Err(error) => {
            let reported =
                kubectl.get(&["storageclusters", &pods[0].cluster]).await.unwrap_or_default()["status"]
                    .take();
            let ready = reported["conditions"]
                .as_array()
                .and_then(|all| all.iter().find(|it| it["type"] == "Ready" && it["status"] == "False"));
            let Some(ready) = ready else { return Err(error) };
            return Ok(Status::unavailable(text(&reported["layout"]), text(&ready["message"])));
        }
    };
    let scope = namespace.map_or("--all-namespaces".into(), |name| format!("--namespace={name}"));
    let (claims, bindings) =
        tokio::join!(kubectl.claims(&scope), kubectl.persistent_volumes(&pods[0].cluster));
    // A user who may not list them goes without the names, but an empty namespace must not stand for a refusal.
    let (mut claims, bindings) = match namespace {
        Some(_) => (claims?, bindings?),
        None => (claims.unwrap_or_default(), bindings.unwrap_or_default()),
    };
    for (name, volume) in bindings {
        if let Some(claim) = claims.get(&name).cloned() {
            claims.entry(volume).or_insert(claim);
        }
    }
    if namespace.is_some() {
        status.volumes.retain(|volume| claims.contains_key(&volume.name));
        status.datasets.retain(|dataset| claims.contains_key(&dataset.name));
        status
            .trash
            .retain(|volume| volume.claim.as_ref().and_then(|claim| claim.split('/').next()) == namespace);
    }
    status.volumes.iter_mut().for_each(|volume| volume.claim = claims.remove(&volume.name));
    for dataset in &mut status.datasets {
        if let Some(name) = claims.remove(&dataset.name) {
            dataset.name = name;
            dataset.last_object = None;
        }
    }
    Ok(status)
}

impl Show {
    async fn observe(&self, namespace: Option<&str>) -> Result<Status> {
        if let Some(kubectl) = self.place.remote() {
            return from_cluster(kubectl, namespace).await;
        }
        ensure!(
            namespace.is_none(),
            "a pod cannot tell who claims what: use `kubectl millrace` for --namespace"
        );
        let local = self.place.state.clone().map(|state| StateDir(state).protection()).transpose()?;
        let observe = async {
            let pool = self.place.connect(PATIENCE).await?;
            let view = pool.view();
            let volumes = pool.metadata.volumes().await?;
            let caches = pool.metadata.cache_reports().await?;
            let trash = pool.metadata.trash().await?;
            let protection = local.or(view.map.groups.first().map(|group| group.protection));
            let mut status = match protection {
                Some(protection) => Status::new(protection, &view, volumes, trash, &caches),
                None => Status {
                    drives: view.drives(),
                    ..Status::unavailable(String::new(), view.trouble().unwrap_or_default())
                },
            };
            if local.is_some() {
                status.drives.iter_mut().for_each(|drive| drive.node.clear());
            }
            anyhow::Ok(status)
        };
        match (observe.await, local) {
            (Err(error), Some(protection)) => {
                Ok(Status::unavailable(protection.to_string(), format!("{error:#}")))
            }
            (observed, _) => observed,
        }
    }

    /// An empty list must not stand for a pool that does not answer.
    async fn inventory(&self, namespace: Option<&str>) -> Result<Status> {
        match self.observe(namespace).await? {
            Status { reason: Some(reason), drives, .. } if drives.is_empty() => bail!(reason),
            status => Ok(status),
        }
    }

    pub async fn status(self) -> Result<()> {
        let status = self.observe(None).await?;
        self.output.show(&status, || status.to_string())?;
        ensure!(status.health != Health::Unavailable, status.reason.unwrap_or_default());
        Ok(())
    }

    pub async fn drives(self) -> Result<()> {
        let drives = self.inventory(None).await.context("cannot list the drives")?.drives;
        let rows = drives.iter().cloned().map(|drive| {
            [
                drive.node,
                drive.path,
                format!("{:?}", drive.state),
                bytes(drive.capacity_bytes),
                bytes(drive.free_bytes),
                drive.reason.unwrap_or_default(),
            ]
        });
        self.output.show(&drives, || table(["NODE", "DRIVE", "STATE", "SIZE", "FREE", "REASON"], rows))
    }
}

impl List {
    pub async fn volumes(self) -> Result<()> {
        let status =
            self.show.inventory(self.namespace.as_deref()).await.context("cannot list the volumes")?;
        let volumes = Vec::from_iter(status.volumes.into_iter().chain(status.trash));
        let rows = volumes.iter().map(|volume| {
            let claim = volume.claim.clone().unwrap_or_default();
            let iops = volume.max_iops.map(|most| most.to_string()).unwrap_or_default();
            let [used, size, bandwidth] =
                [Some(volume.used_bytes), volume.quota_bytes, volume.max_bandwidth].map(bytes);
            [
                volume.name.clone(),
                claim,
                volume.protection.clone(),
                used,
                size,
                volume.inodes.to_string(),
                bandwidth,
                iops,
                volume.snapshot_of.clone().unwrap_or_default(),
                volume.trash.as_ref().map(|trash| time(trash.kept_until)).unwrap_or_default(),
                volume.trash.as_ref().map(|trash| trash.id.to_string()).unwrap_or_default(),
            ]
        });
        self.show.output.show(&volumes, || {
            table(
                [
                    "VOLUME",
                    "CLAIM",
                    "LAYOUT",
                    "USED",
                    "SIZE",
                    "INODES",
                    "MAX-BANDWIDTH",
                    "MAX-IOPS",
                    "SNAPSHOT-OF",
                    "IN-TRASH-UNTIL",
                    "ID",
                ],
                rows,
            )
        })
    }

    pub async fn datasets(self) -> Result<()> {
        let datasets = self
            .show
            .inventory(self.namespace.as_deref())
            .await
            .context("cannot list the Datasets")?
            .datasets;
        let rows = datasets.iter().map(|dataset| {
            let revision = format!("{:.12}", dataset.revision.as_deref().unwrap_or("none"));
            let warm = if self.show.place.state.is_some() {
                String::new()
            } else {
                dataset.warm_nodes.len().to_string()
            };
            let failure = dataset.failure.clone().unwrap_or_default();
            [
                dataset.name.clone(),
                bytes(Some(dataset.bytes)),
                dataset.files.to_string(),
                revision,
                dataset.revisions.len().to_string(),
                warm,
                dataset.last_object.clone().unwrap_or_default(),
                failure,
            ]
        });
        self.show.output.show(&datasets, || {
            table(
                ["DATASET", "SIZE", "FILES", "REVISION", "KEPT", "WARM-NODES", "LAST-OBJECT", "FAILURE"],
                rows,
            )
        })
    }
}
