//! Choosing what a mirror follows, and following it.
//!
//! A root holds one of a few leased keys, which has its address. A node takes such a key if one is free, and otherwise
//! follows a root. If it can reach none, it takes the key of one, so that the loss of every root does not send the whole
//! pool to the engine. A node that has lately done so watches the engine itself until it can reach a root. Which it does
//! changes only the cost, and never the picture.

use std::{convert::Infallible, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use millrace_admin::{
    connection::MetadataClient,
    following::{NewsSource, fetch},
};
use millrace_core::record;
use millrace_engine::{Batch, Engine, Key, Value};
use millrace_protocol::{
    error::Result,
    lease::Lease,
    metadata::Request,
    picture::{Cursor, Head, News, Picture, Question, Scope, Update, Wait},
};
use tokio::time::{Instant, sleep};

use super::{Demand, Mirror, Upstream};
use crate::keys;

const ROOTS: u8 = 3;
const ROOT_TTL: Duration = Duration::from_secs(8);
/// How often a root renews its key, and checks that its watch is alive.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// A node takes a key that is held at most this often, since it may itself be the one that is cut off.
const SEIZING_INTERVAL: Duration = Duration::from_secs(60);
/// Changes that come within this of one another share an update.
const GATHERING: Duration = Duration::from_millis(5);
/// A follower rests this long for each node of the pool between updates, so that a root answers a bounded number.
const REST_PER_NODE: Duration = Duration::from_micros(200);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// How long a root has to answer when it need not wait for a change, and otherwise.
const PROMPT_TIMEOUT: Duration = Duration::from_millis(1500);
const TIMEOUT: Duration = Duration::from_secs(5);

/// What a node does for the present.
#[derive(Clone, Copy)]
enum Role {
    Root {
        slot: u8,
        lease: Lease,
    },
    Follows(SocketAddr),
    /// It watches the engine, because it can reach no root.
    Alone,
}

/// What keeps a mirror current.
pub struct Follower {
    pub mirror: Arc<Mirror>,
    pub engine: Arc<dyn Engine>,
    pub peers: MetadataClient,
    /// Where this node's metadata server is listening.
    pub address: SocketAddr,
}

struct Root<'a> {
    peers: &'a MetadataClient,
    address: SocketAddr,
}

impl NewsSource for Root<'_> {
    async fn ask(&self, question: Question) -> Result<News> {
        let is_prompt = matches!(question, Question::Since { after: Some(_), wait: Wait::UntilCurrent, .. });
        let request = Request::Follow(Scope::StorageNode, question);
        self.peers.call_server(self.address, &request, if is_prompt { PROMPT_TIMEOUT } else { TIMEOUT }).await
    }
}

fn slot_key(slot: u8) -> Key {
    [keys::ROOTS, &[slot]].concat()
}

fn has_free_slot(picture: &Picture) -> bool {
    picture.under(keys::ROOTS).count() < ROOTS.into()
}

/// Following any of the roots that have not failed.
fn follower_among(taken: &[Option<Value>], failed_roots: &[SocketAddr]) -> Role {
    let roots = taken.iter().flatten().filter_map(|value| record::decode(value).ok());
    let untried: Vec<SocketAddr> = roots.filter(|root| !failed_roots.contains(root)).collect();
    fastrand::choice(untried).map_or(Role::Alone, Role::Follows)
}

fn settle(demands: Vec<Demand>, outcome: &Result<()>) {
    for demand in demands {
        let _ = demand.send(outcome.clone());
    }
}

