//! The lender's side of a loan.

use std::collections::VecDeque;

use millrace_protocol::{
    error::{Error, Result, errno},
    metadata::{Call, LoanId, LoanStep},
};
use millrace_telemetry::metrics::Counter;
use serde_bytes::ByteBuf;
use tokio::time::{Instant, timeout_at};

use super::{
    Job,
    loans::{LONGEST_LOAN, reply},
    rounds::Rounds,
};

static LOANS: Counter<0> =
    Counter::new("metadata_loans", "Times that one part of a split volume was lent to another", []);

impl Rounds<'_> {
    /// Sets a call aside while the part is held for a loan. It returns a call that is a step of that very loan.
    pub fn set_aside(&mut self, job: Job, holder: LoanId) -> Option<Job> {
        match job.call {
            Call::Loan(..) if self.check_route(&job).is_err() => reply(job.caller, errno(libc::EBUSY)),
            Call::Loan(loan, _) if loan == holder => return Some(job),
            Call::Loan(_, LoanStep::Lend { .. }) => {
                self.loans.requests.push(job);
                self.loans.refuse_rivals(holder);
            }
            Call::Loan(..) => self.loans.answer_stray(job),
            _ => self.arrived.push(job),
        }
        None
    }

    /// Begins to hold the part for a loan, and returns the steps of that loan that have arrived already.
    pub fn begin_holding(&mut self, holder: LoanId) -> VecDeque<Job> {
        self.loans.refuse_rivals(holder);
        let arrived = std::mem::take(&mut self.arrived);
        arrived.into_iter().filter_map(|job| self.set_aside(job, holder)).collect()
    }

    /// Lends the part to the first who has asked, if any has, and returns when it is back. The batch must be empty.
    pub async fn lend(&mut self) -> Result<()> {
        if self.loans.requests.is_empty() {
            return Ok(());
        }
        let first = self.loans.requests.remove(0);
        let Call::Loan(loan, _) = first.call else { return Ok(()) };
        if self.loans.returned.contains(&loan) || first.caller.is_closed() {
            reply(first.caller, errno(libc::EBUSY));
            return Ok(());
        }
        LOANS.with([]).inc();

        let deadline = Instant::now() + LONGEST_LOAN;
        let mut steps = self.begin_holding(loan);
        steps.push_front(first);
        loop {
            let Some(Job { call: Call::Loan(_, step), caller, .. }) = steps.pop_front() else {
                let job = timeout_at(deadline, self.queue.recv()).await.ok().flatten();
                let job =
                    job.ok_or_else(|| Error::Unavailable("a part of the volume was not returned".into()))?;
                steps.extend(self.set_aside(job, loan));
                continue;
            };
            self.check_membership()?;
            match step {
                LoanStep::Lend { is_copying } => {
                    if is_copying {
                        self.namespace.note_copy_waiting();
                    }
                    reply(caller, Ok(ByteBuf::from(self.namespace.store.fence.value.clone()).into()));
                }
                LoanStep::MakeWay { writer, changes } => {
                    let is_clear = self.namespace.make_way(writer, &changes);
                    reply(caller, if is_clear { Ok(().into()) } else { errno(libc::EAGAIN) });
                }
                LoanStep::Return { written, is_redivided } => {
                    reply(caller, Ok(().into()));
                    self.loans.note_returned(loan);
                    if is_redivided {
                        return Err(Error::Unavailable("the volume has been divided anew".into()));
                    }
                    return self
                        .namespace
                        .take_back(written.into_iter().map(ByteBuf::into_vec).collect())
                        .await;
                }
            }
        }
    }
}
