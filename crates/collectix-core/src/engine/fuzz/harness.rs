//! Drives the engines as their schedulers would, and checks what they report.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::TIMEOUT;
use super::calls::{CheckedBuffers, GROUPS, RankCall};
use super::pipe::{End, Pipe};
use crate::call::{Options, Origin};
use crate::control::ControlMessage;
use crate::engine::{Action, Engine, Finished, Request, Submission, Success};
use crate::roster::Roster;
use crate::topology::Topology;

/// A vote stays open for the timeout, and the longest time to decide follows.
const DEADLINE: Duration = TIMEOUT.saturating_add(Duration::from_secs(32));

/// What goes from one rank to another.
#[derive(Default)]
pub(super) struct Direction {
    pub frames: Pipe,
    pub control: VecDeque<ControlMessage>,
    is_dialled: bool,
    is_open: bool,
}

pub(super) struct Harness {
    pub engines: Vec<Engine<End, CheckedBuffers>>,
    /// By sender, then receiver.
    pub directions: Vec<Vec<Direction>>,
    pub is_tampered: bool,
    /// How many calls have been made and have not ended.
    pub pending: usize,
    unmade: Vec<VecDeque<RankCall>>,
    template: End,
    now: Duration,
}

impl Harness {
    pub fn new(size: usize, capacity: usize, segment: usize, holds_back: bool) -> Self {
        let topology = Arc::new(Topology::one_host(size));
        let engine = |rank| {
            let mut engine = Engine::new(rank);
            for id in GROUPS {
                engine.open(Arc::new(Roster::all(id, "group".into(), rank, Arc::clone(&topology))));
            }
            engine
        };
        Self {
            engines: (0..size).map(engine).collect(),
            directions: (0..size).map(|_| (0..size).map(|_| Direction::default()).collect()).collect(),
            is_tampered: false,
            pending: 0,
            unmade: (0..size).map(|_| VecDeque::new()).collect(),
            template: End { capacity, segment, holds_back, ..End::default() },
            now: Duration::ZERO,
        }
    }

    pub fn plan(&mut self, parts: Vec<RankCall>) {
        parts.into_iter().for_each(|part| self.unmade[part.rank].push_back(part));
    }

    pub fn start_next(&mut self, rank: usize) {
        let Some(RankCall { group, request, algorithm, mut buffers, .. }) = self.unmade[rank].pop_front()
        else {
            return;
        };
        let (engine, origin) = (&mut self.engines[rank], Origin::caller());
        let mut options = Options { algorithm, ..Options::new(TIMEOUT) };
        // The second round is for an algorithm that cannot run the call.
        loop {
            let submission = Submission { group, options: &options, origin };
            if let Request::Collective(call) = &request
                && engine.try_fast_path(&submission, call, &mut buffers, |_| false).is_some()
            {
                return check(&buffers, Ok(Success::Collective), self.is_tampered);
            }
            let Err((returned, _)) = engine.handle_call(&submission, &request, buffers) else { break };
            assert!(options.algorithm.take().is_some(), "the call is valid");
            buffers = returned;
        }
        self.pending += 1;
        self.publish(rank);
    }

    pub fn pass(&mut self, rank: usize) -> bool {
        let moved = self.engines[rank].poll_progress();
        self.publish(rank);
        moved
    }

    pub fn tick(&mut self, rank: usize, after: Duration) {
        self.now += after;
        self.engines[rank].handle_time(self.now.as_nanos() as u64, |_, _| {});
        self.pass(rank);
        self.engines[rank].handle_timeout();
        self.publish(rank);
    }

    /// Opens the link if it has been dialled, and lets bytes arrive. Returns whether anything changed.
    pub fn carry(&mut self, from: usize, to: usize, budget: usize) -> bool {
        let opens = self.directions[from][to].is_dialled && !self.directions[from][to].is_open;
        if opens {
            self.connect(from, to);
        }
        self.directions[from][to].frames.carry(budget) | opens
    }

    pub fn connect(&mut self, one: usize, other: usize) {
        for (from, to) in [(one, other), (other, one)] {
            if !std::mem::replace(&mut self.directions[from][to].is_open, true) {
                let (outgoing, incoming) =
                    (self.directions[from][to].frames.clone(), self.directions[to][from].frames.clone());
                self.engines[from]
                    .handle_link(to, Box::new(End { outgoing, incoming, ..self.template.clone() }));
            }
        }
    }

    /// Delivers one control message, if there is one.
    pub fn deliver_control(&mut self, from: usize, to: usize) -> bool {
        let direction = &mut self.directions[from][to];
        let Some(message) = direction.is_open.then(|| direction.control.pop_front()).flatten() else {
            return false;
        };
        self.engines[to].handle_control(from, message);
        self.publish(to);
        true
    }

    /// Makes the remaining calls, and carries everything faithfully until they have all ended.
    pub fn finish(&mut self) {
        let size = self.engines.len();
        for rank in 0..size {
            while !self.unmade[rank].is_empty() {
                self.start_next(rank);
            }
        }
        let deadline = self.now + DEADLINE;
        let pause = Duration::from_millis(if self.is_tampered { 400 } else { 20 });
        while self.pending > 0 {
            let mut moved = false;
            for from in 0..size {
                moved |= self.pass(from);
                for to in 0..size {
                    moved |= self.carry(from, to, usize::MAX) | self.deliver_control(from, to);
                }
            }
            if !moved {
                assert!(self.now < deadline, "{} calls have outlived their deadline", self.pending);
                self.now += pause;
                (0..size).for_each(|rank| self.tick(rank, Duration::ZERO));
            }
        }
        for engine in &mut self.engines {
            engine.mux.peers().for_each(|(_, peer)| _ = peer.audit());
            engine.dump(("job", size), 0, usize::MAX);
        }
    }

    fn publish(&mut self, rank: usize) {
        let engine = &mut self.engines[rank];
        for action in engine.poll_actions() {
            match action {
                Action::Dial(peer) => self.directions[rank][peer].is_dialled = true,
                Action::Send(peer, message) => self.directions[rank][peer].control.push_back(message),
                Action::ReportLongWait(_) | Action::Regrouped(..) | Action::Release(_) => {}
                Action::GroupFailed(_, fault) => assert!(self.is_tampered, "{fault}"),
            }
        }
        if engine.has_finished() {
            engine.poll_finished(|Finished { operation, result, .. }, _| {
                self.pending -= 1;
                check(&operation, result.map_err(|failure| failure.fault.to_string()), self.is_tampered);
            });
        }
    }
}

fn check(buffers: &CheckedBuffers, result: Result<Success, String>, is_tampered: bool) {
    assert!(!buffers.holds_bools || buffers.output.iter().all(|&byte| byte <= 1), "a bool is 0 or 1");
    if !is_tampered {
        match result.expect("calls among honest ranks succeed") {
            Success::Decided(decision) => {
                assert!(decision.missing.is_empty() && decision.approved == buffers.approved)
            }
            _ => assert!(buffers.output == buffers.expected, "the result is wrong"),
        }
    }
}
