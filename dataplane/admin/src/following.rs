//! Keeping a picture of the pool in step with a metadata server's, by asking only for what has changed.

use std::time::Duration;

use millrace_protocol::{
    error::{Error, Result},
    picture::{Cursor, Extent, News, Picture, Question, Update, Wait},
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

/// Somewhere to ask for the news of one scope.
pub trait NewsSource: Sync {
    fn ask(&self, question: Question) -> impl Future<Output = Result<News>> + Send;
}

/// How many times a fetch starts over before it gives up, when the server changes or forgets between pages.
const ATTEMPTS: usize = 4;

/// Fetches what takes a picture from `after` to a state of the server's, and returns that state's cursor with it.
pub async fn fetch(source: &impl NewsSource, after: Option<Cursor>, wait: Wait) -> Result<(Update, Cursor)> {
    let mut update = Update::default();
    let mut news = source.ask(Question::Since(after, wait)).await?;
    for _ in 0..ATTEMPTS {
        let cursor = news.cursor;
        let mut next = match take_in(&mut update, news, true) {
            Extent::Changes | Extent::Page { next: None } => return Ok((update, cursor)),
            Extent::Page { next } => next,
        };
        let mut is_one_source = true;
        while let Some(from) = next {
            let page = source.ask(Question::From(from)).await?;
            is_one_source &= page.cursor.source == cursor.source;
            next = if let Extent::Page { next } = take_in(&mut update, page, false) { next } else { None };
        }
        news = source.ask(Question::Since(is_one_source.then_some(cursor), Wait::UntilCurrent)).await?;
    }
    Err(Error::Unavailable("the pool changes faster than it can be read".into()))
}

/// Adds news to an update. A page that `is_first` begins the update afresh.
fn take_in(update: &mut Update, news: News, is_first: bool) -> Extent {
    if is_first && news.extent != Extent::Changes {
        *update = Update { is_whole: true, ..Update::default() };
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

        let (update, cursor) = if wait == Wait::ForChange && after.is_some() {
            // Others must not wait behind this, and so may have overtaken it when it ends.
            drop(progress);
            let fetched = fetch(source, after, wait).await?;
            progress = turn().await?;
            if progress.cursor != after {
                return Ok(());
            }
            fetched
        } else if progress.current_as_of.is_some_and(|began| began > asked) {
            return Ok(());
        } else {
            let began = Instant::now();
            let fetched = fetch(source, after, Wait::UntilCurrent).await?;
            progress.current_as_of = Some(began);
            fetched
        };
        self.picture.lock().apply(update);
        progress.cursor = Some(cursor);
        Ok(())
    }
}
