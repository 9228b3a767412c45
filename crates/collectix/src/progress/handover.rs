//! The hand-over of pending work from a rank's callers to its Scheduler.
//!
//! Invariant: while work is pending and no caller is driving the engine, the Scheduler is going to take a turn.
//! Either a wake-up is in its mailbox, or its timer is set, or it sleeps on the links that it saw the engine wait
//! for after the last caller had left.
//!
//! A wake-up costs 13 µs, and a short call 0.3 µs. So while calls come in a stream, the Scheduler looks by itself
//! once a millisecond, and callers send it nothing.

/// What the Scheduler is going to do. It changes only under the rank's lock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Handover {
    /// It knows all that is pending, and sleeps until something wakes it.
    #[default]
    Parked,
    /// It is taking a turn, or its timer is set for one.
    Watching {
        /// A caller has left work since the last turn ended, so another probably will.
        has_new_work: bool,
    },
    /// A wake-up is in its mailbox.
    Notified {
        /// As above.
        has_new_work: bool,
    },
}

impl Handover {
    /// A caller leaves work pending, and may be back for it soon. Returns whether to send a wake-up.
    #[inline]
    #[must_use]
    pub fn leave_work(&mut self) -> bool {
        let was_parked = *self == Self::Parked;
        *self = match self {
            Self::Watching { .. } => Self::Watching { has_new_work: true },
            Self::Parked | Self::Notified { .. } => Self::Notified { has_new_work: true },
        };
        was_parked
    }

    /// The Scheduler is needed at once. Returns whether to send a wake-up.
    #[must_use]
    pub fn notify(&mut self) -> bool {
        let has_new_work = self.has_new_work();
        !matches!(std::mem::replace(self, Self::Notified { has_new_work }), Self::Notified { .. })
    }

    /// The Scheduler begins a turn, during which it may release the lock.
    pub fn begin_turn(&mut self) {
        *self = Self::Watching { has_new_work: self.has_new_work() };
    }

    /// The Scheduler ends its turn. Returns whether it must set its timer for another.
    #[must_use]
    pub fn end_turn(&mut self) -> bool {
        let keeps_watching = *self == Self::Watching { has_new_work: true };
        if let Self::Watching { .. } = self {
            *self = if keeps_watching { Self::Watching { has_new_work: false } } else { Self::Parked };
        }
        keeps_watching
    }

    fn has_new_work(self) -> bool {
        matches!(self, Self::Watching { has_new_work: true } | Self::Notified { has_new_work: true })
    }
}

/// Explores every interleaving of two callers and the Scheduler. Loom unwinds on stacks of its own, which Wine
/// cannot follow.
#[cfg(all(test, unix))]
mod model {
    use loom::sync::{Arc, Condvar, Mutex};

    use super::Handover;

    #[derive(Default)]
    struct State {
        handover: Handover,
        /// Calls that only a turn of the Scheduler will finish.
        pending: usize,
        drivers: usize,
    }

    #[derive(Default)]
    struct Mailbox {
        wake_ups: usize,
        callers_gone: usize,
    }

    #[derive(Default)]
    struct Rank {
        state: Mutex<State>,
        mailbox: Mutex<Mailbox>,
        arrival: Condvar,
    }

    #[derive(Clone, Copy)]
    enum Caller {
        /// Submits a call and walks away.
        Starts,
        /// Drives for a while, and then leaves its call pending, as a future does when it yields.
        Yields,
        /// Drives for a while, and then sleeps on its call.
        Sleeps,
    }

    impl Rank {
        fn post(&self, change: impl FnOnce(&mut Mailbox)) {
            change(&mut self.mailbox.lock().unwrap());
            self.arrival.notify_one();
        }

        fn call(&self, caller: Caller) {
            let mut state = self.state.lock().unwrap();
            state.pending += 1;
            if !matches!(caller, Caller::Starts) {
                state.drivers += 1;
                drop(state);
                state = self.state.lock().unwrap();
                state.drivers -= 1;
            }
            let handover = &mut state.handover;
            let must_wake =
                if let Caller::Sleeps = caller { handover.notify() } else { handover.leave_work() };
            self.post(|mailbox| {
                mailbox.wake_ups += usize::from(must_wake);
                mailbox.callers_gone += 1;
            });
        }

        /// Returns whether the timer is set. The turn releases the lock after it has looked at the engine.
        fn take_turn(&self) -> bool {
            let mut state = self.state.lock().unwrap();
            state.handover.begin_turn();
            if state.drivers == 0 {
                state.pending = 0;
            }
            drop(state);
            self.state.lock().unwrap().handover.end_turn()
        }

        /// Takes turns until the callers have gone and nothing would wake the Scheduler again.
        fn schedule(&self, callers: usize) {
            let mut is_timer_set = false;
            loop {
                let mut mailbox = self.mailbox.lock().unwrap();
                while !is_timer_set && mailbox.wake_ups == 0 {
                    if mailbox.callers_gone == callers {
                        return;
                    }
                    mailbox = self.arrival.wait(mailbox).unwrap();
                }
                mailbox.wake_ups = mailbox.wake_ups.saturating_sub(1);
                drop(mailbox);
                is_timer_set = self.take_turn();
            }
        }
    }

    #[test]
    fn no_pending_work_is_ever_left_to_a_parked_scheduler() {
        use Caller::*;
        for callers in [
            [Starts, Starts],
            [Starts, Yields],
            [Starts, Sleeps],
            [Yields, Yields],
            [Yields, Sleeps],
            [Sleeps, Sleeps],
        ] {
            let mut model = loom::model::Builder::new();
            model.preemption_bound = Some(3);
            model.check(move || {
                let rank = Arc::new(Rank::default());
                let threads = callers.map(|caller| {
                    let rank = Arc::clone(&rank);
                    loom::thread::spawn(move || rank.call(caller))
                });
                rank.schedule(callers.len());
                threads.into_iter().for_each(|thread| thread.join().unwrap());
                let state = rank.state.lock().unwrap();
                assert_eq!((state.pending, state.handover), (0, Handover::Parked));
            });
        }
    }
}
