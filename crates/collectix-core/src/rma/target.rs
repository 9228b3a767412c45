//! One peer's accesses to this rank's symmetric memory, made in the order in which they come.

use std::collections::VecDeque;
use std::sync::Arc;

use bytemuck::{Zeroable, bytes_of_mut};
use rustc_hash::FxHashMap;

use super::staged::StagedRma;
use super::{Access, Exposed, REPLY_LIMIT, StridedSpan, Window};
use crate::critical;
use crate::frame::{Corrupt, GroupId, Header, Kind};
use crate::link::{Arrival, Link, copy_units};
use crate::mux::Channel;
use crate::signature::Signature;

/// The most bytes of a span that are copied at a time.
const SEGMENT_BYTES: usize = 256 << 10;
/// The work of finding one block of a span, beyond its bytes.
const BLOCK_COST: usize = 64;
/// A target tolerates this multiple of [`REPLY_LIMIT`]. An initiator reuses its allowance as soon as a group fails,
/// and the target hears of the failure a little later.
const TOLERANCE: usize = 4;

pub type Windows = FxHashMap<(GroupId, u64), Exposed>;

#[derive(Default)]
pub struct RmaTarget {
    /// The access that is arriving, and how many of its bytes have.
    id: u32,
    access: Access,
    arrived: usize,
    /// Where the content of that access goes, if its window is on a device.
    staged: Option<(GroupId, StagedRma)>,
    pub device_error: Option<(GroupId, String)>,
    replies: VecDeque<PendingReply>,
    /// The groups in which a put has found its buffer freed since the last [`Access::RECEIPT`].
    refused: Vec<GroupId>,
    scratch: Vec<u8>,
}

struct PendingReply {
    header: Header,
    body: ReplyBody,
}

enum ReplyBody {
    /// A word, and its width.
    Word(u64, usize),
    /// The span of a get, and how many of its bytes have been sent.
    Span(Arc<dyn Window>, StridedSpan, usize),
    Staged(StagedRma),
}

impl RmaTarget {
    /// Consumes what has arrived of an access. Returns whether that was any progress.
    pub fn read<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        arrival: &Arrival,
        windows: &Windows,
    ) -> Result<bool, Corrupt> {
        let (Header { seq: id, group, .. }, payload) = (arrival.header, channel.payload());
        if std::mem::replace(&mut self.id, id) != id {
            (self.arrived, self.staged) = (0, None);
        }
        let taken = match self.arrived.checked_sub(size_of::<Access>()) {
            None => copy_units(payload, &mut bytes_of_mut(&mut self.access)[self.arrived..], 1),
            Some(done) if arrival.remaining > self.access.content() - done => {
                return Err(Corrupt("more than it said it would put"));
            }
            Some(done) => match self.span_window(group, windows)? {
                Some(Exposed::Host(window)) => {
                    let (span, len) = (&self.access.span, segment_len(&self.access.span, payload.len()));
                    span.write(&**window, done, &payload[..len]);
                    count_blocks(channel, span, len);
                    len
                }
                Some(Exposed::Staged(window)) if done == 0 || self.staged.is_some() => {
                    let open = || (group, StagedRma::open(&**window, &self.access.span, false));
                    match self.staged.get_or_insert_with(open).1.write(payload) {
                        Ok(Some(taken)) => taken,
                        // The device wakes the Scheduler, so there is no need to wait for the link.
                        Ok(None) => return Ok(false),
                        Err(error) => {
                            self.drop_put(group, error);
                            payload.len()
                        }
                    }
                }
                _ => {
                    self.staged = None;
                    payload.len()
                }
            },
        };
        self.arrived += taken;
        if self.has_arrived() && self.staged.is_none() {
            self.complete(group, windows)?;
        }
        Ok(channel.consume(arrival, taken))
    }

    /// Whether a put is still on its way to the device, so that nothing after it may be read.
    #[inline]
    pub fn is_storing_put<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>, windows: &Windows) -> bool {
        let has_arrived = self.has_arrived();
        let Some((group, staged)) = self.staged.as_mut().filter(|_| has_arrived) else { return false };
        let group = *group;
        match staged.is_stored() {
            Ok(false) => return true,
            Ok(true) => self.staged = None,
            Err(error) => self.drop_put(group, error),
        }
        self.complete(group, windows).unwrap_or_else(|corrupt| channel.protocol_error(corrupt));
        false
    }

    fn has_arrived(&self) -> bool {
        self.arrived.checked_sub(size_of::<Access>()) == Some(self.access.content())
    }

    /// Gives up the arriving put, and its signal.
    fn drop_put(&mut self, group: GroupId, error: String) {
        (self.staged, self.access.update.width, self.device_error) = (None, 0, Some((group, error)));
    }

    /// The span's window, unless that has been freed.
    fn span_window<'a>(&self, group: GroupId, windows: &'a Windows) -> Result<Option<&'a Exposed>, Corrupt> {
        match windows.get(&(group, self.access.window)) {
            Some(window) if !self.access.span.fits(window.bytes()) => Err(OUT_OF_BOUNDS),
            window => Ok(window),
        }
    }

    /// Applies the update of an access that has arrived, and queues its reply.
    fn complete(&mut self, group: GroupId, windows: &Windows) -> Result<(), Corrupt> {
        let (Access { span, update, reply, .. }, span_window) =
            (self.access, self.span_window(group, windows)?);
        let mut is_refused = span_window.is_none() && span.len > 0;
        let mut word = 0;
        self.arrived = 0;
        // A signal must not announce data that was dropped.
        if update.width > 0 && !is_refused {
            match windows.get(&(group, update.window)) {
                Some(Exposed::Host(window)) if update.fits(window.bytes()) => word = window.update(&update),
                Some(_) => return Err(OUT_OF_BOUNDS),
                None => is_refused = true,
            }
        }
        let body = match (reply, span_window) {
            (Access::SILENT, _) => {
                if is_refused && !self.refused.contains(&group) && self.refused.len() < REPLY_LIMIT {
                    self.refused.push(group);
                }
                return Ok(());
            }
            (Access::SPAN, Some(Exposed::Host(window))) => ReplyBody::Span(Arc::clone(window), span, 0),
            (Access::SPAN, Some(Exposed::Staged(window))) if span.len > 0 => {
                ReplyBody::Staged(StagedRma::open(&**window, &span, true))
            }
            (Access::WORD, _) if !is_refused => ReplyBody::Word(word, update.width as usize),
            (Access::RECEIPT, _) => {
                is_refused = self.refused.extract_if(.., |refused| *refused == group).count() > 0;
                ReplyBody::Word(0, 0)
            }
            _ => ReplyBody::Word(0, 0),
        };
        if self.replies.len() >= TOLERANCE * REPLY_LIMIT {
            return Err(Corrupt("too many requests"));
        }
        let flags = if is_refused { Header::REFUSED } else { 0 };
        let header = Header { flags, ..Header::new(Kind::Reply, group, self.id, Signature::zeroed()) };
        self.replies.push_back(PendingReply { header, body });
        Ok(())
    }

    pub fn write<L: Link + ?Sized>(&mut self, channel: &mut Channel<L>) {
        while let Some(PendingReply { header, body }) = self.replies.front_mut() {
            match body {
                ReplyBody::Word(word, width) => {
                    let Some(room) = channel.room(*width) else { return };
                    channel.send(*header, &word.to_le_bytes()[..room]);
                }
                ReplyBody::Span(window, span, done) => {
                    let Some(room) = channel.room(segment_len(span, span.len as usize - *done)) else {
                        return;
                    };
                    self.scratch.resize(room.max(self.scratch.len()), 0);
                    span.read(&**window, *done, &mut self.scratch[..room]);
                    channel.send(*header, &self.scratch[..room]);
                    count_blocks(channel, span, room);
                    *done += room;
                    if *done < span.len as usize {
                        return;
                    }
                }
                ReplyBody::Staged(staged) => match staged.send(channel, *header) {
                    Ok(true) => {}
                    Ok(false) => return,
                    Err(error) => self.device_error = Some((header.group, error)),
                },
            }
            self.replies.pop_front();
            if channel.is_over_budget() {
                return;
            }
        }
    }
}

