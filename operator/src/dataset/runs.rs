//! When an import is due, and the name of each *run* of it. Pools store these names, so they must be derived in the
//! same way in every release.

use millrace_crds::dataset::Dataset;
use millrace_protocol::dataset::DatasetState;
use serde_json::json;

use super::error::Error;
use crate::kube::digest;

/// What the importer needs of the spec, as JSON. It has nothing that may change without a new import.
pub fn import_spec(Dataset { spec, .. }: &Dataset) -> String {
    let needed = json!({
        "exclude": spec.exclude,
        "import": {"skipInvalidNames": spec.skips_invalid_names()},
        "include": spec.include,
        "source": spec.source,
    });
    needed.to_string()
}

/// A digest of what an import is asked for with. The run's name begins with this.
fn stem(dataset: &Dataset) -> String {
    let request = dataset.spec.refresh.as_ref().and_then(|refresh| refresh.request.as_deref());
    digest(&format!("{} {}", import_spec(dataset), request.unwrap_or_default()))
}

/// The name for a new run. The last run's name is mixed in, so that this one cannot equal it.
pub fn new_run(dataset: &Dataset, state: &DatasetState, now_s: u64) -> String {
    format!("{}-{:.8}", stem(dataset), digest(&format!("{now_s} {:?}", state.imported)))
}

/// The run to ask for, if one is due.
pub fn due(dataset: &Dataset, state: &DatasetState, now_s: u64) -> Result<Option<String>, Error> {
    let stem = stem(dataset);
    let interval = dataset.spec.refresh_interval().map_err(Error::InvalidSpec)?;
    let is_due = match (&state.requested, &state.imported) {
        (Some(run), _) => !run.starts_with(&stem),
        (None, Some((run, at_s))) => {
            !run.starts_with(&stem) || interval.is_some_and(|interval| now_s >= at_s + interval.as_secs())
        }
        (None, None) => true,
    };
    Ok(is_due.then(|| new_run(dataset, state, now_s)))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn dataset(extra: Value) -> Dataset {
        let mut spec = json!({"source": {"s3": {"url": "s3://b/c"}}});
        spec.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        Dataset::new("d", serde_json::from_value(spec).unwrap())
    }

    #[test]
    fn an_import_is_due_when_its_input_changes_or_its_time_comes() {
        let first = due(&dataset(json!({})), &DatasetState::default(), 0).unwrap().unwrap();
        // Pools store this. If it changed, an upgrade would refresh every Dataset.
        assert_eq!(&first[..16], "86cdadb4bed28c75");
        let done = DatasetState { imported: Some((first.clone(), 100)), ..DatasetState::default() };
        let is_due = |extra: Value, state: &DatasetState, now_s| {
            due(&dataset(extra), state, now_s).unwrap().is_some_and(|run| run != first)
        };
        assert!(!is_due(
            json!({"warm": {}, "priority": 1, "import": {"parallelism": 3}, "revision": "abcdef"}),
            &done,
            9999
        ));
        assert!(
            is_due(json!({"include": ["a"]}), &done, 100)
                && is_due(json!({"refresh": {"request": "now"}}), &done, 100)
        );
        let hourly = json!({"refresh": {"interval": "1h"}});
        assert_eq!([3699, 3700].map(|now_s| is_due(hourly.clone(), &done, now_s)), [false, true]);
        let running = |run: &str| DatasetState { requested: Some(run.into()), ..done.clone() };
        assert!(
            !is_due(hourly, &running(&first), 9999)
                && is_due(json!({}), &running("of a spec that was taken back"), 100)
        );
    }
}
