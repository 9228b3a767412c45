//! The faults of a run, and the events that they hold back.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::World;
use super::connections::HandshakeOutcome;
use super::events::Event;
use crate::Fault;
use crate::fault::{BreakKind, FaultKind};
use crate::strike::{FaultId, Strike};
use crate::time::{NEVER, Time, nanos};
use crate::trace::Span;

/// How many of a partition's ranks a report looks at.
const MAX_VICTIMS: usize = 8;

#[derive(Default)]
pub(super) struct FaultInjector {
    /// Every fault of the run, with its duration.
    planned: Vec<(FaultKind, Time, FaultId)>,
    /// How many faults each source has planned.
    counts: FxHashMap<Option<usize>, usize>,
    /// If this is present, the other faults never strike.
    only: Option<Vec<FaultId>>,
    strikes: Vec<Strike>,
    /// The indices of the faults that have started and not ended.
    active: Vec<usize>,
    deferred: Vec<Event>,
}

impl FaultInjector {
    pub fn new(only: Option<Vec<FaultId>>) -> Self {
        Self { only, ..Self::default() }
    }

    pub fn has_injected(&self) -> bool {
        !self.strikes.is_empty()
    }

    pub fn is_kept(&self, index: usize) -> bool {
        self.only.as_ref().is_none_or(|only| only.contains(&self.planned[index].2))
    }

    pub fn link_slowdown(&self, from: usize, to: usize) -> f64 {
        let factor = |kind: &FaultKind| match *kind {
            FaultKind::SlowLink(ends, factor) if ends == [from, to] || ends == [to, from] => factor,
            _ => 1.0,
        };
        self.active_kinds().map(factor).product()
    }

    pub fn resets_handshakes(&self, (one, other): (usize, usize)) -> bool {
        self.active_kinds()
            .any(|kind| matches!(*kind, FaultKind::ResetHandshakes(rank) if rank == one || rank == other))
    }

    fn rank_slowdown(&self, rank: usize) -> f64 {
        let factor = |kind: &FaultKind| match *kind {
            FaultKind::Straggler(straggler, factor) if straggler == rank => factor,
            _ => 1.0,
        };
        self.active_kinds().map(factor).product()
    }

    pub fn has_route(&self, (one, other): (usize, usize)) -> bool {
        !self
            .active_kinds()
            .any(|kind| matches!(*kind, FaultKind::Flap(rank) if rank == one || rank == other))
    }

    fn blocks(&self, (from, to): (usize, usize)) -> bool {
        from != to
            && self.active_kinds().any(|kind| match kind {
                FaultKind::Partition(side) => {
                    side.binary_search(&from).is_ok() != side.binary_search(&to).is_ok()
                }
                FaultKind::Flap(rank) => [from, to].contains(rank),
                FaultKind::OneWayLoss(rank) => to == *rank,
                _ => false,
            })
    }

    fn active_kinds(&self) -> impl Iterator<Item = &FaultKind> {
        self.active.iter().map(|&index| &self.planned[index].0)
    }
}

impl World {
    /// Schedules a fault, counting from now.
    pub fn plan(&mut self, Fault { kind, window, duration }: &Fault) {
        let delay =
            nanos(window.start).saturating_add(self.events.random_below(nanos(window.end - window.start)));
        self.events.schedule_in(delay, Event::FaultStart(self.faults.planned.len() as u32));
        let injector = self.polled.map(|node| self.rank_of(node));
        let number = *self.faults.counts.entry(injector).and_modify(|number| *number += 1).or_default();
        self.faults.planned.push((kind.clone(), duration.map_or(NEVER, nanos), FaultId { injector, number }));
    }

    /// The ranks that a fault names, each with its latest process.
    pub fn victims(&self, index: usize) -> Vec<(usize, usize)> {
        let ranks = self.faults.planned[index].0.ranks().iter().take(MAX_VICTIMS);
        ranks
            .map(|&rank| (rank, self.latest_node(rank)))
            .filter(|&(_, node)| !self.nodes[node].has_crashed)
            .collect()
    }

    pub fn take_strikes(&mut self) -> Vec<Strike> {
        std::mem::take(&mut self.faults.strikes)
    }

