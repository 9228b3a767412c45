//! Puts and gets, and the two ways in which any access reaches its target.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use bytemuck::Pod;
use collectix_core::engine::Success;
use collectix_core::rma::{Access, RmaOp, StridedSpan, Update, Window};
use collectix_core::signature::{Method, Signature};

use super::{Segment, Shared, Signal, Symmetric};
use crate::api::memory::{NOTHING, Pair};
use crate::api::{Group, hand_back};
use crate::buffer::len;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::worker::LARGE_BYTES;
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

/// How an access reaches its target.
enum Route<'a> {
    /// By a copy, because the target's memory is mapped here.
    Direct(StridedSpan, &'a Arc<Segment>),
    /// As frames over a link.
    Engine(Request),
}

/// A symmetric buffer's calls on borrowed memory, which return when they have ended.
#[derive(Clone, Copy)]
pub struct BlockingSymmetric<'a, T>(pub(super) &'a Symmetric<T>);

/// # Puts and gets
///
/// The other side is in host memory. On one host, a copy of less than 1 MiB is made within the call, and a longer one
/// on a background thread.
impl<T: Element + Pod> Symmetric<T> {
    /// The calls on borrowed memory.
    #[inline]
    pub fn blocking(&self) -> BlockingSymmetric<'_, T> {
        BlockingSymmetric(self)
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

    /// Puts, and then changes a signal of the same rank.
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
    pub fn get<B>(&self, mut target: B, from: usize, at: impl Into<Strided>) -> Work<B>
    where
        B: BufferMut<Element = T> + 'static,
    {
        let request = match self.route_get(&target, from, at.into()) {
            Ok(Route::Direct(span, segment)) if self.shared.may_copy_inline(&span) => {
                span.read(&**segment, 0, target.elements_mut().host_bytes());
                return Work::ready(Ok(target));
            }
            Ok(Route::Direct(span, segment)) => {
                let segment = Arc::clone(segment);
                return self.shared.enqueue(move |_| {
                    span.read(&*segment, 0, target.elements_mut().host_bytes());
                    target
                });
            }
            Ok(Route::Engine(request)) => Ok(request),
            Err(error) => Err(error),
        };
        self.shared.group.start(request, Pair(NOTHING, target), |Pair(_, target), result| {
            hand_back(target, accepted(Method::Get, result))
        })
    }

    #[track_caller]
    fn start_put<B>(&self, source: B, to: usize, at: Strided, signal: Option<Signal>) -> Work<B>
    where
        B: Buffer<Element = T> + 'static,
    {
        let request = match self.route_put(&source, to, at, signal) {
            Ok(Route::Direct(span, _)) if self.shared.may_copy_inline(&span) => {
                self.shared.put_directly(&source, to, &span, signal.map(Signal::parts));
                return Work::ready(Ok(source));
            }
            Ok(Route::Direct(span, _)) => {
                let signal = signal.map(Signal::parts).map(|(signals, update)| (Arc::clone(signals), update));
                return self.shared.enqueue(move |shared| {
                    shared.put_directly(
                        &source,
                        to,
                        &span,
                        signal.as_ref().map(|(signals, update)| (signals, *update)),
                    );
                    source
                });
            }
            Ok(Route::Engine(request)) => request,
            Err(error) => return Work::ready(Err(error.returning(source))),
        };
        let work = self
            .shared
            .group
            .start(Ok(request), Pair(source, NOTHING), |Pair(source, _), result| hand_back(source, result));
        self.shared.group.member.rma.lock().note_put(to);
        work
    }

    #[inline]
    fn route_put(
        &self,
        source: &impl Buffer,
        to: usize,
        at: Strided,
        signal: Option<Signal>,
    ) -> Result<Route<'_>> {
        let (span, segment) = (self.span(Method::Put, source, at)?, self.shared.reach(Method::Put, to)?);
        let can_signal = signal.map_or(Ok(true), |signal| signal.reach(&self.shared, to))?;
        Ok(match segment.filter(|_| can_signal) {
            Some(segment) => Route::Direct(span, segment),
            None => {
                let update = signal.map(|signal| signal.update).unwrap_or_default();
                let access = Access { window: self.shared.number, span, update, reply: Access::SILENT };
                Route::Engine(self.request(Method::Put, len(source), to, access))
            }
        })
    }

    #[inline]
    fn route_get(&self, target: &impl Buffer, from: usize, at: Strided) -> Result<Route<'_>> {
        let span = self.span(Method::Get, target, at)?;
        Ok(match self.shared.reach(Method::Get, from)? {
            Some(segment) => Route::Direct(span, segment),
            None => {
                let access =
                    Access { window: self.shared.number, span, reply: Access::SPAN, ..Access::default() };
                Route::Engine(self.request(Method::Get, len(target), from, access))
            }
        })
    }

    #[inline]
    fn span(&self, method: Method, other: &impl Buffer, at: Strided) -> Result<StridedSpan> {
        if other.elements().host_bytes().len() != len(other) * size_of::<T>() {
            return Err(Error::invalid(method, "the other side must be in host memory"));
        }
        at.span::<T>(method, len(other), self.shared.own().bytes(), self)
    }

    pub(super) fn request(&self, method: Method, count: usize, rank: usize, access: Access) -> Request {
        self.shared.group.rma_request(method, (T::DTYPE, count), rank, access)
    }
}

