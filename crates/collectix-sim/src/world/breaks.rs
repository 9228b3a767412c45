//! Open connections that break, and heal once the ranks' real state machines have replaced them.
//!
//! The resending is modelled: the frames and packets of a broken connection are held back, and go on from where they
//! were when it is replaced. If it never is, they are lost.

use collectix_core::connection::Ending;

use super::events::Event;
use super::pipes::PipeId;
use super::{Step, World};
use crate::fault::BreakKind;
use crate::time::Time;

impl World {
    /// Breaks the connection between two ranks, if it is open. A damaged byte or a close reaches the second rank.
    pub(super) fn break_connection(&mut self, ranks: [usize; 2], kind: BreakKind) {
        let Some([to_second, to_first]) = self.open_pipes(ranks) else { return };
        let stats = &mut self.connection_stats;
        *match kind {
            BreakKind::Reset | BreakKind::Close => &mut stats.reset,
            BreakKind::Silence => &mut stats.silent,
            BreakKind::Damage => &mut stats.damaged,
        } += 1;
        self.mark_broken(to_second);
        if kind != BreakKind::Silence {
            self.notice_soon(to_second, kind);
        }
        // A reset reaches one end or both.
        if kind == BreakKind::Reset && self.events.random_below(2) == 0 {
            self.notice_soon(to_first, kind);
        }
    }

    /// Holds back a connection's traffic. If nothing else tells its ends, they find that it has gone silent.
    pub(super) fn mark_broken(&mut self, pipe: PipeId) {
        self.broken.insert(pipe.connection());
        for pipe in [pipe, self.reverse(pipe)] {
            let delay = self.silence_time - self.events.random_below(self.silence_time / 3);
            self.events.schedule_in(delay, Event::Break(pipe, BreakKind::Silence));
        }
    }

    pub(super) fn is_broken(&self, pipe: PipeId) -> bool {
        !self.broken.is_empty() && self.broken.contains(&pipe.connection())
    }

    /// Tells the reader of a pipe that its connection has broken, unless it has been replaced since.
    pub(super) fn notice_break(&mut self, pipe: PipeId, kind: BreakKind) -> Option<Step> {
        let (peer, rank) = self.pipe(pipe).ends();
        if !self.is_broken(pipe) || self.nodes[rank].is_offline {
            return None;
        }
        let ending = match kind {
            BreakKind::Reset => Ending::HungUp,
            BreakKind::Silence => Ending::Silent,
            BreakKind::Damage => Ending::Damaged,
            BreakKind::Close => Ending::Finished,
        };
        self.nodes[rank].connections.handle_ending(peer, ending);
        self.run_actions(rank)
    }

    pub(super) fn heal(&mut self, pipe: PipeId) {
        if self.broken.remove(&pipe.connection()) {
            self.connection_stats.resumed += 1;
            self.retry_deferred_events();
            let (one, other) = self.pipe(pipe).ends();
            [one, other].into_iter().for_each(|rank| self.hang_up_if_drained(rank));
        }
    }

    /// Ends a rank whose last group has ended. Its transport lingers while it has a broken connection.
    pub(super) fn leave(&mut self, rank: usize) {
        self.nodes[rank].has_left = true;
        self.hang_up_if_drained(rank);
        if !self.nodes[rank].is_offline {
            self.events.schedule_in(self.linger_time, Event::LingerEnd(rank as u32));
        }
    }

    fn hang_up_if_drained(&mut self, rank: usize) {
        let node = &self.nodes[rank];
        if node.has_left && !node.outgoing.iter().any(|&(_, pipe)| self.is_broken(pipe)) {
            self.hang_up(rank);
        }
    }

    /// After anything from a microsecond to a quarter of a second.
    fn notice_soon(&mut self, pipe: PipeId, kind: BreakKind) {
        let bound: Time = 1_000 << self.events.random_below(19);
        let delay = self.events.random_below(bound);
        self.events.schedule_in(delay, Event::Break(pipe, kind));
    }
}
