//! Teams' windows and a server's crowd, around a modelled drive.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use futures::FutureExt;
use millrace_core::{
    clock::SimulatedClock,
    crowd::{Crowd, Sender},
    ids::TeamId,
};
use tokio::{sync::Semaphore, task::JoinSet, time::sleep};

use super::*;

/// It serves so many requests at once, in order.
struct Drive {
    lanes: Semaphore,
    crowd: Crowd,
}

/// A team's streams, which run until this is dropped.
struct Load {
    answers: Arc<AtomicU32>,
    _streams: JoinSet<()>,
}

impl Load {
    fn start(drive: &Arc<Drive>, team: u64, nodes: usize, streams: usize) -> Self {
        let answers = Arc::new(AtomicU32::new(0));
        let windows = Vec::from_iter((0..nodes).map(|_| Arc::new(Window::new())));
        let stream = |window: &Arc<Window>| {
            let window = window.clone();
            let drive = drive.clone();
            let answers = answers.clone();
            async move {
                loop {
                    let turn = window.admit().await;
                    let standing =
                        drive.crowd.count(Sender { team: TeamId(team), faring: window.faring() }, 1);
                    let lane = drive.lanes.acquire().await;
                    sleep(Duration::from_millis(fastrand::u64(1..=3))).await;
                    drop(lane);
                    window.note_standing(standing);
                    turn.finish(0);
                    answers.fetch_add(1, Relaxed);
                }
            }
        };
        Self { _streams: windows.iter().cycle().take(streams).map(stream).collect(), answers }
    }

    /// Answers a second, over two periods.
    async fn rate(&self) -> f64 {
        let before = self.answers.load(Relaxed);
        sleep(Duration::from_secs(2 * PERIOD_S)).await;
        f64::from(self.answers.load(Relaxed) - before) / (2 * PERIOD_S) as f64
    }
}

#[tokio::test(start_paused = true)]
async fn one_stream_keeps_a_third_beside_64_and_the_drive_stays_busy() {
    let _clock = SimulatedClock::starting_at(Duration::ZERO);
    for (seed, [lanes, nodes]) in (0..).zip([[1, 1], [2, 1], [6, 1], [6, 8], [16, 4], [128, 8]]) {
        fastrand::seed(seed);
        let drive = Arc::new(Drive { lanes: Semaphore::new(lanes), crowd: Crowd::default() });
        let light_alone = Load::start(&drive, 1, 1, 1).rate().await;
        let heavy = Load::start(&drive, 2, nodes, 64);
        let heavy_alone = heavy.rate().await;

        sleep(Duration::from_millis(fastrand::u64(..5000))).await;
        let light = Load::start(&drive, 1, 1, 1);
        let (light_rate, heavy_rate) = tokio::join!(light.rate(), heavy.rate());
        let case = format!(
            "{lanes} lanes, {nodes} nodes: {light_rate} of {light_alone}, {heavy_rate} of {heavy_alone}"
        );
        assert!(light_rate > light_alone / 3.0, "{case}");
        assert!(light_rate + heavy_rate > 0.85 * heavy_alone, "{case}");

        drop(light);
        sleep(3 * RELEASE_AFTER).await;
        assert!(heavy.rate().await > 0.97 * heavy_alone, "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_stuck_only_slows_those_behind_it() {
    let window = Window::new();
    let _stuck = window.admit().await;
    window.note_standing(Standing::InTheWay);
    let began = Instant::now();
    for _ in 0..100 {
        window.admit().await.finish(0);
    }
    assert_eq!(began.elapsed(), PATIENCE);
}

#[tokio::test(start_paused = true)]
async fn an_open_window_waits_for_no_request_that_was_frozen_in_its_line() {
    let window = Window::new();
    let _in_flight = window.admit().await;
    window.note_standing(Standing::InTheWay);
    let mut frozen = pin!(window.admit());
    assert!(frozen.as_mut().now_or_never().is_none());
    window.open();
    assert!(window.admit().now_or_never().is_some());
}
