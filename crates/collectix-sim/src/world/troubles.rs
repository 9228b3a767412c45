//! The faults of a run, and the events that they hold back.

use super::World;
use super::agenda::Event;
use crate::Fault;
use crate::fault::Harm;
use crate::time::{NEVER, Time, nanos};
use crate::trace::Span;

#[derive(Default)]
pub(super) struct Troubles {
    /// Each with its duration.
    planned: Vec<(Harm, Time)>,
    /// Which of those have struck and not healed.
    active: Vec<usize>,
    have_struck: bool,
    held: Vec<Event>,
}

impl Troubles {
    pub fn have_struck(&self) -> bool {
        self.have_struck
    }

    pub fn link_slowdown(&self, from: usize, to: usize) -> f64 {
        let factor = |harm: &Harm| match *harm {
            Harm::SlowLink(ends, factor) if ends == [from, to] || ends == [to, from] => factor,
            _ => 1.0,
        };
        self.harms().map(factor).product()
    }

    fn rank_slowdown(&self, rank: usize) -> f64 {
        let factor = |harm: &Harm| match *harm {
            Harm::Straggler(straggler, factor) if straggler == rank => factor,
            _ => 1.0,
        };
        self.harms().map(factor).product()
    }

    fn separate(&self, (from, to): (usize, usize)) -> bool {
        self.harms().any(|harm| {
            matches!(harm, Harm::Partition(side) if side.binary_search(&from).is_ok() != side.binary_search(&to).is_ok())
        })
    }

    fn harms(&self) -> impl Iterator<Item = &Harm> {
        self.active.iter().map(|&index| &self.planned[index].0)
    }
}

impl World {
    /// Books a fault, counting from now.
    pub fn plan(&mut self, Fault { harm, window, duration }: &Fault) {
        let delay = nanos(window.start).saturating_add(self.agenda.draw(nanos(window.end - window.start)));
        self.agenda.book_in(delay, Event::Strike(self.troubles.planned.len() as u32));
        self.troubles.planned.push((harm.clone(), duration.map_or(NEVER, nanos)));
    }

    pub(super) fn strike(&mut self, index: usize) {
        let (now, (harm, duration)) = (self.now(), self.troubles.planned[index].clone());
        let end = now.saturating_add(duration);
        self.trace.digest([now, index as u64]);
        for &rank in harm.ranks() {
            self.trace.record(|| Span {
                rank,
                name: "fault".into(),
                detail: harm.to_string(),
                start: now,
                end,
            });
        }
        self.troubles.have_struck = true;
        match harm {
            Harm::Crash(rank) => self.crash(rank),
            _ => self.troubles.active.push(index),
        }
        self.agenda.book(end, Event::Heal(index as u32));
        self.review(&harm);
    }

    pub(super) fn heal(&mut self, index: usize) {
        self.troubles.active.retain(|&active| active != index);
        self.review(&self.troubles.planned[index].0.clone());
    }

    /// Keeps an event for later if its rank is paused or its way is cut, and returns whether it has.
    pub(super) fn hold(&mut self, event: Event) -> bool {
        if self.troubles.active.is_empty() {
            return false;
        }
        let (runner, way) = match event {
            Event::Poll(rank) | Event::NextWake(rank) | Event::Copy(rank) => (Some(rank as usize), None),
            Event::Dial { from, to } | Event::Refusal { from, to } => {
                (Some(to as usize), Some((from as usize, to as usize)))
            }
            Event::Post(pipe) => (Some(self.pipe(pipe).ends().1), Some(self.pipe(pipe).ends())),
            // A stopped process's kernel goes on sending and receiving.
            Event::Launch(pipe) | Event::Arrive(pipe) => (None, Some(self.pipe(pipe).ends())),
            Event::Alarm(_) | Event::Timer(_) | Event::Strike(_) | Event::Heal(_) => (None, None),
        };
        let is_held = runner.is_some_and(|rank| self.nodes[rank].is_paused)
            || way.is_some_and(|way| self.troubles.separate(way));
        self.troubles.held.extend(is_held.then_some(event));
        is_held
    }

    /// Brings the world into line with a fault that has come or gone.
    fn review(&mut self, harm: &Harm) {
        if let Harm::Crash(rank) | Harm::Pause(rank) | Harm::Straggler(rank, _) = *harm {
            let node = &mut self.nodes[rank];
            node.is_paused =
                !node.has_crashed && self.troubles.harms().any(|harm| *harm == Harm::Pause(rank));
            node.slowdown = self.troubles.rank_slowdown(rank);
            self.repace(rank);
        }
        for event in std::mem::take(&mut self.troubles.held) {
            self.agenda.book_in(0, event);
        }
    }
}
