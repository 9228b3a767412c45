//! Puts and gets, and the two ways in which any access reaches its target.

use std::fmt::Debug;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use bytemuck::Pod;
use collectix_core::engine::Success;
use collectix_core::rma::{Access, RmaOp, StridedSpan, Window};
use collectix_core::signature::{Method, Signature};

use super::{Segment, Shared, Signal, Symmetric};
use crate::api::memory::{NOTHING, Pair};
use crate::api::{Group, hand_back};
use crate::buffer::len;
use crate::error::{Error, ErrorKind, Result};
use crate::{Buffer, BufferMut, DType, Element, Work};
use collectix_core::engine::Request;

/// Elements of a symmetric buffer in equal blocks. A plain index converts to one that has no gaps.
///
/// ```
/// let matrix = collectix::local(1)?[0].symmetric::<i32>("2 × 3", 6).wait()?;
/// let column = collectix::Strided::new(1, 1, 3);
/// matrix.blocking().put(&[7, 8], 0, column)?;
/// assert_eq!(matrix.to_vec()?, [0, 7, 0, 0, 8, 0]);
/// # Ok::<(), collectix::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strided {
    start: usize,
    /// The block and the stride.
    pattern: Option<(usize, usize)>,
}

impl Strided {
    /// Blocks of `block` elements, which begin at `start` and then every `stride` elements.
    pub fn new(start: usize, block: usize, stride: usize) -> Self {
        Self { start, pattern: Some((block, stride)) }
    }

    /// The place of `count` elements in a buffer of so many bytes.
    #[inline]
    pub(super) fn span<T>(
        self,
        method: Method,
        count: usize,
        bytes: usize,
        buffer: &dyn Debug,
    ) -> Result<StridedSpan> {
        let (start, (block, stride)) = (self.start, self.pattern.unwrap_or((count, count)));
        let [at, block_bytes, stride_bytes, len] =
            [start, block, stride, count].map(|elements| elements.saturating_mul(size_of::<T>()) as u64);
        let span = StridedSpan { at, block: block_bytes, stride: stride_bytes, len };
        if span.fits(bytes) {
            return Ok(span);
        }
        let why = match self.pattern {
            Some(_) if block > stride => format!("blocks of {block} overlap at a stride of {stride}"),
            Some(_) if !count.is_multiple_of(block) => {
                format!("{count} elements are no whole blocks of {block}")
            }
            Some(_) => {
                format!("{count} elements from {start} on, at a stride of {stride}, go beyond {buffer:?}")
            }
            None => format!("{count} elements from {start} on go beyond {buffer:?}"),
        };
        Err(Error::invalid(method, why))
    }
}

impl From<usize> for Strided {
    #[inline]
    fn from(start: usize) -> Self {
        Self { start, pattern: None }
    }
}

/// A symmetric buffer's calls on borrowed memory, which return when they have ended.
#[derive(Clone, Copy)]
pub struct BlockingSymmetric<'a, T>(pub(super) &'a Symmetric<T>);

