//! The pods that share a connection, and which of them a request is from.
//!
//! The CSI plugin keeps a file for each in the connection's folder of the run directory, so that either process can
//! restart. A request is traced by its caller's control group.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use lru::LruCache;
use millrace_handover::{
    pod_mounts::{PodMount, PodMounts, Subject},
    socket::reference_name,
};
use millrace_protocol::dataset::cache_report::Incident;
use parking_lot::Mutex;

use crate::{
    kernel::{
        caller,
        request::{Operation, Request},
    },
    meter::Meter,
};

const REMEMBERED_THREADS: NonZeroUsize = NonZeroUsize::new(4096).expect("not zero");
/// A thread's number can go to another pod.
const THREAD_LIFE: Duration = Duration::from_secs(10);
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const INCIDENT_LIFE_S: u64 = 600;
const MAX_INCIDENTS: usize = 64;

/// What has lately gone wrong for a node's pods, for the operator to make events of.
#[derive(Clone, Default)]
pub struct Incidents(Arc<Mutex<Vec<Incident>>>);

impl Incidents {
    pub fn recent(&self) -> Vec<Incident> {
        let mut incidents = self.0.lock();
        incidents.retain(|incident| incident.at_s + INCIDENT_LIFE_S > millrace_core::clock::unix_seconds());
        incidents.clone()
    }

    /// It replaces the pod's last one, so that no pod crowds out the others'.
    fn add(&self, incident: Incident) {
        let mut incidents = self.0.lock();
        incidents.retain(|old| old.uid != incident.uid);
        incidents.insert(0, incident);
        incidents.truncate(MAX_INCIDENTS);
    }
}

pub(crate) struct Pod {
    member: PodMount,
    /// Names it in its spools' names.
    pub writer: Arc<str>,
    pub meter: Arc<Meter>,
}

impl Pod {
    fn new(member: PodMount) -> Arc<Self> {
        let meter = Meter::new(&member.subject, "volume");
        Arc::new(Self { writer: reference_name(&member.target).into(), meter, member })
    }

    /// The systemd driver writes the UID with underscores.
    fn is_in(&self, cgroups: &str) -> bool {
        let uid = &self.member.subject.uid;
        !uid.is_empty() && cgroups.replace('_', "-").contains(uid)
    }
}

struct Known {
    /// Never empty.
    pods: Vec<Arc<Pod>>,
    threads: LruCache<u32, (Option<Arc<Pod>>, Instant)>,
    /// It is charged with what has no caller, which is mostly the write-back of mappings.
    last_writer: Arc<Pod>,
}

pub struct Pods {
    members: Option<PodMounts>,
    incidents: Incidents,
    known: Mutex<Known>,
}

impl Pods {
    /// `first` is the one that the connection was made for, and stands for it while `members` lists none.
    pub fn new(first: PodMount, members: Option<PodMounts>, incidents: Incidents) -> Arc<Self> {
        let first = Pod::new(first);
        let known = Known {
            pods: vec![first.clone()],
            threads: LruCache::new(REMEMBERED_THREADS),
            last_writer: first,
        };
        let pods = Arc::new(Self { members, incidents, known: known.into() });
        if pods.members.is_some() {
            pods.refresh();
            tokio::spawn(keep_fresh(Arc::downgrade(&pods)));
        }
        pods
    }

    pub fn refresh(&self) {
        let members = self.members.as_ref().map(PodMounts::list).unwrap_or_default();
        let mut known = self.known.lock();
        let existing = |member: &PodMount| known.pods.iter().find(|pod| pod.member == *member).cloned();
        if members.is_empty()
            || (members.len() == known.pods.len() && members.iter().all(|it| existing(it).is_some()))
        {
            return;
        }
        let pods: Vec<_> =
            members.into_iter().map(|member| existing(&member).unwrap_or_else(|| Pod::new(member))).collect();
        known.last_writer = pods[0].clone();
        known.pods = pods;
        known.threads.clear();
    }

    pub(crate) fn of(&self, request: Request) -> Arc<Pod> {
        let mut known = self.known.lock();
        let pid = request.header.pid;
        if known.pods.len() == 1 || pid == 0 {
            return known.last_writer.clone();
        }
        let pod = match known.threads.get(&pid).filter(|(_, seen)| seen.elapsed() < THREAD_LIFE) {
            Some((pod, _)) => pod.clone(),
            None => {
                let cgroups = caller::cgroups(pid).unwrap_or_default();
                let pod = known.pods.iter().find(|pod| pod.is_in(&cgroups)).cloned();
                known.threads.put(pid, (pod.clone(), Instant::now()));
                pod
            }
        };
        let pod = pod.unwrap_or_else(|| known.last_writer.clone());
        let may_map = match request.operation {
            Operation::Open { flags } => flags & libc::O_ACCMODE == libc::O_RDWR,
            Operation::Create(asked, _) => asked.flags & libc::O_ACCMODE == libc::O_RDWR,
            _ => false,
        };
        if may_map {
            known.last_writer = pod.clone();
        }
        pod
    }

    /// They share their pages and their locks, so it concerns all of them.
    pub(crate) fn report(&self, what: &str) {
        let pods = self.known.lock().pods.clone();
        for pod in pods {
            let Subject { volume, namespace, pod, uid } = pod.member.subject.clone();
            tracing::warn!(volume, namespace, pod, "{what}");
            let message = format!("on the volume {volume}, {what}");
            self.incidents.add(Incident {
                namespace,
                pod,
                uid,
                message,
                at_s: millrace_core::clock::unix_seconds(),
            });
        }
    }
}

async fn keep_fresh(pods: Weak<Pods>) {
    loop {
        tokio::time::sleep(REFRESH_INTERVAL).await;
        let Some(pods) = pods.upgrade() else { return };
        pods.refresh();
    }
}
