//! Running commands, and waiting.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().into()
}

/// Standard output, or both streams if the command failed.
pub fn outcome(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [out, err] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
    if output.status.success() { Ok(out) } else { Err(format!("{out}\n{err}")) }
}

pub fn bash(script: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-euo", "pipefail", "-c", script]);
    command
}

#[track_caller]
pub fn must(outcome: Result<String, String>) -> String {
    match outcome {
        Ok(output) => output,
        Err(output) => panic!("the command failed:\n{output}"),
    }
}

#[track_caller]
pub fn fails_with(outcome: Result<String, String>, expected: &str) {
    assert!(
        outcome.as_ref().is_err_and(|output| output.contains(expected)),
        "expected a failure with {expected:?}, and got {outcome:?}"
    );
}

/// The limit is there to end a hang, and is far above what a busy machine takes.
#[track_caller]
pub fn eventually(what: &str, mut check: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(240);
    loop {
        let began = Instant::now();
        if check() {
            return;
        }
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        // A check that starts programs must not take a core from what it waits for.
        std::thread::sleep((began.elapsed() * 3).clamp(Duration::from_millis(50), Duration::from_secs(1)));
    }
}

pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    // A block whose length is prime, so that no cell or page of the result equals another.
    let mut block = vec![0; len.min(1_000_003)];
    fastrand::Rng::with_seed(seed).fill(&mut block);
    let mut bytes = block.repeat(len.div_ceil(block.len().max(1)));
    bytes.truncate(len);
    bytes
}

/// Says how long something took, which `NEXTEST_SUCCESS_OUTPUT=immediate` shows. No test passes or fails by it.
pub fn timed<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let outcome = work();
    println!("measured: {what}: {:.2?}", began.elapsed());
    outcome
}

/// The error number, if the call failed.
pub fn errno<T>(outcome: std::io::Result<T>) -> Option<i32> {
    outcome.err().map(|error| error.raw_os_error().unwrap())
}

/// The text of a file of the repository.
pub fn read_file(path: &str) -> String {
    fs::read_to_string(repository().join(path)).unwrap()
}
