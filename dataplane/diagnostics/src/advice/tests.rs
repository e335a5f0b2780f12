//! The advice for each shape of work, as a mount records it in a minute.

use std::time::Duration;

use millrace_telemetry::activity::{Activity, Folder, FolderCalls, Kind, Kind::*, Signs};

use super::{
    Neighbour, advise,
    rule::{Topic, Topic::*},
};

/// Builds an activity.
#[derive(Clone)]
struct Shape(Activity);

impl Shape {
    /// Requests that each made a round trip.
    fn of(calls: &[(Kind, u64)]) -> Self {
        let mut activity = Activity { seconds: 60.4, ..Activity::default() };
        for (kind, count) in calls {
            for _ in 0..*count {
                activity.tally.calls_mut(*kind).record(Duration::from_micros(200), 1);
            }
        }
        Self(activity)
    }

    fn bytes(mut self, per_read: u64, per_write: u64) -> Self {
        let tally = &mut self.0.tally;
        for _ in 0..tally.count(|kind| kind == Read) {
            tally.read.record(per_read);
        }
        for _ in 0..tally.count(|kind| kind == Write) {
            tally.write.record(per_write);
        }
        self
    }

    fn with(mut self, change: impl FnOnce(&mut Activity)) -> Self {
        change(&mut self.0);
        self
    }

    fn signs(self, signs: Signs) -> Self {
        self.with(|activity| activity.tally.signs = signs)
    }

    fn topics_beside(&self, neighbour: Option<Neighbour>) -> Vec<Topic> {
        advise(&self.0, neighbour.as_slice()).iter().map(|advice| advice.topic).collect()
    }

    fn topics(&self) -> Vec<Topic> {
        self.topics_beside(None)
    }

    fn text(&self) -> String {
        advise(&self.0, &[]).remove(0).text
    }
}

fn samples() -> Shape {
    Shape::of(&[(Lookup, 5000), (Getattr, 5000), (Open, 5000), (Read, 5000), (Release, 5000)])
        .bytes(12_000, 0)
        .signs(Signs { files_read: 5000, ..Signs::default() })
}

fn stream() -> Shape {
    Shape::of(&[(Open, 4), (Read, 4096)]).bytes(1 << 20, 0).signs(Signs { files_read: 4, ..Signs::default() })
}

#[test]
fn nothing_is_advised_when_nothing_stands_out() {
    let odds_and_ends = Shape::of(&[(Lookup, 300), (Open, 40), (Read, 90), (Create, 5), (Write, 300)])
        .bytes(4096, 100)
        .signs(Signs { files_read: 30, code_files: 25, appending_opens: 10, ..Signs::default() });
    let checkpoint = Shape::of(&[(Create, 8), (Write, 8000), (Fsync, 8)]).bytes(0, 1 << 20);
    let rereading_a_setting = Shape::of(&[(Getattr, 6000), (Open, 3000), (Read, 3000)]).bytes(50, 0);
    let an_hour_of_few_samples = samples().with(|activity| activity.seconds = 3600.0);
    for shape in
        [Shape::of(&[]), odds_and_ends, checkpoint, stream(), rereading_a_setting, an_hour_of_few_samples]
    {
        assert_eq!(shape.topics(), [], "{:?}", shape.0.tally.signs);
    }
}

#[test]
fn streaming_gets_advice_only_if_the_pod_waits_for_it() {
    let waiting = stream().with(|activity| activity.tally.waiting_seconds = 50.0);
    assert_eq!(waiting.topics(), [Streaming]);
    assert_eq!(waiting.with(|activity| activity.tally.throttled_seconds = 40.0).topics(), [Throttled]);
}

#[test]
fn small_reads_are_told_apart_by_their_order() {
    let in_order = Shape::of(&[(Open, 1), (Read, 20_000)]).bytes(4096, 0);
    assert_eq!(in_order.topics(), [SmallRequests]);
    assert_eq!(in_order.signs(Signs { scattered_reads: 19_900, ..Signs::default() }).topics(), [RandomReads]);
}

#[test]
fn small_samples_are_for_shards_or_a_dataset_even_beside_a_checkpoint() {
    assert_eq!(samples().topics(), [SmallSamples]);
    assert_eq!(samples().with(|activity| activity.tally.write.record(10 << 30)).topics(), [SmallSamples]);
    assert_eq!(samples().with(|activity| activity.is_dataset = true).topics(), [DatasetNotWarm]);
}

