//! A slow fill made only of copies, for a device on which no kernel can be loaded without a compiler.
//!
//! A chain of large copies from the host takes the time. One small copy from a table of values then does the fill.

use std::time::{Duration, Instant};

use collectix::device::{DeviceBuffer, Stream};
use collectix_device::{Direction, Pinned};

use crate::rig::upload;

/// Large enough that a few thousand copies, which a stream can queue without blocking, last for seconds.
const LINK_BYTES: usize = 64 << 20;
/// The most elements that can be filled.
const ROW: usize = 1024;

pub struct CopyChain {
    source: Pinned,
    sink: DeviceBuffer<u8>,
    /// Row `n` repeats the value `n`.
    table: DeviceBuffer<u32>,
    link_time: Duration,
}

impl CopyChain {
    pub fn calibrate(stream: &Stream) -> Self {
        let device = stream.device();
        let mut chain = Self {
            source: Pinned::new(device, LINK_BYTES).unwrap(),
            sink: DeviceBuffer::zeroed(device, LINK_BYTES).unwrap(),
            table: upload(device, &Vec::from_iter((0..256).flat_map(|value| [value; ROW]))),
            link_time: Duration::ZERO,
        };
        let time_one_link = |_| {
            let start = Instant::now();
            chain.queue_link(stream);
            stream.synchronize().unwrap();
            start.elapsed()
        };
        // Only the fastest counts, because a slow first copy would make every chain too short.
        chain.link_time = (0..5).map(time_one_link).min().unwrap();
        chain
    }

    pub fn queue(&self, stream: &Stream, buffer: &DeviceBuffer<u32>, value: u8, delay: Duration) {
        assert!(buffer.len() <= ROW);
        for _ in 0..delay.as_nanos().div_ceil(self.link_time.as_nanos()) {
            self.queue_link(stream);
        }
        let (target, row) = (buffer.as_ptr(), self.table.as_ptr().wrapping_add(ROW * usize::from(value)));
        // SAFETY: the row is as long as the buffer or longer, and both are kept until the stream is done.
        unsafe { stream.copy(target.cast(), row.cast(), size_of::<u32>() * buffer.len(), Direction::Across) }
            .unwrap();
    }

    fn queue_link(&self, stream: &Stream) {
        // SAFETY: both have this many bytes, only this stream uses them, and they are kept until it is done.
        unsafe { stream.copy(self.sink.as_ptr(), self.source.as_mut_ptr(), LINK_BYTES, Direction::ToDevice) }
            .unwrap();
    }
}
