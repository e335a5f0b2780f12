//! A volume of relaxed durability, on real mounts.

use std::{fs, time::Instant};

use millrace_e2e::{
    node::{Node, Pod},
    pool::Pool,
    shell::{eventually, fails_with},
};

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn an_unpacked_tree_takes_few_commits_is_seen_by_another_mount_and_outlasts_its_mount() {
    let pool = Pool::new(&[]);
    let create =
        |class: &str| pool.try_sh(&format!("$MILLRACE volume create --state state env --durability {class}"));
    fails_with(create("ext4"), "must be strict or relaxed");
    create("relaxed").unwrap();
    assert!(pool.sh("$MILLRACE volumes --state state | grep ^env").contains("relaxed"));

    pool.sh("mkdir -p tree/{1..10}; for file in tree/{1..10}/{1..30}; do echo $file > $file; done
        ln -s 1/1 tree/link; ln tree/1/1 tree/hard; tar cf tree.tar tree; head -c 3M /dev/urandom > large");
    let writer = pool.mount(&["w", "--volume", "env"]);
    let reader = pool.mount(&["r", "--volume", "env"]);
    let began = Instant::now();
    pool.sh("tar xf tree.tar -C w; sync w");
    let by_the_timer = 10 * (began.elapsed().as_secs() + 1);
    let logged = writer.metric(&["client_logged_changes"]);
    let batches = writer.metric(&["client_log_batches"]);
    assert!(
        logged >= 600 && batches <= (logged / 5).max(by_the_timer),
        "{logged} changes in {batches} batches"
    );

    // Each look finds what has just returned, and the writer's kernel then finds what the other mount has changed.
    pool.sh("cp large w/large; mv w/tree/2 w/moved; rm -r w/tree/3; echo new > w/new
        test \"$(cat r/new)\" = new; cmp large r/large; diff -r tree/2 r/moved; test ! -e r/tree/3
        diff -r tree/1 r/tree/1
        test \"$(stat -c '%a %Y %h' r/tree/hard)\" = \"$(stat -c '%a %Y %h' tree/hard)\"
        rm r/new; test ! -e w/new");
    reader.process.terminate();

    pool.sh("echo synced > w/temporary; mv w/temporary w/synced; sync w; echo unmounted > w/unmounted");
    writer.process.terminate();
    let again = pool.mount(&["again", "--volume", "env"]);
    assert_eq!(pool.sh("cat again/synced again/unmounted | xargs").trim(), "synced unmounted");
    again.process.terminate();
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn closed_files_outlive_a_crash_or_an_upgrade_of_the_client_daemon() {
    for is_crash in [true, false] {
        let pool = Pool::new(&[]);
        pool.sh("$MILLRACE volume create --state state env --durability relaxed");
        let mut node = Node::new(&pool);
        node.publish_volume("env", Pod::named("p"));
        let publish = |name: &str| {
            fs::write(pool.path("p/temporary"), name).unwrap();
            fs::rename(pool.path("p/temporary"), pool.path("p").join(name)).unwrap();
        };
        eventually("changes are logged", || {
            publish("first");
            node.client.as_ref().unwrap().metric(&["client_logged_changes"]) > 0
        });

        // The daemon ends well within the tenth of a second for which it keeps the last of these.
        let names = Vec::from_iter((0..200).map(|number| number.to_string()));
        for name in &names {
            publish(name);
        }
        let client = node.client.take().unwrap();
        if is_crash {
            drop(client);
        } else {
            client.process.terminate();
        }
        node.start_client();

        publish("last");
        let _reader = pool.mount(&["r", "--volume", "env"]);
        for name in names.iter().map(String::as_str).chain(["first", "last"]) {
            assert_eq!(fs::read_to_string(pool.path("r").join(name)).unwrap(), name, "crash: {is_crash}");
        }
        assert!(!pool.path("r/temporary").exists());
    }
}
