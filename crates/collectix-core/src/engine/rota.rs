//! Chooses the groups whose deadlines a tick checks.
//!
//! A tick comes with every control message, and checking a stalled group sends one. So if every tick checked every
//! group, the cost would grow with the square of their number. Many groups take turns instead.

use std::time::Duration;

use crate::detector::Timers;
use crate::frame::GroupId;

/// Up to this many groups are checked at every tick. Of more, this many are checked in each interval.
pub(super) const GROUPS_PER_TURN: usize = 128;
const INTERVAL: Duration = Duration::from_millis(25);

#[derive(Default)]
pub(super) struct Rota {
    /// The groups that have yet to have their turn in this round.
    unchecked: Vec<GroupId>,
    last_turn: Duration,
    lost_peers: usize,
}

impl Rota {
    /// Chooses among the `busy` groups. When another peer has been lost, all are checked at once.
    pub fn choose(
        &mut self,
        busy: impl Iterator<Item = GroupId>,
        lost_peers: usize,
        timers: &mut Timers,
    ) -> Vec<GroupId> {
        let has_news = std::mem::replace(&mut self.lost_peers, lost_peers) != lost_peers;
        if busy.size_hint().0 <= GROUPS_PER_TURN || has_news {
            self.unchecked = Vec::new();
            return busy.collect();
        }
        if !timers.has_passed(self.last_turn, INTERVAL) {
            return Vec::new();
        }
        self.last_turn = timers.now();
        timers.tick_within(INTERVAL);
        if self.unchecked.is_empty() {
            self.unchecked.extend(busy);
        }
        self.unchecked.split_off(self.unchecked.len().saturating_sub(GROUPS_PER_TURN))
    }
}
