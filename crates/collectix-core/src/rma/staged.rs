//! Carries the bytes of a peer's access between its link and this rank's device. Every error here is the device's.

use super::{StagedAccess, StagedWindow, StridedSpan};
use crate::critical;
use crate::frame::Header;
use crate::link::{Link, copy_units};
use crate::mux::Channel;
use crate::transfer::TransferTiles;

pub struct StagedRma {
    memory: Box<dyn StagedAccess>,
    tiles: TransferTiles,
    done: usize,
}

impl StagedRma {
    pub fn open(window: &dyn StagedWindow, span: &StridedSpan, is_get: bool) -> Self {
        let tiles = TransferTiles { bytes: span.len as usize, is_input: is_get };
        Self { memory: window.open(span, is_get), tiles, done: 0 }
    }

    /// Takes bytes of a put. Returns how many it took, or `None` if the device is not ready for any.
    pub fn write(&mut self, bytes: &[u8]) -> Result<Option<usize>, String> {
        let Some(ready) = self.ready_bytes()? else { return Ok(None) };
        let taken = copy_units(bytes, &mut self.memory.view(None, Some(self.done)).1[..ready], 1);
        critical::charge(taken);
        self.done += taken;
        Ok(Some(taken))
    }

    /// Whether every byte of a put is on the device.
    pub fn is_stored(&mut self) -> Result<bool, String> {
        Ok(self.ready_bytes()? == Some(0))
    }

    /// Sends one frame of a get, if it can. Returns whether that was the last.
    pub fn send<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        header: Header,
    ) -> Result<bool, String> {
        let Some(room) = self.ready_bytes()?.and_then(|ready| channel.room(ready)) else { return Ok(false) };
        channel.send(header, &self.memory.view(Some(self.done), None).0[..room]);
        critical::charge(room);
        self.done += room;
        Ok(self.done == self.tiles.bytes)
    }

    fn ready_bytes(&mut self) -> Result<Option<usize>, String> {
        self.tiles.ready_bytes(&mut *self.memory, self.done)
    }
}
