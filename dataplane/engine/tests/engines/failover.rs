//! A real PostgreSQL primary dies, and its standby is promoted.

use std::{
    net::{SocketAddr, TcpListener},
    sync::Arc,
};

use millrace_engine::{
    Engine,
    postgres::{Postgres, Settings},
};
use millrace_metadata::catalog::Catalog;
use tempfile::TempDir;

use crate::bed::{Bed, Server, eventually, sh, writing};

/// A primary and its standby. Clients are given both servers' addresses.
struct Pair {
    primary: Option<Server>,
    _standby: Server,
    dir: TempDir,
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

    fn settings(&self, schema: &str, accepts_asynchronous_failover: bool) -> Settings {
        Settings { folder: self.dir.path().into(), schema: schema.into(), accepts_asynchronous_failover }
    }

    async fn pool(&self, schema: &str, accepts_asynchronous_failover: bool) -> Catalog {
        let settings = self.settings(schema, accepts_asynchronous_failover);
        let catalog = Catalog::new(Arc::new(Postgres::new(settings).unwrap()));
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

#[tokio::test]
#[ignore = "needs initdb on PATH: make test-unit"]
async fn a_frozen_first_host_is_passed_over() {
    let pair = Pair::new().await;
    pair.sh("sed -i 's/@\\([^,]*\\),\\([^/]*\\)/@\\2,\\1/' uri");
    let catalog = pair.pool("pool", true).await;
    pair.until("standby/uri", "SELECT count(*) > 0 FROM pool.entries");

    let primary = pair.primary.as_ref().unwrap().pid().as_raw_nonzero();
    pair.sh(&format!("kill -STOP {primary}; kill -STOP $(</proc/{primary}/task/{primary}/children)"));
    pair.sh("psql $(<standby/uri) -c 'SELECT pg_promote()'");
    let newcomer = Postgres::new(pair.settings("pool", true)).unwrap();
    let first_read = newcomer.get(b"x").await;
    let outcomes = [catalog.engine.get(b"x").await, catalog.engine.get(b"x").await];
    pair.sh(&format!("kill -CONT $(</proc/{primary}/task/{primary}/children) {primary}"));
    assert_eq!(first_read, Ok(None));
    assert!(outcomes.contains(&Ok(None)), "{outcomes:?}");
}

#[tokio::test]
#[ignore = "needs initdb and pgbouncer on PATH: make test-unit"]
async fn a_failover_that_a_pooler_hides_still_halts_the_pool() {
    let mut pair = Pair::new().await;
    pair.sh("cp primary uri");
    let pooler = Server::pgbouncer(pair.dir.path()).await;
    let settings = Settings { folder: pair.dir.path().join("pooler"), ..pair.settings("pool", false) };
    let catalog = Catalog::new(Arc::new(Postgres::new(settings).unwrap()));
    eventually("the primary", async || catalog.open_pool().await.is_ok()).await;
    pair.until("standby/uri", "SELECT count(*) > 0 FROM pool.entries");

    pair.sh("psql $(<standby/uri) -c 'SELECT pg_promote()'");
    pair.sh(&format!(
        "port=$(sed 's/.*:\\([0-9]*\\).postgres/\\1/' standby/uri); sed -i \"/^postgres/s/port=[0-9]*/port=$port/\" \
         pooler/pgbouncer.ini; kill -HUP {}",
        pooler.pid().as_raw_nonzero()
    ));
    pair.until("pooler/uri", "SELECT substr(pg_walfile_name(pg_current_wal_lsn()), 1, 8) <> '00000001'");
    pair.primary = None;
    eventually("the halt", async || match catalog.find_map().await {
        Ok(map) => map.is_none() || panic!("the new primary was read before it was examined"),
        Err(_) => false,
    })
    .await;
}

#[tokio::test]
#[ignore = "needs initdb on PATH: make test-unit"]
async fn a_watch_leaves_a_deposed_primary_that_still_answers() {
    let pair = Pair::new().await;
    let engine = pair.pool("watched", true).await.engine;
    let mut watch = engine.watch();
    watch.catch_up().await.unwrap();

    pair.until("standby/uri", "SELECT to_regclass('watched.entries') IS NOT NULL");
    pair.sh("psql $(<standby/uri) -c 'SELECT pg_promote()'; cp standby/uri uri");
    eventually("a connection to the new primary", async || engine.maintain().await.is_ok()).await;
    assert!(watch.catch_up().await.is_err());
    engine.watch().catch_up().await.unwrap();
}
