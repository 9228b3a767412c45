//! Runs the shared channel of each link, and hands its frames to [`P2p`] or [`Rma`].

use std::time::Duration;

use crate::fault::Fault;
use crate::frame::{Corrupt, GroupId, Kind};
use crate::link::{Arrival, Link};
use crate::mux::{Channel, Mux, SHARED};
use crate::operation::Operation;
use crate::p2p::P2p;
use crate::recorder::Record;
use crate::rma::{Rma, RmaOp};
use crate::signature::Method;
use crate::transfer::{Tracker, Transfer, TransferEvent, TransferId};

/// One visit to a peer reads at most this many frames.
const BURST_FRAMES: usize = 16;

/// All of a rank's pending transfers.
pub struct Dispatcher<O> {
    me: usize,
    p2p: P2p<O>,
    pub rma: Rma<O>,
    tracker: Tracker<O>,
    /// How many transfers have been started.
    started: u64,
    /// The peers that the current sweep has yet to visit, the next one last.
    unvisited: Vec<usize>,
}

/// What the failure detector may know of a transfer.
pub struct TransferStatus {
    pub record: Record,
    pub serial: u64,
    pub peer: Option<usize>,
    pub timeout: Duration,
    /// Its timeout does not run yet.
    pub is_patient: bool,
    pub stalled_since: Duration,
    pub is_matched: bool,
    pub is_signal_wait: bool,
    pub awaits_device: bool,
    /// False once it has all its bytes, and waits only for its own device.
    pub needs_peer: bool,
}

impl<O: Operation> Dispatcher<O> {
    pub fn new(me: usize) -> Self {
        Self {
            me,
            p2p: P2p::new(me),
            rma: Rma::new(me),
            tracker: Tracker::new(),
            started: 0,
            unvisited: Vec::new(),
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.tracker.readers.is_empty()
    }

    /// How many peers have transfers pending.
    #[inline]
    pub fn peer_count(&self) -> usize {
        self.tracker.readers.len()
    }

    /// Starts a one-sided call if there is an `op`, and otherwise a send or a receive.
    pub fn start(&mut self, mut transfer: Transfer<O>, op: Option<RmaOp>) -> TransferId {
        self.started += 1;
        transfer.serial = self.started;
        let id = transfer.id();
        self.tracker.add_reader(transfer.peer());
        match op {
            Some(op) => self.rma.start(transfer, op),
            None if transfer.record.signature.method() == Some(Method::Send) => self.p2p.send(transfer),
            None => self.p2p.recv(transfer, &mut self.tracker),
        }
        id
    }

    /// Cancels a wait for a signal. An unmatched receive is cancelled only if its group `is_closing`, or once it is.
    pub fn abandon(&mut self, id: TransferId, is_closing: bool) {
        self.rma.signal_waits.cancel(id.serial, &mut self.tracker);
        self.p2p.abandon(id, is_closing, &mut self.tracker);
    }

    pub fn cancel_abandoned(&mut self, group: GroupId) {
        self.p2p.cancel_abandoned(group, &mut self.tracker);
    }

    /// Reads every link from now on, because any member of this group may access this rank at any time.
    pub fn serve(&mut self, group: GroupId) {
        self.rma.serve(group, &mut self.tracker);
    }

    /// Makes the next call of [`Self::advance`] start again from the first peer.
    #[inline]
    pub fn restart_sweep(&mut self) {
        self.unvisited.clear();
    }

    /// Visits the peers that transfers need, until the budget runs out. Returns whether it got to the last.
    /// Offers for groups that have ended are dropped.
    pub fn advance<L: Link + ?Sized>(
        &mut self,
        mux: &mut Mux<L>,
        has_ended: impl Fn(GroupId) -> bool,
    ) -> bool {
        if self.unvisited.is_empty() {
            let readers = &self.tracker.readers;
            self.unvisited.extend(readers.keys().flatten());
            if readers.contains_key(&None) {
                let others =
                    mux.peers().map(|(peer, _)| peer).filter(|&peer| !readers.contains_key(&Some(peer)));
                self.unvisited.extend(others);
            }
            self.unvisited.reverse();
        }
        while let Some(peer) = self.unvisited.pop_if(|_| !mux.is_over_budget()) {
            self.visit(&mut mux.channel(SHARED, peer), &has_ended);
            mux.flush();
            self.finish_flushed(mux, peer);
            mux.count_visit();
        }
        let is_complete = self.unvisited.is_empty();
        if is_complete {
            self.rma.signal_waits.check(&mut self.tracker);
        }
        is_complete
    }

    /// Reading and each kind of writing get at least one frame, so that none starves another of the budget.
    fn visit<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>, has_ended: impl Fn(GroupId) -> bool) {
        for _ in 0..BURST_FRAMES {
            if self.rma.is_storing_put(channel) {
                break;
            }
            match channel.peek().map(|arrival| self.read(channel, &arrival, &has_ended)) {
                Some(Ok(true)) if !channel.is_over_budget() => {}
                Some(Err(corrupt)) => channel.protocol_error(corrupt),
                _ => break,
            }
        }
        self.p2p.write(channel);
        self.rma.write(channel, &mut self.tracker);
    }

