//! The changes to a Dataset's state, and how each applies.
//!
//! Every update is safe to repeat. A directory that a revision has had is always either kept or retired, and a
//! revision that is locked, or that a claim names, is never retired. An importer's updates come from a tenant's Job, so each is checked
//! and bounded.

use millrace_core::{clock::unix_seconds, ids::VolumeId};
use serde::{Deserialize, Serialize};

use super::{
    Claim, Clearance, DatasetState, MAX_CLAIMS, MAX_LOCKED_REVISIONS, Policy, Progress, Proof, Revision,
    Steps, WantedRoom, is_word,
};
use crate::error::{Error, Result};

/// Bounds the record, which a tenant's Job can add to.
const MAX_RETIRED: usize = 256;
/// Each claim can name two revisions.
const MAX_SPARED: usize = 2 * MAX_CLAIMS;
const MAX_FAILURE_CHARS: usize = 2000;

/// A change to a Dataset's state. `run` names the import that it is about.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DatasetUpdate {
    Request {
        run: String,
    },
    /// The listing of the source has come this far.
    Found {
        run: String,
        files: u64,
    },
    /// `abandoned` are the directories of earlier attempts.
    Started {
        run: String,
        directory: String,
        abandoned: Vec<String>,
    },
    Progress {
        run: String,
        progress: Progress,
    },
    Failed {
        run: String,
        reason: String,
    },
    Imported {
        run: String,
        revision: Revision,
    },
    /// The import's answer to `Proof::Wanted`.
    Listed {
        run: String,
        listing: String,
    },
    AskClearance {
        run: String,
        question: u64,
    },
    /// Asks for the volume's quota to be raised.
    AskRoom {
        run: String,
        room: WantedRoom,
    },
    /// Retires the import's directory, with all that it has copied.
    Abandon {
        run: String,
    },
    GiveClearance(u64),
    /// Keeps a revision until this time, unless it is locked for longer already.
    Lock {
        digest: String,
        until_s: u64,
    },
    WantProof(bool),
    History(u8),
    Lender(Option<VolumeId>),
    /// Adds the claim if it is new.
    Policy {
        claim: String,
        policy: Policy,
    },
    /// Gives the claim this revision, and opens it. With none, closes it.
    Serve {
        claim: String,
        digest: Option<String>,
    },
    /// Removes the claim. With a time, its revisions are spared until then.
    Release {
        claim: String,
        spared_until_s: Option<u64>,
    },
    /// Stops sparing, and unlocks, the revisions whose time is up.
    Lapse {
        now_s: u64,
    },
    Removed {
        directory: String,
    },
}

impl DatasetUpdate {
    /// Whether an import's own credential may make this update.
    pub fn is_an_importers(&self) -> bool {
        matches!(
            self,
            Self::Found { .. }
                | Self::Started { .. }
                | Self::Listed { .. }
                | Self::AskClearance { .. }
                | Self::AskRoom { .. }
                | Self::Abandon { .. }
                | Self::Progress { .. }
                | Self::Failed { .. }
                | Self::Imported { .. }
        )
    }
}

