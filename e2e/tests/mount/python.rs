//! The Python package, from its wheel. Its own tests are in `python/tests`.

use millrace_e2e::pool::Pool;

const PYTHON: &str = "PYTHONPATH=$MILLRACE_CACHE/package $MILLRACE_CACHE/conda/python/bin/python -B";

#[test]
#[ignore = "needs root, FUSE and PyTorch: make test-mount"]
fn the_python_package_passes_its_tests() {
    let pool = Pool::new(&[]);
    let first = pool.mount(&["b"]);
    let mounts = format!("FIRST_MOUNT=$PWD/b SECOND_MOUNT=$PWD/a FIRST_METRICS={}", first.metrics_address());
    let offline = "HF_HUB_OFFLINE=1 HF_HOME=$PWD/hub";
    let pytest = "pytest -q -rs -p no:cacheprovider --basetemp scratch $REPOSITORY/python/tests";
    println!("{}", pool.sh(&format!("{mounts} {offline} {PYTHON} -m {pytest}")));
}

#[test]
#[ignore = "needs root, FUSE and PyTorch: make test-mount"]
fn the_python_examples_run_past_fuse() {
    let pool = Pool::new(&[]);
    let torchrun = format!("{PYTHON} -m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node 2");
    let train = |steps: u32| {
        let training =
            format!("GLOO_SOCKET_IFNAME=lo {torchrun} $REPOSITORY/examples/checkpoints.py a/run {steps}");
        pool.sh(&format!("unshare --net sh -c 'ip link set lo up; {training}'"))
    };
    assert!(train(5).contains("step 5:"));
    assert!(train(6).starts_with("step 6:"));

    let loaded = pool.sh(&format!("{PYTHON} $REPOSITORY/examples/samples.py a/samples.bin"));
    assert!(loaded.contains("read 2000 samples natively"), "{loaded}");
    assert_eq!(["\"read\"", "\"write\""].map(|kind| pool.local().metric(&["fuse_requests", kind])), [0, 0]);
}
