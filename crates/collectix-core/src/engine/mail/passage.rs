//! The bytes of a peer's access, between its link and a device.

use crate::engine::staging::LetterTiles;
use crate::engine::wire::Port;
use crate::frame::Header;
use crate::link::{Link, copy_units};
use crate::rma::{StagedAccess, StagedWindow, StridedSpan};

/// Its errors are the device's.
pub(super) struct Passage {
    memory: Box<dyn StagedAccess>,
    tiles: LetterTiles,
    done: usize,
}

impl Passage {
    pub fn open(window: &dyn StagedWindow, span: &StridedSpan, is_read: bool) -> Self {
        let tiles = LetterTiles { bytes: span.len as usize, is_send: is_read };
        Self { memory: window.open(span, is_read), tiles, done: 0 }
    }

    /// Returns how many of the bytes it took, unless the device is not ready for any.
    pub fn write(&mut self, bytes: &[u8]) -> Result<Option<usize>, String> {
        let Some(reach) = self.reach()? else { return Ok(None) };
        let taken = copy_units(bytes, &mut self.memory.view(None, Some(self.done)).1[..reach], 1);
        self.done += taken;
        Ok(Some(taken))
    }

    pub fn has_landed(&mut self) -> Result<bool, String> {
        Ok(self.reach()? == Some(0))
    }

    /// Sends a frame, if it can. Returns whether that was the last.
    pub fn send<L: Link + ?Sized>(&mut self, port: &mut Port<L>, header: Header) -> Result<bool, String> {
        let Some(room) = self.reach()?.and_then(|reach| port.room(reach)) else { return Ok(false) };
        port.send(header, &self.memory.view(Some(self.done), None).0[..room]);
        self.done += room;
        Ok(self.done == self.tiles.bytes)
    }

    fn reach(&mut self) -> Result<Option<usize>, String> {
        self.tiles.reach(&mut *self.memory, self.done)
    }
}