impl DatasetState {
    /// Applies an update, and retires the revisions that are no longer wanted.
    pub fn apply(&mut self, update: DatasetUpdate) -> Result<()> {
        use DatasetUpdate::*;
        match update {
            Imported { run, .. } | Request { run } if self.has_imported(&run) => {}
            Found { run, .. }
            | Started { run, .. }
            | Listed { run, .. }
            | AskClearance { run, .. }
            | AskRoom { run, .. }
            | Abandon { run }
            | Progress { run, .. }
            | Failed { run, .. }
            | Imported { run, .. }
                if self.requested.as_ref() != Some(&run) =>
            {
                return Err(Error::Conflict(
                    "this import of the Dataset is no longer the one asked for".into(),
                ));
            }
            Request { run } if self.requested.as_ref() == Some(&run) => {}
            Request { run } => {
                self.requested = Some(run);
                self.importing = None;
                self.progress = None;
                self.failure = None;
                self.steps = Steps::default();
            }
            Found { files, .. } => self.steps.found_files = files,
            Started { directory, abandoned, .. } => {
                if !abandoned.iter().chain([&directory]).all(|name| is_word(name)) {
                    return Err(Error::Invalid("a directory's name is malformed".into()));
                }
                self.importing = Some(directory);
                self.steps.found_files = 0;
                let room = MAX_RETIRED.saturating_sub(self.retired.len());
                for directory in abandoned.into_iter().take(room) {
                    self.retire(directory);
                }
            }
            Progress { progress, .. } => {
                // An attempt that will fail as the last did must not hide that by starting.
                if self.progress.is_some_and(|earlier| earlier.done_bytes < progress.done_bytes) {
                    self.failure = None;
                }
                self.progress = Some(progress);
            }
            Failed { reason, .. } => self.failure = Some(reason.chars().take(MAX_FAILURE_CHARS).collect()),
            Imported { run, revision } => self.publish(run, revision)?,
            Listed { listing, .. } => {
                if self.proof == Some(Proof::Wanted) && is_word(&listing) {
                    self.proof = Some(Proof::Listing(listing));
                }
            }
            AskClearance { question, .. } => self.steps.clearance = Some(Clearance::Asked(question)),
            AskRoom { room, .. } => self.steps.wanted_room = Some(room),
            Abandon { .. } => {
                if self.retired.len() < MAX_RETIRED
                    && let Some(directory) = self.importing.take()
                {
                    self.retire(directory);
                    self.progress = None;
                }
            }
            Lock { digest, until_s } => self.lock(&digest, until_s)?,
            GiveClearance(question) => {
                if self.steps.clearance == Some(Clearance::Asked(question)) {
                    self.steps.clearance = Some(Clearance::Given(question));
                }
            }
            WantProof(is_wanted) => {
                self.proof = is_wanted.then(|| self.proof.take().unwrap_or(Proof::Wanted))
            }
            Lender(volume) => self.lender = volume,
            History(count) => self.history = count,
            Policy { claim, policy } => {
                let count = self.claims.len();
                match self.claims.iter_mut().find(|known| known.name == claim) {
                    Some(known) => known.policy = policy,
                    None if count < MAX_CLAIMS => {
                        self.claims.push(Claim { name: claim, policy, ..Claim::default() })
                    }
                    None => {
                        return Err(Error::Invalid(format!("a Dataset can have only {MAX_CLAIMS} readers")));
                    }
                }
            }
            Serve { digest: Some(digest), .. } if self.revisions.iter().all(|kept| kept.digest != digest) => {
                return Err(Error::Conflict("that revision is no longer kept".into()));
            }
            Serve { claim, digest } => {
                for claim in self.claims.iter_mut().filter(|known| known.name == claim) {
                    claim.closed_s = digest.is_none().then(|| claim.closed_s.unwrap_or_else(unix_seconds));
                    claim.revision = digest.clone().or(claim.revision.take());
                }
            }
            Release { claim, spared_until_s } => {
                if let Some(until_s) = spared_until_s
                    && let Some(claim) = self.claim(&claim).cloned()
                {
                    self.spare(&claim, until_s);
                }
                self.claims.retain(|known| known.name != claim);
            }
            Lapse { now_s } => {
                self.spared.retain(|_, until_s| *until_s > now_s);
                // The caller's clock has no say over a lock.
                for revision in &mut self.revisions {
                    if revision.locked_until_s <= unix_seconds() {
                        revision.locked_until_s = 0;
                    }
                }
            }
            Removed { directory } => self.retired.retain(|name| *name != directory),
        }
        self.prune();
        Ok(())
    }

