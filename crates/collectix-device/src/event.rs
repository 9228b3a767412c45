//! Points in a stream. Recording a pending event is undefined, so a handle is used again only once it has
//! been seen to be done.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::runtime::{DriverFailure, Handle};
use crate::{Device, DeviceError, Stream};

/// The events that have been dropped, so that a steady pipeline creates none and a drop makes no driver call. The
/// list never outgrows the most events that were alive at once.
static SPARE: Mutex<Vec<SpareEvent>> = Mutex::new(Vec::new());

struct SpareEvent {
    device: Device,
    handle: Handle,
    seen_done: bool,
}

/// The moment when a stream finishes the work that it had been given. It may be dropped at any time.
#[derive(Debug)]
pub struct Event {
    /// Kept alive, because HIP reads the recording stream when the event is queried.
    stream: Stream,
    handle: Handle,
    seen_done: AtomicBool,
}

impl Event {
    /// Marks the end of what is now queued on `stream`.
    pub fn after(stream: &Stream) -> Result<Self, DeviceError> {
        let device = stream.device();
        let handle = device.enter(|runtime| {
            stream.refuse_capture(runtime)?;
            // SAFETY: nothing else has these handles, and the runtime itself defers the end of a pending event.
            let destroy = |handle| _ = unsafe { runtime.destroy_event(handle) };
            let handle = match take_spare(device) {
                Some(SpareEvent { handle, seen_done: true, .. }) => handle,
                maybe_pending => {
                    maybe_pending.into_iter().for_each(|spare| destroy(spare.handle));
                    runtime.create_event()?
                }
            };
            // SAFETY: both are alive and of this device, and the event is new or finished.
            unsafe { runtime.record(handle, Handle(stream.as_raw())) }.inspect_err(|_| destroy(handle))?;
            Ok(handle)
        })?;
        Ok(Self { stream: stream.clone(), handle, seen_done: AtomicBool::new(false) })
    }

    /// Whether the moment has come. It does not block.
    pub fn is_done(&self) -> Result<bool, DeviceError> {
        // SAFETY: the event is alive, and its device is current.
        let done = self.stream.device().enter(|runtime| unsafe { runtime.is_done(self.handle) })?;
        self.seen_done.fetch_or(done, Relaxed);
        Ok(done)
    }

    /// The event's handle, or an error if `device` is of another vendor.
    pub(crate) fn handle_for(&self, device: &Device) -> Result<Handle, DeviceError> {
        if device.vendor == self.stream.device().vendor {
            return Ok(self.handle);
        }
        let name = format!("a stream cannot wait for {}, which is another vendor's", self.stream.device());
        Err(device.error(DriverFailure { call: "wait_on", name: name.into() }))
    }
}

fn take_spare(device: &Device) -> Option<SpareEvent> {
    let mut spare = SPARE.lock();
    let index = spare.iter().rposition(|event| event.device == *device)?;
    Some(spare.swap_remove(index))
}

impl Drop for Event {
    fn drop(&mut self) {
        let (device, seen_done) = (self.stream.device().clone(), *self.seen_done.get_mut());
        SPARE.lock().push(SpareEvent { device, handle: self.handle, seen_done });
    }
}

#[cfg(test)]
mod tests {
    use std::mem::ManuallyDrop;

    use super::*;
    use crate::device::Vendor;

    #[test]
    fn one_vendor_is_never_handed_the_event_of_another() {
        let (device, handle) = (Vendor::Hip.device(1), Handle(std::ptr::dangling_mut()));
        let event = ManuallyDrop::new(Event {
            stream: Stream::default_of(&device),
            handle,
            seen_done: AtomicBool::new(false),
        });
        let error = Stream::default_of(&Vendor::Cuda.device(0)).wait(&event).unwrap_err();
        assert_eq!(
            error.to_string(),
            "wait_on on cuda:0: a stream cannot wait for hip:1, which is another vendor's"
        );
        assert!(event.handle_for(&Vendor::Hip.device(0)).is_ok());
    }
}
