//! A storage node's picture of the pool, which it keeps current and serves to others.
//!
//! A few nodes, the *roots*, watch the engine. Every other storage node follows a root, and a client follows any storage
//! node. The engine therefore sends each change three times, however large the pool is, and an idle pool only keeps
//! its calls open. `upstream` is how a mirror follows, and `news` is how it is followed.
//!
//! A mirror may lag. Whoever must not act on an old picture first waits for [`Mirror::make_current`], which costs the
//! engine one small request that all those waiting share.

mod news;
mod upstream;

use std::{collections::VecDeque, net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_admin::following::LocalPicture;
use millrace_engine::Key;
use millrace_protocol::{
    error::{Error, Result},
    picture::{Picture, Update},
    view::PoolView,
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout},
};

pub use self::upstream::Follower;

/// How many changes are remembered. A follower that is further behind is sent everything.
const LOG_KEYS: usize = 1 << 14;
/// It is less than a client's timeout, so that the client hears the cause.
const CURRENT_TIMEOUT: Duration = Duration::from_secs(4);
/// A mirror that has heard nothing for this long has lost touch.
const STALE_AFTER: Duration = Duration::from_secs(8);

/// What a mirror follows.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Upstream {
    Engine,
    Root(SocketAddr),
}

#[derive(Default)]
struct State {
    picture: Picture,
    /// How many updates have changed the picture.
    serial: u64,
    /// The keys that were changed, each with its update's serial. It is whole for the updates after `floor`.
    log: VecDeque<(u64, Key)>,
    floor: u64,
    upstream: Option<Upstream>,
    heard: Option<Instant>,
}

/// One who waits for the mirror to be current.
type Demand = oneshot::Sender<Result<()>>;

pub struct Mirror {
    /// Tells this mirror's serials from any other's.
    id: u64,
    state: Mutex<State>,
    /// Its waiters are woken by each update that changes anything.
    changes: Notify,
    /// Oldest first. Only the follower takes any out.
    demands: Mutex<Vec<Demand>>,
    is_demanded: Notify,
}

impl Default for Mirror {
    /// An empty mirror. A [`Follower`] fills it.
    fn default() -> Self {
        Self {
            id: fastrand::u64(..),
            state: Mutex::default(),
            changes: Notify::new(),
            demands: Mutex::default(),
            is_demanded: Notify::new(),
        }
    }
}

impl Mirror {
    /// Looks at the picture as it is, unless the mirror has lost touch.
    pub fn read<T>(&self, look: impl FnOnce(&Picture) -> Result<T>) -> Result<T> {
        let state = self.state.lock();
        state.check_in_touch()?;
        look(&state.picture)
    }

    /// Returns once the picture has all that the engine had when this was called.
    pub async fn make_current(&self) -> Result<()> {
        let (demand, outcome) = oneshot::channel();
        self.demands.lock().push(demand);
        self.is_demanded.notify_one();
        timeout(CURRENT_TIMEOUT, outcome)
            .await
            .ok()
            .and_then(|sent| sent.ok())
            .unwrap_or_else(|| Err(out_of_touch()))
    }

    /// Waits until `look` finds something in the picture. It looks again after each change.
    pub async fn until<T>(&self, mut look: impl FnMut(&Picture) -> Option<T>) -> T {
        loop {
            let change = self.changes.notified();
            if let Ok(Some(found)) = self.read(|picture| Ok(look(picture))) {
                return found;
            }
            change.await;
        }
    }

    fn apply(&self, update: Update) {
        let mut state = self.state.lock();
        let was_out_of_touch = state.check_in_touch().is_err();
        state.heard = Some(Instant::now());
        let was_full = state.picture.is_metadata_full();
        let changed = state.picture.apply(update);
        if changed.is_empty() && !was_out_of_touch && was_full == state.picture.is_metadata_full() {
            return;
        }

        state.serial += 1;
        let serial = state.serial;
        if serial == 1 {
            state.floor = serial;
        } else {
            state.log.extend(changed.into_iter().map(|key| (serial, key)));
        }
        while state.log.len() > LOG_KEYS
            && let Some((forgotten, _)) = state.log.pop_front()
        {
            state.floor = forgotten;
        }
        self.changes.notify_waiters();
    }
}

#[async_trait]
impl LocalPicture for Mirror {
    async fn make_current(&self) -> Result<()> {
        self.make_current().await
    }

    fn view(&self) -> Result<Arc<PoolView>> {
        self.read(Picture::view)
    }
}

impl State {
    fn check_in_touch(&self) -> Result<()> {
        self.heard.filter(|heard| heard.elapsed() < STALE_AFTER).map(drop).ok_or_else(out_of_touch)
    }
}

fn out_of_touch() -> Error {
    Error::Unavailable("this server has lost touch with the engine".into())
}
