//! A rank's links, shared among its groups.
//!
//! Each link is one FIFO, divided into a channel for each group and one for mail. Invariants:
//!
//! - A link is read only on demand. A frame stays in the link until its channel wants it, unless it
//!   is in another channel's way; only then is it copied to a stash.
//! - Credits bound what a group's channel can have stashed.
//! - A call ends only when its credits have come back. So nothing is on its way to a rank whose calls
//!   have ended, and that rank may exit without its kernel resetting a connection that still holds data.

mod channel;
mod port;

use std::time::Duration;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use self::channel::Channels;
pub(super) use self::port::Port;
use super::Action;
use crate::fault::DisconnectReason;
use crate::frame::GroupId;
use crate::link::Link;

/// The channel of sends and receives, whatever their group.
pub(super) const MAIL: GroupId = GroupId { key: u64::MAX, epoch: u32::MAX };

/// A peer that has this much stashed is no longer read past. It takes 64 groups running ahead.
const STASH_LIMIT: usize = 256 << 20;

/// What a channel is blocked on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkWait {
    pub(super) channel: GroupId,
    /// The other end of the link.
    pub peer: usize,
    /// Whether room to send would help, rather than something to read.
    pub for_room: bool,
}

pub(super) struct Peer<L: ?Sized> {
    pub link: Option<Box<L>>,
    pub departure: Option<DisconnectReason>,
    /// When the departure was first seen by a tick.
    pub departed_at: Option<Duration>,
    /// When the oldest unanswered probe was sent.
    pub probed_at: Option<Duration>,
    channels: Channels,
    stashed: usize,
    /// Credits asked for and not yet received, also by groups that have been forgotten since.
    credits_due: u64,
    /// The head frame has been found in the way once, and its own channel has had no use for it since.
    obstructed: bool,
    needs_flush: bool,
    /// Bytes of frames handed to the link, and how many of them have left the process.
    pub written: u64,
    flushed: u64,
    /// Bytes of payload consumed.
    pub received: u64,
    pub waited_ns: u64,
}

pub(super) struct Wire<L: ?Sized> {
    /// None is ever removed, so each keeps its index.
    pub peers: IndexMap<usize, Peer<L>, FxBuildHasher>,
    /// The index of the last that was used. A short call comes back to it several times.
    recent: usize,
    pub activity: Activity,
    pub actions: Vec<Action>,
}

/// What the current pass has left to do, and has found. The lists lie inline, because in a large simulation
/// each pointer that is followed is a cache miss.
#[derive(Default)]
pub(super) struct Activity {
    pub waits: SmallVec<[LinkWait; 2]>,
    /// Something happened that makes another pass worthwhile.
    pub stirred: bool,
    /// These two spare a tick its look at every peer.
    pub has_departures: bool,
    may_have_stashes: bool,
    /// Indices of peers.
    unflushed: SmallVec<[usize; 2]>,
    /// Channels with credits awaited or owed.
    indebted: Vec<(GroupId, usize)>,
}

impl<L: Link + ?Sized> Wire<L> {
    pub fn new() -> Self {
        Self { peers: IndexMap::default(), recent: 0, activity: Activity::default(), actions: Vec::new() }
    }

    /// The record of a peer, without asking for a link to it.
    pub fn peer(&mut self, peer: usize) -> &mut Peer<L> {
        self.peers.entry(peer).or_insert_with(Peer::new)
    }

    /// Asks for a link, unless that has been done.
    pub fn dial(&mut self, peer: usize) {
        self.port(MAIL, peer);
    }

