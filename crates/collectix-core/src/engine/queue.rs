//! The collectives of one group. They run one at a time, in the order in which they were called.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::delegation::{Detour, Stance};
use super::memory::{NoBuffers, Space};
use super::planner::{Planner, Program, Refusal};
use super::run::{Context, Halt, Run};
use super::wire::Wire;
use super::{Finished, Success};
use crate::call::{Call, Options};
use crate::link::Link;
use crate::operation::Staged;
use crate::operation::{Operation, Step};
use crate::recorder::Record;
use crate::roster::Roster;

pub(super) struct Job<M> {
    pub record: Record,
    pub timeout: Duration,
    pub memory: M,
    pub program: Arc<Program>,
    /// Set while a call of several stages is between two collectives, or before its first.
    pub is_between_stages: bool,
}

pub(super) struct Queue<M> {
    pub roster: Arc<Roster>,
    /// The number of the first job, or of the next call if there is none. Numbers wrap, so compare
    /// them with [`precedes`].
    pub seq: u32,
    pub jobs: VecDeque<Job<M>>,
    /// How far the first job has come.
    pub run: Run,
    pub scratch: Vec<u8>,
    pub planner: Planner,
    /// Whether the last pass left it waiting for its own memory.
    pub awaits_device: bool,
    pub stance: Stance,
    pub detour: Option<Box<Detour>>,
}

impl<M: Operation> Queue<M> {
    pub fn new(roster: Arc<Roster>) -> Self {
        let (jobs, run, scratch, planner) = Default::default();
        Self {
            roster,
            seq: 1,
            jobs,
            run,
            scratch,
            planner,
            awaits_device: false,
            stance: Stance::Untried,
            detour: None,
        }
    }

    /// The number of the next call.
    #[inline]
    pub fn next_seq(&self) -> u32 {
        self.seq.wrapping_add(self.jobs.len() as u32)
    }

    /// Plans a call, and dials every peer that it will need so that the links open side by side.
    #[inline]
    pub fn plan<L: Link + ?Sized>(
        &mut self,
        wire: &mut Wire<L>,
        call: &Call,
        options: &Options,
    ) -> Result<Arc<Program>, Box<Refusal>> {
        let roster = &*self.roster;
        self.planner.plan(roster, call, options, |schedule| {
            schedule.peers.iter().for_each(|&rank| wire.dial(roster.peer(rank)));
        })
    }

    /// Gives the first job one burst, and moves it to `finished` if it has. Returns whether it moved.
    /// Scratch memory passes from group to group through `spare`.
    #[inline]
    pub fn advance<L: Link + ?Sized>(
        &mut self,
        wire: &mut Wire<L>,
        spare: &mut Vec<u8>,
        finished: &mut Vec<Finished<M>>,
    ) -> Result<bool, Box<Halt>> {
        if self.jobs.front().is_some_and(|job| job.is_between_stages) {
            return Ok(self.step_stages(wire, finished));
        }
        if self.stance == Stance::Voting && !self.jobs.is_empty() {
            return self.advance_detour(wire, finished);
        }
        let roster = &*self.roster;
        let Some(Job { program, memory, .. }) = self.jobs.front_mut() else { return Ok(false) };
        let (scratch_bytes, is_hollow) = (program.geometry.scratch_bytes, memory.buffers().is_none());
        if self.scratch.len() < scratch_bytes && !is_hollow {
            self.scratch =
                if spare.len() >= scratch_bytes { std::mem::take(spare) } else { vec![0; scratch_bytes] };
        }
        let (staged, is_staged) = match memory.staging() {
            Some(staging) => (staging.stage(&**program, self.run.rounds_done()).map_err(Halt::Device)?, true),
            None => (Staged::IN_REACH, false),
        };
        let assents =
            is_staged && self.stance == Stance::Untried && program.synchronises && memory.offload().is_some();
        let mut no_buffers = NoBuffers;
        let space = Space { memory: memory.buffers().unwrap_or(&mut no_buffers), scratch: &mut self.scratch };
        let mut context =
            Context { roster, seq: self.seq, ready: staged.ready, is_hollow, assents, program, space, wire };
        let moved = self.run.advance(&mut context)? | staged.moved;
        self.awaits_device = !staged.is_complete && self.run.rounds_done() >= staged.ready;
        wire.pay_debts(roster.id);
        wire.flush();
        if !(self.run.is_finished(program) && wire.settle(roster.id) && staged.is_complete) {
            return Ok(moved);
        }

        let is_unanimous = !std::mem::take(&mut self.run).has_dissent;
        if !self.scratch.is_empty() {
            let scratch = std::mem::take(&mut self.scratch);
            if scratch.len() > spare.len() {
                *spare = scratch;
            }
        }
        if memory.stages().is_some() {
            self.jobs[0].is_between_stages = true;
        } else {
            self.end_job(is_unanimous, finished);
        }
        Ok(true)
    }

