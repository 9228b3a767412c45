//! Which bytes of a call's buffers are on a device.

use std::ops::Range;

use collectix_device::Device;

/// A range of a call's input or output that lies on one device.
pub(crate) struct Extent {
    pub bytes: Range<usize>,
    pub device: Device,
    pub address: usize,
    /// How many of the bytes the buffer really has.
    pub allocated: usize,
    /// `None` if the bytes are contiguous on the device.
    pub stride: Option<Stride>,
}

/// Describes bytes that lie in equal blocks with gaps between them.
#[derive(Clone, Copy)]
pub(crate) struct Stride {
    /// The length of a block, which is not zero.
    pub block: usize,
    /// The distance from the start of one block to that of the next.
    pub step: usize,
}

/// A position in memory that may be strided.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    base: usize,
    stride: Option<Stride>,
    /// How many bytes come before the position, not counting gaps.
    offset: usize,
}

impl Cursor {
    pub fn contiguous(address: usize) -> Self {
        Self { base: address, stride: None, offset: 0 }
    }

    pub fn advanced(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    /// The address of the position, and how many bytes from there on are contiguous.
    pub fn run(self) -> (usize, usize) {
        let Some(Stride { block, step }) = self.stride else { return (self.base + self.offset, usize::MAX) };
        (self.base + self.offset / block * step + self.offset % block, block - self.offset % block)
    }
}

/// The device parts of a call's buffers. Each list is in ascending order.
#[derive(Default)]
pub(crate) struct Extents {
    pub input: Vec<Extent>,
    pub output: Vec<Extent>,
    /// Set if the call only copies its input to its output, and one device can reach both.
    pub is_copy: bool,
}

impl Extent {
    /// The position of the extent's first byte.
    pub(super) fn start(&self) -> Cursor {
        Cursor { base: self.address, stride: self.stride, offset: 0 }
    }

    /// The extents that overlap `bytes`, each with its share of them.
    pub fn within<'a>(
        extents: &'a [Self],
        bytes: &'a Range<usize>,
    ) -> impl Iterator<Item = (&'a Self, Range<usize>)> {
        let after_start = &extents[extents.partition_point(|extent| extent.bytes.end <= bytes.start)..];
        let overlapping = after_start.iter().take_while(|extent| extent.bytes.start < bytes.end);
        overlapping
            .map(|extent| (extent, extent.bytes.start.max(bytes.start)..extent.bytes.end.min(bytes.end)))
    }
}

impl Extents {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.input.is_empty() && self.output.is_empty()
    }

    /// Each device that has a part, starting with the output's.
    pub fn devices(&self) -> Vec<Device> {
        let mut devices = Vec::new();
        for Extent { device, .. } in self.output.iter().chain(&self.input) {
            if !devices.contains(device) {
                devices.push(device.clone());
            }
        }
        devices
    }
}
