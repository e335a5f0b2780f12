//! The counts of a stretch of time. Those of two stretches add up to those of both.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Kind;

/// The last bucket but one ends at 2²⁴ µs, which is 17 s.
const LATENCY_BUCKETS: usize = 26;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Tally {
    /// One for each kind of which a request was answered.
    pub calls: Vec<Calls>,
    pub read: Flow,
    pub write: Flow,
    pub signs: Signs,
    /// The time in which any request was unanswered.
    pub waiting_seconds: f64,
    /// The time that requests waited for the volume's limits.
    pub throttled_seconds: f64,
}

/// The requests of one kind.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Calls {
    pub kind: Kind,
    pub count: u64,
    /// How many made no trip to the volume's owner.
    pub without_trip: u64,
    /// The sum of their times.
    pub seconds: f64,
    pub slowest_seconds: f64,
    /// Bucket `n` counts those that took less than 2ⁿ µs and are in no earlier bucket. The last has all the rest.
    latencies: [u64; LATENCY_BUCKETS],
}

/// A mount's reads, or its writes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Flow {
    pub bytes: u64,
    pub requests: u64,
    /// How many of the requests had at most each of [`Flow::BOUNDS`].
    pub up_to: [u64; Flow::BOUNDS.len()],
}

/// Counts that tell one way of using files from another.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Signs {
    /// Lookups that found nothing.
    pub missing_names: u64,
    /// Opens for reading only, of files that had not just been opened.
    pub files_read: u64,
    /// Regular files that were created.
    pub files_created: u64,
    /// Of the files read or created, those whose names or folders are those of code.
    pub code_files: u64,
    /// Opens of existing files with `O_APPEND`.
    pub appending_opens: u64,
    /// Reads that began neither at a file's start nor near the end of the last read.
    pub scattered_reads: u64,
    /// Reads that began at a file's start.
    pub first_reads: u64,
}

/// The metadata requests about one folder, or about the files that are directly in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct FolderCalls {
    pub inode: u64,
    pub count: u64,
    /// How many made no trip to the volume's owner.
    pub without_trip: u64,
    /// How many changed its names.
    pub changes: u64,
}

impl Tally {
    /// The requests of a kind, to count more in.
    pub fn calls_mut(&mut self, kind: Kind) -> &mut Calls {
        let position = self.calls.iter().position(|calls| calls.kind == kind).unwrap_or_else(|| {
            self.calls.push(Calls::new(kind));
            self.calls.len() - 1
        });
        &mut self.calls[position]
    }

    /// How many requests there were of the kinds that match.
    pub fn count(&self, matches: impl Fn(Kind) -> bool) -> u64 {
        self.calls.iter().filter(|calls| matches(calls.kind)).map(|calls| calls.count).sum()
    }

    /// How many requests of the kinds that match made no trip to the volume's owner.
    pub fn without_trip(&self, matches: impl Fn(Kind) -> bool) -> u64 {
        self.calls.iter().filter(|calls| matches(calls.kind)).map(|calls| calls.without_trip).sum()
    }

    /// The sum of the requests' times. It leaves out locks, since a wait for one is not the storage's doing.
    pub fn request_seconds(&self) -> f64 {
        let timed = self.calls.iter().filter(|calls| calls.kind != Kind::Lock);
        timed.fold(0.0, |sum, calls| sum + calls.seconds)
    }

    pub fn add(&mut self, other: &Self) {
        for calls in &other.calls {
            self.calls_mut(calls.kind).add(calls);
        }
        self.read.add(&other.read);
        self.write.add(&other.write);
        self.signs.add(&other.signs);
        self.waiting_seconds += other.waiting_seconds;
        self.throttled_seconds += other.throttled_seconds;
    }
}

impl Calls {
    fn new(kind: Kind) -> Self {
        let latencies = [0; LATENCY_BUCKETS];
        Self { kind, count: 0, without_trip: 0, seconds: 0.0, slowest_seconds: 0.0, latencies }
    }

    /// Counts one request.
    pub fn record(&mut self, took: Duration, round_trips: u32) {
        self.count += 1;
        self.without_trip += u64::from(round_trips == 0);
        self.seconds += took.as_secs_f64();
        self.slowest_seconds = self.slowest_seconds.max(took.as_secs_f64());
        let bucket = took.as_micros().checked_ilog2().map_or(0, |log| log as usize + 1);
        self.latencies[bucket.min(LATENCY_BUCKETS - 1)] += 1;
    }

    /// A time within which this part of the requests were answered. Up to 17 s, it is at most twice the least such time.
    pub fn quantile_seconds(&self, part: f64) -> f64 {
        let wanted = (self.count as f64 * part).ceil() as u64;
        let mut seen = 0;
        for (bucket, count) in self.latencies[..LATENCY_BUCKETS - 1].iter().enumerate() {
            seen += count;
            if seen >= wanted {
                return self.slowest_seconds.min(Duration::from_micros(1 << bucket).as_secs_f64());
            }
        }
        self.slowest_seconds
    }

    fn add(&mut self, other: &Self) {
        self.count += other.count;
        self.without_trip += other.without_trip;
        self.seconds += other.seconds;
        self.slowest_seconds = self.slowest_seconds.max(other.slowest_seconds);
        for (own, others) in self.latencies.iter_mut().zip(other.latencies) {
            *own += others;
        }
    }
}

impl Flow {
    pub const BOUNDS: [u64; 5] = [4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20];

    /// Counts one request.
    pub fn record(&mut self, bytes: u64) {
        self.bytes += bytes;
        self.requests += 1;
        for (count, bound) in self.up_to.iter_mut().zip(Self::BOUNDS) {
            *count += u64::from(bytes <= bound);
        }
    }

    pub fn mean_bytes(&self) -> u64 {
        self.bytes / self.requests.max(1)
    }

    fn add(&mut self, other: &Self) {
        self.bytes += other.bytes;
        self.requests += other.requests;
        for (own, others) in self.up_to.iter_mut().zip(other.up_to) {
            *own += others;
        }
    }
}

impl Signs {
    fn add(&mut self, other: &Self) {
        self.missing_names += other.missing_names;
        self.files_read += other.files_read;
        self.files_created += other.files_created;
        self.first_reads += other.first_reads;
        self.code_files += other.code_files;
        self.appending_opens += other.appending_opens;
        self.scattered_reads += other.scattered_reads;
    }
}

impl FolderCalls {
    /// Adds more of the same folder's.
    pub fn add(&mut self, other: &Self) {
        debug_assert_eq!(self.inode, other.inode);
        self.count += other.count;
        self.without_trip += other.without_trip;
        self.changes += other.changes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_is_bounded_by_its_bucket_and_by_the_slowest_request() {
        let mut tally = Tally::default();
        for _ in 0..99 {
            tally.calls_mut(Kind::Lookup).record(Duration::from_micros(100), 0);
        }
        assert_eq!(tally.calls[0].quantile_seconds(0.99), 100e-6);

        let mut later = Tally::default();
        later.calls_mut(Kind::Lookup).record(Duration::from_secs(100), 2);
        tally.add(&later);
        let calls = &tally.calls[0];
        assert_eq!([calls.count, calls.without_trip], [100, 99]);
        assert_eq!([calls.quantile_seconds(0.99), calls.quantile_seconds(1.0)], [128e-6, 100.0]);
    }
}