    /// Has the first job do one step of its local work. Returns whether it moved.
    #[cold]
    fn step_stages<L: Link + ?Sized>(&mut self, wire: &mut Wire<L>, finished: &mut Vec<Finished<M>>) -> bool {
        let job = &mut self.jobs[0];
        let step = job.memory.stages().map_or(Step::Begin, |stages| stages.step());
        job.is_between_stages = !matches!(step, Step::Begin | Step::Run(_));
        self.awaits_device = matches!(step, Step::Waiting { on_device: true });
        match step {
            Step::Begin => {}
            Step::Run(call) => self.start_stage(wire, &call),
            Step::Worked(bytes) => crate::critical::charge(bytes),
            Step::Waiting { .. } => return false,
            Step::Done => self.end_job(false, finished),
        }
        true
    }

    #[inline]
    fn end_job(&mut self, is_unanimous: bool, finished: &mut Vec<Finished<M>>) {
        if is_unanimous || self.stance == Stance::Overruled {
            self.stance = Stance::Voting;
        }
        self.finish_job(finished);
    }

    #[inline]
    pub fn finish_job(&mut self, finished: &mut Vec<Finished<M>>) {
        if let Some(Job { record, memory, .. }) = self.jobs.pop_front() {
            self.seq = self.seq.wrapping_add(1);
            finished.push(Finished { record, operation: memory, result: Ok(Success::Collective) });
        }
    }

    #[cold]
    fn start_stage<L: Link + ?Sized>(&mut self, wire: &mut Wire<L>, call: &Call) {
        let Job { timeout, program, .. } = &self.jobs[0];
        let options = Options { reproducible: program.is_reproducible, ..Options::new(*timeout) };
        self.jobs[0].program = self.plan(wire, call, &options).expect("a later stage only moves bytes");
    }

    /// Whether the running call can no longer finish, given that `peer` has gone. A peer that did its
    /// part before it went is not missed.
    pub fn misses<L: Link + ?Sized>(&self, wire: &mut Wire<L>, peer: usize) -> bool {
        let running = self.jobs.front().filter(|job| !job.is_between_stages);
        let (Some(Job { program, .. }), Some(rank)) = (running, self.roster.rank_of(peer)) else {
            return false;
        };
        let (group, program) =
            (self.roster.id, self.detour.as_ref().map_or(program, |detour| &detour.program));
        let awaited = |for_room| {
            wire.activity.waits.iter().any(|w| (w.channel, w.peer, w.for_room) == (group, peer, for_room))
        };
        let (writing, reading) = (awaited(true), awaited(false));
        if writing || self.run.will_send_to(program, rank) {
            return true;
        }
        let mut port = wire.port(group, peer);
        if self.run.will_receive_from(program, rank) {
            port.is_exhausted()
        } else {
            reading && port.is_defaulting()
        }
    }

    /// Gives up every job.
    pub fn abandon(&mut self) -> VecDeque<Job<M>> {
        (self.seq, self.scratch) = (self.next_seq(), Vec::new());
        std::mem::take(&mut self.jobs)
    }
}

/// Whether call `a` was made before call `b`.
pub(super) fn precedes(a: u32, b: u32) -> bool {
    a.wrapping_sub(b).cast_signed() < 0
}
