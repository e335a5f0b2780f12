//! Choosing the way of each call to a relaxed volume: the log, the overlay, or the owner.

use std::sync::Arc;

use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::Error as MetadataError,
    inode::{Attr, Time, cookie},
    metadata::{Advice, Call, Listing, MAX_LISTED_ATTRS, Mutation, OwnershipStep, Query, Reply},
};
use millrace_telemetry::metrics::Counter;
use serde_bytes::ByteBuf;
use tokio::time::Instant;

use super::{
    log::{Action, Record},
    overlay::{Effect, Overlay, Source},
    rules::{self, Decision, Gap, Obstacle},
    state::{Held, KERNEL_TERM, Phase, Relaxed, State},
};
use crate::{
    error::{Error, Result},
    session::{Context, Session},
};

const ENDED: Error = Error::Metadata(MetadataError::SessionEnded);

static LOGGED: Counter<0> = Counter::new(
    "client_logged_changes",
    "Changes to relaxed volumes that returned before they were durable",
    [],
);

/// Bytes that may carry a small file on from its end.
#[derive(Clone, Copy)]
pub struct Extension<'a> {
    pub inode: InodeId,
    /// `None` is wherever the file ends.
    pub offset: Option<u64>,
    pub bytes: &'a [u8],
    pub written: Time,
}

#[expect(clippy::large_enum_variant, reason = "it is matched at once, and a box would cost every call")]
enum Route {
    /// It has been logged or refused.
    Done(Result<Reply>),
    Fetch {
        delegation: u64,
        gap: Gap,
        is_whole: bool,
    },
    Durable(Durable),
}

/// A change that the owner is to make before it returns.
#[derive(Clone, Copy)]
struct Durable {
    /// The change of the log that must be applied first.
    after: u64,
    claimed_bytes: u64,
    busy: Option<Busy>,
}

#[derive(Clone, Copy)]
struct Busy {
    delegation: u64,
    inode: InodeId,
}

/// Keeps a durable change counted and its inode busy, until it has an outcome or its caller gives up.
struct Passage<'a> {
    relaxed: &'a Relaxed,
    change: Durable,
    /// Whether the overlay is known to agree with the outcome.
    is_settled: bool,
}

impl Drop for Passage<'_> {
    fn drop(&mut self) {
        let mut state = self.relaxed.state.lock();
        state.durable_changes -= 1;
        state.allowance.settled += self.change.claimed_bytes;
        if let Some(Busy { delegation, inode }) = self.change.busy
            && let Some(held) = state.held(delegation)
        {
            held.busy.remove(&inode);
            held.last_change = Instant::now();
            if !self.is_settled {
                self.relaxed.end(held);
            }
        }
        self.relaxed.progress.notify_waiters();
    }
}

/// The inode that a mutation changes if it cannot be logged, and the most bytes that it can add to the volume.
fn footprint(mutation: &Mutation) -> Option<(InodeId, u64)> {
    Some(match *mutation {
        Mutation::Commit(ref commit) => {
            (commit.inode, commit.pieces.iter().map(|piece| piece.extent.len).sum())
        }
        Mutation::Copy { inode, len, .. } | Mutation::Borrow { inode, len, .. } => (inode, len),
        Mutation::Own(inode, OwnershipStep::Sync { stored_bytes, .. }) => (inode, stored_bytes),
        Mutation::SetAttr(inode, _)
        | Mutation::Own(inode, _)
        | Mutation::Allocate { inode, .. }
        | Mutation::SetXattr { inode, .. }
        | Mutation::SetAccessAcl { inode, .. }
        | Mutation::SetLock { inode, .. }
        | Mutation::DropLocks { inode, .. } => (inode, 0),
        _ => return None,
    })
}

impl Held {
    /// Lets the kernel cache an answer from the overlay.
    fn lend_to_kernel(&mut self, context: &mut Context) {
        let until = self.term_ends.min(Instant::now() + KERNEL_TERM);
        self.kernel_until = self.kernel_until.max(until);
        context.cache_until = Some(until);
        context.advice = Advice::None;
    }
}

impl Relaxed {
    /// Whether the overlay can be used. One that cannot is on its way out.
    fn is_usable(&self, held: &mut Held) -> bool {
        if !held.is_ending && (held.term_ends <= Instant::now() || held.overlay.is_full()) {
            self.end(held);
        }
        !held.is_ending
    }

