//! Typed device memory. The host never dereferences its address.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;

use collectix_core::dtype::{DType, Element};

use crate::release::ReleaseOnDrop;
use crate::runtime::{Direction, DriverFailure, Handle};
use crate::{Device, DeviceError};

/// Elements in a GPU's memory.
///
/// Its methods run on the device's default stream and block until they are done. They do not wait for a
/// [`Stream::new`](crate::Stream::new): synchronize that first.
///
/// Dropping a buffer does not block. A background thread frees the memory once the device is idle, and an allocation
/// here that finds the device full waits for that. Another library's allocation may not see the memory at once.
pub struct DeviceBuffer<T: Element> {
    device: Device,
    address: Handle,
    len: usize,
    _owner: Box<dyn Any + Send + Sync>,
    _element: PhantomData<T>,
}

impl<T: Element> DeviceBuffer<T> {
    /// Allocates `len` zeros.
    pub fn zeroed(device: &Device, len: usize) -> Result<Self, DeviceError> {
        let buffer = Self::allocate(device, len)?;
        if len > 0 {
            // SAFETY: the range is the whole allocation, and the work ends before the buffer can.
            device.enter(|runtime| unsafe {
                runtime.queue_zeroing(Handle::NULL, buffer.as_ptr().cast(), buffer.bytes())?;
                runtime.synchronize(Handle::NULL)
            })?;
        }
        Ok(buffer)
    }

    /// Allocates a copy of `elements`.
    pub fn from_slice(device: &Device, elements: &[T]) -> Result<Self, DeviceError> {
        let mut buffer = Self::allocate(device, elements.len())?;
        buffer.copy_from_slice(elements)?;
        Ok(buffer)
    }

    /// Wraps memory that something else allocated. `owner` is dropped with the buffer.
    ///
    /// # Safety
    ///
    /// `pointer` must address `len` elements on `device` for as long as `owner` lives. Other work that
    /// touches them must be ordered with the buffer's own, by a stream or by waiting.
    pub unsafe fn from_raw(
        device: &Device,
        pointer: *mut T,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let address = Handle(pointer.cast());
        Self { device: device.clone(), address, len, _owner: Box::new(owner), _element: PhantomData }
    }

    /// Allocates `len` elements, without waiting for any stream.
    ///
    /// # Safety
    ///
    /// No element may be read before it has been written.
    #[doc(hidden)]
    pub unsafe fn uninit(device: &Device, len: usize) -> Result<Self, DeviceError> {
        Self::allocate(device, len)
    }

    fn allocate(device: &Device, len: usize) -> Result<Self, DeviceError> {
        if len == 0 {
            // SAFETY: no element is ever addressed.
            return Ok(unsafe { Self::from_raw(device, std::ptr::null_mut(), 0, ()) });
        }
        let bytes = size_in_bytes::<T>(device, len)?;
        let allocate = || device.enter(|runtime| runtime.allocate(bytes));
        // This is asked before the first attempt, because the releases may end just after that has failed.
        let may_gain_room = device.has_pending_releases();
        let memory = match allocate() {
            Err(error) if error.is_out_of_memory() && may_gain_room => {
                device.wait_for_releases();
                allocate()
            }
            outcome => outcome,
        }?;
        // SAFETY: this runs once the only buffer over the memory is gone. A failure merely leaks it.
        let free = move |device: &Device| _ = device.enter(|runtime| unsafe { runtime.free(memory) });
        // SAFETY: the memory is new, and is freed only after the owner has been dropped.
        Ok(unsafe { Self::from_raw(device, memory.0.cast(), len, ReleaseOnDrop::new(device, free)) })
    }

    /// Copies the elements to the host. Any byte but zero reads as a `true`.
    pub fn to_vec(&self) -> Result<Vec<T>, DeviceError> {
        let mut elements = vec![T::default(); self.len];
        if self.is_empty() {
            return Ok(elements);
        }
        let host = elements.as_mut_ptr().cast::<u8>();
        // SAFETY: both sides have `bytes()` bytes, and nothing reads an element until it is valid again.
        self.device.enter(|runtime| unsafe {
            runtime.copy(host, self.as_ptr().cast(), self.bytes(), Direction::ToHost)
        })?;
        // A kernel may have left any byte there. For every other element type, any bytes are a value.
        if T::DTYPE == DType::Bool {
            // SAFETY: these are the vector's own bytes, one to an element.
            for byte in unsafe { std::slice::from_raw_parts_mut(host, self.len) } {
                *byte = u8::from(*byte != 0);
            }
        }
        Ok(elements)
    }

    /// Overwrites every element.
    ///
    /// # Panics
    ///
    /// If the lengths differ.
    #[track_caller]
    pub fn copy_from_slice(&mut self, elements: &[T]) -> Result<(), DeviceError> {
        assert_eq!(elements.len(), self.len, "the slice and the device buffer differ in length");
        if self.is_empty() {
            return Ok(());
        }
        // SAFETY: both sides have `bytes()` bytes, and the work ends before either borrow does.
        self.device.enter(|runtime| unsafe {
            runtime.copy(
                self.as_ptr().cast(),
                elements.as_ptr().cast(),
                self.bytes(),
                Direction::ToDevice,
            )?;
            // The copy may return once the bytes are staged, too early for a reader on another stream.
            runtime.synchronize(Handle::NULL)
        })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that holds the elements.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The device address of the first element, for kernels. It may be null if there is none.
    pub fn as_ptr(&self) -> *mut T {
        self.address.0.cast()
    }

    fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }
}

impl<T: Element> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} × {} on {})", self.len, T::DTYPE, self.device)
    }
}

pub(crate) fn size_in_bytes<T>(device: &Device, len: usize) -> Result<usize, DeviceError> {
    let layout = std::alloc::Layout::array::<T>(len).map_err(|_| {
        device.error(DriverFailure { call: "allocation", name: "the size exceeds the address space".into() })
    })?;
    Ok(layout.size())
}
