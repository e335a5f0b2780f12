//! The borrower's side of a loan.

use std::{collections::BTreeSet, pin::pin, time::Duration};

use futures::future::join_all;
use millrace_protocol::{
    division::Redivision,
    error::{Error, Result},
    metadata::{Call, LoanId, LoanStep, Part, Reply, Request},
};
use serde_bytes::ByteBuf;
use tokio::{
    sync::oneshot,
    task::JoinHandle,
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Job,
    loans::{Crossing, LONGEST_LOAN},
    rounds::{Rounds, Turn},
};
use crate::{
    keys,
    namespace::{parts::Needs, transaction::Fence},
};

/// How long a borrower waits for a lender's answer, and for how long it starts more calls under one loan.
const LENDER_TIMEOUT: Duration = Duration::from_secs(1);
const WORKING_TIME: Duration = Duration::from_millis(50);

/// One attempt to run the calls that need other parts.
struct Borrowing {
    loan: LoanId,
    /// The parts that have been asked for, whether or not they were lent.
    asked: BTreeSet<u8>,
    /// Whether the quota has been gathered into this part.
    has_gathered: bool,
}

impl Rounds<'_> {
    /// Whether an idle owner can stop. The first part collects what the others have let go, so they wake it as they stop.
    pub async fn may_retire(&mut self) -> Result<bool> {
        if self.owner.part > 0 {
            self.wake(0);
            return Ok(true);
        }
        let is_split = self.namespace.store.territory.is_split();
        Ok(!(is_split && (self.namespace.collect_let_go().await? || self.merge_idle_volume())))
    }

    /// Has the volume merged if it split by itself, and returns whether it will be.
    fn merge_idle_volume(&mut self) -> bool {
        let division = &self.namespace.store.territory.division;
        let will_merge = !division.is_chosen;
        if will_merge {
            let merge = Redivision { parts: 1, widen: Vec::new(), replaces: Some(division.generation) };
            self.loans.add_crossing(Job {
                call: Call::Divide(merge),
                generation: None,
                caller: oneshot::channel().0,
            });
        }
        will_merge
    }

    /// Sends one step of a loan. The future needs nothing of the owner.
    fn ask<T>(
        &self,
        part: u8,
        loan: LoanId,
        step: LoanStep,
    ) -> impl Future<Output = Result<T>> + Send + use<T>
    where
        T: TryFrom<Reply, Error = Error>,
    {
        let generation = self.namespace.store.territory.division.generation;
        let request = Request::Part(
            Part { volume: self.owner.volume, generation, index: part },
            Call::Loan(loan, step),
        );
        let peers = self.owner.peers.clone();
        async move { peers.call(request).await }
    }

    /// Starts a part's owner if it has none, by returning a loan that was never made. The task ends when the part answers.
    fn wake(&self, part: u8) -> JoinHandle<Result<()>> {
        tokio::spawn(self.ask(part, LoanId(0), LoanStep::Return { written: Vec::new(), is_redivided: false }))
    }

    /// Waits for a lender, and meanwhile turns away those who must not wait for this part.
    async fn while_holding<T>(&mut self, loan: LoanId, wait: impl Future<Output = T>) -> T {
        self.begin_holding(loan);
        let mut wait = pin!(wait);
        loop {
            tokio::select! {
                biased;
                outcome = &mut wait => return outcome,
                Some(job) = self.queue.recv() => drop(self.set_aside(job, loan)),
            }
        }
    }

    /// The parts that are needed and are not held.
    fn lacking(&self, needs: &Needs) -> BTreeSet<u8> {
        let all = 0..self.namespace.store.territory.division.parts;
        let is_needed = |part: &u8| !matches!(needs, Needs::Parts(parts) if !parts.contains(part));
        all.filter(is_needed).filter(|part| !self.namespace.store.holds(*part)).collect()
    }

    /// Runs the calls that need other parts and are due. The batch must be empty.
    pub async fn borrow(&mut self) -> Result<()> {
        let now = Instant::now();
        let due = Vec::from_iter(self.loans.crossings.extract_if(.., |crossing| crossing.due <= now));
        let is_expiry_due = std::mem::take(&mut self.loans.is_expiry_due);
        if due.is_empty() && !is_expiry_due {
            return Ok(());
        }
        self.loans.unreachable.retain(|_, probe| !probe.is_finished());

        let mut borrowing =
            Borrowing { loan: LoanId(fastrand::u64(..)), asked: BTreeSet::new(), has_gathered: false };
        self.acquire(&mut borrowing, &due, is_expiry_due).await?;
        let began = Instant::now();
        for crossing in due {
            if self.namespace.is_redivided || began.elapsed() > WORKING_TIME {
                self.loans.crossings.push(crossing);
            } else {
                self.run_crossing(&mut borrowing, crossing).await?;
            }
        }
        if !self.namespace.is_redivided {
            if is_expiry_due {
                self.namespace.expire_sessions().await?;
            }
            if borrowing.has_gathered {
                self.namespace.reshare_quota(None).await?;
            }
        }

        // After an error the commit may yet land, so the lenders are left to time out and fence it.
        self.end_round().await?;
        let written = Vec::from_iter(self.namespace.end_loans().into_iter().map(ByteBuf::from));
        let is_redivided = self.namespace.is_redivided;
        for part in borrowing.asked {
            let returning = self.ask::<()>(
                part,
                borrowing.loan,
                LoanStep::Return { written: written.clone(), is_redivided },
            );
            tokio::spawn(timeout(LONGEST_LOAN, returning));
        }
        if is_redivided { Err(Error::Unavailable("the volume has been divided anew".into())) } else { Ok(()) }
    }

    /// Borrows what the calls need, as far as it is to be had. What one part holds can show that another is needed.
    async fn acquire(
        &mut self,
        borrowing: &mut Borrowing,
        due: &[Crossing],
        is_expiry_due: bool,
    ) -> Result<()> {
        loop {
            let mut all_needs = Vec::from_iter(is_expiry_due.then_some(Needs::Everything));
            for crossing in due {
                all_needs.push(self.namespace.needs(&crossing.job.call).await?);
            }
            let is_hopeless =
                |part: &u8| borrowing.asked.contains(part) || self.loans.unreachable.contains_key(part);
            let hopeful = all_needs
                .iter()
                .map(|needs| self.lacking(needs))
                .filter(|parts| !parts.iter().any(is_hopeless));
            let wanted: BTreeSet<u8> = hopeful.flatten().collect();
            if wanted.is_empty() {
                return Ok(());
            }

            let is_copying = self.namespace.is_awaiting_drains();
            let mut requests = Vec::new();
            for &part in &wanted {
                requests.push(timeout(
                    LENDER_TIMEOUT,
                    self.ask::<ByteBuf>(part, borrowing.loan, LoanStep::Lend { is_copying }),
                ));
            }
            borrowing.asked.extend(&wanted);
            for (part, answer) in
                wanted.into_iter().zip(self.while_holding(borrowing.loan, join_all(requests)).await)
            {
                match answer {
                    Ok(Ok(value)) => {
                        let fence =
                            Fence { key: keys::owner(self.owner.volume, part), value: value.into_vec() };
                        self.namespace.store.borrow(part, fence);
                    }
                    Ok(Err(Error::Errno(_))) => {}
                    Ok(Err(Error::Divided(_) | Error::NoSuchVolume)) => self.namespace.check_fence().await?,
                    Ok(Err(_)) | Err(_) => {
                        let probe = self.wake(part);
                        self.loans.unreachable.insert(part, AbortOnDropHandle::new(probe));
                    }
                }
            }
        }
    }

    /// Runs a call if all that it needs is held and no grant is in its way, and otherwise puts it off.
    async fn run_crossing(&mut self, borrowing: &mut Borrowing, crossing: Crossing) -> Result<()> {
        let needs = self.namespace.needs(&crossing.job.call).await?;
        if !self.lacking(&needs).is_empty() {
            self.loans.crossings.push(crossing.put_off());
            return Ok(());
        }
        if needs == Needs::Everything {
            self.namespace.gather_parts().await?;
            borrowing.has_gathered = true;
        }

        let mut is_clear = true;
        if let Call::Mutate(tenure, _, mutation) = &crossing.job.call {
            let writer = tenure.writer;
            for (part, changes) in self.namespace.changes_by_part(*tenure, mutation).await? {
                is_clear &= if part == self.owner.part {
                    self.namespace.make_way(writer, &changes)
                } else {
                    let asking = timeout(
                        LENDER_TIMEOUT,
                        self.ask::<()>(part, borrowing.loan, LoanStep::MakeWay { writer, changes }),
                    );
                    self.while_holding(borrowing.loan, asking).await == Ok(Ok(()))
                };
            }
        }
        if is_clear {
            self.answer(crossing.job, Turn::AfterBatch).await
        } else {
            self.loans.crossings.push(crossing.put_off());
            Ok(())
        }
    }
}
