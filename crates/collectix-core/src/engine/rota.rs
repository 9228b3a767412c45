//! Chooses the groups whose deadlines a tick checks.
//!
//! A tick comes with every control message, and checking a stalled group sends one. So if every tick checked every
//! group, the cost would grow with the square of their number. Many groups take turns instead.
//!
//! A round of turns takes seconds if there are thousands. So a much faster round *glances* at each group, which sends
//! nothing: it notes when the group stalled, and has it checked out of turn once its deadline has passed.

use std::time::Duration;

use crate::detector::Timers;
use crate::frame::GroupId;

/// Up to this many groups are checked at every tick. Of more, this many are checked in each interval.
pub(super) const GROUPS_PER_TURN: usize = 128;
const GLANCES_PER_TURN: usize = 2048;
const INTERVAL: Duration = Duration::from_millis(25);

#[derive(Default)]
pub(super) struct Rota {
    /// The groups that have yet to have their turn in this round.
    unchecked: Vec<GroupId>,
    /// Likewise for the round of glances.
    unseen: Vec<GroupId>,
    /// The groups that a glance has found past their deadline.
    overdue: Vec<GroupId>,
    last_turn: Duration,
    lost_peers: usize,
}

impl Rota {
    /// Chooses among the `busy` groups. When another peer has been lost, all are checked at once. `glance`
    /// says whether a group is overdue.
    pub fn choose(
        &mut self,
        busy: impl Iterator<Item = GroupId>,
        lost_peers: usize,
        timers: &mut Timers,
        mut glance: impl FnMut(GroupId) -> bool,
    ) -> Vec<GroupId> {
        let has_news = std::mem::replace(&mut self.lost_peers, lost_peers) != lost_peers;
        if busy.size_hint().0 <= GROUPS_PER_TURN || has_news {
            (self.unchecked, self.unseen, self.overdue) = Default::default();
            return busy.collect();
        }
        if !self.overdue.is_empty() {
            timers.tick_within(Duration::ZERO);
            return take_last(&mut self.overdue, GROUPS_PER_TURN);
        }
        if !timers.has_passed(self.last_turn, INTERVAL) {
            return Vec::new();
        }
        self.last_turn = timers.now();
        timers.tick_within(INTERVAL);
        if self.unchecked.is_empty() || self.unseen.is_empty() {
            let busy = Vec::from_iter(busy);
            let finished_rounds =
                [&mut self.unchecked, &mut self.unseen].into_iter().filter(|ids| ids.is_empty());
            finished_rounds.for_each(|ids| ids.clone_from(&busy));
        }
        self.overdue = take_last(&mut self.unseen, GLANCES_PER_TURN);
        self.overdue.retain(|&id| glance(id));
        if !self.overdue.is_empty() {
            timers.tick_within(Duration::ZERO);
        }
        take_last(&mut self.unchecked, GROUPS_PER_TURN)
    }
}

fn take_last(ids: &mut Vec<GroupId>, count: usize) -> Vec<GroupId> {
    ids.split_off(ids.len().saturating_sub(count))
}
