//! The pods that share a connection, and which of them a request is from.
//!
//! The CSI plugin lists the pods in the run directory. A request is traced to one by its caller's control group. The
//! answer decides whose metrics count the request, and which pod's deletion waits for the spools that it writes.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use futures::FutureExt;
use lru::LruCache;
use millrace_client::fs::FileSystem;
use millrace_core::{budget::Budget, clock::unix_seconds, sizes::Sizes};
use millrace_handover::{
    pod_mounts::{PodMount, PodMounts, Subject},
    run_dir::mount_name,
};
use millrace_native::wire::MAX_PIECE_BYTES;
use millrace_protocol::dataset::cache_report::Incident;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{
    incidents::Incidents,
    kernel::{
        caller,
        request::{Operation, Request},
    },
    meter::Meter,
    recorder::{MountKind, Places},
};

const REMEMBERED_THREADS: NonZeroUsize = NonZeroUsize::new(4096).expect("not zero");
/// How long a thread's pod is remembered. Its number can go to a thread of another pod.
const THREAD_LIFE: Duration = Duration::from_secs(10);
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// The most native channels that one pod may have to one mount.
const MAX_CHANNELS: usize = 256;

pub(crate) struct Pod {
    mount: PodMount,
    /// What stands for the pod's mount in the names of its spools.
    pub mount_name: Arc<str>,
    pub meter: Arc<Meter>,
    pub native: NativeLimits,
}

/// What keeps one pod's native calls from starving another's.
pub(crate) struct NativeLimits {
    /// A permit for each channel that the pod may have.
    pub channels: Arc<Semaphore>,
    /// The most of the node's budget that its requests may have.
    pub memory: Budget,
    /// What its requests may have besides, when other pods' are stuck and have all of that budget.
    pub reserve: Budget,
}

impl Pod {
    fn new(mount: PodMount, places: &Arc<Places>) -> Arc<Self> {
        let meter = Meter::new(&mount.subject, MountKind::Volume, places.clone());
        let native = NativeLimits {
            channels: Arc::new(Semaphore::new(MAX_CHANNELS)),
            memory: Budget::new(Sizes::current().client_bytes / 2),
            reserve: Budget::new(MAX_PIECE_BYTES),
        };
        Arc::new(Self { mount_name: mount_name(&mount.target).into(), meter, native, mount })
    }

    /// Waits until the volume's limits allow a request of this size.
    pub async fn await_limits(&self, fs: &FileSystem, bytes: u32) {
        if let Some(throttle) = fs.throttle()
            && throttle.admit(bytes).now_or_never().is_none()
        {
            let began = Instant::now();
            throttle.admit(bytes).await;
            self.meter.count_throttled(began.elapsed());
        }
    }

    /// Whether these paths of control groups have the pod's UID. The systemd driver writes that with underscores.
    fn is_in(&self, cgroups: &str) -> bool {
        let uid = &self.mount.subject.uid;
        !uid.is_empty() && cgroups.replace('_', "-").contains(uid)
    }
}

/// The pods of one connection to a volume.
pub struct Pods {
    /// The plugin's list of them, unless there is no plugin.
    listed: Option<PodMounts>,
    incidents: Incidents,
    known: Mutex<KnownPods>,
}

struct KnownPods {
    /// Never empty.
    pods: Vec<Arc<Pod>>,
    /// By thread id.
    threads: LruCache<u32, TracedThread>,
    /// The pod that is charged with what cannot be traced. That is mostly the write-back of mappings, so it is the last
    /// pod that opened a file for both reading and writing.
    fallback: Arc<Pod>,
    places: Arc<Places>,
}

struct TracedThread {
    /// `None` if the thread is in none of the pods.
    pod: Option<Arc<Pod>>,
    at: Instant,
}

