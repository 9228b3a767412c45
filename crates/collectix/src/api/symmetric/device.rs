//! Symmetric buffers in device memory.
//!
//! Every access takes its turn in the engine's queue for its target. If this rank's device can reach the
//! target's copy, the Stream actor copies straight to or from it, and only the signal travels.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use collectix_core::operation::Buffers;
use collectix_core::rma::{Access, StridedSpan};
use collectix_core::signature::Method;

use super::access::accepted;
use super::copies::{DeviceCopies, locate};
use super::{Signal, Strided};
use crate::api::memory::{NOTHING, Pair};
use crate::api::{Group, hand_back};
use crate::buffer::len;
use crate::device::{Device, DeviceBuffer, Stream};
use crate::error::{Error, Result};
use crate::gpu::Extents;
use crate::progress::OwnedBuffers;
use crate::{Buffer, BufferMut, Element, Work};
use collectix_core::engine::Request;

/// A [`Symmetric`](super::Symmetric) buffer in device memory. [`Group::symmetric_on`] makes one.
///
/// An access starts after the work that is queued on the default stream, or on the one given to
/// [`after`](Self::after), and [`Work::wait_on`] holds a stream's later work back for it. The other side of an access
/// must be on the same device. Signals are those of a host buffer.
///
/// ```no_run
/// use collectix::Compare;
/// use collectix::device::{Device, DeviceBuffer, Stream};
///
/// let (group, device) = (collectix::init().wait()?, Device::hip(0)?);
/// let stream = Stream::new(&device)?;
/// let inbox = group.symmetric_on::<f32>(&device, "inbox", 1024).wait()?.after(&stream);
/// let flags = group.symmetric::<u64>("flags", 1).wait()?;
///
/// let result = DeviceBuffer::zeroed(&device, 1024)?;
/// // ... queue the kernel that fills it ...
/// let sent = inbox.put_signal(result, (group.rank() + 1) % group.size(), 0, flags.set(0, 1));
/// flags.wait_until(0, Compare::Equal(1)).wait_on(&stream)?;
/// // ... queue the kernel that reads `inbox.as_ptr(group.rank())` ...
/// sent.wait()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// One rank's puts and gets on one target's device buffers take effect in order, and a signal follows the puts before
/// it. They are not ordered with accesses to host buffers, except by [`quiet`](Self::quiet).
pub struct DeviceSymmetric<T> {
    copies: Arc<DeviceCopies>,
    /// The clone of the group that has the stream to follow.
    group: Group,
    element: PhantomData<fn(T) -> T>,
}

impl Group {
    /// Makes a [`DeviceSymmetric`] buffer of `len` zeros on every member, each on the device that it names. This is a
    /// collective, as [`symmetric`](Self::symmetric) is. The worker allocates and zeroes the memory, so
    /// this returns at once, and the call keeps its place in the group's order.
    #[doc = cancel_safety!(subgroup)]
    #[track_caller]
    pub fn symmetric_on<T: Element + Pod>(
        &self,
        device: &Device,
        name: &str,
        len: usize,
    ) -> Work<DeviceSymmetric<T>> {
        DeviceCopies::allocate(self, device, name, (T::DTYPE, len), |copies| DeviceSymmetric {
            group: copies.group().clone(),
            copies: Arc::new(copies),
            element: PhantomData,
        })
    }
}

impl<T: Element + Pod> DeviceSymmetric<T> {
    /// The number of elements in each copy.
    pub fn len(&self) -> usize {
        self.own().len() / size_of::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The device of this rank's copy.
    pub fn device(&self) -> &Device {
        self.own().device()
    }

    /// A rank's copy, if kernels on this device can reach it. They always can this rank's own, and on one host
    /// usually all. The address is valid for as long as this buffer lives, whatever that rank does.
    pub fn as_ptr(&self, rank: usize) -> Option<*mut T> {
        self.copies.reachable(rank).map(|copy| copy.as_ptr().cast())
    }

    /// A clone whose accesses start after the work that is queued on `stream` when each is made.
    #[must_use]
    pub fn after(&self, stream: &Stream) -> Self {
        Self { group: self.group.after(stream), ..self.clone() }
    }

    /// Writes `source` into rank `to`'s copy.
    #[doc = cancel_safety!(access)]
    #[track_caller]
    pub fn put<B: Buffer<Element = T> + 'static>(
        &self,
        source: B,
        to: usize,
        at: impl Into<Strided>,
    ) -> Work<B> {
        self.start_put(source, to, at.into(), None)
    }

    /// Puts, and then changes a signal of the same rank. With an empty source it only signals, in the stream's order.
    #[doc = cancel_safety!(access)]
    #[track_caller]
    pub fn put_signal<B>(&self, source: B, to: usize, at: impl Into<Strided>, signal: Signal) -> Work<B>
    where
        B: Buffer<Element = T> + 'static,
    {
        self.start_put(source, to, at.into(), Some(signal))
    }

