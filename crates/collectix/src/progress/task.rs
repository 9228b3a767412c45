//! What the engine holds for a call: the caller's buffers, the call's device side, and where its result goes.

use std::any::Any;
use std::sync::Arc;

use collectix_core::operation::{
    Buffers, Offload, OffloadStep, Operation, Staged, Stages, Staging, Tiles, TransferOffload,
};
use tracing::Span;

use super::borrow::Borrowed;
use crate::gpu::{DeviceCall, Extents};

/// Buffers that are moved into a call, and are recognised by their type when they come back.
pub(crate) trait OwnedBuffers: Buffers + Any + Send {
    /// The parts of the buffers that lie on a device, which [`Buffers::view`] cannot show.
    #[inline(always)]
    fn extents(&mut self) -> Extents {
        Extents::default()
    }

    /// As [`Operation::reserve`].
    fn reserve(&mut self, _bytes: usize) -> bool {
        false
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

    fn reserve(&mut self, bytes: usize) -> bool {
        if let OpBuffers::Owned(buffers) = &mut self.buffers { buffers.reserve(bytes) } else { false }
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

    #[inline]
    fn offload(&mut self) -> Option<&mut dyn Offload> {
        self.device.as_mut()?.collective()?;
        Some(self)
    }

    fn transfer_offload(&mut self) -> Option<&mut dyn TransferOffload> {
        self.device.as_mut()?.transfer_offload()
    }

    #[inline]
    fn queue_early(&mut self, tiles: &Arc<impl Tiles + Send + Sync + 'static>, may_offload: bool) -> bool {
        self.device.as_mut().is_none_or(|device| device.queue_early(tiles.clone(), may_offload))
    }

    fn prefetch(&mut self, tiles: &dyn Tiles, running: &Self) {
        if let (Some(device), Some(running)) = (&mut self.device, &running.device) {
            device.prefetch(tiles, running);
        }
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

impl Offload for Task {
    fn is_in_reach(&mut self) -> Result<Option<bool>, String> {
        self.device
            .as_mut()
            .and_then(|device| device.collective())
            .map_or(Ok(Some(false)), |it| it.is_in_reach())
    }

    fn proceed(&mut self) -> Result<OffloadStep, String> {
        let host = self.moves_payload.then(|| self.buffers.get());
        self.device.as_mut().expect("an offloaded call has a device side").proceed(host)
    }

    fn decline(&mut self) {
        self.device.iter_mut().for_each(|device| device.give_up_turn());
    }

    fn exchange(&mut self) -> &mut dyn Buffers {
        self.device
            .as_mut()
            .and_then(|device| device.collective())
            .expect("only the library asks for an exchange")
    }
}
