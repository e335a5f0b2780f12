//! In the VM: emulated NVMe drives and Soft-RoCE. This shows correctness, and nothing about speed.
#![cfg(test)]

use std::fs;

use millrace_e2e::{
    pool::Pool,
    shell::{eventually, random_bytes},
};

fn counter(path: &str) -> u64 {
    fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

#[test]
#[ignore = "needs an RDMA device and NVMe drives: make test-rdma"]
fn a_pool_on_nvme_drives_serves_a_mount_over_rdma() {
    let address = std::env::var("VM_ADDR").unwrap();
    let bytes = random_bytes(1, (24 << 20) + 123);
    let packets = || counter("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts");
    let tcp_segments =
        |pool: &Pool| pool.sh("awk '/^Tcp: [0-9]/ { print $11 }' /proc/net/snmp").parse::<u64>().unwrap();
    let options = ["--transport", "RDMA", "--address", &address];
    let mut pool =
        Pool::new(&[&options[..], &["--drive-model", "QEMU NVMe*", "--protection", "2+2"]].concat());
    let status = pool.status();
    let drives = status["drives"].as_array().unwrap();
    assert!(
        drives.len() == 4
            && drives
                .iter()
                .all(|drive| drive["state"] == "Up"
                    && drive["path"].as_str().unwrap().starts_with("/dev/nvme")),
        "{status}"
    );

    let packets_before = packets();
    let segments_before = tcp_segments(&pool);
    fs::write(pool.path("a/f"), &bytes).unwrap();
    let second = pool.mount(&["b", "--transport", "Auto"]);
    assert!(fs::read(pool.path("b/f")).unwrap() == bytes);

    // Written with parity, which doubles it, and read once; a RoCE packet carries at most 4 KiB.
    let moved = packets() - packets_before;
    let segments = tcp_segments(&pool) - segments_before;
    println!("the device counted {moved} packets; TCP carried {segments} segments of metadata and probes");
    assert!(moved >= 3 * bytes.len() as u64 / 4096);
    // Emulation can be slow enough for reads to be hedged, which fetches more.
    assert!(second.metric(&["transport_payload_bytes", "RDMA", "received"]) >= bytes.len() as u64);
    assert_eq!(
        [pool.local(), &second].map(|mount| mount.metric(&["transport_payload_bytes", "TCP"])),
        [0, 0]
    );

    pool.assert_fetches(bytes.len(), 1.0 + f64::EPSILON, |mount| {
        assert!(fs::read(mount.join("f")).unwrap() == bytes)
    });

    let findings = pool.sh("$MILLRACE doctor --state state");
    assert!(
        findings.contains("rxe0 port 1 has the RoCE v2 GID") && findings.contains("over RDMA, MTU"),
        "{findings}"
    );
    assert_eq!(
        [pool.local().metric(&["rdma_port_up", "rxe0"]), pool.local().metric(&["nvme_temperature_celsius"])],
        [1, 4 * 50],
        "QEMU's drives say 323 K"
    );

    // Queue pairs die with the pool's process, and the second client makes new ones.
    fs::write(pool.path("a/g"), &bytes[..1 << 20]).unwrap();
    pool.kill();
    pool.start(&options);
    assert!(fs::read(pool.path("b/g")).unwrap() == bytes[..1 << 20]);
}

#[test]
#[ignore = "needs Soft-RoCE: make test-rdma"]
fn a_pool_that_started_before_its_rdma_device_comes_to_use_it() {
    let mut pool = Pool::unstarted();
    pool.sh("ip link add late0 up mtu 9000 type dummy && ip address add 198.18.11.1/24 dev late0");
    pool.start(&["--transport", "Auto", "--address", "198.18.11.1"]);
    let bytes = random_bytes(1, 300_000);
    let write_and_count = |transport| {
        fs::write(pool.path("a/f"), &bytes).unwrap();
        pool.local().metric(&["transport_payload_bytes", transport])
    };
    assert!(write_and_count("TCP") > 0);

    pool.sh("rdma link add late0 type rxe netdev late0");
    eventually("shards go over RDMA", || write_and_count("RDMA") > 0);
    assert!(fs::read(pool.path("a/f")).unwrap() == bytes);
}
