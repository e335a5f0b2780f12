//! A client's part in sharing a busy pool: how many requests of one kind a team may have in flight.
//!
//! There is no limit until a server says that the team is [in the way](Standing) of a lighter one. The window then
//! shrinks while the team's own requests are waiting in some queue, and grows again once that has stopped. It thus takes
//! away the queue, in which the other team was waiting, and little of the team's own rate.
//!
//! Both teams must know how long requests take with no queue. A team that is ahead of a busy one therefore *probes*,
//! once in each period of the wall clock, so that all of its nodes do so together:
//!
//! ```text
//!            in flight   ████████▆▄▂▁▁▁▁▁▁▁▁                 ████████
//!                                   │ one at a time │ pause │
//!   whose baseline is found              its own     the other's
//! ```
//!
//! # Invariants
//!
//! - While requests wait, one is admitted at least every [`PATIENCE`]. So one that is stuck, or that waits for
//!   another, cannot stop the rest.

use std::{pin::pin, time::Duration};

use millrace_core::{
    clock::unix_seconds,
    crowd::{Faring, Standing},
};
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::latencies::{CLASSES, Latencies};

const PERIOD_S: u64 = 5;
/// A team is slowed if its requests take this many times their baseline.
const SLOWED: f64 = 2.0;
/// A team whose requests take less than this many times their baseline has no queue to give up.
const QUEUEING: f64 = 1.25;
/// One whose requests take this many times their baseline has its window halved.
const FAR_TOO_LONG: f64 = 4.0;
/// The least time between changes of the window, since servers take that long to see the effect.
const STEP: Duration = Duration::from_millis(50);
/// How long a team must have been clear for its window to go.
const RELEASE_AFTER: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_millis(250);
const LEAST_PAUSE: Duration = Duration::from_millis(30);
/// A probe that has ended no block by then is given up.
const LONGEST_PROBE: Duration = Duration::from_secs(2);
/// A team is busy if it has had requests in flight for a quarter of this.
const BUSY_SPAN: Duration = Duration::from_millis(100);

static YIELDS: Counter<0> = Counter::new(
    "client_yielded_requests",
    "Requests that waited so that a team which uses less of the pool would not",
    [],
);

fn period() -> u64 {
    unix_seconds() / PERIOD_S
}

#[derive(Clone, Copy)]
enum Probe {
    /// The requests from before are ending.
    Draining,
    OneAtATime {
        since: Instant,
    },
    Pausing {
        until: Instant,
    },
}

pub struct Window {
    state: Mutex<State>,
    line: tokio::sync::Mutex<()>,
    changed: Notify,
}

struct State {
    in_flight: usize,
    waiting: usize,
    /// Whether it has been opened for good.
    is_open: bool,
    limit: Option<f64>,
    latencies: Latencies,
    probe: Option<Probe>,
    probed_period: u64,
    /// When a server last said that the team was not clear.
    warned: Instant,

    /// Since the window last changed.
    stepped: Instant,
    answers: usize,
    most_in_flight: usize,
    is_in_the_way: bool,

    is_busy: bool,
    span_began: Instant,
    idle: Duration,
    idle_since: Instant,
}

/// A request's place in a window, which it gives up when this is dropped.
pub struct Turn<'a> {
    window: &'a Window,
    sent: Instant,
}

/// Counts a request as waiting, until this is dropped.
struct Waiting<'a>(&'a Window);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.state.lock().waiting -= 1;
    }
}

impl Window {
    pub fn new() -> Self {
        let now = Instant::now();
        let state = State {
            in_flight: 0,
            waiting: 0,
            is_open: false,
            limit: None,
            latencies: Latencies::default(),
            probe: None,
            probed_period: u64::MAX,
            warned: now,
            stepped: now,
            answers: 0,
            most_in_flight: 0,
            is_in_the_way: false,
            is_busy: false,
            span_began: now,
            idle: Duration::ZERO,
            idle_since: now,
        };
        Self { state: state.into(), line: Default::default(), changed: Notify::new() }
    }

