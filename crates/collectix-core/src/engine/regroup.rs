//! Carries a `shrink` or a `grow` from its decision to the next group. [`growth`](crate::growth) describes the steps.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Action, Engine, Finished, Success};
use crate::detector::Regrouping;
use crate::frame::GroupId;
use crate::growth::{Applicant, MAX_APPLICANTS, Nomination, Sizes};
use crate::link::Link;
use crate::membership::AgreementCall;
use crate::operation::Operation;

/// The processes that have applied to this rank.
#[derive(Default)]
pub(super) struct Applicants {
    waiting: Vec<Applicant>,
    /// The keys of the latest that were admitted. The transport may still report them, until it hears of that.
    admitted: VecDeque<u64>,
}

impl Applicants {
    pub fn nominate(&self, sizes: Sizes) -> Arc<Nomination> {
        Arc::new(Nomination { sizes, applicants: self.waiting.clone() })
    }
}

impl<L: Link + ?Sized, O: Operation> Engine<L, O> {
    /// Takes the list of all the processes that are waiting at this rank's transport, oldest first.
    pub fn handle_applicants(&mut self, mut waiting: Vec<Applicant>) {
        waiting.retain(|applicant| !self.applicants.admitted.contains(&applicant.key));
        waiting.truncate(MAX_APPLICANTS);
        self.applicants.waiting = waiting;
        self.membership.renominate(|sizes| self.applicants.nominate(sizes));
    }

    /// How many processes wait to be admitted, as far as this rank knows.
    pub fn applicants(&self) -> usize {
        self.applicants.waiting.len()
    }

    /// Ends the call with the next group. If the decision admits newcomers, the call goes on in their transitional group.
    pub(super) fn regroup(
        &mut self,
        Regrouping { group, decision, sizes, record, operation }: Regrouping<O>,
    ) {
        let old = self.groups.open.get_mut(&group).expect("a group stays open while it has a call");
        let roster = old.queue.roster.successor(&decision);
        // A call that is tried again finds its transitional group open, with the promises that this rank made in it.
        let is_repeated = old.transition.is_some();
        old.transition = roster.transition.map(|_| roster.id);
        let roster = Arc::new(roster);
        if roster.can_grow() && !is_repeated {
            self.actions.push(Action::Regrouped(Arc::clone(&roster), decision.admitted.clone()));
        }
        if roster.transition.is_none() {
            return self.finished.push(Finished {
                record,
                operation,
                result: Ok(Success::Regrouped(roster)),
            });
        }
        if !is_repeated {
            self.open(Arc::clone(&roster));
            let Applicants { waiting, admitted } = &mut self.applicants;
            admitted.extend(decision.admitted.iter().map(|applicant| applicant.key));
            admitted.drain(..admitted.len().saturating_sub(2 * MAX_APPLICANTS));
            let waiting = std::mem::take(waiting);
            self.handle_applicants(waiting);
        }
        let nomination = sizes.map(|sizes| self.applicants.nominate(sizes));
        self.membership.start_regrouping(&roster, nomination, AgreementCall { record, operation });
        self.timers.tick_within(std::time::Duration::ZERO);
    }

    /// Lets go of the links to the former members that have gone, or a job whose ranks come and go would run out of memory.
    pub(super) fn release_former_members(&mut self) {
        let is_former = |peer| self.groups.is_former_member(peer);
        self.detector.forget_peers(is_former);
        self.actions.extend(self.mux.release(is_former).into_iter().map(Action::Release));
    }

    /// The transitional group in which a group's `grow` has gone on, if it has.
    pub(super) fn transition_of(&self, id: GroupId) -> Option<GroupId> {
        self.groups.open.get(&id)?.transition
    }
}
