//! The group, and the two ways in which a call reaches its rank.

mod blocking;
mod builder;
mod coalesced;
mod collectives;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod memory;
mod p2p;
mod recovery;
mod shape;
mod sparse;
mod subgroup;
mod symmetric;
mod uneven;
pub mod untyped;
mod values;
pub(crate) mod work;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use collectix_core::call::{Call, Options, Origin, Vendor};
use collectix_core::engine::{Request, Submission, Success};
use collectix_core::fault::Fault;
use collectix_core::operation::Buffers;
use collectix_core::roster::Roster;
use parking_lot::Mutex;

pub use self::blocking::Blocking;
pub use self::builder::Builder;
use self::memory::{NOTHING, Pair};
pub use self::p2p::Transfer;
use self::shape::Shape;
pub use self::sparse::Sparse;
use self::subgroup::Offspring;
use self::symmetric::RmaState;
pub use self::symmetric::{Atom, BlockingSymmetric, DeviceSymmetric, Signal, Strided, Symmetric};
use crate::device::Stream;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::{CommHandle, DeviceCall, GroupCall};
use crate::progress::{OwnedBuffers, Rank, lend};
use crate::runtime::worker::dispose;
use crate::{Algorithm, Buffer, BufferMut, Work};

/// One rank's membership of a group.
///
/// All members must make the same collective calls in the same order. The order is fixed when a call
/// is made, not when it is awaited, and any number may be in flight. Clones are the same membership
/// and share that order. The rank leaves the group when the last clone has been dropped and its
/// calls have ended.
///
/// ```
/// use collectix::ReduceOp;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> collectix::Result<()> {
/// let ranks = collectix::local(4)?.into_iter().map(|group| async move {
///     let gradient = vec![group.rank() as f32 + 1.0; 1000];
///     let work = group.all_reduce(gradient, ReduceOp::Avg);
///     // Compute something else here.
///     work.await
/// });
/// for gradient in futures::future::try_join_all(ranks).await? {
///     assert_eq!(gradient, [2.5; 1000]);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Group {
    member: Arc<Member>,
    options: Options,
    after: Option<Stream>,
    /// Stands for the Rust caller's line.
    origin: Option<Origin>,
}

struct Member {
    rank: Arc<Rank>,
    roster: Arc<Roster>,
    offspring: Mutex<Offspring>,
    ledger: Mutex<RmaState>,
    comm: CommHandle,
    is_shrinking: AtomicBool,
}

impl Drop for Member {
    fn drop(&mut self) {
        self.rank.close(self.roster.id);
    }
}

impl Group {
    /// This member's number, from zero.
    #[inline]
    pub fn rank(&self) -> usize {
        self.member.roster.rank
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.member.roster.size()
    }

    /// The rank in the world of the member `rank`, if there is one. Errors name ranks so.
    pub fn world_rank(&self, rank: usize) -> Option<usize> {
        (rank < self.size()).then(|| self.member.roster.peer(rank))
    }

