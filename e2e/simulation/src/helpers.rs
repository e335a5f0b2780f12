//! Waiting, and contents for files.

use std::time::{Duration, Instant};

pub async fn eventually(what: &str, check: impl AsyncFn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(90);
    while !check().await {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// For a count that a stall of the machine can spoil. So few tries still fail for a fault that spoils most.
pub async fn in_a_few_tries(what: &str, check: impl AsyncFn() -> bool) {
    for _ in 0..5 {
        if check().await {
            return;
        }
    }
    panic!("in five tries, it was never so that {what}");
}

pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
