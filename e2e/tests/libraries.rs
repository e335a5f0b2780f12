//! The real training libraries, unmodified.
#![cfg(test)]

use millrace_e2e::{
    pool::{Pool, Process},
    shell::eventually,
};

#[test]
#[ignore = "needs root, FUSE and PyTorch: make test-libraries"]
fn what_one_client_saves_another_loads() {
    let pool = Pool::new(&[]);
    let _second = pool.mount(&["b"]);
    let python = "HF_HUB_DISABLE_TELEMETRY=1 $MILLRACE_CACHE/conda/libraries/bin/python $REPOSITORY/e2e/programs/libraries.py";
    println!("{}", pool.sh(&format!("{python} $PWD/a $PWD/b $PWD/rendezvous")));
}

#[test]
#[ignore = "needs root, FUSE and PyTorch: make test-libraries"]
fn a_sharded_asynchronous_save_resumes_elsewhere_after_its_node_is_killed() {
    let pool = Pool::new(&[]);
    let first = pool.mount(&["b", "--local-tier", "b-disk"]);
    let _second = pool.mount(&["c", "--local-tier", "c-disk"]);
    // Each in namespaces of its own: it has only loopback, and all of it dies at once.
    let train = |folder: &str, steps: u32| {
        let torchrun = "$MILLRACE_CACHE/conda/libraries/bin/python -m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node 2";
        format!(
            "exec unshare --net --pid --kill-child sh -c 'ip link set lo up; GLOO_SOCKET_IFNAME=lo PYTHONPATH=$MILLRACE_CACHE/package {torchrun} $REPOSITORY/examples/checkpoints.py {folder} {steps}'"
        )
    };
    let training = Process(pool.command(&(train("b/run", 100_000) + " > first.log")).spawn().unwrap());
    eventually("a later save is under way", || {
        pool.try_sh("test -e a/run/10/.metadata && $MILLRACE wait --timeout 0 a/run/10 && test -s $(ls -dt a/run/*/ | head -1)__0_0.distcp").is_ok()
    });
    drop((first, training));
    let last: u32 = pool.sh("rm -r b-disk; ls a/run | sort -n | tail -1").parse().unwrap();
    let resumed = pool.sh(&train("c/run", last + 10));
    let unbroken = pool.sh(&train("a/unbroken", last + 10));
    println!("killed after {}\n{resumed}", pool.sh("tail -1 first.log"));
    assert!(
        (10..=last as usize).contains(&resumed.lines().count()) && unbroken.ends_with(&resumed),
        "{unbroken}"
    );
}

#[test]
#[ignore = "needs root, FUSE and PyTorch: make test-libraries"]
fn a_model_stages_from_the_hub_and_loads_offline() {
    let pool = Pool::new(&[]);
    let tree = pool.sh("$MILLRACE dataset stage --state state -f $REPOSITORY/examples/model.yaml");
    // With no network at all.
    let python =
        "HF_HUB_OFFLINE=1 HF_HOME=$PWD/unused unshare --net $MILLRACE_CACHE/conda/libraries/bin/python";
    println!("{}", pool.sh(&format!("{python} $REPOSITORY/e2e/programs/model.py {tree}")));
}

#[test]
#[ignore = "needs root, FUSE and PyTorch: make test-libraries"]
fn webdataset_reads_staged_shards() {
    let pool = Pool::new(&[]);
    pool.sh(
        "mkdir shards && for n in 0 1 2; do echo sample $n > $n.txt && tar -cf shards/$n.tar $n.txt; done",
    );
    let manifest = "{apiVersion: storage.millrace.dev/v1alpha1, kind: Dataset, metadata: {name: d}, spec: {source: {directory: {path: shards}}}}";
    let tree = pool.sh(&format!("echo '{manifest}' | $MILLRACE dataset stage --state state -f -"));
    let script = format!(
        "import webdataset as wds\nfor sample in wds.WebDataset('{tree}/{{0..2}}.tar', shardshuffle=False).decode(): print(sample['txt'], end='')"
    );
    assert_eq!(
        pool.sh(&format!("$MILLRACE_CACHE/conda/libraries/bin/python -c \"{script}\"")),
        "sample 0\nsample 1\nsample 2"
    );
}