/// How many of `wanted` bytes are copied at a time. Tiny blocks cost more than their bytes, so fewer are copied.
fn segment_len(span: &StridedSpan, wanted: usize) -> usize {
    wanted.min(SEGMENT_BYTES).min((span.block as usize).saturating_mul(SEGMENT_BYTES / BLOCK_COST))
}

/// Counts the work of having copied `len` bytes of a span, block by block.
fn count_blocks<L: Link + ?Sized>(channel: &mut Channel<L>, span: &StridedSpan, len: usize) {
    if len > 0 {
        let work = len / span.block as usize * BLOCK_COST;
        channel.add_work(work);
        critical::charge(len + work);
    }
}

const OUT_OF_BOUNDS: Corrupt = Corrupt("an access beyond a symmetric buffer");

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rma::{Change, Update};

    /// Panics if it is touched.
    struct Untouchable;

    impl Window for Untouchable {
        fn bytes(&self) -> usize {
            64
        }
        fn write(&self, _: usize, _: &[u8]) {
            panic!("written")
        }
        fn read(&self, _: usize, _: &mut [u8]) {
            panic!("read")
        }
        fn update(&self, _: &Update) -> u64 {
            panic!("updated")
        }
        fn load(&self, _: usize) -> u64 {
            panic!("loaded")
        }
        fn announce_sleep(&self) {}
    }

    #[test]
    fn an_access_beyond_the_buffer_is_refused_untouched() {
        let windows = Windows::from_iter([((GroupId::WORLD, 0), Exposed::Host(Arc::new(Untouchable)))]);
        let spans = [
            [57, 8, 8, 8],
            [0, 8, 57, 16],
            [u64::MAX, 8, 8, 8],
            [0, 1, u64::MAX, 3],
            [0, 0, 0, 8],
            [0, 3, 3, 8],
            [0, 1, 0, 1 << 40],
        ];
        let spans =
            spans.map(|span| Access { span: bytemuck::cast(span), reply: Access::SPAN, ..Access::default() });
        let updates = [(64, 8), (4, 8), (0, 16), (u64::MAX - 7, 8)].map(|(at, width)| Access {
            update: Update { at, width, change: Change::Add as u32, ..Update::default() },
            ..Access::default()
        });
        for access in spans.into_iter().chain(updates) {
            let mut target = RmaTarget { access, ..RmaTarget::default() };
            assert_eq!(target.complete(GroupId::WORLD, &windows), Err(OUT_OF_BOUNDS), "{access:?}");
        }
    }
}
