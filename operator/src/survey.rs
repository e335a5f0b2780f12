//! Asking each pool for its Datasets and for what nodes hold, once for everything that needs to know.

use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use kube::ResourceExt;
use millrace_crds::cluster::StorageCluster;
use millrace_meta::{dataset::CacheReport, protocol::Request, volume::Volume};

use crate::{Context, scheduling::Marker};

const INTERVAL: Duration = Duration::from_secs(2);

pub struct Survey {
    pub cluster: String,
    pub volumes: Vec<Volume>,
    pub reports: Vec<CacheReport>,
}

async fn ask(context: &Context, cluster: &StorageCluster) -> Result<Survey> {
    let (_, metadata) = context.pools.connect(cluster).await?;
    let (volumes, reports) =
        tokio::try_join!(metadata.call(Request::ListDatasets), metadata.call(Request::ListCaches))?;
    Ok(Survey { cluster: cluster.name_any(), volumes, reports })
}

pub async fn run(context: &Context) {
    let mut marker = Marker::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let clusters = context.pools.clusters.state();
        let surveys: Vec<Survey> = join_all(clusters.iter().map(|cluster| ask(context, cluster)))
            .await
            .into_iter()
            .flatten()
            .collect();
        context.rests.note(&surveys, &context.nodes.state());
        marker.round(context, &clusters, &surveys).await;
    }
}
