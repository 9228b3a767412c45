//! This rank's accesses to one peer's symmetric memory.
//!
//! An access travels as a stream of bytes under one number: its description, and then any content. The target reads
//! a get's span only as the link has room. A later put could change that span meanwhile, so only another get may
//! follow a get that is unanswered.

use std::collections::VecDeque;

use bytemuck::bytes_of;

use super::{Access, REPLY_LIMIT};
use crate::frame::{Corrupt, GroupId, Header, Kind};
use crate::link::{Arrival, Link};
use crate::mux::Channel;
use crate::operation::Operation;
use crate::transfer::{Transfer, extract};

/// One visit to a peer writes at most this many frames.
const BURST_FRAMES: usize = 16;

struct OutgoingAccess<O> {
    id: u32,
    access: Access,
    /// How much of the description has been sent.
    described: usize,
    transfer: Transfer<O>,
}

pub struct Initiator<O> {
    next_id: u32,
    unsent: VecDeque<OutgoingAccess<O>>,
    unanswered: VecDeque<OutgoingAccess<O>>,
    flushing: VecDeque<Transfer<O>>,
    /// Each with whether the peer refused it.
    answered: VecDeque<(Transfer<O>, bool)>,
}

impl<O> Default for Initiator<O> {
    fn default() -> Self {
        let (unsent, unanswered, flushing, answered) = Default::default();
        Self { next_id: 0, unsent, unanswered, flushing, answered }
    }
}

impl<O: Operation> Initiator<O> {
    pub fn push(&mut self, access: Access, transfer: Transfer<O>) {
        self.next_id = self.next_id.wrapping_add(1);
        self.unsent.push_back(OutgoingAccess { id: self.next_id, access, described: 0, transfer });
    }

    pub fn write<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>) {
        let is_get = |access: &Access| access.reply == Access::SPAN;
        for _ in 0..BURST_FRAMES {
            let Some(OutgoingAccess { id, access, described, transfer }) = self.unsent.front_mut() else {
                return;
            };
            let is_behind_a_get = self.unanswered.back().is_some_and(|last| is_get(&last.access));
            if self.unanswered.len() >= REPLY_LIMIT || is_behind_a_get && !is_get(access) {
                return;
            }
            // Device memory is staged only after the device work that precedes the call.
            let Some(ready) = transfer.ready_bytes() else { return };
            let description = &bytes_of(access)[*described..];
            if description.is_empty() {
                let Some(room) = channel.room(ready) else { return };
                transfer.send(channel, Kind::Access, *id, room);
            } else {
                let (Some(room), record) = (channel.room(description.len()), &transfer.record) else {
                    return;
                };
                let header = Header::new(Kind::Access, record.group, *id, record.signature);
                transfer.mark = channel.send(header, &description[..room]);
                *described += room;
            }
            if *described == size_of::<Access>()
                && transfer.done == access.content()
                && let Some(sent) = self.unsent.pop_front()
            {
                match sent.access.reply {
                    Access::SILENT => self.flushing.push_back(sent.transfer),
                    _ => self.unanswered.push_back(sent),
                }
            }
            if channel.is_over_budget() {
                return;
            }
        }
    }

    /// Consumes what has arrived of a reply. Returns whether that was any progress.
    pub fn read<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        arrival: &Arrival,
    ) -> Result<bool, Corrupt> {
        let Some(OutgoingAccess { transfer, .. }) =
            self.unanswered.front_mut().filter(|sent| sent.id == arrival.header.seq)
        else {
            // The access's group has ended.
            return Ok(channel.discard(arrival));
        };
        if arrival.remaining > transfer.bytes - transfer.done {
            return Err(Corrupt("more than was asked for"));
        }
        let (moved, is_refused) =
            (transfer.receive(channel, arrival), arrival.header.flags & Header::REFUSED != 0);
        if is_refused || transfer.done == transfer.bytes {
            self.answered.extend(self.unanswered.pop_front().map(|sent| (sent.transfer, is_refused)));
        }
        Ok(moved)
    }

    /// Takes an access that has ended, and says whether the target refused it.
    pub fn pop_ended<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>) -> Option<(Transfer<O>, bool)> {
        if self
            .answered
            .front_mut()
            .is_some_and(|(transfer, is_refused)| *is_refused || transfer.ready_bytes().is_some())
        {
            return self.answered.pop_front();
        }
        let first = self.flushing.front_mut()?;
        (first.ready_bytes().is_some() && channel.has_flushed(first.mark))
            .then(|| Some((self.flushing.pop_front()?, false)))?
    }

    pub fn transfers(&mut self) -> impl Iterator<Item = &mut Transfer<O>> {
        let under_way = self.unsent.iter_mut().chain(&mut self.unanswered);
        let answered = self.answered.iter_mut().map(|(transfer, _)| transfer);
        under_way.map(|sent| &mut sent.transfer).chain(&mut self.flushing).chain(answered)
    }

    pub fn withdraw(&mut self, group: GroupId, withdrawn: &mut Vec<Transfer<O>>) {
        let belongs = |transfer: &Transfer<O>| transfer.record.group == group;
        for queue in [&mut self.unsent, &mut self.unanswered] {
            withdrawn
                .extend(extract(queue, |sent| belongs(&sent.transfer)).into_iter().map(|sent| sent.transfer));
        }
        withdrawn.extend(
            extract(&mut self.answered, |(transfer, _)| belongs(transfer))
                .into_iter()
                .map(|(transfer, _)| transfer),
        );
        withdrawn.extend(extract(&mut self.flushing, belongs));
    }
}
