//! Writing to the API server.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{
        ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ObjectMeta, Patch, PatchParams,
        Preconditions,
    },
    client::ClientBuilder,
    core::TypeMeta,
    runtime::events::{Event, EventType, Recorder, Reporter},
};
use millrace_telemetry::metrics::Counter;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tower::util::MapRequestLayer;

pub const MANAGER: &str = "millrace-operator";
/// A digest of what was last applied, so that an unchanged plan costs no write.
const PLAN_ANNOTATION: &str = "millrace.dev/plan";
const MAX_NOTE_CHARS: usize = 900;

static REQUESTS: Counter<1> =
    Counter::new("operator_api_requests", "Requests to the API server: read, write or election", ["kind"]);

pub async fn connect() -> Result<Client> {
    let count = MapRequestLayer::new(|request: http::Request<kube::client::Body>| {
        let kind = match *request.method() {
            _ if request.uri().path().starts_with("/apis/coordination.k8s.io/") => "election",
            http::Method::GET => "read",
            _ => "write",
        };
        REQUESTS.with([kind]).inc();
        request
    });
    Ok(ClientBuilder::try_from(kube::Config::infer().await?)?.with_layer(&count).build())
}

pub struct Kubernetes {
    pub client: Client,
    recorder: Recorder,
}

/// For names and annotations. It is the same in every build, or an upgrade would refresh every Dataset.
pub fn digest(text: &str) -> String {
    format!("{:.16}", blake3::hash(text.as_bytes()).to_string())
}

impl Kubernetes {
    pub fn new(client: Client, instance: &str) -> Self {
        Self {
            recorder: Recorder::new(
                client.clone(),
                Reporter { controller: MANAGER.into(), instance: Some(instance.into()) },
            ),
            client,
        }
    }

    fn api_for(&self, object: &Value) -> Result<(Api<DynamicObject>, String)> {
        let kind = GroupVersionKind::try_from(serde_json::from_value::<TypeMeta>(object.clone())?)?;
        let client = self.client.clone();
        let resource = ApiResource::from_gvk(&kind);
        let api = match object["metadata"]["namespace"].as_str() {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        };
        Ok((api, object["metadata"]["name"].as_str().context("the object has no name")?.into()))
    }

    /// Server-side apply, as `manager`.
    pub async fn apply_as(&self, manager: &str, object: &Value) -> Result<DynamicObject> {
        let (api, name) = self.api_for(object)?;
        let applied = api.patch(&name, &PatchParams::apply(manager).force(), &Patch::Apply(object)).await;
        applied
            .map_err(plain)
            .with_context(|| format!("cannot apply {} {name}", object["kind"].as_str().unwrap_or_default()))
    }

    /// Applies the object unless it stands as planned, and refuses to take over one that Millrace did not
    /// make. Returns what the server has.
    pub async fn ensure(&self, mut object: Value) -> Result<DynamicObject> {
        let (api, name) = self.api_for(&object)?;
        let plan = digest(&object.to_string());
        if let Some(existing) = api.get_opt(&name).await? {
            let kind = object["kind"].as_str().unwrap_or_default();
            let applied = existing.annotations().get(PLAN_ANNOTATION);
            if *applied.with_context(|| {
                format!(
                    "a {kind} named {name} exists and is not Millrace's, so it is left alone: choose another name"
                )
            })? == plan
            {
                return Ok(existing);
            }
        }
        object["metadata"]["annotations"][PLAN_ANNOTATION] = plan.into();
        self.apply_as(MANAGER, &object).await
    }

    /// Writes the whole status, provided that the object has not changed since it was read.
    pub async fn set_status<K: Resource<DynamicType = ()>>(
        &self,
        object: &K,
        status: &impl Serialize,
    ) -> Result<()> {
        let meta = object.meta();
        let metadata =
            json!({"name": meta.name, "namespace": meta.namespace, "resourceVersion": meta.resource_version});
        let mut body = json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "metadata": metadata, "status": status});
        for part in ["metadata", "status"] {
            body[part]
                .as_object_mut()
                .into_iter()
                .for_each(|fields| fields.retain(|_, value| !value.is_null()));
        }
        let (api, name) = self.api_for(&body)?;
        match api.patch_status(&name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(&body)).await {
            // The change that got in the way will be reconciled in its turn.
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
            other => other.map(drop).context("cannot write the status"),
        }
    }

    pub async fn event<K: Resource<DynamicType = ()>>(
        &self,
        object: &K,
        kind: EventType,
        reason: &str,
        note: &str,
    ) {
        // The recorder counts an event as a repeat of an earlier one whatever its note, unless the action differs.
        let action = format!("Reconcile-{:.8}", digest(note));
        let note = Some(note.chars().take(MAX_NOTE_CHARS).collect());
        let event = Event { type_: kind, reason: reason.into(), note, action, secondary: None };
        if let Err(error) = self.recorder.publish(&event, &object.object_ref(&())).await {
            tracing::debug!(%error, "cannot record an event");
        }
    }
}

/// The server's own sentence, without the client's dump of the whole reply.
fn plain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow::anyhow!(status.message),
        other => other.into(),
    }
}

/// Deletes exactly the object that was seen, with its dependents. One that has gone is no error.
pub async fn delete<K: Resource + Clone + DeserializeOwned + std::fmt::Debug>(
    api: &Api<K>,
    object: &K,
) -> Result<()> {
    let parameters = DeleteParams::background()
        .preconditions(Preconditions { uid: object.uid(), resource_version: object.resource_version() });
    match api.delete(&object.name_any(), &parameters).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        other => Ok(other.map(drop)?),
    }
}

/// The same, however it has changed since.
pub async fn delete_pod(api: &Api<Pod>, pod: &Pod) -> Result<()> {
    let metadata = ObjectMeta { name: pod.metadata.name.clone(), uid: pod.uid(), ..ObjectMeta::default() };
    delete(api, &Pod { metadata, ..Pod::default() }).await
}

/// So that an object goes when its owner does. It does not block that, which would need another right.
pub fn owned_by<K: Resource<DynamicType = ()>>(owner: &K) -> Value {
    json!([{"apiVersion": K::api_version(&()), "kind": K::kind(&()), "name": owner.name_any(), "uid": owner.uid(), "controller": true}])
}

/// A container that needs no privilege, as the `restricted` Pod Security Standard asks.
pub fn unprivileged(user: u32) -> Value {
    json!({
        "runAsUser": user, "runAsGroup": user, "runAsNonRoot": user != 0, "readOnlyRootFilesystem": true,
        "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
    })
}
