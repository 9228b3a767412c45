//! Runs the shared channel of each link, and hands its frames to [`P2p`] or [`Rma`].

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::fault::Fault;
use crate::frame::{Corrupt, GroupId, Kind};
use crate::link::{Arrival, Link};
use crate::mux::{Channel, Mux, SHARED};
use crate::operation::Operation;
use crate::p2p::{OfferId, P2p};
use crate::recorder::Record;
use crate::rma::{Rma, RmaOp};
use crate::signature::Method;
use crate::transfer::{Tracker, Transfer, TransferEvent, TransferId, is_watch};

/// One visit to a peer reads at most this many frames.
const BURST_FRAMES: usize = 16;
/// For each receive from any rank, this many links are read on average, even if it finds an offer waiting.
const LINKS_PER_RECEIVE: usize = 16;
/// A message that has not advanced for this long no longer holds up its inbox.
const INBOX_STALL: Duration = Duration::from_millis(90);

/// All of a rank's pending transfers.
pub struct Dispatcher<O> {
    me: usize,
    p2p: P2p<O>,
    pub rma: Rma<O>,
    /// The calls that only wait for their group to fail, by group and serial.
    watches: BTreeMap<(GroupId, u64), Transfer<O>>,
    /// The serials of the receives that have been abandoned since the last tick, and already had a message.
    abandoned: FxHashSet<u64>,
    tracker: Tracker<O>,
    /// How many transfers have been started.
    started: u64,
    /// The peers that the current sweep has yet to visit, the next one last.
    unvisited: Vec<usize>,
    /// How many receives from any rank have been started since every link was last read. Those that match at once read
    /// only their sender's link, so a sender with a backlog would keep the others' offers from being seen.
    receives_from_any: usize,
}