impl Follower {
    /// Keeps the mirror current for ever.
    pub async fn run(self) {
        let mut failed_roots = Vec::new();
        let mut next = None;
        let mut seized: Option<Instant> = None;
        loop {
            let mut role = match next.take() {
                Some(role) => Ok(role),
                None => self.choose(&failed_roots).await,
            };
            if matches!(role, Ok(Role::Alone)) && seized.is_none_or(|at| at.elapsed() > SEIZING_INTERVAL) {
                seized = Some(Instant::now());
                role = self.seize(&failed_roots).await.or(role);
            }
            let began = Instant::now();
            let outcome = match role {
                Ok(role) => self.play(role).await,
                Err(ref error) => Err(error.clone()),
            };
            match (outcome, role) {
                (Ok(better), _) => {
                    next = better;
                    failed_roots.clear();
                }
                (Err(error), Ok(Role::Follows(root))) => {
                    tracing::debug!(%root, %error, "cannot follow another node");
                    if began.elapsed() > 2 * TIMEOUT {
                        // This root has served for a while, so the other failures are old.
                        failed_roots.clear();
                    } else if failed_roots.len() == 2 * usize::from(ROOTS) {
                        failed_roots.remove(0);
                    }
                    failed_roots.push(root);
                }
                (Err(error), _) => {
                    tracing::debug!(%error, "cannot watch the engine");
                    settle(std::mem::take(&mut self.mirror.demands.lock()), &Err(error));
                    failed_roots.clear();
                    sleep(RETRY_INTERVAL).await;
                }
            }
        }
    }

    /// Becomes a root if there is room, and otherwise picks one of those that have not failed.
    async fn choose(&self, failed_roots: &[SocketAddr]) -> Result<Role> {
        let mut taken = self.read_slots().await?;
        // An engine that is full grants no lease, and can still be watched.
        if let Ok(Some(role)) = self.claim(&mut taken).await {
            return Ok(role);
        }
        Ok(follower_among(&taken, failed_roots))
    }

    /// Takes the key of a root that has failed, unless another node has just done so.
    async fn seize(&self, failed_roots: &[SocketAddr]) -> Result<Role> {
        let taken = self.read_slots().await?;
        if let role @ Role::Follows(_) = follower_among(&taken, failed_roots) {
            return Ok(role);
        }
        let slot = fastrand::u8(..ROOTS);
        match self.take(slot, &taken, self.engine.grant(ROOT_TTL).await?).await? {
            Some(role) => Ok(role),
            None => self.choose(failed_roots).await,
        }
    }

    /// Takes a slot, unless it no longer holds what `taken` says.
    async fn take(&self, slot: u8, taken: &[Option<Value>], lease: Lease) -> Result<Option<Role>> {
        let mut batch = Batch { lease: Some(lease), ..Batch::default() };
        batch.guard(slot_key(slot), taken[usize::from(slot)].clone()).put(slot_key(slot), &self.address);
        Ok(self.engine.commit(batch).await?.then_some(Role::Root { slot, lease }))
    }

    async fn read_slots(&self) -> Result<Vec<Option<Value>>> {
        self.engine.get_many(&Vec::from_iter((0..ROOTS).map(slot_key))).await
    }

    /// Takes the slot that this node had before, or else a free one. `taken` is what the slots hold, and is kept so.
    async fn claim(&self, taken: &mut Vec<Option<Value>>) -> Result<Option<Role>> {
        let own = Some(record::stored(&self.address));
        let mut granted = None;
        while let Some(slot) =
            taken.iter().position(|value| *value == own).or(taken.iter().position(Option::is_none))
        {
            let lease = match granted {
                Some(lease) => lease,
                None => *granted.insert(self.engine.grant(ROOT_TTL).await?),
            };
            if let Some(role) = self.take(slot as u8, taken, lease).await? {
                return Ok(Some(role));
            }
            *taken = self.read_slots().await?;
        }
        Ok(None)
    }

    /// Follows as the role says until that fails, or until the node should have another role. It returns that role if
    /// it is settled already.
    async fn play(&self, role: Role) -> Result<Option<Role>> {
        let upstream = if let Role::Follows(root) = role { Upstream::Root(root) } else { Upstream::Engine };
        self.mirror.state.lock().upstream = Some(upstream);
        let follow = async {
            match upstream {
                Upstream::Root(address) => self.follow_root(Root { peers: &self.peers, address }).await,
                Upstream::Engine => self.follow_engine().await,
            }
        };
        let change = async {
            match role {
                Role::Root { slot, lease } => self.hold_slot(slot, lease).await.map(|()| None),
                Role::Follows(_) => Ok(Some(self.await_free_slot().await)),
                Role::Alone => self.await_company().await.map(Some),
            }
        };
        tokio::select! {
            biased;
            Err(error) = follow => Err(error),
            next = change => next,
        }
    }

