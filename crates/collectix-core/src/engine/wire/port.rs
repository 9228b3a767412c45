//! Sending and receiving on one channel of one link: credits, and reading past other channels' frames.

use bytemuck::Zeroable;

use super::channel::{CHANNEL_COST, FRAME_COST, Stashed};
use super::{Activity, LinkWait, MAIL, Peer, STASH_LIMIT};
use crate::fault::DisconnectReason;
use crate::frame::{Corrupt, GRAIN, GroupId, Header, Kind};
use crate::link::{Arrival, Link, copy_units};
use crate::signature::Signature;

/// A sender asks for a credit after this many bytes, and stops when this many are outstanding.
const CREDIT_BYTES: usize = 1 << 20;
const CREDITS: u32 = 4;

/// One channel of one link. A method that cannot go on records what it waits for.
pub(in crate::engine) struct Port<'a, L: ?Sized> {
    pub(super) channel: GroupId,
    pub(super) peer: usize,
    pub(super) index: usize,
    pub(super) state: &'a mut Peer<L>,
    pub(super) activity: &'a mut Activity,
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
        let channel = self.state.channels.get_or_open(self.channel);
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

    #[inline]
    pub fn is_in_memory(&self) -> bool {
        self.state.link.as_ref().is_some_and(|link| link.is_in_memory())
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
                self.state.channels.get(self.channel).and_then(|channel| channel.stash.front())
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

    pub fn distrust(&mut self, Corrupt(what): Corrupt) {
        (self.state.link, self.state.departure) = (None, Some(DisconnectReason::Corrupt(what.to_owned())));
        self.activity.has_departures = true;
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
                    self.distrust(corrupt);
                    break;
                }
            };
            let channel = match Kind::from_repr(arrival.header.kind) {
                Some(Kind::Data) if arrival.header.group != MAIL => arrival.header.group,
                Some(Kind::Offer | Kind::Accept | Kind::Content | Kind::Access | Kind::Reply) => MAIL,
                Some(Kind::Credit) if arrival.remaining == 0 => {
                    self.take_credit(arrival.header.group);
                    return None;
                }
                _ => {
                    self.distrust(Corrupt("a frame of no known kind"));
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
        let stash = &mut self.state.channels.get_or_open(channel).stash;
        self.state.stashed += stashed.cost() + if stash.is_empty() { CHANNEL_COST } else { 0 };
        stash.push_back(stashed);
        self.activity.may_have_stashes = true;
        self.touch();
        true
    }

    #[inline]
    fn stashed(&mut self) -> Option<&mut Stashed> {
        if self.state.stashed == 0 {
            return None;
        }
        self.state.channels.get_mut(self.channel)?.stash.front_mut()
    }

    fn consume_stashed(&mut self, bytes: usize) {
        let Some(channel) = self.state.channels.get_mut(self.channel) else { return };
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
            let channel = self.state.channels.get_or_open(self.channel);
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
        if let Some(channel) = self.state.channels.get_mut(group) {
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
            |port: &Self| port.state.channels.get(port.channel).is_none_or(|c| c.credits_awaited <= allowed);
        within(self) || {
            self.read_link(false);
            within(self)
        }
    }

    /// Returns whether nothing more is owed.
    pub(super) fn pay(&mut self) -> bool {
        while self.state.channels.get(self.channel).is_some_and(|channel| channel.credits_owed > 0) {
            if self.room_in_link(0).is_none() {
                return false;
            }
            self.send(Header::new(Kind::Credit, self.channel, 0, Signature::zeroed()), &[]);
            self.state.channels.get_or_open(self.channel).credits_owed -= 1;
        }
        true
    }

    pub(super) fn is_square(&mut self) -> bool {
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
            self.activity.unflushed.push(self.index);
        }
    }

    #[inline]
    fn wait(&mut self, for_room: bool) {
        self.activity.waits.push(LinkWait { channel: self.channel, peer: self.peer, for_room });
    }
}
