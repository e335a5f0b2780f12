//! The wall clock. This is the only place where simulated code reads it.
//!
//! The wall clock labels things: a file's times, a backup's age, the end of a stay in the trash. It can jump, so
//! timeouts and leases use `tokio::time::Instant`. Labels are compared and so decide what happens next, which is why
//! the simulation has a [`SimulatedClock`].

use std::{
    cell::Cell,
    marker::PhantomData,
    time::{Duration, UNIX_EPOCH},
};

use tokio::time::Instant;

/// What the simulated wall clock read at one instant of Tokio's clock.
#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    since_epoch: Duration,
}

thread_local! {
    static SIMULATED: Cell<Option<Reading>> = const { Cell::new(None) };
}

/// A wall clock that advances with Tokio's clock. The thread that started it reads it until it is dropped.
pub struct SimulatedClock {
    stays_on_its_thread: PhantomData<*const ()>,
}

impl SimulatedClock {
    pub fn starting_at(since_epoch: Duration) -> Self {
        let earlier = SIMULATED.replace(Some(Reading { at: Instant::now(), since_epoch }));
        assert!(earlier.is_none(), "a thread has one simulated clock at a time");
        Self { stays_on_its_thread: PhantomData }
    }
}

impl Drop for SimulatedClock {
    fn drop(&mut self) {
        SIMULATED.set(None);
    }
}

/// The time since the Unix epoch, or zero if the clock is set before it.
#[expect(clippy::disallowed_methods, reason = "the one reading of the wall clock")]
pub fn since_epoch() -> Duration {
    match SIMULATED.get() {
        Some(start) => start.since_epoch + start.at.elapsed(),
        None => UNIX_EPOCH.elapsed().unwrap_or_default(),
    }
}

/// Seconds since the Unix epoch.
pub fn unix_seconds() -> u64 {
    since_epoch().as_secs()
}

/// A time in seconds since the Unix epoch, as users see it: `2027-01-31T12:00:00Z`.
pub fn date(unix_s: u64) -> String {
    let time = i64::try_from(unix_s).ok().and_then(|seconds| jiff::Timestamp::from_second(seconds).ok());
    time.unwrap_or(jiff::Timestamp::MAX).to_string()
}
