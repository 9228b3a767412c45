//! Words that tell a rank that its data has come.

use std::sync::Arc;

use collectix_core::engine::{Request, Success};
use collectix_core::rma::{Change, Compare, RmaOp, Update, find_signal};
use collectix_core::signature::{Method, Signature};

use super::{BlockingSymmetric, Shared, Symmetric};
use crate::api::memory::{NOTHING, Pair};
use crate::error::{Error, Result};
use crate::{Group, Work};

/// How often a blocked caller looks before it leaves the wait to the engine: for some microseconds.
const SPINS: usize = 200;

/// A change of one element of a `Symmetric<u64>`, which [`Symmetric::put_signal`] makes after its put.
#[derive(Clone, Copy, Debug)]
pub struct Signal<'a> {
    signals: &'a Symmetric<u64>,
    pub(super) update: Update,
}

impl<'a> Signal<'a> {
    #[inline]
    pub(super) fn parts(self) -> (&'a Arc<Shared>, Update) {
        (&self.signals.shared, self.update)
    }

    /// Checks the signal of a put into `data`, and returns whether the target's signals are mapped here.
    #[inline]
    pub(super) fn reach(self, data: &Shared, rank: usize) -> Result<bool> {
        if !Arc::ptr_eq(&data.group.member, &self.signals.shared.group.member) {
            return Err(Error::invalid(Method::Put, format!("{:?} is of another group", self.signals)));
        }
        self.signals.check(Method::Put, self.update.at as usize / 8)?;
        Ok(self.signals.shared.reach(Method::Put, rank)?.is_some())
    }
}

/// # Signals
///
/// A wait is for this rank's own copy. It fails the group if a member dies, if all others leave, or if it
/// lasts the whole timeout.
impl Symmetric<u64> {
    /// The signal that sets element `at`.
    #[inline]
    pub fn set(&self, at: usize, value: u64) -> Signal<'_> {
        Signal { signals: self, update: self.update(Change::Swap, value, at) }
    }

    /// The signal that adds to element `at`.
    #[inline]
    pub fn add(&self, at: usize, value: u64) -> Signal<'_> {
        Signal { signals: self, update: self.update(Change::Add, value, at) }
    }

    /// Ends when element `at` compares so, with its value.
    #[doc = cancel_safety!(wait)]
    #[track_caller]
    pub fn wait_until(&self, at: usize, compare: Compare) -> Work<u64> {
        self.start_wait(&[at], compare, |(_, value)| value)
    }

    /// Ends when any of these elements compares so, with its index and its value.
    #[doc = cancel_safety!(wait)]
    #[track_caller]
    pub fn wait_until_any(&self, among: &[usize], compare: Compare) -> Work<(usize, u64)> {
        self.start_wait(among, compare, |found| found)
    }

    #[track_caller]
    fn start_wait<R: Send + 'static>(
        &self,
        among: &[usize],
        compare: Compare,
        pick: fn((usize, u64)) -> R,
    ) -> Work<R> {
        let group = &self.shared.group;
        if group.member.copy_queue.is_empty() || group.member.rank.check_process().is_err() {
            return self.wait_now(group, among, compare, pick);
        }
        // A queued access may be about to change the signal, so the wait begins after it.
        let (signals, among) = (self.clone(), among.to_vec());
        let group = Group { origin: Some(group.submission().origin), ..group.clone() };
        self.shared.enqueue(move |_| signals.wait_now(&group, &among, compare, pick)).and_then(|wait| wait)
    }

    #[track_caller]
    fn wait_now<R: 'static>(
        &self,
        group: &Group,
        among: &[usize],
        compare: Compare,
        pick: fn((usize, u64)) -> R,
    ) -> Work<R> {
        match self.find(among, compare).transpose() {
            Some(found) => Work::ready(found.map(pick)),
            None => {
                group.start(Ok(self.signal_wait(among, compare)), Pair(NOTHING, NOTHING), move |_, result| {
                    result.map(signal_of).map(pick)
                })
            }
        }
    }

    #[inline]
    fn find(&self, among: &[usize], compare: Compare) -> Result<Option<(usize, u64)>> {
        self.shared.group.member.rank.check_process()?;
        let last =
            among.iter().max().ok_or_else(|| Error::invalid(Method::WaitUntil, "no signal is listed"))?;
        self.check(Method::WaitUntil, *last)?;
        Ok(find_signal(&**self.shared.own(), among, compare))
    }

    fn signal_wait(&self, among: &[usize], compare: Compare) -> Request {
        let rma_request = Box::new(RmaOp::WaitUntil(self.shared.own().clone(), among.into(), compare));
        Request::Rma { signature: Signature::bare(Method::WaitUntil), peer: None, op: rma_request }
    }
}

impl BlockingSymmetric<'_, u64> {
    /// As [`Symmetric::wait_until`], and quicker to see a signal that is about to come.
    #[track_caller]
    #[inline]
    pub fn wait_until(self, at: usize, compare: Compare) -> Result<u64> {
        let Self(signals) = self;
        signals.shared.wait_for_copy_queue()?;
        for _ in 0..if signals.shared.is_all_mapped { SPINS } else { 1 } {
            if let Some((_, value)) = signals.find(&[at], compare)? {
                return Ok(value);
            }
            std::hint::spin_loop();
        }
        signals
            .shared
            .group
            .run(signals.signal_wait(&[at], compare), Pair(NOTHING, NOTHING))
            .map(|found| signal_of(found).1)
    }
}

fn signal_of(success: Success) -> (usize, u64) {
    let Success::Signal(index, value) = success else { unreachable!("a wait ends with its signal") };
    (index, value)
}