impl Group {
    pub(super) fn rma_request(
        &self,
        method: Method,
        (dtype, count): (DType, usize),
        rank: usize,
        access: Access,
    ) -> Request {
        let (signature, rma_request) =
            (Signature::new(method, dtype, count), Box::new(RmaOp::Access(access)));
        Request::Rma { signature, peer: self.world_rank(rank), op: rma_request }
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
        match self.0.route_get(&target, from, at.into())? {
            Route::Direct(span, segment) => {
                self.0.shared.wait_for_copy_queue()?;
                span.read(&**segment, 0, target.elements_mut().host_bytes());
                Ok(())
            }
            Route::Engine(request) => {
                accepted(Method::Get, self.0.shared.group.run(request, Pair(NOTHING, target)))
            }
        }
    }

    #[track_caller]
    #[inline]
    fn run_put(self, source: &[T], to: usize, at: Strided, signal: Option<Signal>) -> Result<()> {
        let shared = &self.0.shared;
        match self.0.route_put(&source, to, at, signal)? {
            Route::Direct(span, _) => {
                shared.wait_for_copy_queue()?;
                shared.put_directly(&source, to, &span, signal.map(Signal::parts));
            }
            Route::Engine(request) => {
                shared.group.run(request, Pair(source, NOTHING))?;
                shared.group.member.rma.lock().note_put(to);
            }
        }
        Ok(())
    }
}

impl Shared {
    /// A rank's copy, if it can be reached directly.
    #[inline]
    pub(super) fn reach(&self, method: Method, rank: usize) -> Result<Option<&Arc<Segment>>> {
        self.group.member.rank.check_process()?;
        match self.segments[self.group.check_rank(method, "the target", rank)?].as_ref() {
            Some(segment) if segment.is_freed() => Err(freed(method, self.group.member.roster.peer(rank))),
            segment => Ok(segment),
        }
    }

    /// Whether a direct access is short, and would overtake none.
    #[inline]
    pub(super) fn may_copy_inline(&self, span: &StridedSpan) -> bool {
        // Each block of a strided access costs about as much as copying this many more bytes.
        const BLOCK_COST: u64 = 64;
        let blocks = if span.len == span.block { 1 } else { span.len / span.block.max(1) };
        span.len + blocks * BLOCK_COST < LARGE_BYTES as u64 && self.group.member.copy_queue.is_empty()
    }

    /// Has the worker make a direct access, after those that it has been given before.
    #[cold]
    pub(super) fn enqueue<R: Send + 'static>(
        self: &Arc<Self>,
        access: impl FnOnce(&Self) -> R + Send + 'static,
    ) -> Work<R> {
        let (member, shared) = (&self.group.member, Arc::clone(self));
        let (work, run) = Work::of_job(move || Ok(access(&shared)));
        member.copy_queue.push(&**member.rank.runtime(), run);
        work
    }

    #[inline]
    pub(super) fn wait_for_copy_queue(self: &Arc<Self>) -> Result<()> {
        if self.group.member.copy_queue.is_empty() {
            return Ok(());
        }
        self.group.member.rank.check_process()?;
        self.enqueue(|_| ()).wait()
    }

    /// Copies into a mapped buffer of rank `to`, and then changes a signal in another.
    #[inline]
    fn put_directly(
        &self,
        source: &impl Buffer,
        to: usize,
        span: &StridedSpan,
        signal: Option<(&Arc<Self>, Update)>,
    ) {
        span.write(self.mapped(to), 0, source.elements().host_bytes());
        match signal {
            Some((signals, update)) => _ = signals.update_directly(to, &update),
            None => fence(SeqCst),
        }
        self.wake(to);
    }

    /// Changes a word in a mapped buffer, and returns what it was.
    #[inline]
    pub(super) fn update_directly(&self, rank: usize, update: &Update) -> u64 {
        let before = self.mapped(rank).update(update);
        self.wake(rank);
        before
    }

    /// Wakes a rank whose copy has just been written, if it sleeps on a signal there.
    #[inline]
    fn wake(&self, rank: usize) {
        if self.mapped(rank).take_sleeper() {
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
