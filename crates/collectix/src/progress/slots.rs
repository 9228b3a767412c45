//! Where each call's result goes, and who sleeps until it is there.

use std::task::Waker;
use std::time::Duration;

use collectix_core::call::Origin;
use collectix_core::engine::{Success, TransferId};
use slab::Slab;

use super::OpBuffers;
use crate::error::Error;

/// A call's buffers, and how the call ended.
pub(crate) type Outcome = (OpBuffers, Result<Success, Error>);

/// A call of this many bytes takes most of a millisecond, which makes a hand-over to the Scheduler cheap beside it.
pub(crate) const LONG_CALL_BYTES: usize = 4 << 20;
/// For how long a future drives any other call before it leaves the rest to the Scheduler.
const INLINE_TIME: Duration = Duration::from_millis(1);

pub(super) struct Slot {
    status: Status,
    /// Whether the buffers may take long to drop.
    pub is_heavy: bool,
    pace: Pace,
    /// For how much longer a future may drive the call.
    inline_time: Duration,
    /// The engine's name for the call, if that is a send, a receive or a one-sided call.
    transfer: Option<TransferId>,
    /// Where the call was made, if it is a receive.
    receive: Option<Origin>,
}

/// How much driving a call needs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pace {
    /// Its future drives it for a while.
    Short,
    /// The Scheduler drives it.
    Long,
    /// It moves nothing, so nobody spins for it.
    Passive,
}

impl Slot {
    /// The source line and the sender, if this is a receive that has got its message.
    pub fn received(&self) -> Option<(Origin, usize)> {
        let Status::Done((_, Ok(Success::Peer(sender)))) = self.status else { return None };
        Some((self.receive?, sender))
    }
}

enum Status {
    Pending(Option<Waker>),
    /// Nobody wants the result.
    Abandoned,
    Done(Outcome),
}

/// Who wants a result that has just come.
pub(super) enum Receiver {
    /// A caller, with its waker if it sleeps.
    Caller(Option<Waker>),
    /// Nobody. The slot has been removed, and here it is with the result in it.
    Nobody(Slot),
}

/// The slots by ticket. A slot lives from a call's submission until its result is taken or is known to be unwanted.
#[derive(Default)]
pub(super) struct Slots {
    slots: Slab<Slot>,
    /// How many pending calls have a waker, and how many of those have no inline time left.
    sleepers: usize,
    handed_over: usize,
    /// How many long calls are pending, and whether the Scheduler may be moving their bytes.
    long_calls: usize,
    are_long_calls_moving: bool,
}

impl Slots {
    #[inline]
    pub fn insert(&mut self, pace: Pace, is_on_device: bool) -> usize {
        let (is_long, inline_time) =
            (pace == Pace::Long, if pace == Pace::Short { INLINE_TIME } else { Duration::ZERO });
        self.long_calls += usize::from(is_long);
        self.are_long_calls_moving |= is_long;
        if self.slots.capacity() == 0 {
            // A large simulation has these for each rank.
            self.slots.reserve_exact(1);
        }
        self.slots.insert(Slot {
            status: Status::Pending(None),
            pace,
            is_heavy: is_long || is_on_device,
            inline_time,
            transfer: None,
            receive: None,
        })
    }

    #[inline]
    pub fn set_transfer(&mut self, ticket: usize, id: TransferId, receive: Option<Origin>) {
        (self.slots[ticket].transfer, self.slots[ticket].receive) = (Some(id), receive);
    }

    pub fn is_passive(&self, ticket: usize) -> bool {
        self.slots[ticket].pace == Pace::Passive
    }

