//! The collectives of one group, in the order in which they were called.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::executor::{ExecContext, ExecError, Executor};
use super::offload::{OffloadMode, OffloadRun};
use super::pairing::{Pairing, Skip};
use super::pipeline::Pipeline;
use super::planner::{Planner, Program, Refusal};
use super::timing_only::TimingOnly;
use super::workspace::Workspace;
use crate::call::{Call, Options, Origin};
use crate::critical;
use crate::dtype::try_zeroed;
use crate::fault::{CallReport, Stall};
use crate::finished::{Finished, Success};
use crate::link::Link;
use crate::mux::{LinkWait, Mux};
use crate::operation::{Operation, Staged, Step};
use crate::recorder::Record;
use crate::roster::Roster;

pub struct QueuedCall<O> {
    pub record: Record,
    pub timeout: Duration,
    pub is_patient: bool,
    pub operation: O,
    pub(super) program: Arc<Program>,
    pub(super) skip: Skip,
    pub(super) may_alias: bool,
    /// Set while a call of several stages is between two collectives, or before its first.
    is_between_stages: bool,
}

impl<O> QueuedCall<O> {
    /// Whether the call can end on no rank before all ranks have begun it.
    pub fn synchronises(&self) -> bool {
        self.program.synchronises
    }
}

pub struct Queue<O> {
    pub roster: Arc<Roster>,
    /// The number of the first call, or of the next if none is queued. Numbers wrap, so compare them with
    /// [`precedes`].
    pub(super) seq: u32,
    pub(super) calls: VecDeque<QueuedCall<O>>,
    /// How far the first call has come.
    pub(super) executor: Executor,
    pub(super) scratch: Vec<u8>,
    pub(super) pipeline: Option<Box<Pipeline>>,
    pub(super) planner: Planner,
    /// Present once the group is strict or has refused a call.
    pairing: Option<Box<Pairing>>,
    pub(super) offload_mode: OffloadMode,
    pub(super) offload: Option<Box<OffloadRun>>,
    /// The members have voted that the engine runs the first call.
    pub(super) has_fallen_back: bool,
    /// How many of the first calls are queued on their device, or have no need to be.
    pub(super) queued_early: usize,
    /// What the last visit was blocked on. A pass may stop before it comes here, so the queue keeps its own list.
    waits: SmallVec<[LinkWait; 2]>,
    pub(super) awaits_device: bool,
    /// Counts the visits that have moved.
    progress: u64,
    /// A frame of another call has arrived, so the queue moves no more.
    is_halted: bool,
}

impl<O: Operation> Queue<O> {
    pub fn new(roster: Arc<Roster>) -> Self {
        Self {
            roster,
            seq: 1,
            // Many groups never have more than one call at a time.
            calls: VecDeque::with_capacity(1),
            executor: Executor::default(),
            scratch: Vec::new(),
            pipeline: None,
            planner: Planner::default(),
            pairing: None,
            offload_mode: OffloadMode::Untried,
            offload: None,
            has_fallen_back: false,
            queued_early: 0,
            waits: SmallVec::new(),
            awaits_device: false,
            progress: 0,
            is_halted: false,
        }
    }

    #[inline]
    pub fn calls(&self) -> &VecDeque<QueuedCall<O>> {
        &self.calls
    }

    /// The number of the running call.
    pub fn seq(&self) -> u32 {
        self.seq
    }

    #[inline]
    pub fn next_seq(&self) -> u32 {
        self.seq.wrapping_add(self.calls.len() as u32)
    }

    /// A number that changes whenever the queue moves.
    pub fn progress(&self) -> u64 {
        self.progress
    }

    /// Why the running call waits for this rank itself, if the last visit left it so.
    pub fn own_stall(&self) -> Option<Stall> {
        let is_between_stages = self.calls.front()?.is_between_stages;
        let on_device = if self.is_in_kernel() { Stall::Library } else { Stall::Device };
        if self.awaits_device { Some(on_device) } else { is_between_stages.then_some(Stall::Slow) }
    }