    /// Chooses a mutation's way, or returns `None` if it must wait.
    fn route(
        &self,
        session: &Arc<Session>,
        state: &mut State,
        context: &mut Context,
        mutation: &Mutation,
    ) -> Option<Route> {
        let is_loggable = rules::is_loggable(mutation);
        let mut change = Durable { after: state.log.last, claimed_bytes: 0, busy: None };
        match &mut state.phase {
            Phase::Durable { retry_at } if is_loggable && *retry_at <= Instant::now() => {
                state.phase = Phase::Taking;
                tokio::spawn(session.clone().take_and_hold());
                return None;
            }
            Phase::Durable { .. } | Phase::GivingBack => {}
            Phase::Taking => return None,
            Phase::Ended => return Some(Route::Done(Err(ENDED))),
            Phase::Held(held) => {
                if !self.is_usable(held) {
                    return None;
                }
                if is_loggable {
                    let time = context.time.unwrap_or_else(Time::now);
                    match rules::decide(&held.overlay, mutation, time) {
                        Ok(decision) => return self.log_mutation(state, context, mutation, time, decision),
                        Err(Obstacle::Refused(errno)) => {
                            return Some(Route::Done(Err(Error::from_errno(errno))));
                        }
                        Err(Obstacle::Unknown(gap)) => {
                            let is_whole =
                                matches!(gap, Gap::Name { parent, .. } if held.overlay.note_miss(parent));
                            return Some(Route::Fetch { delegation: held.number, gap, is_whole });
                        }
                        Err(Obstacle::Undecidable) => {}
                    }
                }

                // A change of names that is made behind the overlay's back would leave it wrong.
                let Some((inode, bytes)) = footprint(mutation) else {
                    self.end(held);
                    return None;
                };
                if !held.busy.insert(inode) {
                    return None;
                }
                change.busy = Some(Busy { delegation: held.number, inode });
                // No quota is larger, and the counts must not overflow.
                change.claimed_bytes = bytes.min(1 << 50);
            }
        }
        state.durable_changes += 1;
        state.allowance.claimed += change.claimed_bytes;
        Some(Route::Durable(change))
    }

    fn log_mutation(
        &self,
        state: &mut State,
        context: &mut Context,
        mutation: &Mutation,
        time: Time,
        Decision { effect, reply }: Decision,
    ) -> Option<Route> {
        let action = Action::Mutate {
            mutation: mutation.clone(),
            created: effect.created,
            origin: context.origin,
            reply: Box::new(reply.clone()),
        };
        self.log(state, context, Record { time, action }, effect)?;
        Some(Route::Done(Ok(reply)))
    }

    /// Adds a change to the log and to the overlay, or returns `None` if it must wait.
    fn log(&self, state: &mut State, context: &mut Context, change: Record, effect: Effect) -> Option<()> {
        let Phase::Held(held) = &mut state.phase else { return None };
        if !state.log.has_room() || effect.attrs.iter().any(|attr| held.busy.contains(&attr.id)) {
            return None;
        }

        let due = state.log.due();
        match state.log.push(change) {
            Ok(file) => context.retain(file),
            Err(error) => {
                tracing::warn!(%error, "cannot write the mount's journal, so changes wait until they are durable");
                self.end(held);
                return None;
            }
        }
        held.overlay.apply(effect, state.log.last);
        held.last_change = Instant::now();
        held.lend_to_kernel(context);
        LOGGED.with([]).inc();
        if state.log.due() != due {
            self.work.notify_one();
        }
        Some(())
    }

    /// Logs a write if it can be. It returns `None` if the write must wait, and `Some(None)` if it must be committed.
    fn try_extend(&self, state: &mut State, extension: Extension<'_>) -> Option<Option<Attr>> {
        let Extension { inode, offset, bytes, written } = extension;
        let len = bytes.len() as u64;
        let Phase::Held(held) = &mut state.phase else { return Some(None) };
        let is_affordable = state.allowance.claimed + len <= state.allowance.limit;
        if !is_affordable || !self.is_usable(held) {
            return Some(None);
        }
        let Some(attr) = rules::extend(&held.overlay, inode, offset, len, written) else { return Some(None) };

        let action = Action::Extend {
            inode,
            offset: attr.size - len,
            is_append: offset.is_none(),
            bytes: ByteBuf::from(bytes),
        };
        let effect = Effect { attrs: vec![attr], ..Effect::default() };
        self.log(state, &mut Context::default(), Record { time: written, action }, effect)?;
        state.allowance.claimed += len;
        Some(Some(attr))
    }