    pub fn pending_transfer(&self, ticket: usize) -> Option<TransferId> {
        self.slots[ticket].transfer.filter(|_| !self.is_done(ticket))
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn has_sleepers(&self) -> bool {
        self.sleepers > 0
    }

    /// Whether nobody sleeps on a call, and no call is long.
    pub fn are_all_unattended_and_short(&self) -> bool {
        self.sleepers == 0 && self.long_calls == 0
    }

    /// Whether someone sleeps on a call that is too long to drive inline.
    pub fn has_handed_over(&self) -> bool {
        self.handed_over > 0
    }

    /// Notes whether the Scheduler's turn has ended with work left that it could do at once.
    pub fn note_turn(&mut self, is_busy: bool) {
        self.are_long_calls_moving = is_busy && self.long_calls > 0;
    }

    /// For how much longer a future may drive a call. A pass moves every pending call, so no future drives while a long
    /// call moves: it would do that call's work on its executor.
    #[inline]
    pub fn inline_time(&self, ticket: usize) -> Duration {
        if self.are_long_calls_moving { Duration::ZERO } else { self.slots[ticket].inline_time }
    }

    /// Notes that a future has driven the call for so long, and is awake. Returns the waker that it no longer needs.
    pub fn spend_inline_time(&mut self, ticket: usize, time: Duration) -> Option<Waker> {
        let waker = self.take_waker(ticket);
        self.slots[ticket].inline_time = self.slots[ticket].inline_time.saturating_sub(time);
        waker
    }

    #[inline]
    pub fn outcome(&self, ticket: usize) -> Option<&Outcome> {
        if let Status::Done(outcome) = &self.slots[ticket].status { Some(outcome) } else { None }
    }

    #[inline]
    pub fn is_done(&self, ticket: usize) -> bool {
        self.outcome(ticket).is_some()
    }

    /// Has `waker` woken when a pending call ends. Returns the waker that it replaces, if that is another.
    pub fn set_waker(&mut self, ticket: usize, waker: &Waker) -> Option<Waker> {
        let slot = &mut self.slots[ticket];
        let Status::Pending(current) = &mut slot.status else { return None };
        if current.is_none() && slot.pace != Pace::Passive {
            self.sleepers += 1;
            self.handed_over += usize::from(slot.inline_time.is_zero());
        }
        if current.as_ref().is_some_and(|current| current.will_wake(waker)) {
            None
        } else {
            current.replace(waker.clone())
        }
    }

    #[inline]
    pub fn fill(&mut self, ticket: usize, outcome: Outcome) -> Receiver {
        let waker = self.take_waker(ticket);
        self.long_calls -= usize::from(self.slots[ticket].pace == Pace::Long);
        self.are_long_calls_moving &= self.long_calls > 0;
        match std::mem::replace(&mut self.slots[ticket].status, Status::Done(outcome)) {
            Status::Abandoned => Receiver::Nobody(self.slots.remove(ticket)),
            _ => Receiver::Caller(waker),
        }
    }

    #[inline]
    pub fn collect(&mut self, ticket: usize) -> Outcome {
        match self.slots.remove(ticket).status {
            Status::Done(outcome) => outcome,
            _ => unreachable!("only a call that has ended is collected"),
        }
    }

    /// Gives up a call's result. Returns what must be dropped: the slot of a call that has ended, or a waker.
    pub fn abandon(&mut self, ticket: usize) -> (Option<Slot>, Option<Waker>) {
        if self.is_done(ticket) {
            return (Some(self.slots.remove(ticket)), None);
        }
        let waker = self.take_waker(ticket);
        self.slots[ticket].status = Status::Abandoned;
        (None, waker)
    }

    #[inline]
    fn take_waker(&mut self, ticket: usize) -> Option<Waker> {
        let slot = &mut self.slots[ticket];
        let Status::Pending(waker) = &mut slot.status else { return None };
        let waker = waker.take()?;
        if slot.pace != Pace::Passive {
            self.sleepers -= 1;
            self.handed_over -= usize::from(slot.inline_time.is_zero());
        }
        Some(waker)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_call_is_driven_inline_unless_a_long_one_is_moving() {
        let mut slots = Slots::default();
        let short = slots.insert(Pace::Short, false);
        slots.note_turn(true);
        assert_eq!(slots.inline_time(short), INLINE_TIME);

        slots.insert(Pace::Long, false);
        assert_eq!(slots.inline_time(short), Duration::ZERO);
        slots.note_turn(false);
        assert_eq!(slots.inline_time(short), INLINE_TIME);
    }
}