    /// Drops what belonged to the Dataset's earlier object. Its readers have until `until_s` to come back.
    pub fn disown(&mut self, until_s: u64) {
        self.lender = None;
        for earlier_s in self.spared.values_mut() {
            *earlier_s = until_s;
        }
        for claim in std::mem::take(&mut self.claims) {
            self.spare(&claim, until_s);
        }
    }

    fn lock(&mut self, digest: &str, until_s: u64) -> Result<()> {
        let locked = self.revisions.iter().filter(|revision| revision.locked_until_s > 0).count();
        let revision = self.revisions.iter_mut().find(|revision| revision.digest == digest);
        let revision = revision.ok_or_else(|| Error::Conflict("that revision is no longer kept".into()))?;
        if revision.locked_until_s == 0 && locked >= MAX_LOCKED_REVISIONS {
            return Err(Error::Invalid(format!(
                "a Dataset can have {MAX_LOCKED_REVISIONS} locked revisions"
            )));
        }
        revision.locked_until_s = revision.locked_until_s.max(until_s);
        Ok(())
    }

    fn spare(&mut self, claim: &Claim, until_s: u64) {
        for revision in self.revisions.iter().filter(|revision| claim.names(revision)) {
            self.spared.insert(revision.digest.clone(), until_s);
        }
        while self.spared.len() > MAX_SPARED
            && let Some((soonest, _)) = self.spared.iter().min_by_key(|(_, until_s)| **until_s)
        {
            self.spared.remove(&soonest.clone());
        }
    }

    fn publish(&mut self, run: String, revision: Revision) -> Result<()> {
        let known = self.revisions.iter().position(|known| known.digest == revision.digest);
        // Nodes may be reading a revision that is imported again, so it stays where it is.
        let home = known.map(|at| &self.revisions[at].directory).or(self.importing.as_ref());
        if !revision.is_well_formed()
            || home != Some(&revision.directory)
            || self.retired.contains(&revision.directory)
        {
            return Err(Error::Conflict("the revision is not the one that is being imported".into()));
        }
        // An import locks no revision, and of a locked one it changes only what the source was like.
        let locked = known.map(|at| self.revisions.remove(at)).filter(|known| known.locked_until_s > 0);
        let published = match locked {
            Some(locked) => Revision { listing: revision.listing, snapshot: revision.snapshot, ..locked },
            None => Revision { locked_until_s: 0, ..revision },
        };
        self.revisions.insert(0, published);
        if let Some(directory) = self.importing.take() {
            self.retire(directory);
        }
        self.requested = None;
        self.progress = None;
        self.failure = None;
        self.steps.wanted_room = None;
        self.imported = Some((run, unix_seconds()));
        Ok(())
    }

    fn retire(&mut self, directory: String) {
        let live = self.revisions.iter().map(|revision| &revision.directory).chain(&self.importing);
        if !live.chain(&self.retired).any(|name| *name == directory) {
            self.retired.push(directory);
        }
    }

