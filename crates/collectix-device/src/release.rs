//! Frees device resources in the background.
//!
//! Freeing memory waits for the whole device, and destroying a stream may wait for its work. So a drop only queues
//! the driver call, for a thread that each device has for this. The thread starts when the first resource is made,
//! which means that a drop never starts one, and is safe on an executor or under a lock.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use crate::Device;
use crate::device::Vendor;

/// How long an exiting process waits for a release that is inside the driver.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

static QUEUES: Mutex<Vec<ReleaseQueue>> = Mutex::new(Vec::new());
/// Held for reading during each release. An exiting process takes it for writing, so that no release is in the driver
/// while the driver shuts down.
static DRIVER_IN_USE: RwLock<()> = RwLock::new(());
/// The process that has registered `stop_releases`.
static EXIT_HANDLER_OWNER: AtomicU32 = AtomicU32::new(0);

type Release = Box<dyn FnOnce(&Device) + Send + Sync>;

/// Queues a release when it is dropped.
pub(crate) struct ReleaseOnDrop {
    device: Device,
    /// `None` for a simulated device, or if no thread could be started. The release then runs in the drop.
    queue: Option<ReleaseQueue>,
    release: Option<Release>,
}

#[derive(Clone)]
struct ReleaseQueue {
    device: Device,
    /// The process that has the queue's thread.
    process: u32,
    sender: mpsc::Sender<Release>,
    /// How many releases have been queued and have not ended.
    pending: Arc<AtomicUsize>,
}

impl ReleaseOnDrop {
    pub fn new(device: &Device, release: impl FnOnce(&Device) + Send + Sync + 'static) -> Self {
        let mut queues = QUEUES.lock();
        let queue = ReleaseQueue::find(&queues, device)
            .or_else(|| ReleaseQueue::start(device).inspect(|queue| queues.push(queue.clone())));
        Self { device: device.clone(), queue, release: Some(Box::new(release)) }
    }
}

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        let Some(release) = self.release.take() else { return };
        match self.queue.take() {
            Some(queue) if queue.process == std::process::id() => queue.push(release),
            // A forked child has neither the thread nor the device.
            Some(queue) => std::mem::forget((queue, release)),
            None => release(&self.device),
        }
    }
}

impl ReleaseQueue {
    fn find(queues: &[Self], device: &Device) -> Option<Self> {
        queues.iter().find(|queue| queue.device == *device && queue.process == std::process::id()).cloned()
    }

    fn start(device: &Device) -> Option<Self> {
        if device.vendor == Vendor::Simulated {
            return None;
        }
        let (sender, receiver) = mpsc::channel::<Release>();
        let queue =
            Self { device: device.clone(), process: std::process::id(), sender, pending: Arc::default() };
        let (device, pending) = (device.clone(), Arc::clone(&queue.pending));
        let run = move || {
            for release in receiver {
                unless_exiting(|| release(&device));
                pending.fetch_sub(1, SeqCst);
            }
        };
        std::thread::Builder::new().name("collectix-release".to_owned()).spawn(run).ok()?;
        if EXIT_HANDLER_OWNER.swap(queue.process, SeqCst) != queue.process {
            // Handlers run in reverse order, and the driver is loaded by now, so this one runs before the driver's.
            atexit(stop_releases);
        }
        Some(queue)
    }

    fn push(&self, release: Release) {
        self.pending.fetch_add(1, SeqCst);
        let _ = self.sender.send(release);
    }
}

impl Device {
    /// Whether something of this device has been dropped and not yet freed.
    pub(crate) fn has_pending_releases(&self) -> bool {
        ReleaseQueue::find(&QUEUES.lock(), self).is_some_and(|queue| queue.pending.load(SeqCst) > 0)
    }

    /// Blocks until everything of this device that has been dropped so far is freed.
    #[doc(hidden)]
    pub fn wait_for_releases(&self) {
        let Some(queue) = ReleaseQueue::find(&QUEUES.lock(), self) else { return };
        let (sender, receiver) = mpsc::channel::<()>();
        queue.push(Box::new(|_| drop(sender)));
        let _ = receiver.recv();
    }
}

/// Runs a background release, which an exiting process waits for. Once the process is exiting, this never returns.
pub(crate) fn unless_exiting(release: impl FnOnce()) {
    let _in_use = DRIVER_IN_USE.read();
    release();
}

// SAFETY: this is the C library's signature, and the function only stores the pointer.
unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
}

/// Waits for the running releases, and keeps any more from starting. The system frees the rest with the process.
extern "C" fn stop_releases() {
    if EXIT_HANDLER_OWNER.compare_exchange(std::process::id(), 0, SeqCst, SeqCst).is_ok() {
        std::mem::forget(DRIVER_IN_USE.try_write_for(EXIT_TIMEOUT));
    }
}
