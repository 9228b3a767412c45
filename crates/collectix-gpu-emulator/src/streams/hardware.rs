//! HIP's hardware queues. A device has a few for each priority, and each runs the work of all its streams in the order
//! in which it was queued. So a stream that waits holds up the others on its queue.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use crate::gpu::Gpu;
use crate::queue::Done;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct HardwareQueue {
    device: usize,
    /// -1 is high, 0 normal and 1 low.
    priority: i32,
    index: usize,
}

#[derive(Default)]
pub struct HardwareQueues(HashMap<HardwareQueue, Load>);

#[derive(Default)]
struct Load {
    streams: usize,
    tail: Option<Done>,
}

impl HardwareQueues {
    /// Gives a new stream the queue that has the fewest streams, or `None` if the device's streams share nothing.
    pub fn acquire(&mut self, gpu: &Gpu, priority: i32) -> Option<HardwareQueue> {
        let queue = (0..gpu.hardware_queues.load(Relaxed))
            .map(|index| HardwareQueue { device: gpu.ordinal, priority: priority.signum(), index })
            .min_by_key(|queue| self.0.get(queue).map_or(0, |load| load.streams))?;
        self.0.entry(queue).or_default().streams += 1;
        Some(queue)
    }

    pub fn release(&mut self, queue: HardwareQueue) {
        self.0.entry(queue).or_default().streams -= 1;
    }

    /// The end of the last work on the queue.
    pub fn tail(&mut self, queue: HardwareQueue) -> &mut Option<Done> {
        &mut self.0.entry(queue).or_default().tail
    }
}
