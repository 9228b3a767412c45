//! Symmetric memory. A buffer whose rank shares memory with this one is reached directly, and any other
//! through the engine.

mod access;
mod allocation;
mod atomics;
mod collectives;
mod copies;
mod copy_queue;
mod device;
mod quiet;
mod racy_copy;
mod segment;
mod signals;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use collectix_core::dtype::try_zeroed;
use collectix_core::rma::Window;

pub use self::access::{BlockingSymmetric, Strided};
pub use self::atomics::Atom;
pub(super) use self::copy_queue::CopyQueue;
pub use self::device::DeviceSymmetric;
pub(super) use self::quiet::RmaState;
use self::segment::Segment;
pub use self::signals::Signal;
use super::Group;
use crate::buffer::lendable::LendableMemory;
use crate::runtime::worker::dispose;
use crate::{Element, Error, ErrorKind, Result};

/// A buffer of which every member of a group has its own copy, and can reach the others' with no call on
/// their side. [`Group::symmetric`] makes one.
///
/// On one host a put is a copy into the peer's memory. Between hosts, the target's actors serve it whatever
/// its program is doing. Since peers may write at any time, it is never lent as a slice: [`get`](Self::get)
/// from your own rank instead.
///
/// ```
/// use collectix::{Compare, Group, Result};
///
/// async fn pass_along(group: Group) -> Result<Vec<usize>> {
///     let inbox = group.symmetric::<usize>("inbox", 3).await?;
///     let flags = group.symmetric::<u64>("flags", 1).await?;
///
///     let next = (group.rank() + 1) % group.size();
///     inbox.put_signal([group.rank(); 3], next, 0, flags.set(0, 1)).await?;
///     flags.wait_until(0, Compare::Equal(1)).await?;
///     inbox.to_vec()
/// }
///
/// let ranks = futures::future::try_join_all(collectix::local(2)?.into_iter().map(pass_along));
/// assert_eq!(futures::executor::block_on(ranks)?, [[1; 3], [0; 3]]);
/// # Ok::<(), collectix::Error>(())
/// ```
///
/// # Ordering
///
/// 1. One rank's accesses to one target take effect in the order in which they were made, across all the
///    group's buffers. So whoever sees a signal sees the puts before it.
/// 2. A put ends when its source may be reused. It has taken effect once a later [`quiet`](Self::quiet),
///    or a later get or atomic on that target, has ended. Nothing else, not even a barrier, orders it with
///    accesses to other targets.
/// 3. Atomics and signals on one word are atomic with each other, from whichever ranks.
/// 4. A put that races with another access may leave, or show, any mixture of the bytes.
///
/// Clones are the same buffer. Dropping the last frees this rank's copy, at any time: a peer's later access
/// is an error that names this rank, which a put between hosts reports at the next `quiet`.
pub struct Symmetric<T> {
    shared: Arc<Shared>,
    element: PhantomData<fn(T) -> T>,
}

struct Shared {
    group: Group,
    name: Box<str>,
    /// Names the buffer in accesses, and is the same on all members.
    number: u64,
    /// By rank, those that can be reached directly. This rank's own always can.
    segments: Vec<Option<Arc<Segment>>>,
    /// A second mapping of this rank's copy, for collectives.
    lendable: Option<Arc<LendableMemory>>,
    /// Every member reaches every other directly.
    is_all_mapped: bool,
}

impl Shared {
    #[inline]
    fn own(&self) -> &Arc<Segment> {
        self.segments[self.group.rank()].as_ref().expect("a rank reaches its own copy")
    }

    /// A rank's copy, which must be mapped here.
    #[inline]
    fn mapped(&self, rank: usize) -> &Segment {
        self.segments[rank].as_ref().expect("the copy is mapped")
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let member = &self.group.member;
        if member.rank.check_process().is_err() {
            // A forked child lacks the mappings, and may have put something else at their addresses.
            return std::mem::forget(std::mem::take(&mut self.segments));
        }
        self.own().mark_freed();
        self.lendable.take().into_iter().for_each(dispose);
        member.rank.with_engine(|engine| engine.expose(member.roster.id, self.number, None));
    }
}

impl<T: Element + Pod> Symmetric<T> {
    /// The number of elements in each copy.
    #[inline]
    pub fn len(&self) -> usize {
        self.shared.own().bytes() / size_of::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The group whose ranks name the copies.
    pub fn group(&self) -> &Group {
        &self.shared.group
    }

    /// What this rank's copy holds now. This copies it on the calling thread; an executor should await [`get`](Self::get).
    #[track_caller]
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = try_zeroed(self.len())
            .map_err(|lack| Error::new(ErrorKind::System, format!("to_vec: there is {lack}")))?;
        self.blocking().get(&mut elements, self.group().rank(), 0)?;
        Ok(elements)
    }
}

impl<T> Clone for Symmetric<T> {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), element: PhantomData }
    }
}

impl<T: Element + Pod> fmt::Debug for Symmetric<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Symmetric({:?}, {} × {})", self.shared.name, self.len(), T::DTYPE)
    }
}