    /// Waits until the team may send one more request.
    pub async fn admit(&self) -> Turn<'_> {
        {
            let now = Instant::now();
            let mut state = self.state.lock();
            if state.is_open || (state.waiting == 0 && state.has_room(now)) {
                return self.enter(&mut state, now);
            }
            state.waiting += 1;
        }
        let _waiting = Waiting(self);
        YIELDS.with([]).inc();
        Box::pin(self.await_room()).await
    }

    async fn await_room(&self) -> Turn<'_> {
        let _first = self.line.lock().await;
        let mut deadline = Instant::now() + PATIENCE;
        loop {
            let changed = pin!(self.changed.notified());
            let mut wake = deadline;
            {
                let now = Instant::now();
                let mut state = self.state.lock();
                if now >= deadline {
                    // A request is stuck, so no quiet time will come.
                    state.probe = None;
                }
                if state.has_room(now) || now >= deadline {
                    return self.enter(&mut state, now);
                }
                if let Some(Probe::Pausing { until }) = state.probe {
                    wake = wake.min(until);
                }
            }
            if timeout_at(wake, changed).await.is_ok() {
                deadline = Instant::now() + PATIENCE;
            }
        }
    }

    fn enter(&self, state: &mut State, now: Instant) -> Turn<'_> {
        if state.in_flight == 0 {
            state.idle += now.saturating_duration_since(state.idle_since);
        }
        let span = now.saturating_duration_since(state.span_began);
        if span >= BUSY_SPAN {
            state.is_busy = std::mem::take(&mut state.idle) < span * 3 / 4;
            state.span_began = now;
        }
        state.in_flight += 1;
        state.most_in_flight = state.most_in_flight.max(state.in_flight);
        Turn { window: self, sent: now }
    }

    /// Admits every request at once from now on, even if one that is ahead of it is never polled again.
    pub fn open(&self) {
        self.state.lock().is_open = true;
        self.changed.notify_waiters();
    }

    pub fn is_open(&self) -> bool {
        self.state.lock().is_open
    }

    pub fn faring(&self) -> Faring {
        let state = self.state.lock();
        match state.is_busy {
            false => Faring::Idle,
            true if state.latencies.slowdown() > SLOWED => Faring::Slowed,
            true => Faring::Busy,
        }
    }

    /// Notes what a server has said of the team.
    pub fn note_standing(&self, standing: Standing) {
        if standing == Standing::Clear {
            return;
        }
        let period = period();
        let mut state = self.state.lock();
        state.warned = Instant::now();
        state.is_in_the_way |= standing == Standing::InTheWay;
        if std::mem::replace(&mut state.probed_period, period) != period {
            state.probe.get_or_insert(Probe::Draining);
        }
    }
}

impl State {
    fn has_room(&mut self, now: Instant) -> bool {
        match self.probe {
            _ if self.is_open => return true,
            Some(Probe::Draining) if self.in_flight == 0 || now - self.warned > RELEASE_AFTER => {
                self.latencies.begin_blocks();
                self.probe = Some(Probe::OneAtATime { since: now });
                return true;
            }
            Some(Probe::Draining) => return false,
            Some(Probe::OneAtATime { since }) if now - since < LONGEST_PROBE => return self.in_flight == 0,
            Some(Probe::Pausing { until }) if now < until => return false,
            Some(_) => {
                self.probe = None;
                self.begin_step(now);
            }
            None => {}
        }
        self.limit.take_if(|_| now - self.warned > RELEASE_AFTER);
        self.limit.is_none_or(|limit| self.in_flight < limit as usize)
    }

    fn begin_step(&mut self, now: Instant) {
        self.stepped = now;
        self.answers = 0;
        self.most_in_flight = self.in_flight;
        self.is_in_the_way = false;
    }

    fn note_answer(&mut self, class: usize, sent: Instant, now: Instant) {
        let has_ended_block = self.latencies.note(class, sent, now, period);
        match self.probe {
            Some(Probe::OneAtATime { since }) if has_ended_block => {
                // The other team needs a whole block, which may begin only when its present one ends.
                let pause = (3 * (now - since)).clamp(LEAST_PAUSE, PATIENCE);
                self.probe = Some(Probe::Pausing { until: now + pause });
            }
            Some(_) => {}
            None => {
                // Only an answer to a request that was sent since the last change shows the effect of that.
                self.answers += usize::from(sent >= self.stepped);
                if self.answers > 0 && now - self.stepped >= STEP {
                    self.limit = self.next_limit();
                    self.begin_step(now);
                }
            }
        }
    }

    fn next_limit(&self) -> Option<f64> {
        let used = self.most_in_flight as f64;
        let slowdown = self.latencies.slowdown();
        if self.is_in_the_way && slowdown > QUEUEING {
            let factor = if slowdown > FAR_TOO_LONG { 0.5 } else { 0.8 };
            return Some((used.min(self.limit.unwrap_or(used)) * factor).max(1.0));
        }
        self.limit.map(|limit| if used + 1.0 > limit { limit + (limit / 16.0).max(0.2) } else { limit })
    }
}

impl Turn<'_> {
    /// Ends a request that has been answered. It is compared with the others of its `class`, which is a small number.
    pub fn finish(self, class: usize) {
        self.window.state.lock().note_answer(class.min(CLASSES - 1), self.sent, Instant::now());
    }

    /// Ends a request that has moved so many bytes. Each class has sizes four times those of the last.
    pub fn finish_moving(self, bytes: usize) {
        self.finish((bytes >> 11).max(1).ilog(4) as usize);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = self.window.state.lock();
        state.in_flight -= 1;
        if state.in_flight == 0 {
            state.idle_since = Instant::now();
        }
        if state.waiting > 0 {
            self.window.changed.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests;
