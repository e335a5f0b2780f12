//! Counting what imports put in the pool, from the progress that they report. Their own pods serve no metrics.

use std::collections::HashMap;

use millrace_protocol::{dataset::Progress, volume::Volume};
use millrace_telemetry::metrics::{Count, Counter, Scoped};

static IMPORTED: Counter<2> = Counter::new(
    "dataset_imported_bytes",
    "Bytes that a Dataset's imports have put in the pool, sampled every two seconds",
    ["dataset_namespace", "dataset"],
);

/// An import as it was last seen.
struct Sample {
    run: String,
    progress: Progress,
}

struct Series {
    counter: Scoped<Count>,
    last: Option<Sample>,
}

/// A series for each Dataset that has been seen importing, by the name of its volume.
#[derive(Default)]
pub struct Meter(HashMap<String, Series>);

impl Series {
    fn note(&mut self, volume: &Volume) {
        let state = &volume.dataset;
        let now = state.requested.clone().zip(state.progress).map(|(run, progress)| Sample { run, progress });
        // An import's first sample counts for nothing, since it includes the files that were in the pool already.
        if let Some(last) = &self.last {
            let done_bytes = match &now {
                Some(now) if now.run == last.run => now.progress.done_bytes,
                _ if state.has_imported(&last.run) => last.progress.bytes,
                _ => 0,
            };
            self.counter.inc_by(done_bytes.saturating_sub(last.progress.done_bytes));
        }
        self.last = now;
    }
}

impl Meter {
    /// Takes a sample of each of these Datasets' volumes, and ends the series of any other.
    pub fn note<'a>(&mut self, volumes: impl Iterator<Item = &'a Volume>) {
        let mut earlier = std::mem::take(&mut self.0);
        for volume in volumes {
            let begin = || {
                volume.dataset.progress?;
                let (namespace, name) = volume.label.owner.as_ref()?.split_once('/')?;
                Some(Series { counter: IMPORTED.scoped([namespace, name]), last: None })
            };
            if let Some(mut series) = earlier.remove(&volume.spec.name).or_else(begin) {
                series.note(volume);
                self.0.insert(volume.spec.name.clone(), series);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use millrace_core::ids::VolumeId;
    use millrace_protocol::{dataset::DatasetState, volume::VolumeSpec};
    use millrace_telemetry::metrics::render;

    use super::*;

    #[test]
    fn an_import_is_counted_from_its_first_sample_to_its_end() {
        let mut volume = Volume::new(VolumeId(1), VolumeSpec::new("v", "2+1".parse().unwrap()));
        volume.label.owner = Some("team/corpus".into());
        let running = |done_bytes| DatasetState {
            requested: Some("run".into()),
            progress: Some(Progress { bytes: 1000, done_bytes, ..Progress::default() }),
            ..DatasetState::default()
        };
        let done = DatasetState { imported: Some(("run".into(), 0)), ..DatasetState::default() };
        let mut meter = Meter::default();
        for state in [running(300), running(400), done.clone(), done] {
            volume.dataset = state;
            meter.note([&volume].into_iter());
        }
        assert!(render().contains("imported_bytes_total{dataset_namespace=\"team\",dataset=\"corpus\"} 700"));
        meter.note([].into_iter());
        assert!(!render().contains("corpus"));
    }
}
