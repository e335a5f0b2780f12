//! Runs `e2e/programs/shared_memory.py`: SQLite in WAL mode, LMDB and `numpy.memmap`, from two ranks at once.

/// How many commits each rank tries in each database.
pub const COMMITS: u32 = 20;

/// `run` gets a rank and the script's last arguments. Returns the commits that SQLite and LMDB have kept, having
/// checked that those are all that they reported, and that the array has every row.
pub fn commits_kept(run: impl Fn(usize, &str) -> String + Sync) -> Vec<u32> {
    let counts =
        |output: String| -> Vec<u32> { output.split(' ').map(|count| count.parse().unwrap()).collect() };
    run(0, "prepare");
    let [first, second] = std::thread::scope(|scope| {
        let run = &run;
        let ranks = [0, 1].map(|rank| scope.spawn(move || run(rank, &format!("rank {rank}"))));
        ranks.map(|rank| counts(rank.join().unwrap()))
    });
    let kept = counts(run(1, "check"));
    assert_eq!(
        kept,
        [first[0] + second[0], first[1] + second[1]],
        "the ranks reported {first:?} and {second:?}"
    );
    kept
}