#[test]
fn an_environment_is_never_sent_to_shards() {
    let import = Shape::of(&[(Lookup, 9000), (Getattr, 7000), (Readdir, 400), (Open, 1100), (Read, 2500)])
        .bytes(9000, 0)
        .signs(Signs { files_read: 1100, code_files: 1090, missing_names: 600, ..Signs::default() });
    let search = Shape::of(&[(Lookup, 4000), (Open, 40), (Read, 40)]).bytes(9000, 0).signs(Signs {
        files_read: 40,
        code_files: 40,
        missing_names: 3000,
        ..Signs::default()
    });
    for shape in [import, search] {
        assert_eq!(shape.topics(), [Environment]);
        assert!(shape.text().contains("PYTHONPATH") && !shape.text().contains("shards"));
    }

    let install = Shape::of(&[(Lookup, 5000), (Create, 1600), (Write, 1900), (Rename, 700), (Remove, 90)])
        .bytes(0, 9000)
        .signs(Signs { files_created: 1450, code_files: 1400, missing_names: 2400, ..Signs::default() });
    assert_eq!(install.topics(), [Environment, RelaxedDurability]);
    assert!(install.text().contains("Build it once"));
}

#[test]
fn only_tiny_files_that_have_contents_are_sent_to_shards() {
    let signs = Signs { files_created: 3000, missing_names: 3000, ..Signs::default() };
    let results =
        Shape::of(&[(Lookup, 3000), (Create, 3000), (Write, 3000)]).bytes(0, 2000).signs(signs.clone());
    let markers = Shape::of(&[(Lookup, 3000), (Create, 3000), (Remove, 3000)]).signs(signs);
    assert_eq!(results.topics(), [TinyFiles, RelaxedDurability]);
    assert_eq!(markers.topics(), [RelaxedDurability]);
}

#[test]
fn relaxed_durability_is_only_for_a_lone_mount_whose_small_changes_wait() {
    let unlinks = Shape::of(&[(Remove, 3000)]);
    assert_eq!(unlinks.topics(), [RelaxedDurability]);

    let already_relaxed =
        unlinks.clone().with(|activity| activity.tally.calls_mut(Remove).without_trip = 2400);
    let large_files = Shape::of(&[(Create, 600), (Write, 6000)]).bytes(0, 1 << 20);
    assert_eq!([already_relaxed.topics(), large_files.topics()], [[], []]);

    let other = samples().with(|activity| activity.mount = 2);
    assert_eq!(unlinks.topics_beside(Some(Neighbour { activity: &other.0, is_in_job: false })), []);
}

#[test]
fn a_walk_is_told_from_a_wait_for_a_file() {
    let walk = Shape::of(&[(Lookup, 70_000), (Getattr, 70_000), (Readdir, 900), (Open, 3)]);
    let wait = Shape::of(&[(Lookup, 9000)]).signs(Signs { missing_names: 9000, ..Signs::default() });
    assert_eq!([walk.topics(), wait.topics()], [[ManyStats]; 2]);
    assert!(walk.text().contains("keep the list") && wait.text().contains("sleep between"));
}

#[test]
fn a_loop_of_appends_is_told_from_a_log_that_stays_open() {
    let reopened = Shape::of(&[(Open, 2000), (Write, 2000), (Flush, 2000)])
        .bytes(0, 80)
        .signs(Signs { appending_opens: 2000, ..Signs::default() });
    assert_eq!(reopened.topics(), [AppendLoop]);
    assert_eq!(Shape::of(&[(Open, 1), (Write, 2000)]).bytes(0, 80).topics(), [SmallRequests]);
}

#[test]
fn a_folder_is_contended_only_if_another_mount_changes_it() {
    let working = |mount, inode, changes| {
        let calls = FolderCalls { inode, count: 400, without_trip: 0, changes };
        Shape::of(&[(Lookup, 400)]).with(|activity| {
            activity.mount = mount;
            activity.folders = Some(vec![Folder { path: b"/out".into(), calls }]);
        })
    };
    let beside = |other: Shape| {
        working(1, 7, 0).topics_beside(Some(Neighbour { activity: &other.0, is_in_job: false }))
    };
    assert_eq!(beside(working(2, 7, 200)), [ContendedFolder]);
    for harmless in [working(2, 7, 0), working(2, 8, 200), working(1, 7, 200)] {
        assert_eq!(beside(harmless), []);
    }

    let writer = working(2, 7, 200);
    let reader = working(1, 7, 0).signs(Signs { files_read: 190, ..Signs::default() });
    assert_eq!(reader.topics_beside(Some(Neighbour { activity: &writer.0, is_in_job: false })), []);
}

#[test]
fn a_lone_writer_matters_only_within_its_job() {
    let writer = Shape::of(&[(Write, 500)]).bytes(0, 1 << 20);
    let beside = |is_in_job| Shape::of(&[]).topics_beside(Some(Neighbour { activity: &writer.0, is_in_job }));
    assert_eq!([beside(true), beside(false)], [vec![OneWriter], vec![]]);
}