    /// Renews a root's key, and returns once it has been lost.
    async fn hold_slot(&self, slot: u8, lease: Lease) -> Result<()> {
        loop {
            sleep(CHECK_INTERVAL).await;
            let holder = self.mirror.read(|picture| picture.record::<SocketAddr>(&slot_key(slot)));
            // The watch shows well enough whether the engine answers.
            let has_ended = self.engine.renew(lease).await == Ok(false);
            if has_ended || holder.is_ok_and(|holder| holder.is_some_and(|holder| holder != self.address)) {
                return Ok(());
            }
        }
    }

    /// Waits until this node has become a root. The nodes of a large pool do not all try at once.
    async fn await_free_slot(&self) -> Role {
        loop {
            let nodes =
                self.mirror.until(|picture| has_free_slot(picture).then(|| picture.node_count())).await;
            sleep(RETRY_INTERVAL + Duration::from_millis(fastrand::u64(..=50 * nodes as u64))).await;
            if self.mirror.read(|picture| Ok(has_free_slot(picture))) == Ok(true)
                && let Ok(mut taken) = self.read_slots().await
                && let Ok(Some(role)) = self.claim(&mut taken).await
            {
                return role;
            }
        }
    }

    /// Waits until this node can be a root, or one answers it.
    async fn await_company(&self) -> Result<Role> {
        loop {
            sleep(CHECK_INTERVAL).await;
            match self.choose(&[]).await? {
                Role::Follows(address) => {
                    let nothing = Question::From { key: vec![0xff].into(), has_map: false };
                    if (Root { peers: &self.peers, address }).ask(nothing).await.is_ok() {
                        return Ok(Role::Follows(address));
                    }
                }
                role => return Ok(role),
            }
        }
    }

    /// Applies an update that is no older than the demands so far, meets those, and returns what came with the update.
    /// If the fetch fails or is abandoned, they wait for the next.
    async fn meet_demands<T>(&self, fetch: impl Future<Output = Result<(Update, T)>>) -> Result<T> {
        let count = {
            let mut demands = self.mirror.demands.lock();
            demands.retain(|demand| !demand.is_closed());
            demands.len()
        };
        let (update, rest) = fetch.await?;
        self.mirror.apply(update);
        settle(self.mirror.demands.lock().drain(..count).collect(), &Ok(()));
        Ok(rest)
    }

    async fn follow_engine(&self) -> Result<Infallible> {
        let mut watch = self.engine.watch();
        let mut is_whole = true;
        loop {
            self.meet_demands(async {
                let writes = watch.catch_up().await?;
                Ok((
                    Update {
                        is_whole,
                        keeps_map: false,
                        writes,
                        is_metadata_full: self.engine.nearly_full(),
                    },
                    (),
                ))
            })
            .await?;
            is_whole = false;

            let change = async {
                watch.changed().await;
                sleep(GATHERING).await;
            };
            tokio::select! {
                biased;
                () = self.mirror.is_demanded.notified() => {}
                () = change => {}
                () = sleep(CHECK_INTERVAL) => {}
            }
        }
    }

    async fn follow_root(&self, root: Root<'_>) -> Result<Infallible> {
        let mut cursor = self.catch_up_with(&root, None).await?;
        loop {
            let after = cursor;
            let map = self.sound_head();
            let nodes = self.mirror.state.lock().picture.node_count() as u32;
            let mut change = pin!(async {
                sleep(GATHERING.max(REST_PER_NODE * nodes)).await;
                fetch(&root, Some(after), map, Wait::ForChange).await
            });
            let (update, reached) = loop {
                tokio::select! {
                    biased;
                    fetched = &mut change => break fetched?,
                    () = self.mirror.is_demanded.notified() => cursor = self.catch_up_with(&root, Some(cursor)).await?,
                }
            };
            // Otherwise a demand has overtaken it.
            if cursor == after {
                self.mirror.apply(update);
                cursor = reached;
            }
        }
    }

    async fn catch_up_with(&self, root: &Root<'_>, after: Option<Cursor>) -> Result<Cursor> {
        self.meet_demands(fetch(root, after, self.sound_head(), Wait::UntilCurrent)).await
    }

    fn sound_head(&self) -> Option<Head> {
        self.mirror.state.lock().picture.sound_head()
    }
}
