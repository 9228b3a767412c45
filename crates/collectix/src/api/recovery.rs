//! Carrying on without the ranks that have failed, and with those that have come since.

use std::ops::{Bound, RangeBounds};
use std::sync::atomic::Ordering::Relaxed;

use collectix_core::engine::{Request, Success};
use collectix_core::growth::Sizes;

use super::Group;
use super::memory::{NOTHING, Pair};
use crate::Work;
use crate::bootstrap::settings::MAX_RANKS;
use crate::error::{Error, ErrorKind};

/// # Recovery
///
/// A collective can succeed on one rank and fail on another. These calls give the same answer on
/// every rank that gets one, work on a group that has failed, and need neither rank 0 nor the store.
///
/// They wait for each member until it has made the call, is known to be dead, or the
/// [timeout](Self::with_timeout) has passed; and only a moment for one that a timeout has blamed already.
/// One that is still stuck in an earlier call gets some overtime, in which that call times out.
/// A member that comes too late, or is cut off with a minority, gets [`Excluded`](crate::ErrorKind::Excluded).
///
/// ```
/// use collectix::{Group, ReduceOp, Result};
///
/// async fn step(group: &mut Group, gradient: &[f32]) -> Result<Vec<f32>> {
///     loop {
///         let result = group.all_reduce(gradient.to_vec(), ReduceOp::Avg).await;
///         if group.agree(result.is_ok()).await? {
///             return result;
///         }
///         *group = group.shrink().await?;
///     }
/// }
///
/// let mut groups = collectix::local(3)?;
/// drop(groups.remove(0));
/// let steps = groups.iter_mut().zip([&[1.0], &[3.0]]).map(|(group, gradient)| step(group, gradient));
/// assert_eq!(futures::executor::block_on(futures::future::try_join_all(steps))?, [[2.0], [2.0]]);
/// # Ok::<(), collectix::Error>(())
/// ```
impl Group {
    /// Whether every surviving member passed `true`. Members make their agreements in the same order,
    /// which is apart from that of the collectives. A member that is shrinking or growing counts as passing `false`.
    ///
    /// If some member took no part, the answer still holds, and the group has failed.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn agree(&self, yes: bool) -> Work<bool> {
        self.start(Ok(Request::Agree(yes)), Pair(NOTHING, NOTHING), |_, result| {
            Ok(matches!(result?, Success::Decided(decision) if decision.approved))
        })
    }

    /// Aborts this group, and makes a new one of the members that call this, in their old order.
    ///
    /// A member that dies meanwhile may still be in it, in which case its first call fails and it can
    /// be shrunk in turn. At most one side of a partition gets a group: the one with more than half the
    /// members, or with exactly half and rank 0. Fewer will do if all the rest are known to be dead.
    #[doc = cancel_safety!(subgroup)]
    #[track_caller]
    pub fn shrink(&self) -> Work<Group> {
        self.regroup(Request::Shrink)
    }

    /// Makes a new group of the members that call this, in their old order, followed by the processes that wait in
    /// [`join_running`](crate::Builder::join_running). It waits for no newcomer that has yet to apply.
    ///
    /// It leaves members out as [`shrink`](Self::shrink) does, so a recovery loop may call it instead. Unlike `shrink`, it
    /// does not abort this group, whose pending calls end as usual. If some member calls `shrink`, nobody is admitted.
    ///
    /// Only the world can grow, and the groups that `shrink` and `grow` have made of it.
    #[doc = cancel_safety!(subgroup)]
    #[track_caller]
    pub fn grow(&self) -> Work<Group> {
        self.grow_to(..)
    }

    /// As [`grow`](Self::grow), within bounds on the size. Newcomers beyond the upper bound keep waiting, and no member is
    /// sent away for it. The call waits until there are enough newcomers for the lower bound.
    ///
    /// # Errors
    ///
    /// [`Timeout`](ErrorKind::Timeout) if too few have come within the [timeout](Self::with_timeout). Then
    /// [`shrink`](Self::shrink) gives the group of the members that there are.
    #[doc = cancel_safety!(subgroup)]
    #[track_caller]
    pub fn grow_to(&self, sizes: impl RangeBounds<usize>) -> Work<Group> {
        let least = match sizes.start_bound() {
            Bound::Included(&least) => least.max(1),
            Bound::Excluded(&below) => below.saturating_add(1),
            Bound::Unbounded => 1,
        };
        let most = match sizes.end_bound() {
            Bound::Included(&most) => most.min(MAX_RANKS),
            Bound::Excluded(&above) => above.saturating_sub(1).min(MAX_RANKS),
            Bound::Unbounded => MAX_RANKS,
        };
        let why = match self.member.roster.can_grow() {
            false => "a subgroup or a lane cannot grow: grow the world, and divide it again".to_owned(),
            true if least > most => format!("no group has at least {least} and at most {most} ranks"),
            true => return self.regroup(Request::Grow(Sizes { least, most })),
        };
        Work::ready(Err(Error::invalid("grow", why)))
    }

    /// How many processes wait at this rank to be admitted by [`grow`](Self::grow). This only reads a counter.
    ///
    /// A newcomer applies to a few members and not to all, so ranks see different counts. Add the count to a collective that
    /// each step makes anyway, and grow when the sum is above zero.
    #[inline]
    pub fn newcomers_waiting(&self) -> usize {
        self.member.rank.applicants()
    }

    /// Whether this process joined the job while it was running.
    pub fn is_newcomer(&self) -> bool {
        self.member.roster.is_newcomer
    }

    #[track_caller]
    fn regroup(&self, request: Request) -> Work<Group> {
        if self.member.is_regrouping.swap(true, Relaxed) {
            let why =
                "this group has been shrunk or grown already, or is being so: use the group that came of it";
            return Work::ready(Err(Error::invalid(request.signature().name(), why)));
        }
        let least = if let Request::Grow(sizes) = request { sizes.least } else { 1 };
        let old = self.automatic();
        self.start(Ok(request), Pair(NOTHING, NOTHING), move |_, result| {
            let roster = result.and_then(|success| match success {
                Success::Regrouped(roster) if roster.size() >= least => Ok(roster),
                Success::Regrouped(roster) => {
                    let (name, timeout, size) = (&roster.name, old.options.timeout, roster.size());
                    let why = format!("timed out after {timeout:?} with {size} of at least {least} ranks: too few have joined");
                    Err(Error::new(ErrorKind::Timeout, format!("grow on group \"{name}\": {why}")))
                }
                _ => unreachable!("a shrink or a grow ends in a roster"),
            });
            Ok(old.derive(roster.inspect_err(|_| old.member.is_regrouping.store(false, Relaxed))?))
        })
    }
}
