//! This rank's accesses to one peer's symmetric memory.
//!
//! Each is a stream of bytes under one number: its description, and then any content. The peer makes them
//! in order, but reads a get's span only as the link has room, so nothing but another get follows one that
//! is unanswered.

use std::collections::VecDeque;

use bytemuck::bytes_of;

use super::Pending;
use super::correspondence::extract;
use crate::engine::wire::Port;
use crate::frame::{Corrupt, GroupId, Header, Kind};
use crate::link::{Arrival, Link};
use crate::operation::Operation;
use crate::rma::Access;

/// How many replies may be awaited. Later accesses wait for their turn.
pub(super) const REPLY_LIMIT: usize = 256;
/// A peer is written at most this many frames before others get their turn.
const BURST_FRAMES: usize = 16;

struct Outgoing<M> {
    id: u32,
    access: Access,
    /// How much of the description has been sent.
    described: usize,
    pending: Pending<M>,
}

pub(super) struct Accesses<M> {
    next_id: u32,
    unsent: VecDeque<Outgoing<M>>,
    unanswered: VecDeque<Outgoing<M>>,
    flushing: VecDeque<Pending<M>>,
    /// Each with whether the peer refused it.
    answered: VecDeque<(Pending<M>, bool)>,
}

impl<M> Default for Accesses<M> {
    fn default() -> Self {
        let (unsent, unanswered, flushing, answered) = Default::default();
        Self { next_id: 0, unsent, unanswered, flushing, answered }
    }
}

impl<M: Operation> Accesses<M> {
    pub fn push(&mut self, access: Access, pending: Pending<M>) {
        self.next_id = self.next_id.wrapping_add(1);
        self.unsent.push_back(Outgoing { id: self.next_id, access, described: 0, pending });
    }

    pub fn write<L: Link + ?Sized>(&mut self, port: &mut Port<L>) {
        let is_get = |access: &Access| access.reply == Access::SPAN;
        for _ in 0..BURST_FRAMES {
            let Some(Outgoing { id, access, described, pending }) = self.unsent.front_mut() else { return };
            let is_behind_a_get = self.unanswered.back().is_some_and(|last| is_get(&last.access));
            if self.unanswered.len() >= REPLY_LIMIT || is_behind_a_get && !is_get(access) {
                return;
            }
            // Device memory comes within reach only after the work that it follows.
            let Some(reach) = pending.reach() else { return };
            let description = &bytes_of(access)[*described..];
            if description.is_empty() {
                let Some(room) = port.room(reach) else { return };
                pending.emit(port, Kind::Access, *id, room);
            } else {
                let (Some(room), record) = (port.room(description.len()), &pending.letter.record) else {
                    return;
                };
                let header = Header::new(Kind::Access, record.group, *id, record.signature);
                pending.mark = port.send(header, &description[..room]);
                *described += room;
            }
            if *described == size_of::<Access>()
                && pending.done == access.content()
                && let Some(sent) = self.unsent.pop_front()
            {
                match sent.access.reply {
                    Access::SILENT => self.flushing.push_back(sent.pending),
                    _ => self.unanswered.push_back(sent),
                }
            }
        }
    }

    /// Consumes what has arrived of a reply. Returns whether that was any progress.
    pub fn take_reply<L: Link + ?Sized>(
        &mut self,
        port: &mut Port<L>,
        arrival: &Arrival,
    ) -> Result<bool, Corrupt> {
        let Some(Outgoing { pending, .. }) =
            self.unanswered.front_mut().filter(|sent| sent.id == arrival.header.seq)
        else {
            // Of a group that has ended.
            let len = port.payload().len();
            return Ok(port.consume(arrival, len));
        };
        if arrival.remaining > pending.bytes - pending.done {
            return Err(Corrupt("more than was asked for"));
        }
        let (moved, is_refused) = (pending.take(port, arrival), arrival.header.flags & Header::REFUSED != 0);
        if is_refused || pending.done == pending.bytes {
            self.answered.extend(self.unanswered.pop_front().map(|sent| (sent.pending, is_refused)));
        }
        Ok(moved)
    }

    /// One that has ended, and whether the peer refused it.
    pub fn pop_ended<L: Link + ?Sized>(&mut self, port: &mut Port<L>) -> Option<(Pending<M>, bool)> {
        if self
            .answered
            .front_mut()
            .is_some_and(|(pending, is_refused)| *is_refused || pending.reach().is_some())
        {
            return self.answered.pop_front();
        }
        let first = self.flushing.front_mut()?;
        (first.reach().is_some() && port.has_flushed(first.mark))
            .then(|| Some((self.flushing.pop_front()?, false)))?
    }

    pub fn pending(&mut self) -> impl Iterator<Item = &mut Pending<M>> {
        let under_way = self.unsent.iter_mut().chain(&mut self.unanswered);
        let landing = self.answered.iter_mut().map(|(pending, _)| pending);
        under_way.map(|sent| &mut sent.pending).chain(&mut self.flushing).chain(landing)
    }

    pub fn withdraw(&mut self, group: GroupId, withdrawn: &mut Vec<Pending<M>>) {
        let belongs = |pending: &Pending<M>| pending.letter.record.group == group;
        for queue in [&mut self.unsent, &mut self.unanswered] {
            withdrawn.extend(extract(queue, |sent| belongs(&sent.pending)).map(|sent| sent.pending));
        }
        withdrawn
            .extend(extract(&mut self.answered, |(pending, _)| belongs(pending)).map(|(pending, _)| pending));
        withdrawn.extend(extract(&mut self.flushing, belongs));
    }
}
