//! The real training libraries, unmodified.

use crate::pool::Pool;

cases! { "needs root, FUSE and PyTorch: make test-libraries";

fn l6_what_one_client_saves_another_loads() {
    let pool = Pool::new(&[]);
    let _second = pool.mount(&["b"]);
    let python = "HF_HUB_DISABLE_TELEMETRY=1 $MILLRACE_CACHE/conda/libraries/bin/python $REPOSITORY/e2e/libraries.py";
    println!("{}", pool.sh(&format!("{python} $PWD/a $PWD/b $PWD/rendezvous")));
}

    fn a_model_stages_from_the_hub_and_loads_offline() {
        let pool = Pool::new(&[]);
        let tree = pool.sh("$MILLRACE dataset stage --state state -f $REPOSITORY/examples/model.yaml");
        // With no network at all.
        let python = "HF_HUB_OFFLINE=1 HF_HOME=$PWD/unused unshare --net $MILLRACE_CACHE/conda/libraries/bin/python";
        println!("{}", pool.sh(&format!("{python} $REPOSITORY/e2e/model.py {tree}")));
    }

    fn webdataset_reads_staged_shards() {
        let pool = Pool::new(&[]);
        pool.sh("mkdir shards && for n in 0 1 2; do echo sample $n > $n.txt && tar -cf shards/$n.tar $n.txt; done");
        let manifest = "{apiVersion: storage.millrace.dev/v1alpha1, kind: Dataset, metadata: {name: d}, spec: {source: {directory: {path: shards}}}}";
        let tree = pool.sh(&format!("echo '{manifest}' | $MILLRACE dataset stage --state state -f -"));
        let script = format!("import webdataset as wds\nfor sample in wds.WebDataset('{tree}/{{0..2}}.tar', shardshuffle=False).decode(): print(sample['txt'], end='')");
        assert_eq!(pool.sh(&format!("$MILLRACE_CACHE/conda/libraries/bin/python -c \"{script}\"")), "sample 0\nsample 1\nsample 2");
    }
}
