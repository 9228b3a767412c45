//! What the engine holds for a call: the caller's buffers, the call's device side, and where its result goes.

use std::any::Any;

use collectix_core::operation::{Buffers, Offload, Operation, Staged, Stages, Staging, Tiles};
use tracing::Span;

use super::borrow::Borrowed;
use crate::gpu::{CommSplit, DeviceCall, Extents};

/// Buffers that are moved into a call, and are recognised by their type when they come back.
pub(crate) trait OwnedBuffers: Buffers + Any + Send {
    /// The parts of the buffers that lie on a device, which [`Buffers::view`] cannot show.
    #[inline(always)]
    fn extents(&mut self) -> Extents {
        Extents::default()
    }

    /// Asks that the group's communicator be split along with the group.
    #[inline(always)]
    fn comm_split(&mut self) -> Option<CommSplit> {
        None
    }

    /// The steps of a call that has several.
    fn stages(&mut self) -> Option<&mut dyn Stages> {
        None
    }
}

impl<S: Buffers + Stages + Any + Send> OwnedBuffers for S {
    fn stages(&mut self) -> Option<&mut dyn Stages> {
        Some(self)
    }
}

pub(crate) enum OpBuffers {
    Owned(Box<dyn OwnedBuffers>),
    Borrowed(Borrowed),
    /// Kept from the caller, because a device copy that will not end may still touch them.
    Withheld,
}

impl OpBuffers {
    #[inline]
    fn get(&mut self) -> &mut dyn Buffers {
        match self {
            Self::Owned(buffers) => &mut **buffers,
            Self::Borrowed(buffers) => buffers.get(),
            Self::Withheld => unreachable!("only a call that has ended withholds its buffers"),
        }
    }
}

pub(crate) struct Task {
    /// The key of the slot that gets the result.
    pub(super) ticket: usize,
    pub(super) buffers: OpBuffers,
    pub(super) device: Option<Box<DeviceCall>>,
    /// False for a call that the runtime only times.
    pub(super) moves_payload: bool,
    pub(super) span: Option<Box<Span>>,
}

impl Task {
    /// The buffers of a call that has ended.
    #[inline]
    pub(super) fn release(self) -> OpBuffers {
        match self.device {
            Some(device) => device.release(self.buffers).unwrap_or(OpBuffers::Withheld),
            None => self.buffers,
        }
    }
}

impl Operation for Task {
    #[inline]
    fn buffers(&mut self) -> Option<&mut dyn Buffers> {
        let tiles = self.device.as_mut().and_then(|device| device.tiles());
        self.moves_payload.then(|| tiles.unwrap_or_else(|| self.buffers.get()))
    }

    #[inline]
    fn stages(&mut self) -> Option<&mut dyn Stages> {
        if let OpBuffers::Owned(buffers) = &mut self.buffers { buffers.stages() } else { None }
    }

    #[inline]
    fn staging(&mut self) -> Option<&mut dyn Staging> {
        self.device.as_ref().filter(|device| device.is_staged())?;
        Some(self)
    }

    fn offload(&mut self) -> Option<&mut dyn Offload> {
        self.device.as_mut()?.offload()
    }

    fn cancel(&mut self) -> bool {
        self.device.as_mut().is_none_or(|device| device.cancel())
    }
}

impl Staging for Task {
    fn stage(&mut self, tiles: &dyn Tiles, done: usize) -> Result<Staged, String> {
        let host = self.moves_payload.then(|| self.buffers.get());
        self.device.as_mut().map_or(Ok(Staged::IN_REACH), |device| device.stage(host, tiles, done))
    }
}
