//! What has lately gone wrong for a node's pods. It travels in the node's reports, and the operator makes events of it.

use std::sync::Arc;

use millrace_core::clock::unix_seconds;
use millrace_protocol::dataset::cache_report::Incident;
use parking_lot::Mutex;

const INCIDENT_LIFE_S: u64 = 600;
const MAX_INCIDENTS: usize = 64;

/// Each pod's latest incident, the newest first. Clones share the list.
#[derive(Clone, Default)]
pub struct Incidents(Arc<Mutex<Vec<Incident>>>);

impl Incidents {
    pub fn recent(&self) -> Vec<Incident> {
        let mut incidents = self.0.lock();
        incidents.retain(|incident| incident.at_s + INCIDENT_LIFE_S > unix_seconds());
        incidents.clone()
    }

    /// Adds an incident in place of its pod's last one, so that no pod crowds out the others'.
    pub(crate) fn add(&self, incident: Incident) {
        let mut incidents = self.0.lock();
        incidents.retain(|old| old.uid != incident.uid);
        incidents.insert(0, incident);
        incidents.truncate(MAX_INCIDENTS);
    }
}
