//! A real PostgreSQL primary dies, and its standby is promoted.

use std::{
    net::{SocketAddr, TcpListener},
    path::Path,
    process::{Command, Stdio},
    sync::Arc,
};

use millrace_engine::postgres::{Postgres, Settings};
use millrace_metadata::catalog::Catalog;
use tempfile::TempDir;

use crate::bed::{Bed, Server, eventually, writing};

/// A primary and its standby. Clients are given both servers' addresses.
struct Pair {
    primary: Option<Server>,
    _standby: Server,
    dir: TempDir,
}

fn sh(dir: &Path, script: &str) {
    let script = format!("PATH=$(dirname $(realpath $(command -v initdb))):$PATH; {script}");
    let status = Command::new("bash").args(["-ec", &script]).current_dir(dir).stdout(Stdio::null()).status();
    assert!(status.unwrap().success(), "{script}");
}

impl Pair {
    async fn new() -> Self {
        let Bed { server, dir, .. } = Bed::postgres(tempfile::tempdir().unwrap()).await;
        let (primary, address) = server.unwrap();
        let ip = address.parse::<SocketAddr>().unwrap().ip();
        let address = TcpListener::bind((ip, 0)).unwrap().local_addr().unwrap().to_string();
        sh(
            dir.path(),
            "mkdir standby; cp uri *.crt server.key standby; pg_basebackup -d $(<uri) -D standby/data -R -N \
             -c fast",
        );
        let _standby = Server::postgres(&dir.path().join("standby"), &address, &[]);
        sh(
            dir.path(),
            &format!(
                "sed 's/@[^/]*/@{address}/' uri >standby/uri; cp uri primary; sed -i 's/@/@{address},/' uri"
            ),
        );
        Self { primary: Some(primary), _standby, dir }
    }

    fn sh(&self, script: &str) {
        sh(self.dir.path(), script);
    }

    fn until(&self, server: &str, query: &str) {
        self.sh(&format!(
            "until [[ $(psql $(<{server}) -Atc \"{query}\") == t ]]; do ((SECONDS < 60)); sleep 0.1; done"
        ));
    }

    async fn pool(&self, schema: &str, accepts_asynchronous_failover: bool) -> Catalog {
        let settings =
            Settings { folder: self.dir.path().into(), schema: schema.into(), accepts_asynchronous_failover };
        let catalog = Catalog { engine: Arc::new(Postgres::new(settings).unwrap()) };
        eventually("the primary", async || catalog.open_pool().await.is_ok()).await;
        catalog
    }

    async fn fail_over(&mut self, catalog: &Catalog) {
        self.primary = None;
        assert!(catalog.engine.get(b"x").await.is_err(), "a standby must not be read");
        self.sh("psql $(<standby/uri) -c 'SELECT pg_promote()'");
        eventually("the new primary", async || catalog.engine.get(b"x").await.is_ok()).await;
    }
}

#[tokio::test]
#[ignore = "needs initdb on PATH: make test-unit"]
async fn a_failover_to_a_synchronous_standby_is_followed() {
    let mut pair = Pair::new().await;
    pair.sh("psql $(<primary) -c \"ALTER SYSTEM SET synchronous_standby_names = '*'\" -c 'SELECT \
             pg_reload_conf()'");
    pair.until("primary", "SELECT bool_or(sync_state = 'sync') FROM pg_stat_replication");
    let catalog = pair.pool("pool", false).await;
    let position = catalog.engine.position().await.unwrap();
    catalog.engine.commit(writing(&[(b"before", Some(b"x"))])).await.unwrap();
    pair.fail_over(&catalog).await;
    assert!(catalog.find_map().await.unwrap().is_some());
    assert_eq!(
        catalog.engine.changes(&position).await.unwrap().unwrap().writes,
        writing(&[(b"before", Some(b"x"))]).writes
    );
}

#[tokio::test]
#[ignore = "needs initdb on PATH: make test-unit"]
async fn a_failover_to_a_standby_that_lags_halts_the_pool_unless_that_is_accepted() {
    let mut pair = Pair::new().await;
    let careful = pair.pool("careful", false).await;
    let accepting = pair.pool("accepting", true).await;
    let pool = careful.map().await.unwrap().pool;
    pair.until("standby/uri", "SELECT count(*) > 0 FROM accepting.entries");
    pair.sh(
        "psql $(<standby/uri) -c \"ALTER SYSTEM SET primary_conninfo = ''\" -c 'SELECT pg_reload_conf()'",
    );
    pair.until("primary", "SELECT count(*) = 0 FROM pg_stat_replication");
    careful.engine.commit(writing(&[(b"lost", Some(b"x"))])).await.unwrap();

    pair.fail_over(&careful).await;
    assert_eq!(careful.engine.get(b"lost").await, Ok(None));
    assert_eq!(careful.open_pool().await, Ok(None));
    let halt = careful.halted().await.unwrap().unwrap();
    assert!(halt.pool == pool.uuid && halt.cause.contains("asynchronous standby"), "{halt:?}");
    careful.begin_restore(pool.uuid).await.unwrap();
    eventually("the accepting pool", async || accepting.map().await.is_ok()).await;
}

#[tokio::test]
#[ignore = "needs initdb on PATH: make test-unit"]
async fn a_server_that_withholds_its_timeline_is_used() {
    let pair = Pair::new().await;
    pair.sh("psql $(<primary) -c 'ALTER FUNCTION pg_walfile_name RENAME TO withheld'");
    assert!(pair.pool("pool", false).await.find_map().await.unwrap().is_some());
}
