//! Staging done well, but with no overlap: one copy each way, through pinned memory that is already there.

#![allow(unsafe_code)]

use collectix::device::{Device, DeviceBuffer, DeviceError, Stream};
use collectix_device::{Direction, Pinned};

pub struct Baseline {
    on_device: DeviceBuffer<f32>,
    on_host: Pinned,
    stream: Stream,
}

impl Baseline {
    pub fn new(device: &Device, len: usize) -> Result<Self, DeviceError> {
        Ok(Self {
            on_device: DeviceBuffer::zeroed(device, len)?,
            on_host: Pinned::new(device, len * size_of::<f32>())?,
            stream: Stream::new(device)?,
        })
    }

    pub fn on_device(&self) -> &DeviceBuffer<f32> {
        &self.on_device
    }

    pub fn on_host(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(self.on_host.as_mut_slice())
    }

    pub fn copy(&mut self, direction: Direction) -> Result<(), DeviceError> {
        let (host, device) = (self.on_host.as_mut_ptr(), self.on_device.as_ptr().cast());
        let (target, source) = if direction == Direction::ToHost { (host, device) } else { (device, host) };
        // SAFETY: the two are of one length, and stay borrowed until the copy has ended.
        unsafe { self.stream.copy(target, source, self.on_host.len(), direction)? };
        self.stream.synchronize()
    }
}
