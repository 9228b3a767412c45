//! The pending waits for signals.
//!
//! A peer on the same host writes a signal directly, and nothing says which. So waits are polled. If there are many,
//! a pass polls only some of them. All are polled before the rank sleeps for long, and before a deadline is judged.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Compare, Window, find_signal};
use crate::finished::Success;
use crate::frame::GroupId;
use crate::operation::Operation;
use crate::transfer::{Tracker, Transfer};

/// A pass polls this many of the oldest waits, as many of the newest, and as many of the rest in turn.
const BATCH: usize = 16;
/// The least time between two polls of all waits, for each wait. That is some twenty times as long as it takes.
const PAUSE_NS: u64 = 400;

pub struct SignalWait<O> {
    pub transfer: Transfer<O>,
    pub window: Arc<dyn Window>,
    pub indices: Arc<[usize]>,
    pub compare: Compare,
}

impl<O> SignalWait<O> {
    fn address(&self) -> usize {
        Arc::as_ptr(&self.window).addr()
    }
}

pub struct SignalWaits<O> {
    /// By their transfer's serial.
    waits: BTreeMap<u64, SignalWait<O>>,
    /// The serial from which the next pass takes its turn.
    cursor: u64,
    /// The windows of the waits, by address, each with its number of waits.
    windows: FxHashMap<usize, (Arc<dyn Window>, usize)>,
    /// The next pass is to poll every wait.
    is_about_to_sleep: bool,
    last_full_poll_ns: u64,
}

impl<O: Operation> SignalWaits<O> {
    pub fn new() -> Self {
        let (waits, windows) = Default::default();
        Self { waits, cursor: 0, windows, is_about_to_sleep: false, last_full_poll_ns: 0 }
    }

    pub fn push(&mut self, wait: SignalWait<O>) {
        self.windows.entry(wait.address()).or_insert_with(|| (Arc::clone(&wait.window), 0)).1 += 1;
        self.waits.insert(wait.transfer.serial, wait);
    }

    pub fn cancel(&mut self, serial: u64, tracker: &mut Tracker<O>) {
        self.remove(serial).into_iter().for_each(|transfer| tracker.cancel(transfer));
    }

    /// Asks the peers to wake this rank, and has the next pass poll every wait. If many were all polled only just
    /// now, it returns how long the rank may sleep before it must ask again.
    pub fn announce_sleep(&mut self, now_ns: u64) -> Option<Duration> {
        self.windows.values().for_each(|(window, _)| window.announce_sleep());
        let due_ns = self.last_full_poll_ns + PAUSE_NS * self.waits.len() as u64;
        if !self.are_few() && now_ns < due_ns {
            return Some(Duration::from_nanos(due_ns - now_ns));
        }
        (self.is_about_to_sleep, self.last_full_poll_ns) = (true, now_ns);
        None
    }

    /// Finishes those of one pass's share of the waits whose signal has come.
    #[inline]
    pub fn check(&mut self, tracker: &mut Tracker<O>) {
        if std::mem::take(&mut self.is_about_to_sleep) || self.are_few() {
            return self.check_all(tracker);
        }
        let mut turn = self.waits.range(self.cursor..);
        let ends = self.waits.iter().take(BATCH).chain(self.waits.iter().rev().take(BATCH));
        let found = signalled(ends.chain(turn.by_ref().take(BATCH)));
        self.cursor = turn.next().map_or(0, |(&serial, _)| serial);
        self.finish(found, tracker);
    }

    /// Finishes every wait whose signal has come.
    #[inline]
    pub fn check_all(&mut self, tracker: &mut Tracker<O>) {
        if !self.waits.is_empty() {
            self.finish(signalled(self.waits.iter()), tracker);
        }
    }

    pub fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer<O>> {
        self.waits.values_mut().map(|wait| &mut wait.transfer)
    }

    pub fn withdraw(&mut self, group: GroupId, withdrawn: &mut Vec<Transfer<O>>) {
        let of_group = self.transfers().filter(|transfer| transfer.record.group == group);
        let serials: Vec<u64> = of_group.map(|transfer| transfer.serial).collect();
        withdrawn.extend(serials.into_iter().filter_map(|serial| self.remove(serial)));
    }

    fn finish(&mut self, found: Vec<(u64, Success)>, tracker: &mut Tracker<O>) {
        for (serial, success) in found {
            if let Some(transfer) = self.remove(serial) {
                tracker.finish(transfer, success);
            }
        }
    }

    #[inline]
    fn are_few(&self) -> bool {
        self.waits.len() <= 3 * BATCH
    }

    fn remove(&mut self, serial: u64) -> Option<Transfer<O>> {
        let wait = self.waits.remove(&serial)?;
        let (_, count) = self.windows.get_mut(&wait.address())?;
        *count -= 1;
        if *count == 0 {
            self.windows.remove(&wait.address());
        }
        Some(wait.transfer)
    }
}

fn signalled<'a, O: 'a>(waits: impl Iterator<Item = (&'a u64, &'a SignalWait<O>)>) -> Vec<(u64, Success)> {
    let poll = |(&serial, wait): (&u64, &SignalWait<O>)| {
        let (index, value) = find_signal(&*wait.window, &wait.indices, wait.compare)?;
        Some((serial, Success::Signal(index, value)))
    };
    waits.filter_map(poll).collect()
}