/// # Puts and gets
///
/// The other side is in host memory.
impl<T: Element + Pod> Symmetric<T> {
    /// The calls on borrowed memory.
    #[inline]
    pub fn blocking(&self) -> BlockingSymmetric<'_, T> {
        BlockingSymmetric(self)
    }

    /// Writes `source` into rank `to`'s copy.
    #[track_caller]
    pub fn put<B: Buffer<Element = T> + 'static>(
        &self,
        source: B,
        to: usize,
        at: impl Into<Strided>,
    ) -> Work<B> {
        self.start_put(source, to, at.into(), None)
    }

    /// Puts, and then changes a signal of the same rank.
    #[track_caller]
    pub fn put_signal<B>(&self, source: B, to: usize, at: impl Into<Strided>, signal: Signal) -> Work<B>
    where
        B: Buffer<Element = T> + 'static,
    {
        self.start_put(source, to, at.into(), Some(signal))
    }

    /// Fills `target` from rank `from`'s copy.
    #[track_caller]
    pub fn get<B>(&self, mut target: B, from: usize, at: impl Into<Strided>) -> Work<B>
    where
        B: BufferMut<Element = T> + 'static,
    {
        match self.try_get(&mut target, from, at.into()).transpose() {
            None => Work::ready(Ok(target)),
            Some(request) => {
                self.shared.group.start(request, Pair(NOTHING, target), |Pair(_, target), result| {
                    hand_back(target, accepted(Method::Get, result))
                })
            }
        }
    }

    #[track_caller]
    fn start_put<B>(&self, source: B, to: usize, at: Strided, signal: Option<Signal>) -> Work<B>
    where
        B: Buffer<Element = T> + 'static,
    {
        match self.try_put(&source, to, at, signal).transpose() {
            None => Work::ready(Ok(source)),
            Some(request) => {
                let is_made = request.is_ok();
                let work =
                    self.shared.group.start(request, Pair(source, NOTHING), |Pair(source, _), result| {
                        hand_back(source, result)
                    });
                if is_made {
                    self.shared.group.member.ledger.lock().note_put(to);
                }
                work
            }
        }
    }

    /// Does it if the target can be reached directly, and otherwise returns what to ask of the engine.
    #[inline]
    fn try_put(
        &self,
        source: &impl Buffer,
        to: usize,
        at: Strided,
        signal: Option<Signal>,
    ) -> Result<Option<Request>> {
        let (span, segment) = (self.span(Method::Put, source, at)?, self.shared.reach(Method::Put, to)?);
        let signalled = signal.map(|signal| signal.reach(&self.shared, to)).transpose()?.flatten();
        let update = signal.map(|signal| signal.update).unwrap_or_default();
        let Some(segment) = segment.filter(|_| signal.is_none() || signalled.is_some()) else {
            let access = Access { window: self.shared.number, span, update, reply: Access::SILENT };
            return Ok(Some(self.request(Method::Put, len(source), to, access)));
        };
        span.write(segment, 0, source.elements().host_bytes());
        match signalled {
            Some(signals) => {
                signals.update(&update);
                self.shared.wake(signals, to);
            }
            None => fence(SeqCst),
        }
        self.shared.wake(segment, to);
        Ok(None)
    }

    #[inline]
    fn try_get(&self, target: &mut impl BufferMut, from: usize, at: Strided) -> Result<Option<Request>> {
        let span = self.span(Method::Get, target, at)?;
        let Some(segment) = self.shared.reach(Method::Get, from)? else {
            let access =
                Access { window: self.shared.number, span, reply: Access::SPAN, ..Access::default() };
            return Ok(Some(self.request(Method::Get, len(target), from, access)));
        };
        span.read(segment, 0, target.elements_mut().host_bytes());
        Ok(None)
    }

    #[inline]
    fn span(&self, method: Method, other: &impl Buffer, at: Strided) -> Result<StridedSpan> {
        if other.elements().host_bytes().len() != len(other) * size_of::<T>() {
            return Err(Error::invalid(method, "the other side must be in host memory"));
        }
        at.span::<T>(method, len(other), self.shared.own().bytes(), self)
    }

    pub(super) fn request(&self, method: Method, count: usize, rank: usize, access: Access) -> Request {
        self.shared.group.errand(method, (T::DTYPE, count), rank, access)
    }
}

impl Group {
    pub(super) fn errand(
        &self,
        method: Method,
        (dtype, count): (DType, usize),
        rank: usize,
        access: Access,
    ) -> Request {
        let (signature, errand) = (Signature::new(method, dtype, count), Box::new(RmaOp::Access(access)));
        Request::Rma { signature, peer: self.world_rank(rank), op: errand }
    }
}

impl<T: Element + Pod> BlockingSymmetric<'_, T> {
    /// As [`Symmetric::put`].
    #[track_caller]
    #[inline]
    pub fn put(self, source: &[T], to: usize, at: impl Into<Strided>) -> Result<()> {
        self.run_put(source, to, at.into(), None)
    }

    /// As [`Symmetric::put_signal`].
    #[track_caller]
    #[inline]
    pub fn put_signal(self, source: &[T], to: usize, at: impl Into<Strided>, signal: Signal) -> Result<()> {
        self.run_put(source, to, at.into(), Some(signal))
    }

    /// As [`Symmetric::get`].
    #[track_caller]
    #[inline]
    pub fn get(self, mut target: &mut [T], from: usize, at: impl Into<Strided>) -> Result<()> {
        let Some(request) = self.0.try_get(&mut target, from, at.into())? else { return Ok(()) };
        accepted(Method::Get, self.0.shared.group.run(request, Pair(NOTHING, target)))
    }

    #[track_caller]
    #[inline]
    fn run_put(self, source: &[T], to: usize, at: Strided, signal: Option<Signal>) -> Result<()> {
        let Some(request) = self.0.try_put(&source, to, at, signal)? else { return Ok(()) };
        self.0.shared.group.run(request, Pair(source, NOTHING))?;
        self.0.shared.group.member.ledger.lock().note_put(to);
        Ok(())
    }
}

impl Shared {
    /// A rank's copy, if it can be reached directly.
    #[inline]
    pub(super) fn reach(&self, method: Method, rank: usize) -> Result<Option<&Segment>> {
        self.group.member.rank.check_process()?;
        match self.segments[self.group.check_rank(method, "the target", rank)?].as_deref() {
            Some(segment) if segment.is_freed() => Err(freed(method, self.group.member.roster.peer(rank))),
            segment => Ok(segment),
        }
    }

    /// Follows a direct write.
    #[inline]
    pub(super) fn wake(&self, segment: &Segment, rank: usize) {
        if segment.take_sleeper() {
            let member = &self.group.member;
            member.rank.with_engine(|engine| engine.wake_peer(member.roster.peer(rank)));
        }
    }
}

pub(super) fn accepted(method: Method, result: Result<Success>) -> Result<()> {
    if let Success::Freed(peer) = result? { Err(freed(method, peer)) } else { Ok(()) }
}

#[cold]
fn freed(method: Method, peer: usize) -> Error {
    Error::new(ErrorKind::PeerLost, format!("{method}: rank {peer} has freed its copy of the buffer"))
        .blaming(vec![peer])
}
