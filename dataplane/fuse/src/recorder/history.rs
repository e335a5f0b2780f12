//! The counts of the last hour: a slice for each second of the last minute, and for each minute before that.
//!
//! A window is the sum of whole slices, so it is longer than was asked for by less than one slice. Time in which nothing
//! happened has no slice, and costs no memory.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    time::Instant,
};

use millrace_telemetry::activity::{FolderCalls, MAX_WINDOW_SECONDS, Tally};

use super::busiest::{self, Busiest};

const MINUTE: u64 = 60;

pub struct History {
    began: Instant,
    /// The oldest first, as in `minutes`. What is in one of the two is not in the other.
    seconds: VecDeque<Slice>,
    minutes: VecDeque<Slice>,
}

#[derive(Default)]
pub struct Slice {
    /// In seconds since the history began.
    start: u64,
    pub tally: Tally,
    pub folders: Busiest,
}

pub struct Window {
    pub seconds: f64,
    pub tally: Tally,
    /// The busiest first.
    pub folders: Vec<FolderCalls>,
}

/// The last of the slices, which is a new one unless it begins at `start` or later.
fn last_slice(slices: &mut VecDeque<Slice>, start: u64) -> &mut Slice {
    if slices.back().is_none_or(|last| last.start < start) {
        slices.push_back(Slice { start, ..Slice::default() });
    }
    slices.back_mut().expect("there is one by now")
}

impl History {
    pub fn new(now: Instant) -> Self {
        Self { began: now, seconds: VecDeque::new(), minutes: VecDeque::new() }
    }

    /// The slice in which to count what happens now.
    pub fn at(&mut self, now: Instant) -> &mut Slice {
        let second = now.saturating_duration_since(self.began).as_secs();
        while let Some(old) = self.seconds.pop_front_if(|slice| slice.start + MINUTE < second) {
            let minute = last_slice(&mut self.minutes, old.start - old.start % MINUTE);
            minute.tally.add(&old.tally);
            for calls in old.folders.iter() {
                minute.folders.add(calls);
            }
        }
        while self.minutes.front().is_some_and(|slice| slice.start + MINUTE + MAX_WINDOW_SECONDS <= second) {
            self.minutes.pop_front();
        }
        last_slice(&mut self.seconds, second)
    }

    /// The sum of the last `wanted_seconds`, or of the whole history if that is shorter.
    pub fn window(&self, now: Instant, wanted_seconds: u64) -> Window {
        let age = now.saturating_duration_since(self.began);
        let mut start = age.as_secs().saturating_sub(wanted_seconds);
        if wanted_seconds > MINUTE {
            start -= start % MINUTE;
        }

        let mut tally = Tally::default();
        let mut folders = BTreeMap::<u64, FolderCalls>::new();
        for slice in self.minutes.iter().chain(&self.seconds).filter(|slice| slice.start >= start) {
            tally.add(&slice.tally);
            for calls in slice.folders.iter() {
                folders.entry(calls.inode).and_modify(|sum| sum.add(&calls)).or_insert(calls);
            }
        }

        let mut folders: Vec<FolderCalls> = folders.into_values().collect();
        folders.sort_by_key(|calls| Reverse(calls.count));
        folders.truncate(busiest::CAPACITY);
        Window { seconds: age.as_secs_f64() - start as f64, tally, folders }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_window_has_exactly_what_happened_in_it_and_the_history_stays_bounded() {
        for seed in 0..5 {
            let mut random = fastrand::Rng::with_seed(seed);
            let began = Instant::now();
            let mut history = History::new(began);
            let mut events = Vec::new();
            let mut age = Duration::ZERO;
            for _ in 0..3000 {
                let longest_pause_ms = if random.u8(..) == 0 { 900_000 } else { 3000 };
                age += Duration::from_millis(random.u64(..longest_pause_ms));
                if random.bool() {
                    let slice = history.at(began + age);
                    slice.tally.read.record(1);
                    slice.folders.add(FolderCalls { inode: 7, count: 1, ..FolderCalls::default() });
                    events.push(age.as_secs());
                }

                let wanted = random.choice([1, 59, 60, 61, 600, MAX_WINDOW_SECONDS]).unwrap();
                let window = history.window(began + age, wanted);
                let start = (age.as_secs_f64() - window.seconds).round() as u64;
                let expected = (events.len() - events.partition_point(|second| *second < start)) as u64;
                assert_eq!(window.tally.read.requests, expected, "seed {seed}");
                assert_eq!(window.folders.first().map_or(0, |calls| calls.count), expected, "seed {seed}");

                let slice_seconds = if wanted > MINUTE { MINUTE } else { 1 };
                let lengths = wanted.min(age.as_secs())..wanted + slice_seconds;
                assert!(lengths.contains(&(age.as_secs() - start)), "seed {seed}");
                assert!(history.seconds.len() <= 61 && history.minutes.len() <= 61, "seed {seed}");
            }
        }
    }
}
