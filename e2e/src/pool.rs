//! `millrace local` in a scratch folder, mounted at `a`, with further clients on request.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::Duration,
};

use millrace_admin::{connection::MetadataClient, servers::Seed};
use millrace_target::log_folder::logged_shards;
use millrace_transport::keys::{Keys, install_crypto};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::shell::{bash, eventually, must, outcome, repository};

/// What the tests send when they read metrics. Only a cluster's daemons ask for it.
pub const METRICS_TOKEN: &str = "test";

pub fn millrace() -> String {
    std::env::var("MILLRACE").expect("MILLRACE must name the binary: run this through make")
}

/// On a loopback address of its own, so that nothing else takes the port meanwhile.
pub fn free_address() -> String {
    let ip = format!("127.{}.{}.1", fastrand::u8(1..), fastrand::u8(..));
    TcpListener::bind((ip, 0)).unwrap().local_addr().unwrap().to_string()
}

/// Killed when dropped.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub fn terminate(mut self) {
        self.signal(Signal::TERM);
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A program that has started, and waits for a line of input before it goes on.
pub struct Prepared(pub Process);

impl Prepared {
    pub fn release(&mut self) {
        writeln!(self.0.0.stdin.as_ref().unwrap()).unwrap();
    }

    pub fn run(mut self) {
        self.release();
        assert!(self.0.0.wait().unwrap().success());
    }
}

/// A daemon whose process exists already. A new process closes its copies of the test's descriptors, which would wait
/// for ever on a mount that only that daemon can serve.
pub struct Standby {
    program: Prepared,
    metrics: String,
}

impl Standby {
    /// Returns once it is ready. `coax` is called while it is not.
    pub fn start(mut self, coax: impl Fn()) -> Mount {
        self.program.release();
        let mut mount = Mount { process: self.program.0, metrics: self.metrics };
        eventually("millrace is ready", || {
            assert!(mount.process.0.try_wait().unwrap().is_none(), "millrace exited");
            coax();
            mount.get("/readyz").is_ok_and(|reply| reply.contains("200 OK"))
        });
        mount
    }
}

pub struct Mount {
    pub process: Process,
    metrics: String,
}

impl Mount {
    fn get(&self, path: &str) -> std::io::Result<String> {
        let mut stream = TcpStream::connect(&self.metrics)?;
        let mut reply = String::new();
        write!(stream, "GET {path} HTTP/1.0\r\nAuthorization: Bearer {METRICS_TOKEN}\r\n\r\n")?;
        stream.read_to_string(&mut reply).map(|_| reply)
    }

    pub fn metrics_address(&self) -> &str {
        &self.metrics
    }

    /// The sum of the series whose line has all of `words`.
    pub fn metric(&self, words: &[&str]) -> u64 {
        self.fractional_metric(words) as u64
    }

    pub fn fractional_metric(&self, words: &[&str]) -> f64 {
        let text = self.get("/metrics").unwrap();
        let series = text
            .lines()
            .filter(|line| !line.starts_with('#') && words.iter().all(|word| line.contains(word)));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}

pub struct Pool {
    pub local: Option<Mount>,
    dir: tempfile::TempDir,
}

impl Pool {
    pub fn unstarted() -> Self {
        let dir = tempfile::Builder::new().prefix("millrace").tempdir_in("/var/tmp").unwrap();
        std::fs::set_permissions(dir.path(), PermissionsExt::from_mode(0o755)).unwrap();
        Self { local: None, dir }
    }

