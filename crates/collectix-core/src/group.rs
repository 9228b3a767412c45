//! The groups that a rank has open, and what it remembers of those that have ended.

use std::sync::Arc;

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::collective::Queue;
use crate::fault::{Failure, Fault};
use crate::finished::Finished;
use crate::frame::GroupId;
use crate::recorder::Record;
use crate::refused::RefusedTransfers;

/// How many ended groups a rank remembers, to answer peers that still wait in one.
const RETIRED_LIMIT: usize = 1024;

pub struct OpenGroup<O> {
    pub queue: Queue<O>,
    /// A group that has failed stays failed.
    pub fault: Option<Arc<Fault>>,
    /// How many sends, receives and one-sided calls are pending.
    pub transfers: usize,
    /// Present once a send or a receive has been refused.
    pub refused: Option<Box<RefusedTransfers>>,
    /// The user has dropped the group, and it ends with its last call.
    pub is_closing: bool,
    /// The same for a group that has lanes and for each of them. They fail together.
    pub lane_root: Option<GroupId>,
    /// The transitional group that its `grow` has opened. That one is closed when this one ends.
    pub transition: Option<GroupId>,
}

impl<O> OpenGroup<O> {
    pub fn has_member(&self, peer: usize) -> bool {
        self.queue.roster.rank_of(peer).is_some()
    }

    /// The report of a call that has failed while it waited for the `awaited` peers.
    #[cold]
    pub fn failure(
        &self,
        record: Record,
        operation: O,
        fault: &Arc<Fault>,
        awaited: Vec<usize>,
    ) -> Finished<O> {
        let failure = Failure {
            group: Arc::clone(&self.queue.roster.name),
            fault: Arc::clone(fault),
            is_alone: false,
            awaited,
        };
        Finished { record, operation, result: Err(Box::new(failure)) }
    }
}

pub struct RetiredGroup {
    /// If false, the group is only known to have failed, and this rank may yet open it.
    pub was_open: bool,
    pub next_seq: u32,
    pub fault: Option<Arc<Fault>>,
}

pub struct Groups<O> {
    /// They are boxed, because even the smallest table has room for four.
    pub open: FxHashMap<GroupId, Box<OpenGroup<O>>>,
    /// Oldest first.
    pub retired: IndexMap<GroupId, RetiredGroup, FxBuildHasher>,
    /// How many world ranks the job is known to have given out.
    pub world_size: usize,
}

impl<O> Groups<O> {
    pub fn new() -> Self {
        Self { open: FxHashMap::default(), retired: IndexMap::default(), world_size: 0 }
    }

    /// Whether no group has this peer, or ever will. That cannot be said of a newcomer that this rank has yet to hear of.
    pub fn is_former_member(&self, peer: usize) -> bool {
        peer < self.world_size && !self.open.values().any(|group| group.has_member(peer))
    }

    /// Whether a group has failed or been closed, as opposed to being open or yet to be opened.
    pub fn has_ended(&self, id: GroupId) -> bool {
        self.open.get(&id).map_or_else(|| self.retired.contains_key(&id), |group| group.fault.is_some())
    }

    pub fn retire(&mut self, id: GroupId, group: RetiredGroup) {
        if self.retired.len() == RETIRED_LIMIT {
            self.retired.shift_remove_index(0);
        }
        self.retired.insert(id, group);
    }
}
