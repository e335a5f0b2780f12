//! The answers that a session may reuse, under cache grants that the volume's owner can recall.
//!
//! A grant makes the next change to its inode wait for a recall, so one is asked for only when a question is repeated.
//! A recall is for all of a session's grants at once. The session acknowledges it by moving to the next grant epoch.

use std::num::NonZeroUsize;

use lru::LruCache;
use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::Result,
    inode::Name,
    metadata::{Query, Reply},
};
use tokio::time::Instant;

const REMEMBERED_QUESTIONS: NonZeroUsize = NonZeroUsize::new(8192).expect("not zero");

/// A query whose answer can come with a grant.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Question {
    Lookup(InodeId, Name),
    Attr(InodeId),
    Map(InodeId),
}

impl Question {
    pub fn of(query: &Query) -> Option<Self> {
        Some(match query {
            Query::Lookup { parent, name } => Self::Lookup(*parent, name.clone()),
            Query::GetAttr(inode) => Self::Attr(*inode),
            Query::Map { inode, offset: 0 } => Self::Map(*inode),
            _ => return None,
        })
    }
}

/// The owner's reply to a call, and for how long it stays true.
#[derive(Clone)]
pub struct Answer {
    pub reply: Result<Reply>,
    /// Until when the session may reuse it, unless it is recalled.
    pub granted_until: Instant,
    /// Until when a kernel may cache it, which nothing can recall.
    pub cache_until: Instant,
}

/// What is known of a question.
pub enum Found {
    Answer(Box<Answer>),
    /// It has been asked before, so a grant is likely to pay.
    Repeated {
        grant_epoch: u64,
    },
    New,
}

/// How a call that watches for a recall ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Watched {
    Recalled,
    NotRecalled,
    Failed,
}

pub struct CacheGrants {
    pub grant_epoch: u64,
    /// A question with no answer has been asked before, but has no grant.
    answers: LruCache<Question, Option<Box<Answer>>>,
    /// While a task is watching for a recall: when the last grant ends.
    watched_until: Option<Instant>,
}

impl Default for CacheGrants {
    fn default() -> Self {
        Self { grant_epoch: 0, answers: LruCache::new(REMEMBERED_QUESTIONS), watched_until: None }
    }
}

impl CacheGrants {
    /// Looks for an answer, and notes that the question has been asked.
    pub fn find(&mut self, question: &Question) -> Found {
        match self.answers.get(question) {
            Some(Some(answer)) if answer.granted_until > Instant::now() => Found::Answer(answer.clone()),
            Some(_) => Found::Repeated { grant_epoch: self.grant_epoch },
            None => {
                self.answers.put(question.clone(), None);
                Found::New
            }
        }
    }

    /// Keeps an answer, unless a recall has overtaken it. Returns whether the caller must start watching.
    pub fn keep(&mut self, grant_epoch: u64, question: Question, answer: Answer) -> bool {
        if grant_epoch != self.grant_epoch {
            return false;
        }
        let was_watched = self.watched_until.is_some();
        self.watched_until = self.watched_until.max(Some(answer.granted_until));
        self.answers.put(question, Some(answer.into()));
        !was_watched
    }

    /// Takes the outcome of a watch, and returns whether to watch again. No answer is kept while nobody watches.
    pub fn note_watched(&mut self, watched: Watched) -> bool {
        let has_grants = self.watched_until.is_some_and(|until| until > Instant::now());
        if watched == Watched::NotRecalled && has_grants {
            return true;
        }

        for (_, answer) in &mut self.answers {
            *answer = None;
        }
        if watched == Watched::Recalled {
            // The next watch tells the owner of the new grant epoch.
            self.grant_epoch += 1;
        } else {
            self.watched_until = None;
        }
        self.watched_until.is_some()
    }
}
