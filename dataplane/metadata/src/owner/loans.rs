//! Loans, by which a call that spans several parts of a volume runs at one. `lending` and `borrowing` are the two sides.
//!
//! ```text
//! borrower                          lender
//!    │── Lend ───────────────────────▶│ commits its batch, and then does nothing
//!    │◀─ its owner key ───────────────│
//!    │── MakeWay ────────────────────▶│ recalls its clients' grants on what will change
//!    │ commits one batch, guarded     │
//!    │ on both owner keys             │
//!    │── Return, with the keys ──────▶│ forgets those keys, and goes on
//! ```
//!
//! # Invariants
//!
//! - A lender answers nothing during a loan. If the loan is not returned in time it stops, and its successor's new owner
//!   key fences the borrower's batch. No crash therefore leaves anything half done.
//! - Nobody waits for a recall or for a dead owner while holding a loan. The call is put off, and the loans are returned.
//! - A borrower waits only for one with a higher loan id, and is otherwise refused, so none wait in a circle.
//!
//! # Trade-offs
//!
//! A whole part stops for a few milliseconds, for the sake of a few keys. That needs no locks within a part, and all the
//! calls that wait for the same parts share one loan.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use millrace_protocol::{
    error::{Result, errno},
    metadata::{Call, LoanId, LoanStep, Reply, Response},
};
use tokio::{sync::oneshot, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::Job;

/// How long a lender waits for its loan to be returned.
pub(super) const LONGEST_LOAN: Duration = Duration::from_secs(4);
/// A call that is put off is tried again after a random time, of up to this at first and then twice as long each time.
const FIRST_REST: Duration = Duration::from_millis(2);
const LONGEST_REST: Duration = Duration::from_millis(128);
const REMEMBERED_RETURNS: usize = 64;

/// A call that needs other parts.
pub(super) struct Crossing {
    pub job: Job,
    pub due: Instant,
    rest: Duration,
}

impl Crossing {
    pub fn put_off(mut self) -> Self {
        self.due = Instant::now() + self.rest.mul_f64(fastrand::f64());
        self.rest = LONGEST_REST.min(2 * self.rest);
        self
    }
}

pub(super) struct Loans {
    pub crossings: Vec<Crossing>,
    /// Whether sessions are due to expire, which needs every part.
    pub is_expiry_due: bool,
    /// The `Lend` calls that have yet to be answered.
    pub requests: Vec<Job>,
    /// The last loans that were returned, perhaps before their `Lend` arrived.
    pub returned: VecDeque<LoanId>,
    /// The parts that have failed to answer, each with a task that ends when it does.
    pub unreachable: BTreeMap<u8, AbortOnDropHandle<Result<()>>>,
}

impl Loans {
    pub fn new() -> Self {
        Self {
            crossings: Vec::new(),
            is_expiry_due: false,
            requests: Vec::new(),
            returned: VecDeque::new(),
            unreachable: BTreeMap::new(),
        }
    }

    /// Calls that are put off run in any order, so a client's later `Open` takes the place of its earlier one.
    pub fn add_crossing(&mut self, job: Job) {
        if let Call::Open { client, .. } = &job.call {
            self.crossings.retain(
                |crossing| !matches!(&crossing.job.call, Call::Open { client: other, .. } if other == client),
            );
        }
        self.crossings.push(Crossing { job, due: Instant::now(), rest: FIRST_REST });
    }

    /// When there is next something to lend or to borrow.
    pub fn next_due(&self) -> Option<Instant> {
        let lending = (!self.requests.is_empty()).then(Instant::now);
        self.crossings.iter().map(|crossing| crossing.due).chain(lending).min()
    }

    /// Answers a step of a loan that is not running.
    pub fn answer_stray(&mut self, Job { call, caller, .. }: Job) {
        let Call::Loan(loan, LoanStep::Return { .. }) = call else {
            return reply(caller, errno(libc::ESTALE));
        };
        self.note_returned(loan);
        reply(caller, Ok(().into()));
    }

    pub fn note_returned(&mut self, loan: LoanId) {
        if self.returned.len() == REMEMBERED_RETURNS {
            self.returned.pop_front();
        }
        self.returned.push_back(loan);
    }

    /// Refuses the borrowers that must not wait for this loan.
    pub fn refuse_rivals(&mut self, holder: LoanId) {
        for job in
            self.requests.extract_if(.., |job| matches!(job.call, Call::Loan(loan, _) if loan > holder))
        {
            reply(job.caller, errno(libc::EBUSY));
        }
    }
}

pub(super) fn reply(caller: oneshot::Sender<Response>, outcome: Result<Reply>) {
    let _ = caller.send(outcome.into());
}
