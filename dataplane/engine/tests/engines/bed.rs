//! Starting an engine for one test.
//!
//! Tests run in processes of their own and share nothing, so each has its own folder, server and loopback address.

use std::{
    net::{SocketAddr, TcpListener},
    path::Path,
    process::{Child, Command, Stdio},
    sync::Arc,
    time::{Duration, Instant},
};

use millrace_engine::{
    Batch, Engine,
    embedded::Embedded,
    etcd::{self, Etcd},
    postgres::{Postgres, Settings},
};
use millrace_protocol::error::{Error, Result};
use millrace_transport::keys::Keys;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// A PostgreSQL that answers before it has flushed, unless a session asks for better.
const LAZY: &[&str] = &["-c", "synchronous_commit=off", "-c", "wal_writer_delay=10s"];

/// The largest batches are slow on a machine that is running other tests.
pub const ETCD_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn connect_etcd(urls: &[String], keys: &Keys) -> Result<Etcd> {
    Etcd::connect_with_timeout(urls, keys, ETCD_TIMEOUT).await
}

/// A server's process, and the signal that crashes it when this is dropped.
pub struct Server(Child, Signal);

impl Server {
    pub fn postgres(dir: &Path, address: &str, options: &[&str]) -> Self {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../e2e/testbed/postgres.sh"));
        Self(
            command.args(address.split(':')).arg(dir).args(options).stderr(Stdio::null()).spawn().unwrap(),
            Signal::QUIT,
        )
    }

    /// PgBouncer in transaction mode, before the server whose folder is `dir`. Its own folder is `dir/pooler`.
    pub async fn pgbouncer(dir: &Path) -> Self {
        let mut command =
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../e2e/testbed/pgbouncer.sh"));
        let server = Self(command.arg(dir).stderr(Stdio::null()).spawn().unwrap(), Signal::KILL);
        eventually("pgbouncer, which make test installs", async || dir.join("pooler/uri").exists()).await;
        server
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }
}

/// Two ports on a loopback address of their own, so that no other test takes them before the server does.
fn free_addresses() -> [SocketAddr; 2] {
    let ip = format!("127.{}.{}.1", fastrand::u8(1..), fastrand::u8(..));
    [(); 2].map(|()| TcpListener::bind((&*ip, 0)).unwrap()).map(|port| port.local_addr().unwrap())
}

pub fn postgres_in(folder: &Path, schema: &str) -> Postgres {
    Postgres::new(Settings {
        folder: folder.into(),
        schema: schema.into(),
        accepts_asynchronous_failover: false,
    })
    .unwrap()
}

impl Drop for Server {
    fn drop(&mut self) {
        kill_process(Pid::from_child(&self.0), self.1).unwrap();
        self.0.wait().unwrap();
    }
}

/// An engine, its server and that server's address if it has one, and its folder.
pub struct Bed {
    pub engine: Arc<dyn Engine>,
    pub server: Option<(Server, String)>,
    pooler: Option<Server>,
    pub dir: TempDir,
}

pub async fn eventually(what: &str, check: impl AsyncFn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !check().await {
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

impl Bed {
    pub async fn embedded(dir: TempDir) -> Self {
        Self {
            engine: Arc::new(Embedded::open(&dir.path().join("db")).unwrap()),
            server: None,
            pooler: None,
            dir,
        }
    }

    pub async fn etcd(dir: TempDir) -> Self {
        Self::etcd_with(dir, &[]).await
    }

    pub async fn etcd_with(dir: TempDir, flags: &[&str]) -> Self {
        etcd::check_program().expect("make test installs etcd, unless one is on PATH");
        let keys = Keys::generate(&[]).unwrap();
        keys.save(dir.path()).unwrap();
        let [client, peer] = free_addresses();
        let url = format!("https://{client}");
        let child = Command::new("etcd")
            .current_dir(dir.path())
            .args(etcd::server_flags())
            .args(flags)
            .args([
                "--data-dir=data",
                "--cert-file=tls.crt",
                "--key-file=tls.key",
                "--trusted-ca-file=ca.crt",
            ])
            .args(["--client-cert-auth", "--enable-grpc-gateway=false", "--listen-client-urls", &url])
            .args(["--advertise-client-urls", &url, &format!("--listen-peer-urls=http://{peer}")])
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let server = Server(child, Signal::KILL);
        let engine = connect_etcd(std::slice::from_ref(&url), &keys).await.unwrap();
        eventually("etcd", async || engine.get(b"x").await.is_ok()).await;
        Self { engine: Arc::new(engine), server: Some((server, url)), pooler: None, dir }
    }

    pub async fn postgres(dir: TempDir) -> Self {
        let address = free_addresses()[0].to_string();
        let server = Server::postgres(dir.path(), &address, LAZY);
        eventually("initdb, which make test installs", async || dir.path().join("uri").exists()).await;
        let engine = postgres_in(dir.path(), "millrace_a-b");
        eventually("PostgreSQL", async || engine.get(b"x").await.is_ok()).await;
        Self { engine: Arc::new(engine), server: Some((server, address)), pooler: None, dir }
    }

    /// The same PostgreSQL, reached through PgBouncer.
    pub async fn pooled(mut self) -> Self {
        self.pooler = Some(Server::pgbouncer(self.dir.path()).await);
        self.engine = Arc::new(postgres_in(&self.dir.path().join("pooler"), "pooled"));
        eventually("PgBouncer", async || self.engine.get(b"x").await.is_ok()).await;
        self
    }

    pub async fn reopen(mut self) -> Self {
        // The same engine must find its server again.
        if let Some((server, address)) = self.server.take_if(|_| self.dir.path().join("uri").exists()) {
            drop(server);
            assert!(matches!(self.engine.get(b"x").await, Err(Error::Unavailable(_))));
            self.server = Some((Server::postgres(self.dir.path(), &address, LAZY), address));
            eventually("PostgreSQL to be back", async || self.engine.get(b"x").await.is_ok()).await;
            return self;
        }
        let Self { engine, server, dir, .. } = self;
        let was_etcd = server.is_some();
        drop((engine, server));
        if was_etcd { Self::etcd(dir).await } else { Self::embedded(dir).await }
    }
}

/// Runs a script in a folder, with PostgreSQL's programs on its path.
pub fn sh(dir: &Path, script: &str) {
    let script = format!("PATH=$(dirname $(realpath $(command -v initdb))):$PATH; {script}");
    let status = Command::new("bash").args(["-ec", &script]).current_dir(dir).stdout(Stdio::null()).status();
    assert!(status.unwrap().success(), "{script}");
}

pub fn writing(entries: &[(&[u8], Option<&[u8]>)]) -> Batch {
    let writes = entries.iter().map(|(key, value)| (key.to_vec(), value.map(<[u8]>::to_vec))).collect();
    Batch { writes, ..Batch::default() }
}
