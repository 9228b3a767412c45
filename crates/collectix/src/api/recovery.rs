//! Carrying on without the ranks that have failed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use collectix_core::engine::Success;
use collectix_core::frame::GroupId;

use super::Group;
use super::memory::{NOTHING, Pair};
use crate::Work;
use crate::error::Error;
use collectix_core::engine::Request;

/// # Recovery
///
/// A collective can succeed on one rank and fail on another. These two calls give the same answer on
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
    /// which is apart from that of the collectives. A member that is shrinking counts as passing `false`.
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
        if self.member.is_shrinking.swap(true, Relaxed) {
            return Work::ready(Err(Error::invalid(
                "shrink",
                "this group has been shrunk already, or is being shrunk",
            )));
        }
        let old = self.automatic();
        self.start(Ok(Request::Shrink), Pair(NOTHING, NOTHING), move |_, result| {
            let Success::Decided(decision) =
                result.inspect_err(|_| old.member.is_shrinking.store(false, Relaxed))?
            else {
                unreachable!("an agreement ends in a decision")
            };
            let roster = &old.member.roster;
            let survivors: Vec<usize> =
                (0..old.size()).filter(|rank| decision.missing.binary_search(rank).is_err()).collect();
            let id = GroupId { epoch: roster.id.epoch + 1, ..roster.id };
            let roster =
                roster.subgroup(id, Arc::clone(&roster.name), &survivors).expect("this rank is not missing");
            Ok(old.derive(roster))
        })
    }
}
