//! Asking each pool for its Datasets and for what nodes hold, once for everything that needs to know.

use std::{collections::HashSet, time::Duration};

use anyhow::Result;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::ObjectMeta, runtime::events::EventType};
use millrace_crds::cluster::StorageCluster;
use millrace_protocol::{
    dataset::cache_report::{CacheReport, Incident},
    volume::Volume,
};

use crate::{Context, dataset::meter::Meter, scheduling::Marker};

const INTERVAL: Duration = Duration::from_secs(2);

pub struct Survey {
    pub cluster: String,
    pub volumes: Vec<Volume>,
    pub reports: Vec<CacheReport>,
}

async fn ask(context: &Context, cluster: &StorageCluster) -> Result<Survey> {
    let (_, metadata) = context.pools.connect(cluster).await?;
    let (volumes, reports) = tokio::try_join!(metadata.datasets(), metadata.cache_reports())?;
    Ok(Survey { cluster: cluster.name_any(), volumes, reports })
}

/// Gives pods an event for each incident that is not among those already `known`, and returns the present ones.
async fn announce(context: &Context, surveys: &[Survey], known: &HashSet<Incident>) -> HashSet<Incident> {
    let reports = surveys.iter().flat_map(|survey| &survey.reports);
    let incidents: HashSet<Incident> = reports.flat_map(|report| report.incidents.clone()).collect();
    for Incident { namespace, pod, uid, message, .. } in incidents.difference(known).cloned() {
        let uid = Some(uid).filter(|uid| !uid.is_empty());
        let metadata =
            ObjectMeta { namespace: Some(namespace), name: Some(pod), uid, ..ObjectMeta::default() };
        let pod = Pod { metadata, ..Pod::default() };
        context.kubernetes.event(&pod, EventType::Warning, "SharedMappingConflict", &message).await;
    }
    incidents
}

pub async fn run(context: &Context) {
    let mut incidents = HashSet::new();
    let mut marker = Marker::new();
    let mut meter = Meter::default();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let clusters = context.pools.clusters.state();
        let surveys: Vec<Survey> = join_all(clusters.iter().map(|cluster| ask(context, cluster)))
            .await
            .into_iter()
            .flatten()
            .collect();
        context.rests.note(&surveys, &context.nodes.state());
        incidents = announce(context, &surveys, &incidents).await;
        meter.note(surveys.iter().flat_map(|survey| &survey.volumes));
        marker.round(context, &clusters, &surveys).await;
    }
}
