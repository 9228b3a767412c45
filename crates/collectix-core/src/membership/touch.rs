//! Whether the other members have had the time to give this rank up.
//!
//! A rank that finds a majority gone cannot tell a crash from the end of a job that went on without it. The way in
//! which their connections ended shows nothing: a proxy can close one in good order, and a member can die before it has
//! passed a decision on. But the members leave a rank out only after some call has waited a whole timeout for it.

use std::time::Duration;

use crate::detector::View;
use crate::fault::Fault;
use crate::frame::GroupId;
use crate::group::OpenGroup;
use crate::link::Link;
use crate::operation::Operation;
use crate::recorder::{Record, Recorder};
use crate::signature::Method;

/// Whether a timeout passed between the members last counting on this rank and the last of them going. `call` is this
/// rank's call of the agreement, and `last_loss_ns` is when it last saw a peer go.
pub fn was_out_of_touch<L: Link + ?Sized, O: Operation>(
    view: &View<L, O>,
    group: &OpenGroup<O>,
    call: Option<&Record>,
    last_loss_ns: Option<u64>,
) -> bool {
    let roster = &*group.queue.roster;
    let id = roster.public_id();
    // The other members run the same program, so any of this rank's recent timeouts may be the one that expired.
    let ended = view.recorder.entries().map(|entry| &entry.record);
    let unreported = view.finished.iter().map(|finished| &finished.record);
    let pending = group.queue.calls().iter().map(|queued| &queued.record);
    let timeouts = ended.chain(unreported).chain(pending).filter(|record| { record.group.key } == { id.key });
    let timeout = timeouts.chain(call).map(|record| record.timeout).min().unwrap_or_default();
    // A death that is only hearsay has no time.
    let is_hearsay = matches!(group.fault.as_deref(), Some(&Fault::Lost { peer, ref how })
        if how.is_death() && view.mux.peer(peer).is_none_or(|link| link.disconnect.is_none()));
    let gone_ns = last_loss_ns.filter(|_| !is_hearsay).unwrap_or(view.now_ns);
    // In a transitional group, the pending call is the one whose vote the others counted.
    let forming = call.filter(|_| roster.transition.is_some());
    let in_touch_ns = last_in_touch_ns(view.recorder, id).or_else(|| formed_ns(view.recorder, id, forming));
    Duration::from_nanos(gone_ns.saturating_sub(in_touch_ns.unwrap_or(0))) >= timeout
}

/// The latest time at which the other members are known to have counted on this rank.
///
/// One successful collective does not show that. It may only have sent, or have read what the others sent before they
/// gave this rank up. But if two calls that need every member have succeeded, the others had finished the first.
fn last_in_touch_ns(recorder: &Recorder, group: GroupId) -> Option<u64> {
    use Method::{Agree, AllGather, AllReduce, AllToAll, Barrier, Grow, ReduceScatter, Shrink};
    let mut has_later_call = false;
    let shows_touch = |record: &&Record| match record.signature.method() {
        _ if record.group != group => false,
        Some(Agree | Shrink | Grow) => true,
        Some(AllGather | AllReduce | AllToAll | Barrier | ReduceScatter) => {
            std::mem::replace(&mut has_later_call, true)
        }
        _ => false,
    };
    let successes = recorder.entries().rev().filter(|entry| entry.failure.is_none());
    successes.map(|entry| &entry.record).find(shows_touch).map(|record| record.made_ns)
}

/// When this rank voted to form the group. A call that was tried again may only have learnt the outcome of the first.
fn formed_ns(recorder: &Recorder, group: GroupId, pending: Option<&Record>) -> Option<u64> {
    let predecessor = GroupId { epoch: group.epoch.wrapping_sub(1), ..group };
    let is_attempt = |record: &&Record| {
        record.group == predecessor
            && matches!(record.signature.method(), Some(Method::Shrink | Method::Grow))
    };
    let attempts = recorder.entries().map(|entry| &entry.record).filter(is_attempt);
    attempts.chain(pending).map(|record| record.made_ns).min()
}
