//! The agreements that need ticks, ordered by when each is next due.

use std::collections::BTreeSet;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::AgreementId;
use crate::detector::Timers;
use crate::frame::GroupId;

/// While at most this many agreements run, every tick steps them all. Otherwise it steps only those that are due.
const FEW_AGREEMENTS: usize = 16;
/// The most agreements that one tick steps.
const STEPS_PER_TICK: usize = 256;

#[derive(Default)]
pub struct Running {
    by_time: BTreeSet<(Duration, AgreementId)>,
    by_id: FxHashMap<AgreementId, Duration>,
}

impl Running {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn ids(&self) -> impl Iterator<Item = AgreementId> {
        self.by_time.iter().map(|&(_, id)| id)
    }

    pub fn insert(&mut self, id: AgreementId, due: Duration) {
        self.remove(id);
        self.by_id.insert(id, due);
        self.by_time.insert((due, id));
    }

    pub fn remove(&mut self, id: AgreementId) {
        if let Some(due) = self.by_id.remove(&id) {
            self.by_time.remove(&(due, id));
        }
    }

    pub fn remove_group(&mut self, group: GroupId) {
        self.by_id.retain(|id, _| id.group != group);
        self.by_time.retain(|(_, id)| id.group != group);
    }

    /// The agreements that this tick is to step. It asks for a tick in time for the others.
    pub fn due(&self, timers: &mut Timers) -> Vec<AgreementId> {
        let are_few = self.by_id.len() <= FEW_AGREEMENTS;
        let due =
            self.by_time.iter().take_while(|&&(at, _)| are_few || timers.has_passed(at, Duration::ZERO));
        let due: Vec<_> = due.map(|&(_, id)| id).take(STEPS_PER_TICK).collect();
        if due.len() == STEPS_PER_TICK {
            timers.tick_within(Duration::ZERO);
        }
        due
    }
}
