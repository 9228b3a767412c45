//! Learning that puts have taken effect.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::Pod;
use collectix_core::rma::Access;
use collectix_core::signature::Method;

use super::Symmetric;
use super::access::accepted;
use crate::api::memory::{NOTHING, Pair};
use crate::{Element, Work};

/// What a member keeps of all its symmetric buffers.
#[derive(Default)]
pub(in crate::api) struct RmaState {
    windows: u64,
    puts: u64,
    /// The ranks with puts on their way, and the number of the latest.
    unconfirmed: BTreeMap<usize, u64>,
    /// Whether a rank's copies are mapped here. Either all of them are or none is, because otherwise a direct access
    /// could overtake one that is still in a link.
    pub(super) is_mapped: BTreeMap<usize, bool>,
}

impl RmaState {
    pub(super) fn next_window(&mut self) -> u64 {
        self.windows += 1;
        self.windows
    }

    /// Call this after the engine has taken the put, so that the request of a later `quiet` follows it in the link.
    pub(super) fn note_put(&mut self, rank: usize) {
        self.puts += 1;
        self.unconfirmed.insert(rank, self.puts);
    }
}

impl<T: Element + Pod> Symmetric<T> {
    /// Ends when all this rank's earlier puts, to any buffer of the group, have taken effect. Call it before
    /// a barrier that should publish them, and before the process exits.
    #[doc = cancel_safety!(access)]
    #[track_caller]
    pub fn quiet(&self) -> Work<()> {
        let group = &self.shared.group;
        let (unconfirmed, mut receipts) = (group.member.rma.lock().unconfirmed.clone(), Vec::new());
        for (rank, latest) in unconfirmed {
            let request =
                self.request(Method::Quiet, 0, rank, Access { reply: Access::RECEIPT, ..Access::default() });
            let member = group.member.clone();
            receipts.push(group.start(Ok(request), Pair(NOTHING, NOTHING), move |_, result| {
                let unconfirmed = &mut member.rma.lock().unconfirmed;
                if result.is_ok() && unconfirmed.get(&rank) == Some(&latest) {
                    unconfirmed.remove(&rank);
                }
                accepted(Method::Quiet, result)
            }));
        }
        if group.member.rank.check_process().is_ok() && !group.member.copy_queue.is_empty() {
            receipts.push(self.shared.enqueue(|_| ()));
        }
        if receipts.is_empty() {
            return Work::ready(Ok(()));
        }
        Work::join(
            receipts,
            |first: &mut Option<_>, result| *first = first.take().or(result.err()),
            |first| first.map_or(Ok(()), Err),
        )
    }

    /// Orders earlier puts before later ones to each target. They are [so ordered](Self#ordering) anyway;
    /// this is for programs that come from NVSHMEM.
    pub fn fence(&self) {
        std::sync::atomic::fence(SeqCst);
    }
}
