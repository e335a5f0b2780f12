//! Caches of Kubernetes objects, which watches keep up to date.

use std::{fmt::Debug, pin::pin};

use futures::StreamExt;
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::{
        WatchStreamExt,
        reflector::{self, Store},
        watcher,
    },
};
use serde::de::DeserializeOwned;

/// Starts a cache of the objects of a kind that match a label selector, and waits until it has been filled.
pub async fn cache<K>(client: &Client, selector: &str) -> anyhow::Result<Store<K>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
{
    cache_in(Api::all(client.clone()), selector).await
}

/// The same, of the objects that one API serves.
pub async fn cache_in<K>(api: Api<K>, selector: &str) -> anyhow::Result<Store<K>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let events = watcher(api, watcher::Config::default().labels(selector))
        .default_backoff()
        .modify(|object| object.managed_fields_mut().clear())
        .reflect(writer);
    tokio::spawn(async move {
        let mut events = pin!(events);
        while let Some(event) = events.next().await {
            if let Err(error) = event {
                tracing::warn!(%error, "a watch failed");
            }
        }
    });

    store.wait_until_ready().await?;
    Ok(store)
}
