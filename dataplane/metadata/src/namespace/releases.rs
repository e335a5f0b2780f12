//! Finding out when no session has an orphan open.
//!
//! Orphans are numbered as they come, and each session is asked about them in that order. What is kept therefore grows
//! with the orphans plus the sessions, and not with their product.

use std::collections::{BTreeMap, BTreeSet};

use millrace_core::ids::{InodeId, SessionId};

/// How many orphans one heartbeat is newly asked about, and how many all sessions together should have to answer for.
const MOST_ASKED: usize = 16_384;
const FEWEST_ASKED: usize = 256;
const ASKED_IN_ALL: usize = 1 << 22;

struct Waiting {
    serial: u64,
    /// How many sessions may have it open.
    sessions: usize,
}

#[derive(Default)]
struct Progress {
    /// The serial of the first orphan that the session has not been asked about.
    next: u64,
    /// Those that it has been asked about and has not released, with their serials.
    asked: BTreeMap<InodeId, u64>,
}

#[derive(Default)]
pub(super) struct Releases {
    next: u64,
    waiting: BTreeMap<InodeId, Waiting>,
    by_serial: BTreeMap<u64, InodeId>,
    sessions: BTreeMap<SessionId, Progress>,
    /// The orphans that no session has open.
    pub released: BTreeSet<InodeId>,
}

impl Releases {
    /// A new session cannot have an earlier orphan open.
    pub fn join(&mut self, session: SessionId) {
        self.sessions.entry(session).or_insert(Progress { next: self.next, asked: BTreeMap::new() });
    }

    pub fn leave(&mut self, session: SessionId) {
        let Some(progress) = self.sessions.remove(&session) else { return };
        let unasked = self.by_serial.range(progress.next..).map(|(serial, inode)| (*inode, *serial));
        for (inode, serial) in Vec::from_iter(progress.asked.into_iter().chain(unasked)) {
            self.count_release(inode, serial);
        }
    }

    pub fn add(&mut self, inode: InodeId) {
        self.remove(inode);
        if self.sessions.is_empty() {
            self.released.insert(inode);
        } else {
            self.waiting.insert(inode, Waiting { serial: self.next, sessions: self.sessions.len() });
            self.by_serial.insert(self.next, inode);
            self.next += 1;
        }
    }

    pub fn remove(&mut self, inode: InodeId) {
        if let Some(waiting) = self.waiting.remove(&inode) {
            self.by_serial.remove(&waiting.serial);
        }
    }

    /// Whether the inode is an orphan that the session has not released.
    pub fn keeps(&self, session: SessionId, inode: InodeId) -> bool {
        self.waiting.get(&inode).zip(self.sessions.get(&session)).is_some_and(|(orphan, progress)| {
            orphan.serial >= progress.next || progress.asked.get(&inode) == Some(&orphan.serial)
        })
    }

    /// Notes that a session does not have these orphans open, and returns those that it must answer for next.
    pub fn exchange(&mut self, session: SessionId, released: &[InodeId]) -> Vec<InodeId> {
        for inode in released {
            if let Some(serial) =
                self.sessions.get_mut(&session).and_then(|progress| progress.asked.remove(inode))
            {
                self.count_release(*inode, serial);
            }
        }

        let most = (ASKED_IN_ALL / self.sessions.len().max(1)).clamp(FEWEST_ASKED, MOST_ASKED);
        let Some(progress) = self.sessions.get_mut(&session) else { return Vec::new() };
        progress.asked.retain(|inode, serial| self.by_serial.get(serial) == Some(inode));
        // Those that it keeps open must not crowd the others out for good.
        let room = most.saturating_sub(progress.asked.len()).max(FEWEST_ASKED);
        for (serial, inode) in self.by_serial.range(progress.next..).take(room) {
            progress.asked.insert(*inode, *serial);
            progress.next = serial + 1;
        }
        progress.asked.keys().copied().collect()
    }

    fn count_release(&mut self, inode: InodeId, serial: u64) {
        let Some(orphan) = self.waiting.get_mut(&inode).filter(|orphan| orphan.serial == serial) else {
            return;
        };
        orphan.sessions -= 1;
        if orphan.sessions == 0 {
            self.remove(inode);
            self.released.insert(inode);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_orphan_is_released_exactly_when_every_session_that_it_had_has_answered_or_gone() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut releases = Releases::default();
            let mut live = BTreeSet::new();
            let mut keepers: BTreeMap<InodeId, BTreeSet<SessionId>> = BTreeMap::new();
            for step in 0..200 {
                let inode = InodeId(random.u64(..12));
                let session = random.choice(live.clone()).unwrap_or(SessionId(step));
                match random.u8(..8) {
                    0 => {
                        live.insert(SessionId(step));
                        releases.join(SessionId(step));
                    }
                    1 => {
                        live.remove(&session);
                        releases.leave(session);
                        for sessions in keepers.values_mut() {
                            sessions.remove(&session);
                        }
                    }
                    2 if keepers.get(&inode).is_some_and(|sessions| !sessions.is_empty()) => {
                        keepers.remove(&inode);
                        releases.remove(inode);
                    }
                    3 | 4 if !keepers.contains_key(&inode) => {
                        keepers.insert(inode, live.clone());
                        releases.add(inode);
                    }
                    _ => {
                        let mut asked = releases.exchange(session, &[]);
                        let kept = keepers.iter().filter(|(_, sessions)| sessions.contains(&session));
                        assert!(kept.map(|(inode, _)| inode).eq(&asked), "seed {seed}");
                        asked.retain(|_| random.bool());
                        releases.exchange(session, &asked);
                        for inode in asked {
                            keepers.get_mut(&inode).unwrap().remove(&session);
                        }
                    }
                }
                let expected = keepers.get(&inode).is_some_and(|sessions| sessions.contains(&session));
                assert_eq!(releases.keeps(session, inode), expected, "seed {seed}");
                let free = keepers.iter().filter(|(_, sessions)| sessions.is_empty()).map(|(inode, _)| inode);
                assert!(free.eq(&releases.released), "seed {seed}");
            }
        }
    }
}
