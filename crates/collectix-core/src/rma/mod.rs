//! One-sided calls on symmetric memory that travel as frames, and waits for signals.
//!
//! The rank that makes a call is its *initiator*, and the rank whose memory it touches is its *target*. A *window*
//! is one rank's copy of a symmetric buffer. Invariants:
//!
//! - A target makes one initiator's accesses in the order in which they were called.
//! - A target checks each access against its window's bounds before it touches a byte.
//! - A signal never announces data that was dropped.

mod access;
mod initiator;
mod signals;
mod staged;
mod target;
mod window;

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

pub use self::access::{Access, Change, StridedSpan, Update};
use self::initiator::Initiator;
use self::signals::{SignalWait, SignalWaits};
use self::target::{RmaTarget, Windows};
pub use self::window::{Compare, Exposed, StagedAccess, StagedWindow, Window, find_signal};
use crate::fault::Fault;
use crate::finished::Success;
use crate::frame::{Corrupt, GroupId, Kind};
use crate::link::{Arrival, Link};
use crate::mux::Channel;
use crate::operation::Operation;
use crate::transfer::{Tracker, Transfer};

/// How many replies an initiator may await from one target. Later accesses wait for their turn.
const REPLY_LIMIT: usize = 256;

/// A one-sided call that the engine runs.
#[derive(Clone)]
pub enum RmaOp {
    /// An access to another rank.
    Access(Access),
    /// A wait until one of these words of this rank's own window passes the comparison.
    WaitUntil(Arc<dyn Window>, Arc<[usize]>, Compare),
}

pub(crate) struct Rma<O> {
    me: usize,
    peers: FxHashMap<usize, (Initiator<O>, RmaTarget)>,
    windows: Windows,
    /// The groups whose members may access this rank at any time.
    served: FxHashSet<GroupId>,
    pub signal_waits: SignalWaits<O>,
}

impl<O: Operation> Rma<O> {
    pub fn new(me: usize) -> Self {
        let (peers, windows, served) = Default::default();
        Self { me, peers, windows, served, signal_waits: SignalWaits::new() }
    }

    pub fn start(&mut self, transfer: Transfer<O>, op: RmaOp) {
        match op {
            RmaOp::Access(access) => {
                let target = transfer.peer().expect("an access has a target");
                self.peers.entry(target).or_default().0.push(access, transfer);
            }
            RmaOp::WaitUntil(window, indices, compare) => {
                self.signal_waits.push(SignalWait { transfer, window, indices, compare })
            }
        }
    }

    pub fn expose(&mut self, group: GroupId, number: u64, window: Option<Exposed>) {
        self.windows.remove(&(group, number));
        self.windows.extend(window.map(|window| ((group, number), window)));
    }

    pub fn serve(&mut self, group: GroupId, tracker: &mut Tracker<O>) {
        if self.served.insert(group) {
            tracker.add_reader(None);
        }
    }

    pub fn stop_serving(&mut self, group: GroupId, tracker: &mut Tracker<O>) {
        if self.served.remove(&group) {
            tracker.remove_reader(None);
        }
    }

    /// Whether a put from this peer is still on its way to a device, so that no later frame may be read.
    pub fn is_storing_put<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>) -> bool {
        let peer = self.peers.get_mut(&channel.peer());
        peer.is_some_and(|(_, target)| target.is_storing_put(channel, &self.windows))
    }

    /// Consumes what has arrived of an access or a reply. Returns whether that was any progress.
    pub fn handle_frame<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        arrival: &Arrival,
    ) -> Result<bool, Corrupt> {
        let (initiator, target) = self.peers.entry(channel.peer()).or_default();
        match arrival.header.kind == Kind::Reply as u8 {
            true => initiator.read(channel, arrival),
            false => target.read(channel, arrival, &self.windows),
        }
    }

    pub fn write<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>, tracker: &mut Tracker<O>) {
        let Some((initiator, target)) = self.peers.get_mut(&channel.peer()) else { return };
        target.write(channel);
        initiator.write(channel);
        if let Some((group, message)) = target.device_error.take() {
            tracker.fail(group, Fault::Device { peer: self.me, message });
        }
    }

    pub fn finish_flushed<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>, tracker: &mut Tracker<O>) {
        let peer = channel.peer();
        let Some((initiator, _)) = self.peers.get_mut(&peer) else { return };
        while let Some((transfer, is_refused)) = initiator.pop_ended(channel) {
            tracker.finish(transfer, if is_refused { Success::Freed(peer) } else { Success::Peer(peer) });
        }
    }

    pub fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer<O>> {
        let accesses = self.peers.values_mut().flat_map(|(initiator, _)| initiator.transfers());
        accesses.chain(self.signal_waits.transfers())
    }

    /// Moves a group's transfers to `withdrawn`.
    pub fn withdraw(&mut self, group: GroupId, withdrawn: &mut Vec<Transfer<O>>) {
        self.peers.values_mut().for_each(|(initiator, _)| initiator.withdraw(group, withdrawn));
        self.signal_waits.withdraw(group, withdrawn);
    }
}