    /// Fills `target` from rank `from`'s copy.
    #[doc = cancel_safety!(access)]
    #[track_caller]
    pub fn get<B: BufferMut<Element = T> + 'static>(
        &self,
        target: B,
        from: usize,
        at: impl Into<Strided>,
    ) -> Work<B> {
        let (request, direct) = self.prepare(Method::Get, &target, from, at.into(), None);
        self.group.start(
            request,
            AccessBuffers(Pair(NOTHING, target), direct),
            |AccessBuffers(Pair(_, target), _), result| hand_back(target, accepted(Method::Get, result)),
        )
    }

    /// As [`Symmetric::quiet`](super::Symmetric::quiet), which covers these puts too.
    #[doc = cancel_safety!(access)]
    #[track_caller]
    pub fn quiet(&self) -> Work<()> {
        self.copies.importers.quiet()
    }

    #[track_caller]
    fn start_put<B>(&self, source: B, to: usize, at: Strided, signal: Option<Signal>) -> Work<B>
    where
        B: Buffer<Element = T> + 'static,
    {
        let (request, direct) = self.prepare(Method::Put, &source, to, at, signal);
        let is_made = request.is_ok();
        let work = self.group.start(
            request,
            AccessBuffers(Pair(source, NOTHING), direct),
            |AccessBuffers(Pair(source, _), _), result| hand_back(source, result),
        );
        if is_made {
            self.group.member.rma.lock().note_put(to);
        }
        work
    }

    fn prepare(
        &self,
        method: Method,
        other: &impl Buffer,
        rank: usize,
        at: Strided,
        signal: Option<Signal>,
    ) -> (Result<Request>, Option<DirectCopy>) {
        let count = len(other);
        let span = match self.check(method, other, rank, at, signal) {
            Ok(span) => span,
            Err(error) => return (Err(error), None),
        };
        // With nothing to move, any copy will do.
        let reached = if count == 0 { self.group.rank() } else { rank };
        let direct = self.copies.reachable(reached).map(|_| DirectCopy {
            copies: self.copies.clone(),
            rank: reached,
            span,
            method,
        });
        let access = Access {
            window: self.copies.window(),
            span: if direct.is_some() { StridedSpan::default() } else { span },
            update: signal.map(|signal| signal.update).unwrap_or_default(),
            reply: if method == Method::Get && direct.is_none() { Access::SPAN } else { Access::SILENT },
        };
        (Ok(self.group.rma_request(method, (T::DTYPE, count), rank, access)), direct)
    }

    fn check(
        &self,
        method: Method,
        other: &impl Buffer,
        rank: usize,
        at: Strided,
        signal: Option<Signal>,
    ) -> Result<StridedSpan> {
        let shared = &self.copies.importers.shared;
        shared.reach(method, rank)?;
        signal.map(|signal| signal.reach(shared, rank)).transpose()?;
        if len(other) > 0 && other.elements().device().is_none_or(|other| other.device != *self.device()) {
            return Err(Error::invalid(method, format!("the other side must be on {}", self.device())));
        }
        at.span::<T>(method, len(other), self.own().len(), self)
    }

    fn own(&self) -> &DeviceBuffer<u8> {
        self.copies.own.buffer()
    }
}

impl<T> Clone for DeviceSymmetric<T> {
    fn clone(&self) -> Self {
        Self { copies: Arc::clone(&self.copies), group: self.group.clone(), element: PhantomData }
    }
}

impl<T: Element + Pod> fmt::Debug for DeviceSymmetric<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.copies.importers.shared.name;
        write!(f, "DeviceSymmetric({name:?}, {} × {} on {})", self.len(), T::DTYPE, self.device())
    }
}

/// The target of an access that needs no staging, because this rank's device reaches the target's copy.
struct DirectCopy {
    copies: Arc<DeviceCopies>,
    rank: usize,
    span: StridedSpan,
    method: Method,
}

/// The caller's side of an access, and its target if the access is direct.
struct AccessBuffers<M>(M, Option<DirectCopy>);

impl<M: Buffers> Buffers for AccessBuffers<M> {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        self.0.view(input_at, output_at)
    }
}

impl<M: OwnedBuffers> OwnedBuffers for AccessBuffers<M> {
    fn extents(&mut self) -> Extents {
        let mut extents = self.0.extents();
        if let Some(DirectCopy { copies, rank, span, method }) = &self.1 {
            let side = if *method == Method::Put { &mut extents.output } else { &mut extents.input };
            *side = locate(copies.reachable(*rank).expect("a direct access has a reachable copy"), span);
            extents.is_copy = true;
        }
        extents
    }
}