    /// Changes the overlay, unless its delegation has ended.
    fn learn(&self, delegation: u64, change: impl FnOnce(&mut Overlay)) {
        if let Some(held) = self.state.lock().held(delegation) {
            change(&mut held.overlay);
        }
    }
}

impl Session {
    /// Waits, up to the I/O timeout, until `look` finds something in the state. It fails once the session has ended.
    async fn wait_in<T>(
        &self,
        relaxed: &Relaxed,
        mut look: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<T> {
        let found =
            relaxed.wait_for(|state| if self.has_ended() { Some(Err(ENDED)) } else { look(state).map(Ok) });
        self.pool.in_time(found).await?
    }

    /// Returns once the log has been applied up to this change.
    async fn await_applied(&self, relaxed: &Relaxed, change: u64) -> Result<()> {
        let is_applied = |state: &mut State| {
            if state.log.applied < change && state.wanted < change {
                state.wanted = change;
                relaxed.work.notify_one();
            }
            (state.log.applied >= change).then_some(())
        };
        self.wait_in(relaxed, is_applied).await
    }

    /// Returns once every change that has returned is durable. A strict volume's always are.
    pub async fn flush_log(&self) -> Result<()> {
        let Some(relaxed) = &self.relaxed else { return Ok(()) };
        let Some(last) = relaxed.state.lock().log.last_unapplied() else { return Ok(()) };
        self.await_applied(relaxed, last).await
    }

    /// Whether the session has the volume's delegation.
    pub fn is_delegated(&self) -> bool {
        self.relaxed.as_ref().is_some_and(|relaxed| matches!(relaxed.state.lock().phase, Phase::Held(_)))
    }

    /// A file's attributes, if they can be had with no request.
    pub fn known_attr(&self, inode: InodeId) -> Option<Attr> {
        if let Some(relaxed) = &self.relaxed
            && let State { phase: Phase::Held(held), log, .. } = &mut *relaxed.state.lock()
            && held.overlay.changed_by(inode) > log.applied
        {
            let is_usable = relaxed.is_usable(held) && !self.has_ended();
            return held.overlay.attr(inode).filter(|attr| is_usable && attr.links > 0);
        }
        self.granted_attr(inode)
    }

    /// Logs a write, and returns the file's new attributes. `None` means that it must be stored and committed instead.
    pub async fn log_write(&self, extension: Extension<'_>) -> Result<Option<Attr>> {
        let Some(relaxed) = &self.relaxed else { return Ok(None) };
        self.wait_in(relaxed, |state| relaxed.try_extend(state, extension)).await
    }

    /// Logs a mutation if it can, and otherwise has the owner make it, after the log.
    pub(in crate::session) async fn mutate_relaxed(
        self: &Arc<Self>,
        relaxed: &Relaxed,
        context: &mut Context,
        mutation: Mutation,
    ) -> Result<Reply> {
        let change = loop {
            match self.wait_in(relaxed, |state| relaxed.route(self, state, context, &mutation)).await? {
                Route::Done(reply) => return reply,
                Route::Durable(change) => break change,
                Route::Fetch { delegation, gap, is_whole } => {
                    match self.fill(relaxed, delegation, gap, is_whole).await {
                        // The owner has the right error for the mutation, and gives it once the delegation has ended.
                        Err(Error::Metadata(MetadataError::Errno(_))) => {
                            if let Some(held) = relaxed.state.lock().held(delegation) {
                                relaxed.end(held);
                            }
                        }
                        filled => filled?,
                    }
                }
            }
        };

        let mut passage = Passage { relaxed, change, is_settled: false };
        self.await_applied(relaxed, change.after).await?;
        let is_xattr = matches!(mutation, Mutation::SetXattr { .. });
        let reply = self.mutate_durably(context, mutation).await;
        let Some(Busy { delegation, inode }) = change.busy else { return reply };

        let learned = match &reply {
            Ok(Reply::Attr(attr) | Reply::Copied((_, attr))) => Ok(Some(*attr)),
            Ok(_) if is_xattr => self.fetch(Query::GetAttr(inode)).await.map(Some),
            Ok(_) | Err(Error::Metadata(MetadataError::Errno(_) | MetadataError::Moved)) => Ok(None),
            Err(error) => Err(error.clone()),
        };
        if let Ok(Some(attr)) = learned {
            relaxed.learn(delegation, |overlay| overlay.replace(attr));
        }
        passage.is_settled = learned.is_ok();
        reply
    }

    /// Asks the owner, past the overlay and the cache.
    async fn fetch<T: TryFrom<Reply, Error = MetadataError>>(&self, query: Query) -> Result<T> {
        self.call(&mut Context::default(), Call::Query(self.tenure, query)).await
    }

    /// Fetches what the overlay lacks. With `is_whole`, it fetches all of a name's directory.
    async fn fill(&self, relaxed: &Relaxed, delegation: u64, gap: Gap, is_whole: bool) -> Result<()> {
        match gap {
            Gap::Attr(inode) => {
                let attr = self.fetch(Query::GetAttr(inode)).await?;
                relaxed.learn(delegation, |overlay| overlay.learn_attr(attr));
            }
            Gap::Parent(directory) => {
                let listing: Listing =
                    self.fetch(Query::List { directory, after: 0, limit: 1, with_attrs: false }).await?;
                relaxed.learn(delegation, |overlay| overlay.learn_parent(directory, listing.parent));
            }
            Gap::Name { parent, .. } if is_whole => self.fill_directory(relaxed, delegation, parent).await?,
            Gap::Name { parent, name } => {
                let found = match self.fetch(Query::Lookup { parent, name: name.clone() }).await {
                    Err(error) if error.errno() == libc::ENOENT => None,
                    found => Some(found?),
                };
                relaxed.learn(delegation, |overlay| overlay.learn_name(parent, &name, found));
            }
        }
        Ok(())
    }

    async fn fill_directory(&self, relaxed: &Relaxed, delegation: u64, directory: InodeId) -> Result<()> {
        let mut after = 0;
        loop {
            let query = Query::List { directory, after, limit: MAX_LISTED_ATTRS, with_attrs: true };
            let Listing { parent, entries, attrs } = self.fetch(query).await?;
            let last = entries.get(MAX_LISTED_ATTRS as usize - 1).map(|last| cookie(&last.name));
            relaxed.learn(delegation, |overlay| {
                overlay.learn_parent(directory, parent);
                for (entry, attr) in entries.iter().zip(attrs) {
                    overlay.learn_name(directory, &entry.name, Some(attr));
                }
                if last.is_none() {
                    overlay.learn_whole(directory);
                }
            });
            // From just before the last cookie, which another name could share.
            let Some(last) = last else { return Ok(()) };
            after = last - 1;
        }
    }

    /// Answers a query from the overlay if it can, and otherwise as for a strict volume.
    pub(in crate::session) async fn query_relaxed(
        self: &Arc<Self>,
        relaxed: &Relaxed,
        context: &mut Context,
        query: Query,
    ) -> Result<Reply> {
        loop {
            let choose = |state: &mut State| {
                let Phase::Held(held) = &mut state.phase else { return Some(None) };
                if !relaxed.is_usable(held) {
                    return None;
                }
                let source = held.overlay.source(&query, state.log.last);
                if matches!(source, Source::Overlay(_)) {
                    held.lend_to_kernel(context);
                }
                Some(Some((held.number, source)))
            };
            let (delegation, after) = match self.wait_in(relaxed, choose).await? {
                None => return self.query_owner(context, query).await,
                Some((_, Source::Overlay(reply))) => return Ok(reply?),
                Some((delegation, Source::Owner { after })) => (delegation, after),
            };

            self.await_applied(relaxed, after).await?;
            let mut reply = self.query_owner(context, query.clone()).await?;
            // If the overlay has gone meanwhile, nothing says what the answer lacks.
            if let Some(held) = relaxed.state.lock().held(delegation) {
                held.overlay.correct(&mut reply);
                return Ok(reply);
            }
        }
    }
}
