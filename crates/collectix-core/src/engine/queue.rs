//! The calls of one group. They run one at a time, in the order in which they were made.

use std::collections::VecDeque;
use std::sync::Arc;

use super::memory::{Memory, Space};
use super::planner::{Planner, Unsuitable};
use super::run::{Context, Halt, Run};
use super::wire::Wire;
use crate::call::{Call, Options};
use crate::link::Link;
use crate::plan::Schedule;
use crate::recorder::Record;
use crate::roster::Roster;

pub(super) struct Job<M> {
    pub record: Record,
    pub seq: u32,
    pub options: Options,
    pub memory: M,
    call: Call,
    schedule: Arc<Schedule>,
}

pub(super) enum Advance<M> {
    Blocked,
    Moved,
    Finished(Job<M>),
    Halted(Halt),
}

pub(super) struct Queue<M> {
    pub roster: Arc<Roster>,
    /// The number of the next call. Numbers wrap, so compare them with [`precedes`].
    pub next_seq: u32,
    pub jobs: VecDeque<Job<M>>,
    /// The state of the first job, once that has started.
    run: Option<Run>,
    scratch: Vec<u8>,
    planner: Planner,
}

impl<M: Memory> Queue<M> {
    pub fn new(roster: Arc<Roster>) -> Self {
        Self {
            roster,
            next_seq: 1,
            jobs: VecDeque::new(),
            run: None,
            scratch: Vec::new(),
            planner: Planner::default(),
        }
    }

    /// Plans a call, and dials every peer that it will need so that the links open side by side.
    #[inline]
    pub fn plan<L: Link + ?Sized>(
        &mut self,
        wire: &mut Wire<L>,
        call: &mut Call,
        options: &Options,
    ) -> Result<Arc<Schedule>, Unsuitable> {
        let roster = &*self.roster;
        self.planner.plan(roster, call, options, |schedule| {
            schedule.peers.iter().for_each(|&rank| wire.dial(roster.peer(rank)));
        })
    }

    #[inline]
    pub fn push(&mut self, record: Record, call: Call, schedule: Arc<Schedule>, options: Options, memory: M) {
        let seq = self.next_seq;
        self.next_seq = seq.wrapping_add(1);
        self.jobs.push_back(Job {
            record: Record { seq: Some(seq), ..record },
            seq,
            options,
            memory,
            call,
            schedule,
        });
    }

    /// Gives the first job one burst. Scratch memory passes from group to group through `spare`.
    #[inline]
    pub fn advance<L: Link + ?Sized>(&mut self, wire: &mut Wire<L>, spare: &mut Vec<u8>) -> Advance<M> {
        let roster = &*self.roster;
        let Some(Job { seq, call, schedule, memory, .. }) = self.jobs.front_mut() else {
            return Advance::Blocked;
        };
        let run = self.run.get_or_insert_with(|| {
            let run = Run::new(call, schedule, roster.topology.round_bytes());
            if run.scratch_bytes() > 0 {
                let bytes = run.scratch_bytes();
                self.scratch = if spare.len() >= bytes { std::mem::take(spare) } else { vec![0; bytes] };
            }
            run
        });
        let space = Space { memory, scratch: &mut self.scratch };
        let moved = match run.advance(&mut Context { roster, seq: *seq, call, schedule, space, wire }) {
            Ok(moved) => moved,
            Err(halt) => return Advance::Halted(halt),
        };
        wire.pay_debts(roster.id);
        wire.flush();
        if !(run.is_finished() && wire.settle(roster.id)) {
            return if moved { Advance::Moved } else { Advance::Blocked };
        }

        self.run = None;
        if self.scratch.capacity() > 0 {
            let scratch = std::mem::take(&mut self.scratch);
            if scratch.len() > spare.len() {
                *spare = scratch;
            }
        }
        match memory.next_stage() {
            Some(call) => self.start_stage(wire, call),
            None => self.jobs.pop_front().map_or(Advance::Blocked, Advance::Finished),
        }
    }

    #[cold]
    fn start_stage<L: Link + ?Sized>(&mut self, wire: &mut Wire<L>, mut call: Call) -> Advance<M> {
        let options = Options { algorithm: None, ..self.jobs[0].options };
        let schedule = self.plan(wire, &mut call, &options).expect("no algorithm is forced");
        (self.jobs[0].call, self.jobs[0].schedule) = (call, schedule);
        Advance::Moved
    }

    /// Whether the running call can no longer finish, given that `peer` has gone. A peer that did its
    /// part before it went is not missed.
    pub fn misses<L: Link + ?Sized>(&self, wire: &mut Wire<L>, peer: usize) -> bool {
        let (Some(run), Some(job), Some(rank)) = (&self.run, self.jobs.front(), self.roster.rank_of(peer))
        else {
            return false;
        };
        let group = self.roster.id;
        let awaited = |for_room| {
            wire.activity.waits.iter().any(|w| (w.channel, w.peer, w.for_room) == (group, peer, for_room))
        };
        let (writing, reading) = (awaited(true), awaited(false));
        if writing || run.will_send_to(&job.schedule, rank) {
            return true;
        }
        let mut port = wire.port(group, peer);
        if run.will_receive_from(&job.schedule, rank) {
            port.is_exhausted()
        } else {
            reading && port.is_defaulting()
        }
    }

    /// Gives up every job.
    pub fn abandon(&mut self) -> VecDeque<Job<M>> {
        (self.run, self.scratch) = (None, Vec::new());
        std::mem::take(&mut self.jobs)
    }
}

/// Whether call `a` was made before call `b`.
pub(super) fn precedes(a: u32, b: u32) -> bool {
    a.wrapping_sub(b).cast_signed() < 0
}