    /// Handles the head frame. Returns whether that was any progress.
    fn read<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        arrival: &Arrival,
        has_ended: impl Fn(GroupId) -> bool,
    ) -> Result<bool, Corrupt> {
        match Kind::from_repr(arrival.header.kind) {
            Some(Kind::Access | Kind::Reply) => return self.rma.handle_frame(channel, arrival),
            Some(Kind::Offer) if !has_ended(arrival.header.group) => {
                self.p2p.handle_offer(channel.peer(), &arrival.header, &mut self.tracker)?
            }
            _ => {}
        }
        self.p2p.handle_frame(channel, arrival)
    }

    /// Finishes the transfers with a peer that need nothing more of it.
    pub fn finish_flushed<L: Link + ?Sized>(&mut self, mux: &mut Mux<L>, peer: usize) {
        let channel = &mut mux.channel(SHARED, peer);
        self.p2p.finish_flushed(channel, &mut self.tracker);
        self.rma.finish_flushed(channel, &mut self.tracker);
    }

    pub fn poll_events(&mut self) -> Vec<TransferEvent<O>> {
        std::mem::take(&mut self.tracker.events)
    }

    pub fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer<O>> {
        self.p2p.transfers().chain(self.rma.transfers())
    }

    /// Notes which transfers have stalled by `now`, and describes them all. A device's error becomes an event.
    pub fn handle_tick(&mut self, now: Duration) -> Vec<TransferStatus> {
        self.rma.signal_waits.check_all(&mut self.tracker);
        let mut advances = std::mem::take(&mut self.tracker.advances);
        self.transfers()
            .filter(|transfer| transfer.has_advanced())
            .for_each(|transfer| advances.note(transfer));

        let describe = |transfer: &mut Transfer<O>| {
            let starts_timeout =
                transfer.leniency.patience.take_if(|patience| patience.has_ended()).is_some();
            if starts_timeout || advances.explain_wait_of(transfer) {
                transfer.stalled_since = None;
            }
            if let Some(message) = transfer.device_error.take() {
                self.tracker.fail(transfer.record.group, Fault::Device { peer: self.me, message });
            }
            TransferStatus {
                record: transfer.record,
                serial: transfer.serial,

                peer: transfer.peer(),
                timeout: transfer.timeout,
                is_patient: transfer.leniency.patience.is_some(),
                stalled_since: *transfer.stalled_since.get_or_insert(now),
                is_matched: transfer.is_matched,
                is_signal_wait: transfer.record.signature.method() == Some(Method::WaitUntil),
                awaits_device: transfer.awaits_device,
                needs_peer: !transfer.awaits_device || transfer.done < transfer.bytes,
            }
        };
        self.p2p.transfers().chain(self.rma.transfers()).map(describe).collect()
    }

    /// Drops all that is kept for a group that has no transfers. This does not look at other groups' transfers.
    pub fn forget(&mut self, group: GroupId) {
        self.p2p.forget(group);
        self.rma.stop_serving(group, &mut self.tracker);
    }

    /// Drops all that is kept for a group, and returns its transfers.
    pub fn withdraw(&mut self, group: GroupId) -> Vec<Transfer<O>> {
        self.forget(group);
        let mut withdrawn = Vec::new();
        self.p2p.withdraw(group, &mut withdrawn);
        self.rma.withdraw(group, &mut withdrawn);
        withdrawn.iter().for_each(|transfer| self.tracker.remove_reader(transfer.peer()));
        withdrawn
    }
}
