//! The job that puts one operation of the library on a launcher's stream.

#![allow(unsafe_code)]

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use collectix_core::plain::Footprint;
use collectix_device::ccl::CclOperation;
use collectix_device::{DeviceBuffer, DeviceError, Direction, Stream};

use crate::gpu::extent::{CopyRange, Cursor};
use crate::gpu::launcher::{Job, LauncherThread, Stop};
use crate::gpu::staging::BounceBuffer;
use crate::gpu::{Extent, Extents};

/// The output starts at a multiple of this in the scratch memory, which lets the library use its widest loads.
const ALIGNMENT: usize = 256;

/// An operation and its memory, which the job's call must hold.
pub(super) struct Kernel {
    operation: CclOperation,
    input: Side,
    output: Side,
    reads_output: bool,
    writes_output: bool,
    /// These keep what the operation uses in place of the call's buffers.
    scratch: Option<Arc<DeviceBuffer<u8>>>,
    bounce: Option<BounceBuffer>,
}

/// Where the input or the output lies.
enum Side {
    Contiguous(usize),
    /// In several pieces, which are copied to or from scratch memory. Their other ends count from the side's start.
    Scattered {
        pieces: Vec<CopyRange>,
        len: usize,
    },
}

impl Kernel {
    /// An operation on buffers that are all on the launcher's device.
    pub fn on_device(operation: CclOperation, extents: &Extents, footprint: Footprint) -> Self {
        let Footprint { reads_output, writes_output, .. } = footprint;
        let (input, output) =
            (Side::of(&extents.input, footprint.input), Side::of(&extents.output, footprint.output));
        Self { operation, input, output, reads_output, writes_output, scratch: None, bounce: None }
    }

    /// An operation on a bounce buffer that holds `input_len` bytes of input, and then the output.
    pub fn on_host(operation: CclOperation, bounce: BounceBuffer, input_len: usize) -> Self {
        let start = bounce.as_mut_ptr().expose_provenance();
        let (input, output) = (Side::Contiguous(start), Side::Contiguous(start + input_len));
        Self {
            operation,
            input,
            output,
            reads_output: false,
            writes_output: false,
            scratch: None,
            bounce: Some(bounce),
        }
    }

    /// The addresses of the input and the output as the library sees them.
    fn addresses(&mut self, thread: &mut LauncherThread) -> Result<[usize; 2], DeviceError> {
        let output_offset = self.input.scratch_len().next_multiple_of(ALIGNMENT);
        let needed = output_offset + self.output.scratch_len();
        if needed > 0 {
            if thread.scratch.as_ref().is_none_or(|scratch| scratch.len() < needed) {
                // SAFETY: the scratch memory is only ever read after it has been written.
                let larger = unsafe { DeviceBuffer::uninit(&thread.device, needed.next_power_of_two()) }?;
                thread.scratch = Some(Arc::new(larger));
            }
            self.scratch = thread.scratch.clone();
        }
        let scratch = self.scratch.as_ref().map_or(0, |scratch| scratch.as_ptr().expose_provenance());
        Ok([(&self.input, 0), (&self.output, output_offset)].map(|(side, offset)| match side {
            Side::Contiguous(address) => *address,
            Side::Scattered { .. } => scratch + offset,
        }))
    }
}

impl Job for Kernel {
    fn run(&mut self, thread: &mut LauncherThread) -> Result<(), Stop> {
        let (stream, addresses @ [input, output]) = (thread.stream()?, self.addresses(thread)?);
        self.input.copy(&stream, input, true)?;
        if self.reads_output {
            self.output.copy(&stream, output, true)?;
        }
        let communicator = thread.communicator.as_mut().expect("a communicator is opened before it is used");
        // SAFETY: the job and its call hold this memory until the stream has run the job.
        unsafe { communicator.launch(&self.operation, addresses, &stream) }?;
        thread.await_communicator()?;
        if self.writes_output {
            self.output.copy(&stream, output, false)?;
        }
        Ok(())
    }

    fn take_buffer(&mut self) -> Option<BounceBuffer> {
        self.bounce.take()
    }
}

impl Side {
    fn of(extents: &[Extent], len: usize) -> Self {
        let pieces =
            Vec::from_iter(Extent::copies(extents, &(0..len), Cursor::contiguous(0)).map(|(_, copy)| copy));
        let start = pieces.first().map_or(0, |first| first.on_device.run().0);
        let is_in_place = |piece: &CopyRange| {
            let (address, run) = piece.on_device.run();
            address == start + piece.other.run().0 && run >= piece.len
        };
        if pieces.iter().all(is_in_place) { Self::Contiguous(start) } else { Self::Scattered { pieces, len } }
    }

    fn scratch_len(&self) -> usize {
        if let Self::Scattered { len, .. } = self { *len } else { 0 }
    }

    /// Queues the copies between the pieces, if there are any, and the scratch memory at `scratch`.
    fn copy(&self, stream: &Stream, scratch: usize, is_gathering: bool) -> Result<(), DeviceError> {
        let Self::Scattered { pieces, .. } = self else { return Ok(()) };
        pieces.iter().flat_map(CopyRange::pieces).try_for_each(|(address, offset, len)| {
            let [piece, scratch] = [address, scratch + offset].map(with_exposed_provenance_mut::<u8>);
            let (target, source) = if is_gathering { (scratch, piece) } else { (piece, scratch) };
            // SAFETY: the job and its call hold both until the stream has run the job.
            unsafe { stream.copy(target, source, len, Direction::Across) }
        })
    }
}