    /// One channel of the link to `peer`. The link is dialled on first use.
    #[inline]
    pub fn port(&mut self, channel: GroupId, peer: usize) -> Port<'_, L> {
        if self.peers.get_index(self.recent).is_none_or(|(&recent, _)| recent != peer) {
            self.recent = self.look_up(peer);
        }
        let index = self.recent;
        Port { channel, peer, index, state: &mut self.peers[index], activity: &mut self.activity }
    }

    #[inline(never)]
    fn look_up(&mut self, peer: usize) -> usize {
        self.peers.get_index_of(&peer).unwrap_or_else(|| {
            self.actions.push(Action::Dial(peer));
            self.peers.insert_full(peer, Peer::new()).0
        })
    }

    #[inline]
    pub fn flush(&mut self) {
        let mut index = 0;
        while let Some(&unflushed) = self.activity.unflushed.get(index) {
            let state = &mut self.peers[unflushed];
            let held = state.link.as_mut().map_or(0, |link| link.flush());
            let flushed = state.written - held as u64;
            self.activity.stirred |= flushed > state.flushed;
            (state.flushed, state.needs_flush) = (flushed, held > 0);
            if held > 0 {
                index += 1;
            } else {
                self.activity.unflushed.swap_remove(index);
            }
        }
    }

    /// Charges the time once to each peer that the last pass waited for.
    pub fn charge_waits(&mut self, time_ns: u64, mut on_wait: impl FnMut(usize, u64)) {
        self.activity.waits.sort_unstable_by_key(|wait| wait.peer);
        for waits in self.activity.waits.chunk_by(|a, b| a.peer == b.peer) {
            self.peers.entry(waits[0].peer).and_modify(|peer| peer.waited_ns += time_ns);
            on_wait(waits[0].peer, time_ns);
        }
    }

    /// Sends the credits that a group owes.
    #[inline]
    pub fn pay_debts(&mut self, group: GroupId) {
        for index in 0..self.activity.indebted.len() {
            let (channel, peer) = self.activity.indebted[index];
            if channel == group {
                self.port(group, peer).pay();
            }
        }
    }

    /// Whether a group's frames have all left the process, and its credits are paid and collected.
    #[inline]
    pub fn settle(&mut self, group: GroupId) -> bool {
        let mut settled = true;
        if !self.activity.indebted.is_empty() {
            let mut indebted = std::mem::take(&mut self.activity.indebted);
            indebted.retain(|&(channel, peer)| {
                let open = channel != group || !self.port(group, peer).is_square();
                settled &= !open || channel != group;
                open
            });
            self.activity.indebted = indebted;
        }
        for index in 0..self.activity.unflushed.len() {
            let (&peer, _) = self.peers.get_index(self.activity.unflushed[index]).expect("it has been used");
            let mut port = self.port(group, peer);
            let mark = port.state.channels.get(group).map_or(0, |channel| channel.mark);
            settled &= port.has_flushed(mark);
        }
        settled
    }

    /// Drops all that is kept for a group.
    pub fn forget(&mut self, group: GroupId) {
        self.activity.indebted.retain(|&(channel, _)| channel != group);
        for peer in self.peers.values_mut() {
            peer.stashed -= peer.channels.remove(group).map_or(0, |channel| channel.cost());
        }
    }

    /// Drops what has been stashed since for groups that are no more.
    pub fn sweep(&mut self, is_retired: impl Fn(GroupId) -> bool) {
        if !self.activity.may_have_stashes {
            return;
        }
        let mut stashing = self.peers.values().filter(|peer| peer.stashed > 0).peekable();
        self.activity.may_have_stashes = stashing.peek().is_some();
        let retired: Vec<GroupId> = stashing
            .flat_map(|peer| peer.channels.iter().map(|&(group, _)| group))
            .filter(|&group| is_retired(group))
            .collect();
        retired.into_iter().for_each(|group| self.forget(group));
    }
}

impl<L: ?Sized> Peer<L> {
    fn new() -> Self {
        Self {
            link: None,
            departure: None,
            departed_at: None,
            probed_at: None,
            channels: Channels::default(),
            stashed: 0,
            credits_due: 0,
            obstructed: false,
            needs_flush: false,
            written: 0,
            flushed: 0,
            received: 0,
            waited_ns: 0,
        }
    }

    pub fn is_opening(&self) -> bool {
        self.link.is_none() && self.departure.is_none()
    }

    /// Checks that the stashes are charged for in full, and are within the limit but for one frame.
    #[cfg(any(test, fuzzing))]
    pub fn audit(&self) {
        assert_eq!(self.stashed, self.channels.iter().map(|(_, channel)| channel.cost()).sum::<usize>());
        assert!(self.stashed <= STASH_LIMIT + 2 * crate::frame::MAX_PAYLOAD);
    }
}
