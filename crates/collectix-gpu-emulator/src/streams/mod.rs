//! The live streams and events, and what each new piece of work must wait for.
//!
//! No handle is given out twice, so a stale one is always caught. Nothing here blocks.

mod capturing;
mod event;
mod hardware;

use std::collections::HashMap;

use self::event::Event;
pub use self::hardware::HardwareQueue;
use self::hardware::HardwareQueues;
use crate::error::broken;
use crate::gpu::Gpu;
use crate::machine::is_cuda_call;
use crate::queue::{Done, End, Queue};
use crate::race::RaceDetector;
use crate::work::StreamOp;

/// Handles below this name null streams, each by the ordinal of its device.
const FIRST_HANDLE: usize = 1 << 20;

pub struct StreamTable {
    seed: u64,
    handles: usize,
    streams: HashMap<usize, Queue>,
    events: HashMap<usize, Event>,
    hardware: HardwareQueues,
    pub races: RaceDetector,
}

/// A stream that was alive when it was looked up.
#[derive(Clone, Copy)]
pub struct Stream {
    key: usize,
    pub gpu: &'static Gpu,
}

impl StreamTable {
    pub fn new(seed: u64) -> Self {
        let (streams, events, hardware, races) = Default::default();
        Self { seed, handles: FIRST_HANDLE, streams, events, hardware, races }
    }

    fn new_handle(&mut self) -> usize {
        self.handles += 16;
        self.handles
    }

    pub fn create_stream(&mut self, gpu: &'static Gpu, blocking: bool, priority: i32) -> usize {
        let handle = self.new_handle();
        self.start(Stream { key: handle, gpu }, blocking, priority);
        handle
    }

    fn start(&mut self, Stream { key, gpu }: Stream, blocking: bool, priority: i32) {
        gpu.make_context();
        let hardware = if is_cuda_call() { None } else { self.hardware.acquire(gpu, priority) };
        self.streams.insert(key, Queue::start(gpu, blocking, hardware, self.seed ^ key as u64));
    }

    /// Returns what is set when the work that is still on the stream has ended.
    pub fn destroy_stream(&mut self, handle: usize) -> Done {
        let queue = (handle >= FIRST_HANDLE).then(|| self.streams.remove(&handle)).flatten();
        let queue = queue.unwrap_or_else(|| broken("only a live stream may be destroyed"));
        queue.hardware.into_iter().for_each(|hardware| self.hardware.release(hardware));
        queue.tail
    }

    pub fn stream(&mut self, handle: usize, current: &'static Gpu) -> Stream {
        if handle == 0 {
            let stream = Stream { key: current.ordinal, gpu: current };
            if !self.streams.contains_key(&stream.key) {
                self.start(stream, true, 0);
            }
            return stream;
        }
        let queue = self.streams.get(&handle).filter(|_| handle >= FIRST_HANDLE);
        Stream { key: handle, gpu: queue.unwrap_or_else(|| dead_stream()).gpu }
    }

    /// The ends of the work that comes before anything new on `stream`.
    pub fn ahead(&self, stream: Stream) -> Vec<Done> {
        let is_null = |key| key < FIRST_HANDLE;
        let blocking = self.streams.get(&stream.key).unwrap_or_else(|| dead_stream()).blocking;
        self.tails(stream.gpu, |key, other| {
            key == stream.key || blocking && other.blocking && (is_null(key) || is_null(stream.key))
        })
    }

    /// The ends of all the work on `gpu`.
    pub fn everything(&self, gpu: &Gpu) -> Vec<Done> {
        self.tails(gpu, |_, _| true)
    }

    fn tails(&self, gpu: &Gpu, wanted: impl Fn(usize, &Queue) -> bool) -> Vec<Done> {
        let queues = self
            .streams
            .iter()
            .filter(|&(&key, queue)| queue.gpu.ordinal == gpu.ordinal && wanted(key, queue));
        queues.map(|(_, queue)| queue.tail.clone()).collect()
    }

    /// Queues work that is ordered after the stream's earlier work, and after `also_after`.
    pub fn submit(&mut self, stream: Stream, work: StreamOp, also_after: Option<Done>) -> Done {
        self.push(stream, work, also_after, Vec::new())
    }

    /// Queues work that also happens to run `behind` other work. A program cannot count on that order, so the race
    /// check ignores it.
    pub fn submit_behind(&mut self, stream: Stream, work: StreamOp, behind: Vec<Done>) -> Done {
        self.push(stream, work, None, behind)
    }

    fn push(&mut self, stream: Stream, work: StreamOp, also_after: Option<Done>, behind: Vec<Done>) -> Done {
        if self.capture(stream).is_some() {
            return End::already();
        }
        let mut after = self.ahead(stream);
        after.extend(also_after);
        let clock = self.races.queue(&work, stream.gpu, stream.key, after.iter().map(|done| &done.clock));
        after.extend(behind);
        let hardware = self.queue(stream).hardware;
        after.extend(hardware.and_then(|hardware| self.hardware.tail(hardware).take()));
        let done = self.queue(stream).push(work, after, clock);
        if let Some(hardware) = hardware {
            *self.hardware.tail(hardware) = Some(done.clone());
        }
        done
    }

    fn queue(&mut self, stream: Stream) -> &mut Queue {
        self.streams.get_mut(&stream.key).unwrap_or_else(|| dead_stream())
    }
}

/// How a report names the stream with this key.
pub fn stream_name(key: usize) -> String {
    if key < FIRST_HANDLE { "the null stream".to_owned() } else { format!("stream {key:#x}") }
}

fn dead_stream() -> ! {
    broken("a stream must be alive to be used")
}
