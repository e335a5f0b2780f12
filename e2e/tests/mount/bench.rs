//! `millrace bench` does the work that it reports. No test depends on how fast that is.

use millrace_e2e::{
    pool::Pool,
    shell::{fails_with, must},
};
use serde_json::Value;

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn each_kind_of_workload_reads_from_the_drives_and_cleans_up() {
    let pool = Pool::new(&[]);
    let bench = |arguments: &str| pool.try_sh(&format!("$MILLRACE bench {arguments} --seconds 1 -o json"));
    let figures = |arguments: &str| serde_json::from_str::<Value>(&must(bench(arguments))).unwrap();
    let fetched = || pool.local().metric(&["target_bytes", "get"]);

    assert!(
        figures("checkpoint a --size 16Mi")["load"]["value"].as_f64() > Some(0.0) && fetched() >= 16 << 20
    );
    let io500 = figures("io500 a --size 8Mi");
    assert_eq!(
        io500.as_object().unwrap().values().filter(|figure| figure["value"].as_f64() > Some(0.0)).count(),
        11
    );
    let before = fetched();
    let training = figures("cosmoflow a --size 12Mi --threads 2 --accelerators 2");
    let value = |name: &str| training[name]["value"].as_f64().unwrap();
    assert_eq!(value("fed"), if value("utilisation") >= 70.0 { 2.0 } else { 0.0 });
    assert!(
        (fetched() - before) as f64 > value("read") * f64::from(1 << 20) / 2.0,
        "later epochs must not come from the page cache"
    );

    fails_with(bench("unet3d a --size 100Mi"), "raise --size to 1.0Gi");
    fails_with(bench("checkpoint a --size 9Pi"), "lower --size");
    fails_with(bench("io500 absent"), "cannot use the folder absent");
    assert_eq!(pool.sh("ls -A a"), "");
}
