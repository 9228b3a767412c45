//! A rank's links, shared among its groups.
//!
//! Each link is one FIFO, divided into a channel for each group and one for mail. Invariants:
//!
//! - A link is read only on demand. A frame stays in the link until its channel wants it, unless it
//!   is in another channel's way; only then is it copied to a stash.
//! - Credits bound what a group's channel can have stashed.
//! - A call ends only when its credits have come back. So nothing is on its way to a rank whose calls
//!   have ended, and that rank may exit without its kernel resetting a connection that still holds data.

use std::collections::VecDeque;
use std::time::Duration;

use bytemuck::Zeroable;
use rustc_hash::FxHashMap;

use super::Action;
use crate::fault::Departure;
use crate::frame::{Corrupt, GRAIN, GroupId, Header, Kind};
use crate::link::{Arrival, Link, copy_units};
use crate::signature::Signature;

/// The channel of sends and receives, whatever their group.
pub(super) const MAIL: GroupId = GroupId { key: u64::MAX, epoch: u32::MAX };

/// A sender asks for a credit after this many bytes, and stops when this many are outstanding.
const CREDIT_BYTES: usize = 1 << 20;
const CREDITS: u32 = 4;
/// What a frame is charged beyond its payload: about the cost of stashing it.
const FRAME_COST: usize = 128;
/// What a channel is charged while it has a stash. This bounds how many groups a peer can invent, each
/// of which takes memory and a look in every sweep.
const CHANNEL_COST: usize = 16 << 10;
/// A peer that has this much stashed is no longer read past. It takes 64 groups running ahead.
const STASH_LIMIT: usize = 256 << 20;

/// What a channel is blocked on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    pub(super) channel: GroupId,
    /// The other end of the link.
    pub peer: usize,
    /// Whether room to send would help, rather than something to read.
    pub for_room: bool,
}

pub(super) struct Peer<L: ?Sized> {
    pub link: Option<Box<L>>,
    pub departure: Option<Departure>,
    /// When the departure was first seen by a tick.
    pub departed_at: Option<Duration>,
    /// When the oldest unanswered probe was sent.
    pub probed_at: Option<Duration>,
    channels: FxHashMap<GroupId, Channel>,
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

#[derive(Default)]
struct Channel {
    stash: VecDeque<Stashed>,
    unreported: usize,
    credits_awaited: u32,
    credits_owed: u32,
    /// The peer's `written` after this channel's last frame.
    mark: u64,
}

struct Stashed {
    header: Header,
    payload: Box<[u8]>,
    taken: usize,
}

pub(super) struct Wire<L: ?Sized> {
    pub peers: FxHashMap<usize, Peer<L>>,
    pub activity: Activity,
    pub actions: Vec<Action>,
}

/// What the current pass has left to do, and has found.
#[derive(Default)]
pub(super) struct Activity {
    pub waits: Vec<Wait>,
    /// Something happened that makes another pass worthwhile.
    pub stirred: bool,
    unflushed: Vec<usize>,
    /// Channels with credits awaited or owed.
    indebted: Vec<(GroupId, usize)>,
}

impl<L: Link + ?Sized> Wire<L> {
    pub fn new() -> Self {
        Self { peers: FxHashMap::default(), activity: Activity::default(), actions: Vec::new() }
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
        let state = self.peers.entry(peer).or_insert_with(|| {
            self.actions.push(Action::Dial(peer));
            Peer::new()
        });
        Port { channel, peer, state, activity: &mut self.activity }
    }

