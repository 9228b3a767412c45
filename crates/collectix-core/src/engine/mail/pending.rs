//! A letter on its way, and how its bytes get to and from its memory.

use std::time::Duration;

use super::Letter;
use crate::dtype::DType;
use crate::dtype::sanitize_bools;
use crate::engine::staging::LetterTiles;
use crate::engine::wire::Port;
use crate::frame::{Header, Kind};
use crate::link::filler;
use crate::link::{Arrival, Link, copy_units};
use crate::operation::Operation;
use crate::signature::Method;

pub(in crate::engine) struct Pending<M> {
    pub letter: Letter<M>,
    pub matched: bool,
    pub is_staged: bool,
    pub stalled_since: Option<Duration>,
    /// Whether it was last held up by its own memory, and the error if that has failed.
    pub awaits_device: bool,
    pub device_error: Option<String>,
    pub bytes: usize,
    pub done: usize,
    /// Where its last frame, or its acceptance, lies in the link.
    pub mark: u64,
}

impl<M: Operation> Pending<M> {
    pub fn new(mut letter: Letter<M>) -> Self {
        let unit = DType::from_code(letter.record.signature.dtype).map_or(1, DType::size);
        let bytes = letter.record.signature.count as usize * unit;
        Self {
            is_staged: letter.memory.staging().is_some(),
            letter,
            matched: false,
            stalled_since: None,
            awaits_device: false,
            device_error: None,
            bytes,
            done: 0,
            mark: 0,
        }
    }

    /// How many more bytes are contiguous and within reach, if any are; or zero once all are done and
    /// in their place.
    pub fn reach(&mut self) -> Option<usize> {
        let Some(staging) = self.letter.memory.staging() else { return Some(self.bytes - self.done) };
        let tiles = LetterTiles {
            bytes: self.bytes,
            is_send: matches!(self.letter.record.signature.method(), Some(Method::Send | Method::Put)),
        };
        let reach = tiles.reach(staging, self.done).map_err(|error| self.device_error = Some(error)).ok()?;
        self.awaits_device = reach.is_none();
        reach
    }

    /// Whether it needs nothing more of its peer, and waits only for its own memory.
    pub fn is_only_landing(&self) -> bool {
        self.awaits_device && self.done == self.bytes
    }

    /// Sends the next `len` bytes, which are within reach.
    pub fn emit<L: Link + ?Sized>(&mut self, port: &mut Port<L>, kind: Kind, id: u32, len: usize) {
        let header = Header::new(kind, self.letter.record.group, id, self.letter.record.signature);
        let content = self
            .letter
            .memory
            .buffers()
            .map_or_else(|| filler(len), |buffers| &buffers.view(Some(self.done), None).0[..len]);
        self.mark = port.send(header, content);
        (self.done, self.stalled_since) = (self.done + len, None);
    }

    /// Takes content that came before this receive could.
    pub fn take_early(&mut self, early: &[u8]) {
        self.fill(early.len(), |target, len| Some(target.map_or(len, |target| copy_units(early, target, 1))));
    }

    /// Takes what has arrived of a frame, and returns whether that was any progress.
    pub fn take<L: Link + ?Sized>(&mut self, port: &mut Port<L>, arrival: &Arrival) -> bool {
        let land = |target: Option<&mut [u8]>, len: usize| match target {
            Some(target) => port.land(arrival, target, 1),
            None => Some(len.min(port.payload().len())).filter(|&len| port.consume(arrival, len)),
        };
        self.fill(arrival.remaining, land).is_some()
    }

    /// Gives `land` the place, unless the memory is hollow, and the length of up to `limit` bytes. It counts
    /// those that it took, if that was any progress.
    fn fill(
        &mut self,
        limit: usize,
        land: impl FnOnce(Option<&mut [u8]>, usize) -> Option<usize>,
    ) -> Option<usize> {
        let len = if limit == 0 { 0 } else { limit.min(self.reach()?) };
        let mut target =
            self.letter.memory.buffers().map(|buffers| &mut buffers.view(None, Some(self.done)).1[..len]);
        let landed = land(target.as_deref_mut(), len)?;
        if let Some(target) = target.filter(|_| self.letter.record.signature.dtype == DType::Bool as u8) {
            sanitize_bools(&mut target[..landed]);
        }
        self.done += landed;
        // An empty frame must not put the deadline off.
        self.stalled_since.take_if(|_| landed > 0);
        Some(landed)
    }
}
