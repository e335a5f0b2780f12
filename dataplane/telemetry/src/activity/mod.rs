//! What each mount has done lately, in the detail that `millrace profile` needs.
//!
//! This is not among the metrics, for two reasons. A series for each pod, kind of request and folder would be more than
//! Prometheus should keep. And the names of folders are a tenant's own, while the metrics are open to every observer.
//! So a mount keeps its recent past in memory, and gives it only in answer to a [`Question`].
//!
//! # Who sees folders
//!
//! The figures go to whoever may read the metrics. A pod's folders go only to an asker who gives the pod's UID, which
//! no metric of Millrace's has, and which Kubernetes tells to those who may view the pod. The folders of a mount outside
//! Kubernetes go only to root and to the user who runs the mount.
//!
//! The asker may run another release, so the JSON of these types is an interface.

mod kind;
mod tally;

use std::sync::Weak;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use self::{
    kind::Kind,
    tally::{Calls, Flow, FolderCalls, Signs, Tally},
};

/// How far back a mount remembers.
pub const MAX_WINDOW_SECONDS: u64 = 3600;
/// It has room for the UIDs of more pods than a node can run.
pub const MAX_QUESTION_BYTES: usize = 64 << 10;

static SOURCES: Mutex<Vec<Weak<dyn Source>>> = Mutex::new(Vec::new());

/// Asks a process for the activity of its mounts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Question {
    pub window_seconds: u64,
    /// Whose mounts to tell of. It is empty outside Kubernetes.
    pub namespace: String,
    /// The pods whose folders are wanted.
    pub pod_uids: Vec<String>,
}

/// The body of a request to the operator's relay, which passes the question on.
#[derive(Serialize, Deserialize)]
pub struct RelayedQuestion {
    /// The metrics' token.
    pub token: String,
    pub question: Question,
}

/// What one pod has done on one volume, in a window that ends now.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Activity {
    /// Empty outside Kubernetes.
    pub namespace: String,
    /// Outside Kubernetes, the mount's folder.
    pub pod: String,
    pub volume: String,
    /// Whether this is a Dataset, which comes through a mount only until it is warm.
    pub is_dataset: bool,
    /// A random number that is the same for pods that share a mount, and so share its caches.
    pub mount: u64,
    /// When the window began, since the Unix epoch.
    pub start_time_seconds: f64,
    /// The window's length. It is less than was asked for if the mount or its process is younger than that.
    pub seconds: f64,
    pub tally: Tally,
    /// The busiest first, or `None` if the asker may not see them.
    pub folders: Option<Vec<Folder>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Folder {
    /// From the volume's root. It is a user's text, so it can have any bytes.
    pub path: Vec<u8>,
    pub calls: FolderCalls,
}

/// One pod's mount, which records what it does.
pub trait Source: Send + Sync {
    fn namespace(&self) -> &str;

    /// Empty if there is no pod, or its UID is not known.
    fn pod_uid(&self) -> &str;

    fn activity(&self, window_seconds: u64) -> Activity;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Asker {
    /// Root, or the user that this process runs as.
    Owner,
    /// Anyone else who may read the metrics.
    Observer,
}

/// Has a mount answer questions for as long as it lives.
pub fn register(source: Weak<dyn Source>) {
    let mut sources = SOURCES.lock();
    sources.retain(|source| source.strong_count() > 0);
    sources.push(source);
}

/// Answers a question. The question and the list of activities that answers it are both in JSON.
pub(crate) fn answer(question: &[u8], asker: Asker) -> serde_json::Result<String> {
    let question: Question = serde_json::from_slice(question)?;
    let sources: Vec<_> = SOURCES.lock().iter().filter_map(Weak::upgrade).collect();

    let mut activities = Vec::new();
    for source in sources.iter().filter(|source| source.namespace() == question.namespace) {
        let mut activity = source.activity(question.window_seconds.min(MAX_WINDOW_SECONDS));
        let knows_pod = question.pod_uids.iter().any(|uid| !uid.is_empty() && uid == source.pod_uid());
        if asker != Asker::Owner && !knows_pod {
            activity.folders = None;
        }
        activities.push(activity);
    }
    serde_json::to_string(&activities)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    struct Pod {
        namespace: &'static str,
        uid: &'static str,
    }

    impl Source for Pod {
        fn namespace(&self) -> &str {
            self.namespace
        }

        fn pod_uid(&self) -> &str {
            self.uid
        }

        fn activity(&self, window_seconds: u64) -> Activity {
            Activity { seconds: window_seconds as f64, folders: Some(Vec::new()), ..Activity::default() }
        }
    }

    fn ask(namespace: &str, uid: &str, asker: Asker) -> Vec<Activity> {
        let question =
            Question { window_seconds: u64::MAX, namespace: namespace.into(), pod_uids: vec![uid.into()] };
        serde_json::from_str(&answer(&serde_json::to_vec(&question).unwrap(), asker).unwrap()).unwrap()
    }

    #[test]
    fn folders_go_only_to_an_asker_who_knows_the_pod_or_owns_the_process() {
        let pods = [("red", "1"), ("red", "2"), ("blue", "3"), ("", "")]
            .map(|(namespace, uid)| -> Arc<dyn Source> { Arc::new(Pod { namespace, uid }) });
        for pod in &pods {
            register(Arc::downgrade(pod));
        }
        let shown = |namespace, uid, asker| -> Vec<bool> {
            ask(namespace, uid, asker).iter().map(|activity| activity.folders.is_some()).collect()
        };

        assert_eq!(shown("red", "2", Asker::Observer), [false, true]);
        assert_eq!(shown("blue", "2", Asker::Observer), [false]);
        assert_eq!(shown("", "", Asker::Observer), [false]);
        assert_eq!(shown("", "", Asker::Owner), [true]);
        assert_eq!(ask("blue", "3", Asker::Observer)[0].seconds, MAX_WINDOW_SECONDS as f64);
        assert!(answer(b"[not a question", Asker::Owner).is_err());

        drop(pods);
        assert!(ask("red", "1", Asker::Observer).is_empty());
    }
}