    #[inline]
    pub fn flush(&mut self) {
        let mut index = 0;
        while let Some(state) = self.activity.unflushed.get(index).and_then(|peer| self.peers.get_mut(peer)) {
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
            if let (channel, peer) = self.activity.indebted[index]
                && channel == group
            {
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
            let mut port = self.port(group, self.activity.unflushed[index]);
            let mark = port.state.channels.get(&group).map_or(0, |channel| channel.mark);
            settled &= port.has_flushed(mark);
        }
        settled
    }

    /// Drops all that is kept for a group.
    pub fn forget(&mut self, group: GroupId) {
        self.activity.indebted.retain(|&(channel, _)| channel != group);
        for peer in self.peers.values_mut() {
            peer.stashed -= peer.channels.remove(&group).map_or(0, |channel| channel.cost());
        }
    }

    /// Drops what has been stashed since for groups that are no more.
    pub fn sweep(&mut self, is_retired: impl Fn(GroupId) -> bool) {
        let stashing = self.peers.values().filter(|peer| peer.stashed > 0);
        let retired: Vec<GroupId> = stashing
            .flat_map(|peer| peer.channels.keys().copied())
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
            channels: FxHashMap::default(),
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
        assert_eq!(self.stashed, self.channels.values().map(Channel::cost).sum::<usize>());
        assert!(self.stashed <= STASH_LIMIT + 2 * crate::frame::MAX_PAYLOAD);
    }

    /// Stops believing the peer.
    pub fn distrust(&mut self, Corrupt(what): Corrupt) {
        self.link = None;
        self.departure = Some(Departure::Corrupt(what.to_owned()));
    }
}

impl Channel {
    fn cost(&self) -> usize {
        if self.stash.is_empty() {
            0
        } else {
            CHANNEL_COST + self.stash.iter().map(Stashed::cost).sum::<usize>()
        }
    }
}

impl Stashed {
    fn cost(&self) -> usize {
        self.payload.len() + FRAME_COST
    }
}

/// One channel of one link. A method that cannot go on records what it waits for.
pub(super) struct Port<'a, L: ?Sized> {
    channel: GroupId,
    peer: usize,
    state: &'a mut Peer<L>,
    activity: &'a mut Activity,
}

impl<L: Link + ?Sized> Port<'_, L> {
    /// How much payload may be sent now, within the channel's credit.
    #[inline]
    pub fn room(&mut self, wanted: usize) -> Option<usize> {
        if !self.activity.indebted.is_empty() && !self.collect_credits(CREDITS - 1) {
            return None;
        }
        self.room_in_link(wanted)
    }

    /// Sends a frame for which there is room, and returns a mark for [`Self::has_flushed`].
    #[inline(always)]
    pub fn send(&mut self, mut header: Header, payload: &[u8]) -> u64 {
        header.len = payload.len() as u32;
        self.state.written += (Header::SIZE + payload.len()) as u64;
        let channel = self.state.channels.entry(self.channel).or_default();
        channel.mark = self.state.written;
        if header.kind == Kind::Data as u8 {
            channel.unreported += payload.len() + FRAME_COST;
            if channel.unreported >= CREDIT_BYTES {
                channel.unreported = 0;
                channel.credits_awaited += 1;
                self.state.credits_due += 1;
                header.flags |= Header::WANTS_CREDIT;
                self.note_debt();
            }
        }
        if let Some(link) = &mut self.state.link {
            link.send(&header, payload);
        }
        self.touch();
        self.state.written
    }

    pub fn has_flushed(&mut self, mark: u64) -> bool {
        let flushed = self.state.flushed >= mark;
        if !flushed {
            self.wait(true);
        }
        flushed
    }