    /// The peers that the last visit was blocked on, in ascending order.
    pub fn awaited(&self) -> Vec<usize> {
        let mut peers: Vec<usize> = self.waits.iter().map(|wait| wait.peer).collect();
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// What the last visit was blocked on, if nothing but a frame, a credit or room in a link can unblock the queue.
    pub fn link_waits<L: Link + ?Sized>(&mut self, mux: &mut Mux<L>) -> Option<&[LinkWait]> {
        let has_device = self.calls.front_mut()?.operation.staging().is_some() || self.offload.is_some();
        let awaits_flush =
            |wait: &LinkWait| wait.for_room && mux.channel(self.roster.id, wait.peer).has_unsent();
        (!has_device && !self.waits.is_empty() && !self.waits.iter().any(awaits_flush))
            .then_some(&self.waits[..])
    }

    pub fn running(&mut self) -> Option<&mut QueuedCall<O>> {
        self.calls.front_mut()
    }

    /// Queues a call, and completes its record. A call that is refused takes no number.
    #[inline]
    pub fn push<L: Link + ?Sized>(
        &mut self,
        mux: &mut Mux<L>,
        call: &Call,
        options: &Options,
        record: Record,
        operation: O,
    ) -> Result<(), (O, Box<Refusal>)> {
        let planned = match self.pairs_plainly() {
            true => self.plan(mux, call, options).map(|program| (program, Skip::No)),
            false => self.plan_marked(mux, call, options, record.origin),
        };
        let (program, skip) = match planned {
            Ok(planned) => planned,
            Err(refusal) => {
                self.refuse(record.origin, format!("{}: {refusal}", call.signature));
                return Err((operation, refusal));
            }
        };
        let record = Record { seq: Some(self.next_seq()), signature: program.signature, ..record };
        let (timeout, may_alias, is_between_stages) = (options.timeout, options.may_alias, call.has_stages);
        self.calls.push_back(QueuedCall {
            record,
            timeout,
            is_patient: options.is_patient,
            operation,
            program,
            skip,
            may_alias,
            is_between_stages,
        });
        self.queue_early();
        Ok(())
    }

    #[cold]
    fn plan_marked<L: Link + ?Sized>(
        &mut self,
        mux: &mut Mux<L>,
        call: &Call,
        options: &Options,
        origin: Origin,
    ) -> Result<(Arc<Program>, Skip), Box<Refusal>> {
        let (call, skip) = self.pairing().mark(call, origin);
        let (program, seq, running) = (self.plan(mux, &call, options)?, self.next_seq(), self.seq);
        self.pairing().accept(seq, origin, running);
        Ok((program, skip))
    }

    /// Notes that a collective from this source line has been refused.
    #[cold]
    pub fn refuse(&mut self, origin: Origin, error: String) {
        self.pairing().refuse(origin, error);
    }

    pub fn make_strict(&mut self) {
        self.pairing().is_strict = true;
    }

    #[inline]
    pub(super) fn is_strict(&self) -> bool {
        self.pairing.as_ref().is_some_and(|pairing| pairing.is_strict)
    }

    /// Completes this rank's report of its call with this number.
    pub fn annotate(&self, seq: u32, report: CallReport) -> CallReport {
        self.pairing.iter().fold(report, |report, pairing| pairing.annotate(seq, report))
    }

    /// What world rank `me` reports of its next call before making it, if a call has been refused in its place.
    pub fn report_refusal(&self, me: usize) -> Option<CallReport> {
        let pairing = self.pairing.as_ref()?;
        let refused = Some(pairing.last_refusal(None)?);
        Some(CallReport { refused, is_strict: pairing.is_strict, ..CallReport::unknown(me) })
    }

    #[inline(always)]
    pub(super) fn pairs_plainly(&self) -> bool {
        self.pairing.as_ref().is_none_or(|pairing| pairing.is_plain())
    }

    fn pairing(&mut self) -> &mut Pairing {
        self.pairing.get_or_insert_default()
    }

    /// Plans a call, and dials every peer that it will need, so that the links open side by side.
    #[inline]
    pub(super) fn plan<L: Link + ?Sized>(
        &mut self,
        mux: &mut Mux<L>,
        call: &Call,
        options: &Options,
    ) -> Result<Arc<Program>, Box<Refusal>> {
        let roster = &*self.roster;
        self.planner.plan(roster, call, options, |schedule| {
            mux.dial_all(schedule.peers.iter().map(|&rank| roster.peer(rank)));
        })
    }

    /// Gives the running call one burst, and moves it to `finished` if it ends. Returns whether it moved. Scratch
    /// memory passes from group to group through `spare`.
    #[inline]
    pub fn advance<L: Link + ?Sized>(
        &mut self,
        mux: &mut Mux<L>,
        spare: &mut Vec<u8>,
        finished: &mut Vec<Finished<O>>,
    ) -> Result<bool, Box<ExecError>> {
        self.waits.clear();
        let (Some(call), false) = (self.calls.front(), self.is_halted) else { return Ok(false) };
        let earlier_waits = mux.waits().len();
        let result = if call.is_between_stages {
            self.step_stages(mux, finished)
        } else if self.offload_mode.votes() && !self.has_fallen_back {
            self.advance_offload(mux, finished)
        } else if self.pipeline.is_some() || self.calls.len() > 1 && !self.offload_mode.votes() {
            self.advance_pipeline(mux, finished)
                .and_then(|moved| Ok(moved || self.advance_program(mux, spare, finished)?))
        } else {
            self.advance_program(mux, spare, finished)
        };
        if !self.calls.is_empty() {
            mux.waits()[earlier_waits..].iter().for_each(|&wait| self.waits.push(wait));
        }
        match &result {
            Ok(moved) => self.progress += u64::from(*moved),
            Err(_) => self.is_halted = true,
        }
        result
    }

    #[inline]
    fn advance_program<L: Link + ?Sized>(
        &mut self,
        mux: &mut Mux<L>,
        spare: &mut Vec<u8>,
        finished: &mut Vec<Finished<O>>,
    ) -> Result<bool, Box<ExecError>> {
        let (roster, QueuedCall { program, operation, skip, .. }) = (&*self.roster, &mut self.calls[0]);
        let (mut staged, mut assents, mut has_all_tiles) = (Staged::IN_REACH, false, false);
        if let Some(library) = operation.offload() {
            library.decline();
        }
        if let Some(staging) = operation.staging() {
            staged = staging.stage(&**program, self.executor.rounds_done()).map_err(ExecError::Device)?;
            if let (OffloadMode::Untried, true, Some(library)) =
                (self.offload_mode, program.synchronises, operation.offload())
            {
                // While the library is being loaded no tile is ready, so no frame carries the vote yet.
                assents = library.is_in_reach().map_err(ExecError::Device)? != Some(false);
            }
            has_all_tiles = staged.ready >= program.layout.rounds.count();
        }
        let cx = &mut ExecContext {
            roster,
            seq: self.seq,
            ready: staged.ready,
            assents,
            is_ahead: false,
            skip,
            program,
            mux,
        };
        let moved = match operation.buffers() {
            Some(buffers) => {
                let bytes = program.layout.scratch_bytes;
                let scratch = self.pipeline.as_mut().map_or(&mut self.scratch, |it| it.first_scratch());
                if scratch.len() < bytes {
                    *scratch = match spare.len() >= bytes {
                        true => std::mem::take(spare),
                        false => try_zeroed(bytes).map_err(ExecError::NoMemory)?,
                    };
                }
                self.executor.advance(cx, &mut Workspace { buffers, scratch })?
            }
            None => self.executor.advance(cx, &mut TimingOnly)?,
        };
        if let (true, Some(pipeline)) = (moved, &mut self.pipeline) {
            pipeline.hand_over_first();
        }
        self.awaits_device = !staged.is_complete && self.executor.rounds_done() >= staged.ready;
        mux.return_credits(roster.id);
        if !(self.executor.is_finished(program) && mux.settle(roster.id) && staged.is_complete) {
            if has_all_tiles {
                self.prefetch();
            }
            return Ok(moved || staged.moved);
        }

        if !std::mem::take(&mut self.executor).is_vetoed {
            self.offload_mode = OffloadMode::Voting;
        }
        if !self.scratch.is_empty() {
            let scratch = std::mem::take(&mut self.scratch);
            if scratch.len() > spare.len() {
                *spare = scratch;
            }
        }
        self.pipeline.take_if(|pipeline| !pipeline.pop_first());
        self.end_program(finished);
        Ok(true)
    }

    /// Ends the running call, or goes on to its next stage.
    #[inline]
    pub(super) fn end_program(&mut self, finished: &mut Vec<Finished<O>>) {
        match self.calls[0].operation.stages() {
            Some(_) => self.calls[0].is_between_stages = true,
            None => self.finish_call(finished),
        }
    }

    /// Has the running call do one step of its local work. Returns whether it moved.
    #[cold]
    fn step_stages<L: Link + ?Sized>(
        &mut self,
        mux: &mut Mux<L>,
        finished: &mut Vec<Finished<O>>,
    ) -> Result<bool, Box<ExecError>> {
        let call = &mut self.calls[0];
        let step = call.operation.stages().map_or(Step::Begin, |stages| stages.step());
        call.is_between_stages = !matches!(step, Step::Begin | Step::Run(_));
        self.awaits_device = matches!(step, Step::Waiting { on_device: true });
        match step {
            Step::Begin => {}
            Step::Run(next) => {
                let options =
                    Options { reproducible: call.program.is_reproducible, ..Options::new(call.timeout) };
                self.calls[0].program =
                    self.plan(mux, &next, &options).expect("a later stage only moves bytes");
            }
            Step::Worked(bytes) => {
                critical::charge(bytes);
                mux.add_work(bytes);
            }
            Step::Waiting { .. } => return Ok(false),
            Step::NoMemory(lack) => return Err(Box::new(ExecError::NoMemory(lack))),
            Step::Done => self.finish_call(finished),
        }
        Ok(true)
    }

    #[inline]
    pub(super) fn finish_call(&mut self, finished: &mut Vec<Finished<O>>) {
        if let Some(QueuedCall { record, operation, .. }) = self.calls.pop_front() {
            self.seq = self.seq.wrapping_add(1);
            finished.push(Finished { record, operation, result: Ok(Success::Collective) });
        }
        (self.has_fallen_back, self.queued_early) = (false, self.queued_early.saturating_sub(1));
        self.queue_early();
    }

    /// Whether the running call can no longer finish, given that `peer` has gone. A peer that did its part before
    /// it went is not missed.
    pub fn misses<L: Link + ?Sized>(&mut self, mux: &mut Mux<L>, peer: usize) -> bool {
        let running = self.calls.front().filter(|call| !call.is_between_stages && !self.is_halted);
        let (Some(call), Some(rank)) = (running, self.roster.rank_of(peer)) else { return false };
        let program = self.offload.as_ref().map_or(&call.program, |offload| &offload.program);
        let waited = |for_room| self.waits.contains(&LinkWait { peer, for_room });
        let mut channel = mux.channel(self.roster.id, peer);
        if waited(true) && channel.has_unsent() || self.executor.will_send_to(program, rank) {
            return true;
        }
        let is_missed = match self.executor.will_receive_from(program, rank) {
            true => channel.is_exhausted(),
            false => waited(false) && channel.has_lost_credits(),
        };
        self.waits.extend(is_missed.then_some(LinkWait { peer, for_room: false }));
        is_missed
    }

    /// Gives up every call.
    pub fn abandon(&mut self) -> VecDeque<QueuedCall<O>> {
        (self.seq, self.scratch, self.queued_early) = (self.next_seq(), Vec::new(), 0);
        self.pipeline = None;
        self.waits.clear();
        std::mem::take(&mut self.calls)
    }
}

/// Whether call `a` was made before call `b`.
pub fn precedes(a: u32, b: u32) -> bool {
    a.wrapping_sub(b).cast_signed() < 0
}