/// What the failure detector may know of a transfer.
pub struct TransferStatus {
    pub record: Record,
    pub serial: u64,
    pub peer: Option<usize>,
    pub timeout: Duration,
    /// Its timeout does not run yet.
    pub is_deferred: bool,
    /// It expires only if its peer is silent. A message is patient only until it has been matched.
    pub is_patient: bool,
    pub is_isolated: bool,
    pub is_abandoned: bool,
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
            watches: BTreeMap::new(),
            abandoned: FxHashSet::default(),
            tracker: Tracker::new(),
            started: 0,
            unvisited: Vec::new(),
            receives_from_any: 0,
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.tracker.readers.is_empty()
    }

    /// How many calls only wait for their group to fail. They do not keep the dispatcher from being idle.
    #[inline]
    pub fn watch_count(&self) -> usize {
        self.watches.len()
    }

    /// How many peers have transfers pending.
    #[inline]
    pub fn peer_count(&self) -> usize {
        self.tracker.readers.len()
    }

    /// Starts a one-sided call if there is an `op`, and otherwise a send, a receive or a watch.
    pub fn start(&mut self, mut transfer: Transfer<O>, op: Option<RmaOp>) -> TransferId {
        self.started += 1;
        transfer.serial = self.started;
        let mut id = transfer.id();
        if is_watch(&transfer.record) {
            self.watches.insert((id.group, id.serial), transfer);
            return id;
        }
        self.tracker.add_reader(transfer.peer());
        self.receives_from_any += usize::from(transfer.peer().is_none());
        match op {
            Some(op) => self.rma.start(transfer, op),
            None if transfer.record.signature.method() == Some(Method::Send) => {
                id.offer = Some(self.p2p.send(transfer))
            }
            None => self.p2p.recv(transfer, &mut self.tracker),
        }
        id
    }

    /// Cancels a watch or a wait for a signal. An unmatched receive is cancelled only if its group `is_closing`, or once it is.
    pub fn abandon(&mut self, id: TransferId, is_closing: bool) {
        if let Some(watch) = self.watches.remove(&(id.group, id.serial)) {
            return self.tracker.cancel(watch);
        }
        self.rma.signal_waits.cancel(id.serial, &mut self.tracker);
        if id.offer.is_none() && !self.p2p.abandon(id, is_closing, &mut self.tracker) {
            self.abandoned.insert(id.serial);
        }
    }

    /// Cancels what must not keep a closed group from ending.
    pub fn close(&mut self, group: GroupId) {
        self.take_watches(group).into_iter().for_each(|watch| self.tracker.cancel(watch));
        self.p2p.cancel_abandoned(group, &mut self.tracker);
    }

    /// As [`P2p::cancel`].
    pub fn cancel(&mut self, id: TransferId) -> Option<OfferId> {
        self.p2p.cancel(id, &mut self.tracker)
    }

    /// As [`P2p::handle_retract`].
    pub fn handle_retract(&mut self, offer: OfferId) -> bool {
        self.p2p.handle_retract(offer, &mut self.tracker)
    }

    pub fn handle_retracted(&mut self, offer: OfferId) {
        self.p2p.handle_retracted(offer);
    }

    /// Stops waiting for the retracted offers of a peer that has gone.
    pub fn handle_disconnect(&mut self, peer: usize) {
        self.p2p.set_draining(peer, false, &mut self.tracker);
    }

    /// Fails some of a group's sends and receives, each with the fault under its serial. Returns the offers that their
    /// receivers must be asked to retract.
    pub fn fail_alone(&mut self, group: GroupId, mut faults: FxHashMap<u64, Fault>) -> Vec<OfferId> {
        let mut offers = Vec::new();
        for transfer in self.p2p.withdraw(group, |transfer| faults.contains_key(&transfer.serial)) {
            let is_on_offer = transfer.mark > 0 && !transfer.is_matched;
            offers.extend(transfer.peer().zip(transfer.offer).filter(|_| is_on_offer));
            let fault = faults.remove(&transfer.serial).expect("it was chosen by its serial");
            self.tracker.fail_alone(transfer, fault);
        }
        offers
    }

    fn take_watches(&mut self, group: GroupId) -> Vec<Transfer<O>> {
        let keys = Vec::from_iter(self.watches.range((group, 0)..=(group, u64::MAX)).map(|(&key, _)| key));
        keys.iter().filter_map(|key| self.watches.remove(key)).collect()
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
            if readers.contains_key(&None) || self.receives_from_any * LINKS_PER_RECEIVE >= mux.peer_count() {
                self.receives_from_any = 0;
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
            Some(Kind::Offer) => {
                let has_ended = has_ended(arrival.header.group);
                self.p2p.handle_offer(channel.peer(), &arrival.header, has_ended, &mut self.tracker)?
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
        if self.is_idle() {
            self.abandoned.clear();
        }
        std::mem::take(&mut self.tracker.events)
    }

    pub fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer<O>> {
        self.p2p.transfers().chain(self.rma.transfers()).chain(self.watches.values_mut())
    }

    /// Notes which transfers have stalled by `now`, and describes them all. A device's error becomes an event.
    pub fn handle_tick(&mut self, now: Duration) -> Vec<TransferStatus> {
        self.rma.signal_waits.check_all(&mut self.tracker);
        let mut advances = std::mem::take(&mut self.tracker.advances);
        self.transfers()
            .filter(|transfer| transfer.has_advanced())
            .for_each(|transfer| advances.note(transfer));

        let abandoned = std::mem::take(&mut self.abandoned);
        let describe = |transfer: &mut Transfer<O>| {
            transfer.is_abandoned |=
                abandoned.contains(&transfer.serial) && transfer.record.signature.is_message();
            let starts_timeout =
                transfer.leniency.patience.take_if(|patience| patience.has_ended()).is_some();
            if starts_timeout || advances.explain_wait_of(transfer) {
                transfer.stalled_since = None;
            }
            if let (Some(rules), Some(since), Some(sender)) =
                (&transfer.leniency.inbox, transfer.stalled_since, transfer.peer())
                && now - since >= INBOX_STALL
                && rules.stalled_on.set(sender).is_ok()
            {
                (rules.on_stall)();
            }
            if let Some(message) = transfer.device_error.take() {
                self.tracker.fail(transfer.record.group, Fault::Device { peer: self.me, message });
            }
            TransferStatus {
                record: transfer.record,
                serial: transfer.serial,
                peer: transfer.peer(),
                timeout: transfer.timeout,
                is_deferred: transfer.leniency.patience.is_some(),
                is_patient: transfer.is_patient && !transfer.is_matched && !transfer.awaits_device,
                is_isolated: transfer.is_isolated,
                is_abandoned: transfer.is_abandoned,
                stalled_since: *transfer.stalled_since.get_or_insert(now),
                is_matched: transfer.is_matched,
                is_signal_wait: transfer.record.signature.method() == Some(Method::WaitUntil),
                awaits_device: transfer.awaits_device,
                needs_peer: !transfer.awaits_device || transfer.done < transfer.bytes,
            }
        };
        self.p2p
            .transfers()
            .chain(self.rma.transfers())
            .chain(self.watches.values_mut())
            .map(describe)
            .collect()
    }

    /// Drops all that is kept for a group that has no transfers. This does not look at other groups' transfers.
    pub fn forget(&mut self, group: GroupId) {
        self.p2p.forget(group);
        self.rma.stop_serving(group, &mut self.tracker);
    }

    /// Drops all that is kept for a group, and returns its transfers.
    pub fn withdraw(&mut self, group: GroupId) -> Vec<Transfer<O>> {
        self.forget(group);
        let mut withdrawn = self.p2p.withdraw(group, |_| true);
        withdrawn.extend(self.take_watches(group));
        self.rma.withdraw(group, &mut withdrawn);
        withdrawn.iter().for_each(|transfer| self.tracker.remove(transfer));
        withdrawn
    }
}