    /// The calls on borrowed memory, which return when they have ended.
    #[inline]
    pub fn blocking(&self) -> Blocking<'_> {
        Blocking::new(self)
    }

    /// A clone whose calls fail the group after making no progress for this long. A call's time starts
    /// when the calls before it have ended.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        self.with(Options { timeout, ..self.options })
    }

    /// A clone whose calls use this algorithm, and are refused if it cannot run them.
    #[must_use]
    pub fn with_algorithm(&self, algorithm: Algorithm) -> Self {
        self.with(Options { algorithm: Some(algorithm), ..self.options })
    }

    /// A clone that reduces every element in one fixed order, so that the bits of a result depend on
    /// neither the buffer's length, nor how data is split among calls, nor the links.
    ///
    /// Any group gives the same bits on every rank, and again when a job is rerun unchanged.
    #[must_use]
    pub fn reproducible(&self) -> Self {
        self.with(Options { reproducible: true, ..self.options })
    }

    /// A clone whose calls on device buffers start after the work that is queued on `stream` when each
    /// call is made. On its device, that takes the place of the default stream.
    #[must_use]
    pub fn after(&self, stream: &Stream) -> Self {
        Self { after: Some(stream.clone()), ..self.clone() }
    }

    /// Fails every pending and later call on this group, here and on the other members. Each [`Work`]
    /// ends within a fraction of a second, whatever the others do. Other groups are not affected.
    pub fn abort(&self) {
        let Member { rank, roster, .. } = &*self.member;
        rank.with_engine(|engine| engine.abort(roster.id, &Arc::new(Fault::Aborted { peer: rank.id() })));
    }

    /// Writes this rank's recent and pending calls, of all its groups, to `rank-N.json` in `dir`, for
    /// `collectix inspect`. Returns that file. The same happens by itself when a group fails.
    pub fn write_flight_record(&self, dir: impl AsRef<Path>) -> Result<PathBuf> {
        let (rank, dir) = (&self.member.rank, dir.as_ref());
        rank.check_process()?;
        rank.write_flight_record(dir).map_err(|error| {
            Error::new(
                ErrorKind::System,
                format!("cannot write a flight record in {}: {error}", dir.display()),
            )
        })
    }

    pub(crate) fn open(rank: Arc<Rank>, roster: Roster, options: Options) -> Self {
        let roster = Arc::new(roster);
        rank.with_engine(|engine| {
            engine.open(Arc::clone(&roster));
            if options.vendor == Vendor::Required {
                engine.offload_from_the_start(roster.id);
            }
        });
        Self {
            member: Arc::new(Member {
                rank,
                roster,
                offspring: Mutex::default(),
                ledger: Mutex::default(),
                comm: CommHandle::default(),
                is_shrinking: AtomicBool::new(false),
            }),
            options,
            after: None,
            origin: None,
        }
    }

    /// Another group of this rank, with this clone's settings but for a forced algorithm.
    fn derive(&self, roster: Roster) -> Self {
        Self {
            after: self.after.clone(),
            ..Self::open(Arc::clone(&self.member.rank), roster, self.automatic().options)
        }
    }

    fn with(&self, options: Options) -> Self {
        Self { options, ..self.clone() }
    }

    /// Starts a call on owned memory. `conclude` gets the memory back however the call ends.
    #[track_caller]
    #[inline(always)]
    fn start<M: OwnedBuffers, T>(
        &self,
        request: Result<impl Into<Request>>,
        mut memory: M,
        conclude: impl FnOnce(M, Result<Success>) -> Result<T> + Send + 'static,
    ) -> Work<T> {
        let (rank, submission) = (&self.member.rank, self.submission());
        let request = match rank.check_process().and(request) {
            Ok(request) => request.into(),
            Err(error) => return Work::ready(conclude(memory, Err(error))),
        };
        let extents = memory.extents();
        let device = if extents.is_empty() {
            memory
                .comm_split()
                .and_then(|split| Some(DeviceCall::split(rank.gpu(), self.group_call(&request)?, split)))
        } else {
            Some(DeviceCall::new(rank.gpu(), extents, self.after.as_ref(), self.group_call(&request)))
        };
        let last_copy = device.as_ref().and_then(|device| device.last_copy());
        let mut caller = rank.call(&self.member.roster.name, &submission, &request);
        if last_copy.is_none() && caller.sprint(&mut memory, false) {
            drop(caller);
            return Work::ready(conclude(memory, Ok(Success::Collective)));
        }
        Work::running(rank, last_copy, memory, conclude, |held| caller.start(held, device))
    }

    /// Describes a collective to the device side.
    fn group_call<'a>(&'a self, request: &'a Request) -> Option<GroupCall<'a>> {
        let Request::Collective(call) = request else { return None };
        Some(GroupCall { call, options: &self.options, roster: &self.member.roster, comm: &self.member.comm })
    }

    /// Runs a call on borrowed memory to its end.
    #[track_caller]
    #[inline(always)]
    fn run(&self, request: impl Into<Request>, mut memory: impl Buffers + Send) -> Result<Success> {
        let (rank, submission) = (&self.member.rank, self.submission());
        rank.check_process()?;
        let request = request.into();
        let mut caller = rank.call(&self.member.roster.name, &submission, &request);
        if caller.sprint(&mut memory, true) {
            return Ok(Success::Collective);
        }
        let result = lend(&mut memory, |held| caller.run(held));
        rank.runtime().resume();
        result
    }

    #[track_caller]
    #[inline]
    fn submission(&self) -> Submission<'_> {
        let origin = self.origin.unwrap_or(Origin::caller());
        Submission { group: self.member.roster.id, options: &self.options, origin }
    }

    #[track_caller]
    #[inline]
    fn in_place<B: BufferMut + 'static>(&self, request: Result<impl Into<Request>>, buffer: B) -> Work<B> {
        self.start(request, Pair(NOTHING, buffer), |Pair(_, buffer), result| hand_back(buffer, result))
    }

    #[track_caller]
    fn filling<I, O>(&self, shape: Result<Shape>, input: I, output: O) -> Work<(I, O)>
    where
        I: Buffer + 'static,
        O: BufferMut<Element = I::Element> + 'static,
    {
        let call = shape.and_then(|shape| shape.fit(&input, &output));
        self.start(call, Pair(input, output), |Pair(input, output), result| {
            hand_back((input, output), result)
        })
    }

    #[track_caller]
    fn allocating<I: Buffer + 'static>(&self, shape: Result<Shape>, input: I) -> Work<Vec<I::Element>> {
        let (call, output): (Result<Call>, _) = match shape.and_then(|shape| shape.allocate(&input)) {
            Ok((call, output)) => (Ok(call), output),
            Err(error) => (Err(error), Vec::new()),
        };
        self.start(call, Pair(input, output), |Pair(input, output), result| {
            let input = hand_back(input, result)?;
            if input.elements().device().is_some() {
                dispose(input);
            }
            Ok(output)
        })
    }
}

/// Returns the buffer, in the error if need be.
#[inline]
fn hand_back<B: Send + 'static, T>(buffer: B, result: Result<T>) -> Result<B> {
    match result {
        Ok(_) => Ok(buffer),
        Err(error) => Err(error.returning(buffer)),
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.member.roster.name;
        f.debug_struct("Group")
            .field("name", name)
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish()
    }
}