    fn prune(&mut self) {
        let older = self.revisions.len().min(usize::from(self.history) + 1)..;
        let unwanted = |revision: &mut Revision| {
            revision.locked_until_s == 0
                && !self.spared.contains_key(&revision.digest)
                && !self.claims.iter().any(|claim| claim.names(revision))
        };
        for revision in self.revisions.extract_if(older, unwanted).collect::<Vec<_>>() {
            self.retire(revision.directory);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{DatasetUpdate::*, *};

    fn revision(content: u8, directory: &str) -> Revision {
        Revision {
            digest: content.to_string().repeat(64),
            directory: directory.into(),
            listing: "l".into(),
            ..Revision::default()
        }
    }

    #[test]
    fn no_order_of_updates_retires_what_is_needed_or_forgets_a_directory() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut state = DatasetState::default();
            let mut published = Vec::new();
            for step in 0..200 {
                let run = format!("r{}", step / 10 + rng.u8(..2));
                let claim = rng.u8(..2).to_string();
                let content = rng.u8(..6);
                let any_directory = format!("d{}", rng.u8(..=step));
                let update = match rng.u8(..9) {
                    0 => Request { run },
                    1 => Started { run, directory: format!("d{step}"), abandoned: vec![any_directory] },
                    2 | 3 => {
                        let known =
                            state.revision(Some(&content.to_string())).map(|known| known.directory.clone());
                        Imported {
                            run,
                            revision: revision(
                                content,
                                &known.or(state.importing.clone()).unwrap_or(any_directory),
                            ),
                        }
                    }
                    4 => History(rng.u8(..3)),
                    5 => DatasetUpdate::Policy {
                        claim,
                        policy: super::Policy {
                            revision: rng.bool().then(|| content.to_string()),
                            ..Default::default()
                        },
                    },
                    6 => Serve { claim, digest: rng.bool().then(|| revision(content, "").digest) },
                    7 => Lapse { now_s: step.into() },
                    _ => Release { claim, spared_until_s: rng.bool().then(|| u64::from(step) + 20) },
                };
                if state.apply(update.clone()).is_ok() {
                    let once = state.clone();
                    assert!(state.apply(update).is_ok() && state == once, "seed {seed}");
                }
                let kept: Vec<_> =
                    state.revisions.iter().map(|revision| revision.directory.clone()).collect();
                published.extend(kept.first().cloned());
                assert!(
                    published.iter().all(|name| kept.contains(name) != state.retired.contains(name)),
                    "seed {seed}"
                );
                assert!(
                    state
                        .claims
                        .iter()
                        .all(|claim| claim.revision.is_none() || state.served(claim).is_some())
                );
                assert!(state.spared.keys().all(|digest| state.revision(Some(digest)).is_some()));
                let named = 2 * state.claims.len() + state.spared.len();
                assert!(kept.len() <= 1 + usize::from(state.history) + named);
            }
        }
    }

    #[test]
    fn a_locked_revision_outlasts_the_history_and_its_date_only_moves_later() {
        let mut state = DatasetState::default();
        let import = |state: &mut DatasetState, run: &str, content, directory: &str| {
            let revision = Revision { locked_until_s: u64::MAX, ..revision(content, directory) };
            state.apply(Request { run: run.into() }).unwrap();
            state.apply(Started { run: run.into(), directory: run.into(), abandoned: Vec::new() }).unwrap();
            state.apply(Imported { run: run.into(), revision }).unwrap();
        };
        let locks =
            |state: &DatasetState| Vec::from_iter(state.revisions.iter().map(|kept| kept.locked_until_s));
        let later = unix_seconds() + 1000;

        import(&mut state, "a", 1, "a");
        for until_s in [later, later - 500] {
            state.apply(Lock { digest: revision(1, "").digest, until_s }).unwrap();
        }
        import(&mut state, "b", 1, "a");
        import(&mut state, "c", 2, "c");
        state.apply(Lapse { now_s: u64::MAX }).unwrap();
        assert_eq!(locks(&state), [0, later]);

        state.revisions[1].locked_until_s = 1;
        state.apply(Lapse { now_s: 0 }).unwrap();
        assert!(locks(&state) == [0] && state.retired.contains(&"a".into()));
    }

    #[test]
    fn an_import_publishes_only_when_asked_and_only_once() {
        let mut state = DatasetState::default();
        let run = || "run".to_owned();
        let start = || Started { run: run(), directory: "d".into(), abandoned: Vec::new() };
        assert!(state.apply(start()).is_err());
        for update in [Request { run: run() }, start(), Imported { run: run(), revision: revision(1, "d") }] {
            state.apply(update).unwrap();
        }
        assert!(state.apply(start()).is_err());
        state.apply(Imported { run: run(), revision: revision(2, "d") }).unwrap();
        assert_eq!(state.revisions, [revision(1, "d")]);
    }
}