impl Pods {
    /// `first` is the mount that the connection was made for. It stands for the connection until `listed` has any.
    pub fn new(first: PodMount, listed: Option<PodMounts>, incidents: Incidents) -> Arc<Self> {
        let places = Places::new();
        let first = Pod::new(first, &places);
        let known = KnownPods {
            pods: vec![first.clone()],
            threads: LruCache::new(REMEMBERED_THREADS),
            fallback: first,
            places,
        };
        let pods = Arc::new(Self { listed, incidents, known: known.into() });
        if pods.listed.is_some() {
            pods.refresh();
            tokio::spawn(keep_fresh(Arc::downgrade(&pods)));
        }
        pods
    }

    pub(crate) fn places(&self) -> Arc<Places> {
        self.known.lock().places.clone()
    }

    /// Reads the plugin's list again. If that is empty, the pods stay as they were.
    pub fn refresh(&self) {
        let mounts = self.listed.as_ref().map(PodMounts::list).unwrap_or_default();
        let mut known = self.known.lock();
        if !mounts.is_empty() && !known.has_exactly(&mounts) {
            known.replace(mounts);
        }
    }

    /// The pod to charge a request to.
    pub(crate) fn of(&self, request: Request) -> Arc<Pod> {
        let mut known = self.known.lock();
        let thread = request.header.pid;
        if known.pods.len() == 1 || thread == caller::UNKNOWN {
            return known.fallback.clone();
        }

        let pod = known.trace(thread).unwrap_or_else(|| known.fallback.clone());
        if opens_for_mapping(request) {
            known.fallback = pod.clone();
        }
        pod
    }

    /// Reports an incident for every pod. They share their pages and their locks, so it concerns them all.
    pub(crate) fn report(&self, what: &str) {
        let pods = self.known.lock().pods.clone();
        for pod in pods {
            let Subject { volume, namespace, pod, uid } = pod.mount.subject.clone();
            tracing::warn!(volume, namespace, pod, "{what}");
            let message = format!("on the volume {volume}, {what}");
            self.incidents.add(Incident { namespace, pod, uid, message, at_s: unix_seconds() });
        }
    }
}

impl KnownPods {
    fn find(&self, mount: &PodMount) -> Option<&Arc<Pod>> {
        self.pods.iter().find(|pod| pod.mount == *mount)
    }

    fn has_exactly(&self, mounts: &[PodMount]) -> bool {
        mounts.len() == self.pods.len() && mounts.iter().all(|mount| self.find(mount).is_some())
    }

    /// Changes to the pods of `mounts`. Those that stay keep their meters.
    fn replace(&mut self, mounts: Vec<PodMount>) {
        debug_assert!(!mounts.is_empty(), "some pod must be charged");
        let keep_or_add = |mount| self.find(&mount).cloned().unwrap_or_else(|| Pod::new(mount, &self.places));
        let pods: Vec<_> = mounts.into_iter().map(keep_or_add).collect();
        self.fallback = pods[0].clone();
        self.pods = pods;
        self.threads.clear();
    }

    /// The pod that a thread is in, if it is in one of these.
    fn trace(&mut self, thread: u32) -> Option<Arc<Pod>> {
        if let Some(traced) = self.threads.get(&thread)
            && traced.at.elapsed() < THREAD_LIFE
        {
            return traced.pod.clone();
        }

        let cgroups = caller::cgroups(thread).unwrap_or_default();
        let pod = self.pods.iter().find(|pod| pod.is_in(&cgroups)).cloned();
        self.threads.put(thread, TracedThread { pod: pod.clone(), at: Instant::now() });
        pod
    }
}

/// Whether the request opens a file for both reading and writing, as a shared, writable mapping needs.
fn opens_for_mapping(request: Request) -> bool {
    let flags = match request.operation {
        Operation::Open { flags } => flags,
        Operation::Create(asked, _) => asked.flags,
        _ => return false,
    };
    flags & libc::O_ACCMODE == libc::O_RDWR
}

async fn keep_fresh(pods: Weak<Pods>) {
    loop {
        tokio::time::sleep(REFRESH_INTERVAL).await;
        let Some(pods) = pods.upgrade() else { return };
        pods.refresh();
    }
}
