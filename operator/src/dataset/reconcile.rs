//! The reconciler of Datasets.

use std::{sync::Arc, time::Duration};

use kube::runtime::controller::Action;
use millrace_crds::dataset::Dataset;

use super::{
    converge::converge,
    rest::Rests,
    status::{self, Observed},
};
use crate::{
    context::Context,
    kube::{
        conditions::{Reason, has_reason},
        error::WriteError,
        is_deleted,
    },
};

const SETTLED_INTERVAL: Duration = Duration::from_secs(5);
/// The interval while a condition has one of the [`BUSY`] reasons.
const BUSY_INTERVAL: Duration = Duration::from_secs(2);
const BUSY: &[Reason] =
    &[Reason::Importing, Reason::Refreshing, Reason::Binding, Reason::Staging, Reason::ClusterNotReady];

/// What the reconciliations of all Datasets share.
pub struct State {
    context: Arc<Context>,
    pub rests: Rests,
}

impl State {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, rests: Rests::default() }
    }
}

pub async fn reconcile(dataset: Arc<Dataset>, state: Arc<State>) -> Result<Action, WriteError> {
    let State { context, rests } = &*state;
    if is_deleted(&*dataset) {
        return Ok(Action::await_change());
    }
    let basis = rests.basis(&dataset, context);
    if rests.is_resting(&dataset, basis) {
        return Ok(Action::requeue(SETTLED_INTERVAL));
    }

    let mut observed = Observed::default();
    if let Err(error) = converge(&dataset, context, &mut observed).await {
        observed.obstacle = Some(error.finding());
    }
    let is_hindered = observed.hindrance.is_some();

    let earlier = dataset.status.clone().unwrap_or_default();
    let status = status::plan(&dataset, observed);
    context.kubernetes.report(&*dataset, &earlier, &status, |status| &status.conditions).await?;

    let may_rest = status == earlier && !is_hindered;
    rests.settle(&dataset, basis.filter(|_| may_rest), &status);
    let is_busy = status.conditions.iter().any(|condition| has_reason(condition, BUSY));
    Ok(Action::requeue(if is_busy { BUSY_INTERVAL } else { SETTLED_INTERVAL }))
}
