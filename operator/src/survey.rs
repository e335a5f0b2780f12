//! Asking each pool for its Datasets and their staged copies, once for everything that needs to know.

use std::{collections::HashSet, time::Duration};

use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::{api::ObjectMeta, runtime::events::EventType};
use millrace_protocol::dataset::cache_report::Incident;

use crate::{
    context::Context,
    dataset::{meter::Meter, rest::Rests},
    pool::Survey,
    scheduling::NodeMarker,
};

const INTERVAL: Duration = Duration::from_secs(2);

pub async fn run(context: &Context, rests: &Rests) {
    let mut incidents = HashSet::new();
    let mut marker = NodeMarker::new();
    let mut meter = Meter::default();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let clusters = context.pools.clusters.state();
        let answers = join_all(clusters.iter().map(|cluster| Survey::take(&context.pools, cluster))).await;
        let surveys: Vec<Survey> = answers.into_iter().flatten().collect();

        rests.note(&surveys, &context.nodes.state());
        incidents = announce(context, &surveys, &incidents).await;
        meter.note(surveys.iter().flat_map(|survey| &survey.volumes));
        marker.round(context, &clusters, &surveys).await;
    }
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