    /// `calls` are those that its victims are in.
    pub fn start_fault(&mut self, index: usize, calls: Vec<(usize, String)>) {
        let (now, (kind, duration, id)) = (self.now(), self.faults.planned[index].clone());
        let end = now.saturating_add(duration);
        self.trace.digest([now, index as u64]);
        for &rank in kind.ranks() {
            self.trace.record(|| Span {
                rank,
                name: "fault".into(),
                detail: kind.to_string(),
                start: now,
                end,
            });
        }
        let (time, lasting) =
            (Duration::from_nanos(now), (duration != NEVER).then(|| Duration::from_nanos(duration)));
        self.faults.strikes.push(Strike { id, fault: kind.to_string(), time, duration: lasting, calls });
        match kind {
            FaultKind::Crash(rank) => self.crash(self.latest_node(rank)),
            FaultKind::Break(ranks, kind) => {
                self.break_connection(ranks.map(|rank| self.latest_node(rank)), kind)
            }
            FaultKind::CloseConnections(rank) => {
                let node = self.latest_node(rank);
                for (peer, _) in self.nodes[node].outgoing.clone() {
                    self.break_connection([peer as usize, node], BreakKind::Close);
                }
            }
            FaultKind::Flap(rank) | FaultKind::OneWayLoss(rank) if duration > self.silence_time => {
                let node = self.latest_node(rank);
                for (peer, _) in self.nodes[node].outgoing.clone() {
                    self.break_connection([node, peer as usize], BreakKind::Silence);
                }
                self.faults.active.push(index);
            }
            _ => self.faults.active.push(index),
        }
        self.events.schedule(end, Event::FaultEnd(index as u32));
        self.apply_fault_change(&kind);
    }

    pub(super) fn end_fault(&mut self, index: usize) {
        self.faults.active.retain(|&active| active != index);
        let kind = self.faults.planned[index].0.clone();
        if let FaultKind::Crash(rank) = kind {
            self.restart(rank);
        }
        self.apply_fault_change(&kind);
    }

    /// Keeps an event for later if its rank is paused, or its way is blocked or broken. Returns whether it was kept.
    pub(super) fn defer(&mut self, event: Event) -> bool {
        if self.faults.active.is_empty() && self.broken.is_empty() && self.newcomers.is_empty() {
            return false;
        }
        let (runner, way) = match event {
            Event::Poll(rank)
            | Event::Tick(rank)
            | Event::Turn(rank)
            | Event::Copy(rank)
            | Event::Apply(rank) => (Some(rank as usize), None),
            Event::Redial { rank, .. }
            | Event::LingerEnd(rank)
            | Event::Reply { to: rank, outcome: HandshakeOutcome::NoRoute, .. } => {
                (Some(rank as usize), None)
            }
            Event::Hello { from, to, .. }
            | Event::Reply { from, to, .. }
            | Event::Application { from, to }
            | Event::Verdict { from, to } => (Some(to as usize), Some((from as usize, to as usize))),
            Event::Break(pipe, _) => (Some(self.pipe(pipe).ends().1), None),
            Event::Packet(pipe) => (Some(self.pipe(pipe).ends().1), Some(self.pipe(pipe).ends())),
            // A stopped process's kernel goes on sending and receiving.
            Event::Transmit(pipe) | Event::Arrive(pipe) => (None, Some(self.pipe(pipe).ends())),
            Event::WakeTime(_) | Event::Computation(_) | Event::FaultStart(_) | Event::FaultEnd(_) => {
                (None, None)
            }
        };
        let is_deferred = runner.is_some_and(|rank| self.nodes[rank].is_paused)
            || way.is_some_and(|way| self.faults.blocks(self.ranks_of(way)))
            || matches!(event, Event::Hello { to, .. } if self.is_applying(to as usize))
            || matches!(event, Event::Packet(pipe) | Event::Transmit(pipe) | Event::Arrive(pipe) if self.is_broken(pipe));
        self.faults.deferred.extend(is_deferred.then_some(event));
        is_deferred
    }

    /// Updates a rank after a fault has started or ended, and retries the deferred events.
    fn apply_fault_change(&mut self, kind: &FaultKind) {
        if let FaultKind::Crash(rank) | FaultKind::Pause(rank) | FaultKind::Straggler(rank, _) = *kind {
            self.update_speed(rank);
        }
        self.retry_deferred_events();
    }

    /// Pauses or slows a rank's latest process, as the active faults say.
    pub(super) fn update_speed(&mut self, rank: usize) {
        let latest = self.latest_node(rank);
        let node = &mut self.nodes[latest];
        node.is_paused =
            !node.has_crashed && self.faults.active_kinds().any(|kind| *kind == FaultKind::Pause(rank));
        node.slowdown = self.faults.rank_slowdown(rank);
        self.reschedule_computations(latest);
    }

    pub(super) fn retry_deferred_events(&mut self) {
        for event in std::mem::take(&mut self.faults.deferred) {
            self.events.schedule_in(0, event);
        }
    }
}
