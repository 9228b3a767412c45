//! One peer's accesses to this rank's symmetric memory, made in the order in which they come.

use std::collections::VecDeque;
use std::sync::Arc;

use bytemuck::{Zeroable, bytes_of_mut};
use rustc_hash::FxHashMap;

use super::access::REPLY_LIMIT;
use super::passage::Passage;
use crate::engine::wire::Port;
use crate::frame::{Corrupt, GroupId, Header, Kind};
use crate::link::{Arrival, Link, copy_units};
use crate::rma::{Access, Exposed, StridedSpan, Window};
use crate::signature::Signature;

/// The most of a get that is sent in one pass.
const SEGMENT: usize = 256 << 10;
/// A peer reuses its allowance as soon as a group fails, which this rank hears of a little later.
const LENIENCE: usize = 4;

pub(super) type Windows = FxHashMap<(GroupId, u64), Exposed>;

#[derive(Default)]
pub(super) struct Service {
    /// The access that is arriving, and how many of its bytes have.
    id: u32,
    access: Access,
    arrived: usize,
    /// Where its content goes, if that is a device.
    passage: Option<(GroupId, Passage)>,
    pub device_error: Option<(GroupId, String)>,
    replies: VecDeque<Reply>,
    /// The groups in which a put has found its buffer freed, since their last receipt.
    refused: Vec<GroupId>,
    scratch: Vec<u8>,
}

struct Reply {
    header: Header,
    body: Body,
}

enum Body {
    /// A word, and its width.
    Word(u64, usize),
    /// With the bytes that have been sent.
    Span(Arc<dyn Window>, StridedSpan, usize),
    Staged(Passage),
}

impl Service {
    /// Consumes what has arrived of an access. Returns whether that was any progress.
    pub fn take<L: Link + ?Sized>(
        &mut self,
        port: &mut Port<L>,
        arrival: &Arrival,
        windows: &Windows,
    ) -> Result<bool, Corrupt> {
        let (Header { seq: id, group, .. }, payload) = (arrival.header, port.payload());
        if std::mem::replace(&mut self.id, id) != id {
            (self.arrived, self.passage) = (0, None);
        }
        let taken = match self.arrived.checked_sub(size_of::<Access>()) {
            None => copy_units(payload, &mut bytes_of_mut(&mut self.access)[self.arrived..], 1),
            Some(done) if arrival.remaining > self.access.content() - done => {
                return Err(Corrupt("more than it said it would put"));
            }
            Some(done) => match self.spanned(group, windows)? {
                Some(Exposed::Host(window)) => {
                    self.access.span.write(&**window, done, payload);
                    payload.len()
                }
                Some(Exposed::Staged(window)) if done == 0 || self.passage.is_some() => {
                    let open = || (group, Passage::open(&**window, &self.access.span, false));
                    match self.passage.get_or_insert_with(open).1.write(payload) {
                        Ok(Some(taken)) => taken,
                        // The device will call, so the link is not waited for.
                        Ok(None) => return Ok(false),
                        Err(error) => {
                            self.fail(group, error);
                            payload.len()
                        }
                    }
                }
                _ => {
                    self.passage = None;
                    payload.len()
                }
            },
        };
        self.arrived += taken;
        if self.has_arrived() && self.passage.is_none() {
            self.conclude(group, windows)?;
        }
        Ok(port.consume(arrival, taken))
    }

    /// Whether a put is still on its way to the device, so that nothing after it may be read.
    #[inline]
    pub fn is_landing<L: Link + ?Sized>(&mut self, port: &mut Port<L>, windows: &Windows) -> bool {
        let has_arrived = self.has_arrived();
        let Some((group, passage)) = self.passage.as_mut().filter(|_| has_arrived) else { return false };
        let group = *group;
        match passage.has_landed() {
            Ok(false) => return true,
            Ok(true) => self.passage = None,
            Err(error) => self.fail(group, error),
        }
        self.conclude(group, windows).unwrap_or_else(|corrupt| port.distrust(corrupt));
        false
    }

    fn has_arrived(&self) -> bool {
        self.arrived.checked_sub(size_of::<Access>()) == Some(self.access.content())
    }

    /// Gives up the arriving put, and its signal.
    fn fail(&mut self, group: GroupId, error: String) {
        (self.passage, self.access.update.width, self.device_error) = (None, 0, Some((group, error)));
    }

    /// The span's window, unless that has been freed.
    fn spanned<'a>(&self, group: GroupId, windows: &'a Windows) -> Result<Option<&'a Exposed>, Corrupt> {
        match windows.get(&(group, self.access.window)) {
            Some(window) if !self.access.span.fits(window.bytes()) => Err(OUT_OF_BOUNDS),
            window => Ok(window),
        }
    }

    fn conclude(&mut self, group: GroupId, windows: &Windows) -> Result<(), Corrupt> {
        let (Access { span, update, reply, .. }, spanned) = (self.access, self.spanned(group, windows)?);
        let mut is_refused = spanned.is_none() && span.len > 0;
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
        let body = match (reply, spanned) {
            (Access::SILENT, _) => {
                if is_refused && !self.refused.contains(&group) && self.refused.len() < REPLY_LIMIT {
                    self.refused.push(group);
                }
                return Ok(());
            }
            (Access::SPAN, Some(Exposed::Host(window))) => Body::Span(Arc::clone(window), span, 0),
            (Access::SPAN, Some(Exposed::Staged(window))) if span.len > 0 => {
                Body::Staged(Passage::open(&**window, &span, true))
            }
            (Access::WORD, _) if !is_refused => Body::Word(word, update.width as usize),
            (Access::RECEIPT, _) => {
                is_refused = self.refused.extract_if(.., |refused| *refused == group).count() > 0;
                Body::Word(0, 0)
            }
            _ => Body::Word(0, 0),
        };
        if self.replies.len() >= LENIENCE * REPLY_LIMIT {
            return Err(Corrupt("too many requests"));
        }
        let flags = if is_refused { Header::REFUSED } else { 0 };
        let header = Header { flags, ..Header::new(Kind::Reply, group, self.id, Signature::zeroed()) };
        self.replies.push_back(Reply { header, body });
        Ok(())
    }

    pub fn write<L: Link + ?Sized>(&mut self, port: &mut Port<L>) {
        while let Some(Reply { header, body }) = self.replies.front_mut() {
            match body {
                Body::Word(word, width) => {
                    let Some(room) = port.room(*width) else { return };
                    port.send(*header, &word.to_le_bytes()[..room]);
                }
                Body::Span(window, span, done) => {
                    let Some(room) = port.room(SEGMENT.min(span.len as usize - *done)) else { return };
                    self.scratch.resize(room.max(self.scratch.len()), 0);
                    span.read(&**window, *done, &mut self.scratch[..room]);
                    port.send(*header, &self.scratch[..room]);
                    *done += room;
                    if *done < span.len as usize {
                        return;
                    }
                }
                Body::Staged(passage) => match passage.send(port, *header) {
                    Ok(true) => {}
                    Ok(false) => return,
                    Err(error) => self.device_error = Some((header.group, error)),
                },
            }
            self.replies.pop_front();
        }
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
            let mut service = Service { access, ..Service::default() };
            assert_eq!(service.conclude(GroupId::WORLD, &windows), Err(OUT_OF_BOUNDS), "{access:?}");
        }
    }
}
