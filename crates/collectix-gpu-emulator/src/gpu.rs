//! What one device has to itself: two copy engines, its faults and its counts.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use collectix_device::Direction;
use parking_lot::Mutex;

use crate::config::Config;
use crate::fault::Faults;
use crate::queue::Done;

/// What a device has been asked for so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Usage {
    /// The bytes that were pinned while it was current, and still are.
    pub pinned: usize,
    /// The most that `pinned` has been.
    pub pinned_peak: usize,
    /// The calls that waited for the whole device: `hipDeviceSynchronize`, `hipFree`, `hipHostFree`,
    /// `ncclCommDestroy` and `ncclCommAbort`.
    pub device_waits: usize,
    /// The calls and copies that stand still in an injected hang.
    pub hanging: usize,
}

pub(crate) struct Gpu {
    pub ordinal: usize,
    pub faults: Faults,
    pub usage: Mutex<Usage>,
    pub calls: Mutex<HashMap<&'static str, usize>>,
    pub jitter: Mutex<Duration>,
    /// The least time that a kernel of NCCL takes once all its members have started.
    pub collective_time: Mutex<Duration>,
    pub last_nccl_kernel: Mutex<Option<Done>>,
    pub orders_lone_transfers: AtomicBool,
    /// How many there are for each priority. With none, every stream is independent.
    pub hardware_queues: AtomicUsize,
    pub has_context: AtomicBool,
    /// The races so far, if they are recorded and do not abort.
    pub races: Mutex<Option<Vec<String>>>,
    pub ignores_waits: AtomicBool,
    /// The other devices whose memory it may touch.
    pub peers: Mutex<HashSet<usize>>,
    to_host: Mutex<CopyEngine>,
    to_device: Mutex<CopyEngine>,
}

impl Gpu {
    pub fn new(ordinal: usize, config: &Config) -> Self {
        let engine = |rate| Mutex::new(CopyEngine { rate, free_at: Instant::now() });
        Self {
            ordinal,
            faults: Faults::default(),
            usage: Mutex::default(),
            calls: Mutex::default(),
            jitter: Mutex::new(config.jitter),
            collective_time: Mutex::default(),
            last_nccl_kernel: Mutex::default(),
            orders_lone_transfers: AtomicBool::new(false),
            hardware_queues: AtomicUsize::new(config.hardware_queues),
            has_context: AtomicBool::new(false),
            races: Mutex::default(),
            ignores_waits: AtomicBool::new(false),
            peers: Mutex::default(),
            to_host: engine(config.rate_to_host),
            to_device: engine(config.rate_to_device),
        }
    }

    pub fn engine(&self, direction: Direction) -> &Mutex<CopyEngine> {
        match direction {
            Direction::ToHost => &self.to_host,
            Direction::ToDevice | Direction::Across => &self.to_device,
        }
    }

    /// Notes that the process has used the device in a way that needs a context on it.
    pub fn make_context(&self) {
        self.has_context.store(true, Relaxed);
    }

    pub fn pin(&self, bytes: usize) {
        let mut usage = self.usage.lock();
        usage.pinned += bytes;
        usage.pinned_peak = usage.pinned_peak.max(usage.pinned);
    }
}

/// The bandwidth of one direction, which all the device's streams share.
pub(crate) struct CopyEngine {
    /// Bytes a second. Zero is no limit.
    pub rate: f64,
    free_at: Instant,
}

impl CopyEngine {
    /// Books the first slot for `bytes` from `ready` on, and returns its start and length.
    pub fn book(&mut self, ready: Instant, bytes: usize) -> (Instant, Duration) {
        let start = ready.max(self.free_at);
        let length = Duration::try_from_secs_f64(bytes as f64 / self.rate).unwrap_or_default();
        self.free_at = start + length;
        (start, length)
    }
}
