//! The data path of a call that has no buffers. It sends the same frames at the same moments as a real call, and
//! touches no bytes. So a simulation can time more data than its machine could hold.

use super::segment::{DataPath, Incoming, WriteStep};
use super::workspace::{Slice, elements};
use crate::frame::Header;
use crate::link::{Link, filler};
use crate::mux::Channel;
use crate::reduce::OperatorPanic;

pub struct TimingOnly;

impl DataPath for TimingOnly {
    fn send<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        slice: Slice,
        limit: usize,
        header: impl FnOnce() -> Header,
    ) -> Option<usize> {
        let bytes = channel.room(slice.len.min(limit) * slice.unit)?;
        channel.send(header(), filler(bytes));
        Some(elements(bytes, slice.unit))
    }

    fn receive<L: Link + ?Sized>(
        &mut self,
        channel: &mut Channel<L>,
        step: WriteStep,
        Incoming { arrival, unit, .. }: Incoming,
        limit: usize,
    ) -> Result<Option<usize>, OperatorPanic> {
        let done = self.transform(step, limit)?.min(elements(channel.payload().len(), unit));
        Ok(channel.consume(arrival, done * unit).then_some(done))
    }

    fn transform(
        &mut self,
        WriteStep { slices, .. }: WriteStep,
        limit: usize,
    ) -> Result<usize, OperatorPanic> {
        Ok(slices.operand.len.min(slices.target.len).min(limit))
    }
}
