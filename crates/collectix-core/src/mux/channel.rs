//! Sending and receiving on one channel of one link: credits, and reading past other channels' frames.

use bytemuck::Zeroable;

use super::state::{CHANNEL_OVERHEAD, FRAME_OVERHEAD, Unexpected};
use super::{Activity, LinkWait, PeerLink, SHARED, STEP_COST, UNEXPECTED_LIMIT};
use crate::critical;
use crate::dtype::GRAIN;
use crate::fault::DisconnectReason;
use crate::frame::{Corrupt, GroupId, Header, Kind};
use crate::link::{Arrival, Link, MIN_PLACED_BYTES, Placement, copy_units};
use crate::signature::Signature;

/// A sender asks for a credit each time it has sent this many bytes.
const CREDIT_BYTES: usize = 1 << 20;
/// A sender stops while it awaits this many credits.
const CREDITS: u32 = 4;

/// One channel of one link. A method that cannot go on records what it waits for.
pub struct Channel<'a, L: ?Sized> {
    pub(super) id: GroupId,
    pub(super) peer: usize,
    pub(super) index: usize,
    pub(super) state: &'a mut PeerLink<L>,
    pub(super) activity: &'a mut Activity,
}

impl<L: Link + ?Sized> Channel<'_, L> {
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// How much payload may be sent now, within the channel's credit.
    #[inline]
    pub fn room(&mut self, wanted: usize) -> Option<usize> {
        if !self.activity.unsettled.is_empty() && !self.collect_credits(CREDITS - 1) {
            return None;
        }
        self.room_in_link(wanted)
    }

    /// Sends a frame for which there is room, and returns a mark for [`Self::has_flushed`].
    #[inline(always)]
    pub fn send(&mut self, mut header: Header, payload: &[u8]) -> u64 {
        self.count_frame(&mut header, payload.len());
        if let Some(link) = &mut self.state.link {
            link.send(&header, payload);
        }
        self.state.written
    }

    #[inline]
    pub fn can_lend(&mut self, payload: &[u8]) -> bool {
        self.state.link.as_mut().is_some_and(|link| link.can_lend(payload))
    }

    /// Lends a payload. It asks for a credit, so the call cannot end before the peer has read it.
    pub fn lend(&mut self, mut header: Header, payload: &[u8]) {
        self.state.channels.get_or_open(self.id).uncredited = CREDIT_BYTES as u32;
        self.count_frame(&mut header, payload.len());
        if let Some(link) = &mut self.state.link {
            link.lend(&header, payload);
        }
    }

    /// The longest payload that can be sent without asking for a credit.
    #[inline]
    pub fn room_before_credit(&self) -> usize {
        let uncredited = self.state.channels.get(self.id).map_or(0, |channel| channel.uncredited as usize);
        (CREDIT_BYTES - 1).saturating_sub(uncredited + FRAME_OVERHEAD)
    }

    /// The end of the last frame that must have left the process before the running call ends.
    #[inline]
    pub fn mark(&mut self) -> &mut u64 {
        &mut self.state.channels.get_or_open(self.id).mark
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
        if let Some(front) = self.unexpected() {
            let arrival = Arrival { header: front.header, remaining: front.payload.len() - front.taken };
            if front.is_void {
                self.read_link(false);
                return None;
            }
            return Some(arrival);
        }
        let Some(link) = &mut self.state.link else { return self.read_link(true) };
        match &link.peek() {
            Ok(Some(arrival))
                if arrival.header.kind == Kind::Data as u8 && arrival.header.group == self.id =>
            {
                Some(*arrival)
            }
            Ok(None) => {
                self.wait(false);
                None
            }
            _ => self.read_link(true),
        }
    }

    /// Peeks until there is a frame, or `keep_waiting` returns false. That is told whether the link is in memory.
    #[inline(always)]
    pub fn await_frame(&mut self, mut keep_waiting: impl FnMut(bool) -> bool) -> Option<Arrival> {
        loop {
            self.activity.waits.clear();
            match self.peek() {
                None if keep_waiting(self.is_in_memory()) => {}
                found => return found,
            }
        }
    }

    /// What has arrived of the peeked frame's payload.
    #[inline]
    pub fn payload(&mut self) -> &[u8] {
        if self.state.unexpected_bytes > 0
            && let Some(front) =
                self.state.channels.get(self.id).and_then(|channel| channel.rare.as_ref()?.unexpected.front())
        {
            return &front.payload[front.taken..];
        }
        self.state.link.as_mut().map_or(&[], |link| link.payload())
    }

    /// Discards the front of the peeked frame's payload. Returns whether that was any progress.
    #[inline]
    pub fn consume(&mut self, arrival: &Arrival, bytes: usize) -> bool {
        if self.unexpected().is_some() {
            self.consume_unexpected(bytes);
        } else if self.drops_revoked(arrival) {
            return false;
        } else if let Some(link) = &mut self.state.link {
            link.consume(bytes);
        }
        self.count_consumed(arrival, bytes)
    }

    /// Discards what has arrived of the peeked frame. Returns whether that was any progress.
    pub fn discard(&mut self, arrival: &Arrival) -> bool {
        let len = self.payload().len();
        self.consume(arrival, len)
    }

    /// Moves whole units of the peeked frame's payload to `target`. Returns the bytes moved, if that was any
    /// progress.
    #[inline]
    pub fn land(&mut self, arrival: &Arrival, target: &mut [u8], unit: usize) -> Option<usize> {
        let landed = if let Some(front) = self.unexpected() {
            let landed = copy_units(&front.payload[front.taken..], target, unit);
            self.consume_unexpected(landed);
            landed
        } else if arrival.header.flags & Header::LENT != 0 {
            let landed = copy_units(self.payload(), target, unit);
            critical::charge(landed);
            return self.consume(arrival, landed).then_some(landed);
        } else {
            self.state.link.as_mut()?.land(target, unit)
        };
        critical::charge(landed);
        self.count_consumed(arrival, landed).then_some(landed)
    }

    /// Lets the peer write the peeked payload straight into `target`, where it is about to [land](Self::land).
    #[inline]
    pub fn offer_target(&mut self, target: &mut [u8]) -> Option<Placement> {
        if target.len() < MIN_PLACED_BYTES || self.unexpected().is_some() {
            return None;
        }
        self.state.link.as_mut()?.offer_target(target)
    }

    /// Keeps a collective's placement until its next one, or until its group is forgotten.
    #[cold]
    pub fn keep(&mut self, placement: Placement) {
        self.state.channels.get_or_open(self.id).rare.get_or_insert_default().placement = Some(placement);
    }

    /// Counts work beyond the bytes of frames.
    pub fn add_work(&mut self, work: usize) {
        self.activity.add_work(work);
    }

    #[inline]
    pub fn is_over_budget(&self) -> bool {
        self.activity.is_over_budget()
    }

    /// Whether the peer has gone and this channel will never yield anything more. Finding out may take reading
    /// past other channels' frames, so the answer is also false once the budget has run out.
    pub fn is_exhausted(&mut self) -> bool {
        if self.state.disconnect.is_none() {
            return false;
        }
        let is_starved = loop {
            self.activity.has_progressed = false;
            match self.peek() {
                Some(arrival) => break self.payload().len() < arrival.remaining,
                None if !self.activity.has_progressed => break true,
                None if self.is_over_budget() => break false,
                None => {}
            }
        };
        is_starved && self.state.link.as_mut().is_none_or(|link| link.is_settled())
    }

    /// Whether the peer has gone without returning this channel's credits.
    pub fn has_lost_credits(&mut self) -> bool {
        self.is_exhausted() && !self.collect_credits(0)
    }

    /// Whether the channel has a frame or a credit that has yet to leave the process.
    pub fn has_unsent(&self) -> bool {
        let channel = self.state.channels.get(self.id);
        channel.is_some_and(|channel| channel.credits_owed > 0 || channel.mark > self.state.flushed)
    }

    /// Drops the link, because its peer has broken the protocol.
    pub fn protocol_error(&mut self, Corrupt(what): Corrupt) {
        if !self.drops_failed_link() {
            self.drop_link(DisconnectReason::Corrupt(what.to_owned()));
        }
        self.wait(false);
    }

    /// Drops the link if its set-up has failed, and returns whether it has.
    #[inline(never)]
    fn drops_failed_link(&mut self) -> bool {
        let Some(why) = self.state.link.as_ref().and_then(|link| link.setup_failure()) else { return false };
        // A peer that has gone is the better explanation.
        let reason = self
            .state
            .disconnect
            .as_deref()
            .cloned()
            .unwrap_or(DisconnectReason::Unreachable(why.to_owned()));
        self.drop_link(reason);
        true
    }

    fn drop_link(&mut self, reason: DisconnectReason) {
        self.activity.gone.extend(self.state.disconnect.is_none().then_some(self.peer));
        (self.state.link, self.state.disconnect) = (None, Some(Box::new(reason)));
    }

    /// Reads the link for channels that wait for it and are not being visited. The mux notes whose frames turn up.
    pub fn read_for_others(&mut self) {
        self.read_link(false);
    }

    /// How much payload the link would take now, whatever the channel's credit.
    #[inline]
    pub fn room_in_link(&mut self, wanted: usize) -> Option<usize> {
        let link = self.state.link.as_mut().filter(|_| self.state.disconnect.is_none());
        let room = link.and_then(|link| link.room(wanted));
        if room.is_none() {
            self.drops_failed_link();
            self.wait(true);
        }
        room
    }

    /// Completes the header of a frame that is about to be sent, and counts the frame against the channel's credit.
    #[inline(always)]
    fn count_frame(&mut self, header: &mut Header, len: usize) {
        header.len = len as u32;
        self.state.written += (Header::SIZE + len) as u64;
        let channel = self.state.channels.get_or_open(self.id);
        channel.mark = self.state.written;
        if header.kind == Kind::Data as u8 {
            channel.uncredited += (len + FRAME_OVERHEAD) as u32;
            if channel.uncredited >= CREDIT_BYTES as u32 {
                channel.uncredited = 0;
                channel.credits_awaited += 1;
                self.state.credits_due += 1;
                header.flags |= Header::WANTS_CREDIT;
                self.mark_unsettled();
            }
        }
        self.mark_used(len);
    }

    /// Whether what has been read of the link's head frame is void, because its sender has revoked the loan. The frame is
    /// then dropped, and its channel yields nothing more. The sender's group has failed, and news of that will follow.
    #[inline(always)]
    fn drops_revoked(&mut self, arrival: &Arrival) -> bool {
        let is_revoked = arrival.header.flags & Header::LENT != 0
            && self.state.link.as_mut().is_some_and(|link| link.is_revoked());
        if is_revoked {
            self.state.link.iter_mut().for_each(|link| link.consume(arrival.remaining));
            self.push_unexpected(arrival.header.group, Unexpected::void(arrival.header));
            self.mark_used(0);
            // The payload was read before it turned out to be void.
            self.add_work(arrival.remaining);
        }
        is_revoked
    }

    #[cold]
    fn push_unexpected(&mut self, owner: GroupId, frame: Unexpected) {
        let queue = &mut self.state.channels.get_or_open(owner).rare.get_or_insert_default().unexpected;
        if queue.is_empty() {
            self.state.unexpected_bytes += CHANNEL_OVERHEAD;
            self.activity.newly_unexpected.insert(owner);
        }
        self.state.unexpected_bytes += frame.bytes();
        queue.push_back(frame);
    }

    /// Reads past credits and past other channels' frames. If `wants_frame`, stops at this channel's next frame.
    #[inline(never)]
    fn read_link(&mut self, wants_frame: bool) -> Option<Arrival> {
        loop {
            let arrival = match self.state.link.as_mut().map_or(Ok(None), |link| link.peek()) {
                Ok(Some(arrival)) => arrival,
                Ok(None) => break,
                Err(corrupt) => {
                    self.protocol_error(corrupt);
                    break;
                }
            };
            let owner = match Kind::from_repr(arrival.header.kind) {
                Some(Kind::Data) if arrival.header.group != SHARED => arrival.header.group,
                Some(
                    Kind::Offer | Kind::Accept | Kind::Content | Kind::Access | Kind::Reply | Kind::Offload,
                ) => SHARED,
                Some(Kind::Credit) if arrival.remaining == 0 => {
                    self.take_credit(arrival.header.group);
                    return None;
                }
                _ => {
                    self.protocol_error(Corrupt("a frame of no known kind"));
                    break;
                }
            };
            if wants_frame && owner == self.id {
                return Some(arrival);
            }
            self.activity.note_arrival(owner);
            // The frame's own channel gets one pass to take it without a copy.
            if !std::mem::replace(&mut self.state.is_obstructed, true) || self.is_over_budget() {
                self.activity.has_progressed = true;
                break;
            }
            if !self.set_aside(owner, arrival) {
                break;
            }
        }
        self.wait(false);
        None
    }

    /// Moves what has arrived of the head frame to its channel's unexpected queue. Returns whether it could.
    #[cold]
    fn set_aside(&mut self, owner: GroupId, arrival: Arrival) -> bool {
        let Arrival { mut header, remaining } = arrival;
        let Some(link) = self.state.link.as_mut().filter(|_| self.state.unexpected_bytes < UNEXPECTED_LIMIT)
        else {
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
        let (len, frame) = (payload.len(), Unexpected::new(header, payload));
        critical::charge(len);
        if !self.drops_revoked(&arrival) {
            self.state.link.iter_mut().for_each(|link| link.consume(len));
            self.push_unexpected(owner, frame);
            self.mark_used(len);
        }
        true
    }

    #[inline(always)]
    fn unexpected(&mut self) -> Option<&mut Unexpected> {
        if self.state.unexpected_bytes == 0 {
            return None;
        }
        self.state.channels.get_mut(self.id)?.rare.as_mut()?.unexpected.front_mut()
    }

    fn consume_unexpected(&mut self, bytes: usize) {
        let Some(channel) = self.state.channels.get_mut(self.id).and_then(|it| it.rare.as_mut()) else {
            return;
        };
        let Some(front) = channel.unexpected.front_mut() else { return };
        front.taken += bytes;
        if front.taken == front.payload.len() {
            self.state.unexpected_bytes -= front.bytes();
            channel.unexpected.pop_front();
            if channel.unexpected.is_empty() {
                self.state.unexpected_bytes -= CHANNEL_OVERHEAD;
            }
        }
    }

    #[inline(always)]
    fn count_consumed(&mut self, arrival: &Arrival, bytes: usize) -> bool {
        if bytes == 0 && arrival.remaining > 0 {
            self.wait(false);
            return false;
        }
        self.mark_used(bytes);
        self.state.is_obstructed = false;
        self.state.received += bytes as u64;
        if bytes == arrival.remaining && arrival.header.flags & Header::WANTS_CREDIT != 0 && self.id != SHARED
        {
            let channel = self.state.channels.get_or_open(self.id);
            channel.credits_owed = channel.credits_owed.saturating_add(1);
            self.mark_unsettled();
        }
        true
    }

    fn take_credit(&mut self, group: GroupId) {
        let Some(due) = self.state.credits_due.checked_sub(1) else {
            return self.protocol_error(Corrupt("a credit that was not asked for"));
        };
        self.state.credits_due = due;
        self.activity.note_arrival(group);
        if let Some(channel) = self.state.channels.get_mut(group) {
            channel.credits_awaited = channel.credits_awaited.saturating_sub(1);
        }
        if let Some(link) = &mut self.state.link {
            link.consume(0);
        }
        self.mark_used(0);
    }

    /// Returns whether at most `allowed` credits are awaited. If there are more, it reads the link first.
    fn collect_credits(&mut self, allowed: u32) -> bool {
        let is_within = |this: &Self| {
            this.state.channels.get(this.id).is_none_or(|state| state.credits_awaited <= allowed)
        };
        is_within(self) || {
            self.read_link(false);
            is_within(self)
        }
    }

    /// Returns whether no credit is owed any more.
    pub(super) fn return_credits(&mut self) -> bool {
        while self.state.channels.get(self.id).is_some_and(|channel| channel.credits_owed > 0) {
            if self.room_in_link(0).is_none() {
                return false;
            }
            self.send(Header::new(Kind::Credit, self.id, 0, Signature::zeroed()), &[]);
            self.state.channels.get_or_open(self.id).credits_owed -= 1;
        }
        true
    }

    /// Returns whether no credit is owed or awaited any more.
    pub(super) fn settle_credits(&mut self) -> bool {
        self.return_credits() & self.collect_credits(0)
    }

    fn mark_unsettled(&mut self) {
        if !self.activity.unsettled.contains(&(self.id, self.peer)) {
            self.activity.unsettled.push((self.id, self.peer));
        }
    }

    /// Records that this many bytes of a frame have entered or left the link.
    #[inline]
    fn mark_used(&mut self, bytes: usize) {
        self.activity.add_work(bytes + STEP_COST);
        if !std::mem::replace(&mut self.state.needs_flush, true) {
            self.activity.unflushed.push(self.index);
        }
    }

    #[inline]
    fn wait(&mut self, for_room: bool) {
        self.activity.waits.push(LinkWait { peer: self.peer, for_room });
    }
}