    /// The channel's next frame.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<Arrival> {
        if let Some(front) = self.stashed() {
            return Some(Arrival { header: front.header, remaining: front.payload.len() - front.taken });
        }
        match self.state.link.as_mut().map(|link| link.peek()) {
            Some(Ok(Some(arrival)))
                if arrival.header.kind == Kind::Data as u8 && arrival.header.group == self.channel =>
            {
                Some(arrival)
            }
            Some(Ok(None)) => {
                self.wait(false);
                None
            }
            _ => self.read_link(true),
        }
    }

    /// Peeks until there is a frame, or `is_patient` says to stop.
    #[inline(always)]
    pub fn await_frame(&mut self, mut is_patient: impl FnMut() -> bool) -> Option<Arrival> {
        loop {
            self.activity.waits.clear();
            match self.peek() {
                None if is_patient() => {}
                found => return found,
            }
        }
    }

    /// What has arrived of the peeked frame's payload.
    #[inline]
    pub fn payload(&mut self) -> &[u8] {
        if self.state.stashed > 0
            && let Some(front) =
                self.state.channels.get(&self.channel).and_then(|channel| channel.stash.front())
        {
            return &front.payload[front.taken..];
        }
        self.state.link.as_mut().map_or(&[], |link| link.payload())
    }

    /// Discards the front of the peeked frame's payload. Returns whether that was any progress.
    #[inline]
    pub fn consume(&mut self, arrival: &Arrival, bytes: usize) -> bool {
        if self.stashed().is_some() {
            self.consume_stashed(bytes);
        } else if let Some(link) = &mut self.state.link {
            link.consume(bytes);
        }
        self.consumed(arrival, bytes)
    }

    /// Moves whole units of the peeked frame's payload to `target`, and returns the bytes moved if
    /// that was any progress.
    #[inline]
    pub fn land(&mut self, arrival: &Arrival, target: &mut [u8], unit: usize) -> Option<usize> {
        let landed = if let Some(front) = self.stashed() {
            let landed = copy_units(&front.payload[front.taken..], target, unit);
            self.consume_stashed(landed);
            landed
        } else {
            self.state.link.as_mut()?.land(target, unit)
        };
        self.consumed(arrival, landed).then_some(landed)
    }

    /// Whether the peer has gone and this channel will never yield anything more.
    pub fn is_exhausted(&mut self) -> bool {
        if self.state.departure.is_none() {
            return false;
        }
        let starved = loop {
            self.activity.stirred = false;
            match self.peek() {
                Some(arrival) => break self.payload().len() < arrival.remaining,
                None if self.activity.stirred => {}
                None => break true,
            }
        };
        starved && self.state.link.as_mut().is_none_or(|link| link.is_settled())
    }

    /// Whether the peer has gone without returning this channel's credits.
    pub fn is_defaulting(&mut self) -> bool {
        self.is_exhausted() && !self.collect_credits(0)
    }

    pub fn distrust(&mut self, corrupt: Corrupt) {
        self.state.distrust(corrupt);
        self.wait(false);
    }

    #[inline]
    fn room_in_link(&mut self, wanted: usize) -> Option<usize> {
        let link = self.state.link.as_mut().filter(|_| self.state.departure.is_none());
        let room = link.and_then(|link| link.room(wanted));
        if room.is_none() {
            self.wait(true);
        }
        room
    }

    /// Reads past credits and past other channels' frames. With `wanted`, stops at this channel's.
    #[inline(never)]
    fn read_link(&mut self, wanted: bool) -> Option<Arrival> {
        loop {
            let arrival = match self.state.link.as_mut().map_or(Ok(None), |link| link.peek()) {
                Ok(Some(arrival)) => arrival,
                Ok(None) => break,
                Err(corrupt) => {
                    self.state.distrust(corrupt);
                    break;
                }
            };
            let channel = match Kind::from_repr(arrival.header.kind) {
                Some(Kind::Data) if arrival.header.group != MAIL => arrival.header.group,
                Some(Kind::Offer | Kind::Accept | Kind::Content) => MAIL,
                Some(Kind::Credit) if arrival.remaining == 0 => {
                    self.take_credit(arrival.header.group);
                    return None;
                }
                _ => {
                    self.state.distrust(Corrupt("a frame of no known kind"));
                    break;
                }
            };
            if wanted && channel == self.channel {
                return Some(arrival);
            }
            // Its own channel gets one pass to take it without a copy.
            if !std::mem::replace(&mut self.state.obstructed, true) {
                self.activity.stirred = true;
                break;
            }
            if !self.stash(channel, arrival) {
                break;
            }
        }
        self.wait(false);
        None
    }

    #[cold]
    fn stash(&mut self, channel: GroupId, Arrival { mut header, remaining }: Arrival) -> bool {
        let Some(link) = self.state.link.as_mut().filter(|_| self.state.stashed < STASH_LIMIT) else {
            return false;
        };
        let mut payload = link.payload();
        if payload.len() < remaining {
            payload = &payload[..payload.len() - payload.len() % GRAIN];
            header.flags &= !Header::WANTS_CREDIT;
            if payload.is_empty() {
                return false;
            }
        }
        let stashed = Stashed { header, payload: payload.into(), taken: 0 };
        link.consume(stashed.payload.len());
        let stash = &mut self.state.channels.entry(channel).or_default().stash;
        self.state.stashed += stashed.cost() + if stash.is_empty() { CHANNEL_COST } else { 0 };
        stash.push_back(stashed);
        self.touch();
        true
    }

    #[inline]
    fn stashed(&mut self) -> Option<&mut Stashed> {
        if self.state.stashed == 0 {
            return None;
        }
        self.state.channels.get_mut(&self.channel)?.stash.front_mut()
    }

    fn consume_stashed(&mut self, bytes: usize) {
        let Some(channel) = self.state.channels.get_mut(&self.channel) else { return };
        let Some(front) = channel.stash.front_mut() else { return };
        front.taken += bytes;
        if front.taken == front.payload.len() {
            self.state.stashed -= front.cost();
            channel.stash.pop_front();
            if channel.stash.is_empty() {
                self.state.stashed -= CHANNEL_COST;
            }
        }
    }

    #[inline(always)]
    fn consumed(&mut self, arrival: &Arrival, bytes: usize) -> bool {
        if bytes == 0 && arrival.remaining > 0 {
            self.wait(false);
            return false;
        }
        self.touch();
        self.state.obstructed = false;
        self.state.received += bytes as u64;
        if bytes == arrival.remaining
            && arrival.header.flags & Header::WANTS_CREDIT != 0
            && self.channel != MAIL
        {
            let channel = self.state.channels.entry(self.channel).or_default();
            channel.credits_owed = channel.credits_owed.saturating_add(1);
            self.note_debt();
        }
        true
    }

    fn take_credit(&mut self, group: GroupId) {
        let Some(due) = self.state.credits_due.checked_sub(1) else {
            return self.distrust(Corrupt("a credit that was not asked for"));
        };
        self.state.credits_due = due;
        if let Some(channel) = self.state.channels.get_mut(&group) {
            channel.credits_awaited = channel.credits_awaited.saturating_sub(1);
        }
        if let Some(link) = &mut self.state.link {
            link.consume(0);
        }
        self.touch();
    }

    /// Reads the link if more than `allowed` credits are outstanding. Returns whether that has ended.
    fn collect_credits(&mut self, allowed: u32) -> bool {
        let within =
            |port: &Self| port.state.channels.get(&port.channel).is_none_or(|c| c.credits_awaited <= allowed);
        within(self) || {
            self.read_link(false);
            within(self)
        }
    }

    /// Returns whether nothing more is owed.
    fn pay(&mut self) -> bool {
        while self.state.channels.get(&self.channel).is_some_and(|channel| channel.credits_owed > 0) {
            if self.room_in_link(0).is_none() {
                return false;
            }
            self.send(Header::new(Kind::Credit, self.channel, 0, Signature::zeroed()), &[]);
            self.state.channels.entry(self.channel).or_default().credits_owed -= 1;
        }
        true
    }

    fn is_square(&mut self) -> bool {
        self.pay() & self.collect_credits(0)
    }

    fn note_debt(&mut self) {
        if !self.activity.indebted.contains(&(self.channel, self.peer)) {
            self.activity.indebted.push((self.channel, self.peer));
        }
    }

    /// Records that the link was used.
    #[inline]
    fn touch(&mut self) {
        self.activity.stirred = true;
        if !std::mem::replace(&mut self.state.needs_flush, true) {
            self.activity.unflushed.push(self.peer);
        }
    }

    #[inline]
    fn wait(&mut self, for_room: bool) {
        self.activity.waits.push(Wait { channel: self.channel, peer: self.peer, for_room });
    }
}
