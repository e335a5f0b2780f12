//! Running a reconciler, with its span, its metrics and its error policy.
//!
//! A failure is retried with a backoff of the object's own, which a success resets. A change to the object is reconciled
//! at once, whatever its backoff.

use std::{
    error::Error,
    fmt::Debug,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::StreamExt;
use kube::{
    Resource, ResourceExt,
    runtime::{
        Controller,
        controller::{self, Action},
        reflector::ObjectRef,
        watcher,
    },
};
use millrace_telemetry::metrics::{Counter, Histogram, outcome};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tracing::Instrument;

use super::{Kubernetes, backoff::Backoff, error::describe};

const CONCURRENCY: u16 = 16;
/// Changes to an object that come within this time of each other are reconciled once.
const DEBOUNCE: Duration = Duration::from_millis(200);

static RECONCILES: Counter<2> =
    Counter::new("operator_reconciles", "Reconciliations", ["reconciler", "result"]);
static SECONDS: Histogram<1> =
    Histogram::seconds("operator_reconcile_seconds", "How long reconciliations took", ["reconciler"]);

/// A controller of every object of a kind.
pub fn watching<K>(kubernetes: &Kubernetes) -> Controller<K>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
{
    Controller::new(kubernetes.all(), watcher::Config::default())
}

/// Runs `reconcile` for the controller's objects, for as long as the future is polled.
pub async fn drive<K, State, Work, E>(
    name: &'static str,
    controller: Controller<K>,
    state: Arc<State>,
    reconcile: fn(Arc<K>, Arc<State>) -> Work,
) where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    Work: Future<Output = Result<Action, E>> + Send + 'static,
    E: Error + Send + 'static,
{
    let backoff = Arc::new(Mutex::new(Backoff::new()));

    let attempt = |object: Arc<K>, state| {
        let span = tracing::info_span!(
            "reconcile",
            kind = name,
            namespace = object.namespace(),
            name = object.name_any()
        );
        let key = ObjectRef::from_obj(&*object);
        let backoff = backoff.clone();
        let work = reconcile(object, state);
        async move {
            let result = measure(name, work).await;
            if result.is_ok() {
                backoff.lock().reset(&key);
            }
            result
        }
        .instrument(span)
    };
    let error_policy = |object: Arc<K>, _: &E, _| {
        Action::requeue(backoff.lock().fail(ObjectRef::from_obj(&*object), Instant::now()))
    };

    let config = controller::Config::default().concurrency(CONCURRENCY).debounce(DEBOUNCE);
    let mut outcomes = pin!(controller.with_config(config).run(attempt, error_policy, state));
    while outcomes.next().await.is_some() {}
}

/// Does one reconciliation, counts and times it, and logs its failure.
async fn measure<E: Error + 'static>(
    name: &'static str,
    work: impl Future<Output = Result<Action, E>>,
) -> Result<Action, E> {
    let began = Instant::now();
    let result = work.await;
    if let Err(error) = &result {
        tracing::warn!("{}", describe(error));
    }
    SECONDS.with([name]).observe(began.elapsed().as_secs_f64());
    RECONCILES.with([name, outcome(&result)]).inc();
    result
}