    pub fn new(arguments: &[&str]) -> Self {
        let mut pool = Self::unstarted();
        pool.start(arguments);
        pool
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn spawn(&self, arguments: &[&str]) -> Mount {
        self.daemon(&[arguments, &["--state", "state"]].concat()).start(|| ())
    }

    /// A `millrace` in the scratch folder, which waits for `start`.
    pub fn daemon(&self, arguments: &[&str]) -> Standby {
        self.daemon_of(&millrace(), arguments)
    }

    /// The same, of another build. `binary` is split at its spaces.
    pub fn daemon_of(&self, binary: &str, arguments: &[&str]) -> Standby {
        let metrics = free_address();
        let launcher = ["sh", "-c", "echo; read -r _; exec $0 \"$@\" >&2", binary];
        let program =
            self.prepared_program(&[&launcher, arguments, &["--metrics-address", &metrics]].concat());
        Standby { program, metrics }
    }

    pub fn start(&mut self, arguments: &[&str]) {
        self.local = Some(self.spawn(&[&["local", "--mount", "a"], arguments].concat()));
    }

    pub fn local(&self) -> &Mount {
        self.local.as_ref().unwrap()
    }

    pub fn kill(&mut self) {
        self.local = None;
    }

    pub fn stop(&mut self) {
        self.local.take().unwrap().process.terminate();
    }

    pub fn mount(&self, arguments: &[&str]) -> Mount {
        self.spawn(&[&["mount"], arguments].concat())
    }

    /// Asserts that `read`, given a new mount, fetches `len` bytes and under `most` times as many.
    /// A client that stalls for a second hedges its reads, and so fetches more: the best of three counts.
    #[track_caller]
    pub fn assert_fetches(&self, len: usize, most: f64, read: impl Fn(PathBuf)) {
        let mut ratios = Vec::new();
        for name in ["fetch-1", "fetch-2", "fetch-3"] {
            let mount = self.mount(&[name]);
            read(self.path(name));
            let ratio = mount.metric(&["transport_payload_bytes", "received"]) as f64 / len as f64;
            mount.process.terminate();
            assert!(ratio >= 1.0, "{ratio}");
            if ratio < most {
                return;
            }
            ratios.push(ratio);
        }
        panic!("it fetched {ratios:?} times what it read");
    }

    /// A script, in the scratch folder.
    pub fn command(&self, script: &str) -> Command {
        let mut command = bash(script);
        command.current_dir(self.dir.path()).env("REPOSITORY", repository());
        command
    }

    pub fn prepared(&self, script: &str) -> Prepared {
        self.prepared_program(&["bash", "-ec", &format!("echo; read -r; {script}")])
    }

    /// The program must print an empty line when it is ready.
    pub fn prepared_program(&self, words: &[&str]) -> Prepared {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(self.dir.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = Process(command.spawn().unwrap());
        process.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        Prepared(process)
    }

    pub fn try_sh(&self, script: &str) -> Result<String, String> {
        outcome(&mut self.command(script))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        must(self.try_sh(script))
    }

    /// Deletes drives' folders. A pool that runs may add a file to one meanwhile, and `rm` then fails.
    pub fn delete_drives(&self, numbers: &[u32]) {
        let folders: String = numbers.iter().map(|number| format!(" state/drives/{number}")).collect();
        self.sh(&format!("ls -d {folders}"));
        eventually("the drives are deleted", || self.try_sh(&format!("rm -rf {folders}")).is_ok());
    }

    /// Asks the metadata server for what no command offers a local pool.
    pub fn administer<T>(&self, call: impl AsyncFnOnce(MetadataClient) -> T) -> T {
        install_crypto();
        let identity = Keys::load(&self.path("state/keys")).unwrap().identity();
        let seed = Seed::File(self.path("state/endpoint"));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            call(MetadataClient::new(seed, &identity, Duration::from_secs(60)).unwrap()).await
        })
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.sh("$MILLRACE status --state state -o json || true")).unwrap()
    }

    /// The next that the pool makes by itself is five minutes away.
    pub fn await_first_backup(&self) {
        eventually("there is a backup", || self.sh("$MILLRACE status --state state").contains("backup"));
    }

    /// What shards take of the disk, in their files and in the drives' logs. The logs' free room does not count.
    pub fn drive_bytes(&self) -> u64 {
        let drives = std::fs::read_dir(self.path("state/drives")).into_iter().flatten().flatten();
        let logged = drives.flat_map(|drive| logged_shards(&drive.path()).unwrap());
        let logged_bytes: u64 = logged.map(|shard| shard.stored_bytes).sum();
        let file_bytes: u64 = self.sh("find state/drives -path '*/shards/[0-9]*' -type f -printf '%b\\n' 2>/dev/null | awk '{ sum += $1 } END { printf \"%.0f\", sum * 512 }' || true").parse().unwrap();
        logged_bytes + file_bytes
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.kill();
        let _ =
            self.try_sh("grep -o \" $PWD/[^ ]*\" /proc/mounts | xargs -r umount --lazy --no-canonicalize");
    }
}
