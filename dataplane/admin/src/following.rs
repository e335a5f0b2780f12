//! Keeping a picture of the pool in step with a metadata server's, by asking only for what has changed.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_protocol::{
    error::{Error, Result},
    picture::{Cursor, Extent, Head, News, Picture, Question, Update, Wait},
    view::PoolView,
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

/// Somewhere to ask for the news of one scope.
pub trait NewsSource: Sync {
    fn ask(&self, question: Question) -> impl Future<Output = Result<News>> + Send;
}

/// A picture of the pool that this process keeps anyway, and that its client therefore need not copy.
#[async_trait]
pub trait LocalPicture: Send + Sync {
    /// Returns once the picture has all that the engine had when this was called.
    async fn make_current(&self) -> Result<()>;

    fn view(&self) -> Result<Arc<PoolView>>;
}

/// How many times a fetch starts over before it gives up, when the server changes or forgets between pages.
const ATTEMPTS: usize = 4;

/// Fetches what takes a picture from `after` to a state of the server's, and returns that state's cursor with it. `map`
/// is the picture's sound head.
pub async fn fetch(
    source: &impl NewsSource,
    after: Option<Cursor>,
    map: Option<Head>,
    wait: Wait,
) -> Result<(Update, Cursor)> {
    let mut update = Update::default();
    let mut news = source.ask(Question::Since { after, wait, map }).await?;
    for _ in 0..ATTEMPTS {
        let cursor = news.cursor;
        let Extent::Page { next: mut next @ Some(_), has_map } = take_in(&mut update, news, true) else {
            return Ok((update, cursor));
        };
        let mut is_one_source = true;
        while let Some(key) = next {
            let page = source.ask(Question::From { key, has_map }).await?;
            is_one_source &= page.cursor.source == cursor.source;
            next =
                if let Extent::Page { next, .. } = take_in(&mut update, page, false) { next } else { None };
        }
        let after = is_one_source.then_some(cursor);
        news = source.ask(Question::Since { after, wait: Wait::UntilCurrent, map }).await?;
    }
    Err(Error::Unavailable("the pool changes faster than it can be read".into()))
}

/// Adds news to an update. A page that `is_first` begins the update afresh.
fn take_in(update: &mut Update, news: News, is_first: bool) -> Extent {
    if is_first && let Extent::Page { has_map, .. } = news.extent {
        *update = Update { is_whole: true, keeps_map: !has_map, ..Update::default() };
    }
    for (key, value) in news.entries {
        update.writes.insert(key.into_vec(), value.map(|value| value.into_vec()));
    }
    update.is_metadata_full = news.is_metadata_full;
    news.extent
}

/// How far a replica has come.
#[derive(Default)]
struct Progress {
    cursor: Option<Cursor>,
    /// When the last request began that made it current.
    current_as_of: Option<Instant>,
}

/// A picture that any number of tasks can bring up to date at once.
#[derive(Default)]
pub(crate) struct Replica {
    pub picture: Mutex<Picture>,
    /// It is locked while the replica is being made current.
    progress: tokio::sync::Mutex<Progress>,
}

impl Replica {
    /// Brings the picture up to date, as `wait` says. `patience` bounds the wait behind other callers.
    pub async fn advance(&self, source: &impl NewsSource, wait: Wait, patience: Duration) -> Result<()> {
        let asked = Instant::now();
        let turn = async || {
            let late = |_| Error::Unavailable("earlier requests are still waiting".into());
            timeout(patience, self.progress.lock()).await.map_err(late)
        };
        let mut progress = turn().await?;
        let after = progress.cursor;
        let map = self.picture.lock().sound_head();

        let (update, cursor) = if wait == Wait::ForChange && after.is_some() {
            // Others must not wait behind this, and so may have overtaken it when it ends.
            drop(progress);
            let fetched = fetch(source, after, map, wait).await?;
            progress = turn().await?;
            if progress.cursor != after {
                return Ok(());
            }
            fetched
        } else if progress.current_as_of.is_some_and(|began| began > asked) {
            return Ok(());
        } else {
            let began = Instant::now();
            let fetched = fetch(source, after, map, Wait::UntilCurrent).await?;
            progress.current_as_of = Some(began);
            fetched
        };
        self.picture.lock().apply(update);
        progress.cursor = Some(cursor);
        Ok(())
    }
}
