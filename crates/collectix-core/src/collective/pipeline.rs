//! Runs a group's queued short calls side by side, so that they share their latency and their system calls.
//!
//! The calls of a pipeline have one schedule, whose steps are taken in sequence. Each step is done for as many calls as
//! it can be, and then the next. The frames are those that the calls would send one by one, so the results have the same
//! bits, and no rank needs to know whether another pipelines. Invariants:
//!
//! - A call uses one direction of a link only when the call before it has finished with that direction.
//! - Only the first call reports a mismatch or what it waits for. The executor does that, whenever the pipeline is stuck.
//! - The end of a call does not depend on the later ones, which a peer may not have made yet. So their frames ask for no
//!   credit, and need not have left the process.

use std::collections::VecDeque;
use std::sync::Arc;

use super::executor::{ExecContext, ExecError, Executor, StepProgress};
use super::planner::Program;
use super::queue::{Queue, QueuedCall};
use super::workspace::{BufferLayout, Workspace};
use crate::finished::Finished;
use crate::link::Link;
use crate::mux::Mux;
use crate::operation::Operation;
use crate::plan::{LaneStep, Schedule};

/// How many calls a pipeline holds.
const MAX_CALLS: usize = 256;
/// A longer call gains little, and is better off with its two lanes running side by side.
const MAX_CALL_BYTES: usize = 128 << 10;
const MAX_STEPS: usize = 64;

pub(super) struct Pipeline {
    stages: Vec<Stage>,
    /// The scratch memory of each call. The calls are the first of the queue.
    scratch: VecDeque<Vec<u8>>,
    /// The executor has moved the first call, and runs it to its end.
    is_first_taken: bool,
}

/// One step of the schedule, across all the calls.
struct Stage {
    step: LaneStep,
    /// The last stage that uses the same direction of the same link, which may be this one.
    last_on_link: usize,
    /// How many calls have done the step, and how many elements of it the next one has done.
    calls_done: usize,
    offset: usize,
    /// For a send, the channel's mark after the frames of each call that has done it.
    marks: VecDeque<u64>,
}

impl Pipeline {
    fn new(schedule: &Schedule, is_first_taken: bool) -> Self {
        let link_of = |step| match step {
            LaneStep::Send(index) => Some((true, schedule.sends[index].0.to.peer)),
            LaneStep::Write(index) => schedule.writes[index].0.message().map(|from| (false, from.peer)),
        };
        let steps: Vec<_> = schedule.in_sequence().map(|step| (step, link_of(step))).collect();
        let stage = |(index, &(step, link)): (usize, &(LaneStep, Option<_>))| Stage {
            step,
            last_on_link: steps.iter().rposition(|other| link.is_some() && other.1 == link).unwrap_or(index),
            calls_done: 0,
            offset: 0,
            marks: VecDeque::new(),
        };
        Self {
            stages: steps.iter().enumerate().map(stage).collect(),
            scratch: VecDeque::new(),
            is_first_taken,
        }
    }

    /// The index of the call that may do a stage next, if one may.
    #[inline]
    fn next_call(&self, stage: usize) -> Option<usize> {
        let Stage { calls_done: call, last_on_link, .. } = self.stages[stage];
        let arrived =
            stage.checked_sub(1).map_or(self.scratch.len(), |before| self.stages[before].calls_done);
        let is_link_free = self.stages[last_on_link].calls_done >= call;
        (call < arrived && is_link_free && (call > 0 || !self.is_first_taken)).then_some(call)
    }

    fn has_first_done_all(&self) -> bool {
        self.stages.last().is_some_and(|stage| stage.calls_done > 0)
    }

    /// The executor that would go on from where the first call stands.
    fn first_executor(&self, program: &Program) -> Executor {
        let mut executor = Executor::default();
        for stage in &self.stages {
            let cursor = executor.cursor(stage.step);
            if stage.calls_done == 0 {
                cursor.offset = stage.offset;
                break;
            }
            cursor.step += 1;
        }
        executor.resumed(program)
    }

    /// Notes that the executor has moved the first call.
    pub fn hand_over_first(&mut self) {
        self.is_first_taken = true;
    }

    /// Notes that the first call has ended. Returns whether any call remains.
    pub fn pop_first(&mut self) -> bool {
        for stage in &mut self.stages {
            stage.marks.pop_front();
            match stage.calls_done {
                0 => stage.offset = 0,
                _ => stage.calls_done -= 1,
            }
        }
        self.is_first_taken = false;
        self.scratch.pop_front();
        !self.scratch.is_empty()
    }

    /// The first call's scratch memory, for the executor.
    pub fn first_scratch(&mut self) -> &mut Vec<u8> {
        &mut self.scratch[0]
    }
}

/// Whether calls with this schedule, on so many bytes, can be pipelined.
pub(super) fn suits(schedule: &Schedule, layout: &BufferLayout, bytes: usize) -> bool {
    let steps = schedule.sends.len() + schedule.writes.len();
    bytes <= MAX_CALL_BYTES && layout.rounds.count() == 1 && (1..=MAX_STEPS).contains(&steps)
}

impl<O: Operation> QueuedCall<O> {
    fn can_pipeline(&mut self) -> bool {
        let operation = &mut self.operation;
        !self.may_alias
            && self.program.suits_pipeline
            && operation.stages().is_none()
            && operation.staging().is_none()
            && operation.offload().is_none()
            && operation.buffers().is_some()
    }
}

impl<O: Operation> Queue<O> {
    /// Moves the pipeline, if there are calls for one, and ends the calls that it can. Returns whether it did either. If
    /// not, the executor is ready to go on with the first call.
    #[inline(never)]
    pub(super) fn advance_pipeline<L: Link + ?Sized>(
        &mut self,
        mux: &mut Mux<L>,
        finished: &mut Vec<Finished<O>>,
    ) -> Result<bool, Box<ExecError>> {
        self.fill_pipeline();
        let Some(mut pipeline) = self.pipeline.take() else { return Ok(false) };
        let (earlier_waits, mut has_moved) = (mux.waits().len(), false);
        for stage in 0..pipeline.stages.len() {
            has_moved |= self.advance_stage(&mut pipeline, stage, mux)?;
        }
        mux.return_credits(self.roster.id);

        let mut has_calls = true;
        let is_settled = mux.is_all_settled();
        while has_calls && pipeline.has_first_done_all() && (is_settled || self.settle_first(&pipeline, mux))
        {
            (has_calls, has_moved) = (pipeline.pop_first(), true);
            self.finish_call(finished);
        }
        if has_calls && !is_settled {
            self.settle_first(&pipeline, mux);
        }
        mux.truncate_waits(earlier_waits);
        if !has_calls {
            self.executor = Executor::default();
            return Ok(has_moved);
        }
        if !pipeline.is_first_taken {
            self.executor = pipeline.first_executor(&self.calls[0].program);
        }
        self.pipeline = Some(pipeline);
        Ok(has_moved)
    }

    /// Starts a pipeline if the first two calls can share one, and adds the calls that can follow.
    fn fill_pipeline(&mut self) {
        let admitted = self.pipeline.as_ref().map_or(0, |pipeline| pipeline.scratch.len());
        let schedule = Arc::as_ptr(&self.calls[0].program.schedule);
        let later = self.calls.range_mut(admitted..).take(MAX_CALLS - admitted);
        let fits =
            |call: &mut QueuedCall<O>| std::ptr::eq(&*call.program.schedule, schedule) && call.can_pipeline();
        let count = later.map(fits).take_while(|&fits| fits).count();
        if admitted + count < 2 {
            return;
        }
        let pipeline = self.pipeline.get_or_insert_with(|| {
            Box::new(Pipeline::new(&self.calls[0].program.schedule, self.executor.has_begun()))
        });
        for call in self.calls.range(admitted..admitted + count) {
            // The first call may have begun, and so have partial results in the queue's scratch memory.
            let mut scratch =
                if pipeline.scratch.is_empty() { std::mem::take(&mut self.scratch) } else { Vec::new() };
            scratch.resize(scratch.len().max(call.program.layout.scratch_bytes), 0);
            pipeline.scratch.push_back(scratch);
        }
    }

    /// Does one step for as many calls as it can. Returns whether any moved.
    fn advance_stage<L: Link + ?Sized>(
        &mut self,
        pipeline: &mut Pipeline,
        index: usize,
        mux: &mut Mux<L>,
    ) -> Result<bool, Box<ExecError>> {
        let mut has_moved = false;
        while let Some(position) = pipeline.next_call(index).filter(|_| !has_moved || !mux.is_over_budget()) {
            let (stage, QueuedCall { program, operation, skip, .. }) =
                (&mut pipeline.stages[index], &mut self.calls[position]);
            let (roster, seq) = (&*self.roster, self.seq.wrapping_add(position as u32));
            let cx = &mut ExecContext {
                roster,
                seq,
                ready: 1,
                assents: false,
                is_ahead: position > 0,
                skip,
                program,
                mux,
            };
            let buffers = operation.buffers().expect("a call in a pipeline has buffers");
            let workspace = &mut Workspace { buffers, scratch: &mut pipeline.scratch[position] };
            let progress = match Executor::run_step(cx, workspace, stage.step, stage.offset) {
                Ok(Some(progress)) => progress,
                Err(error) if !matches!(*error, ExecError::Mismatch(_)) => return Err(error),
                Ok(None) | Err(_) => break,
            };
            has_moved = true;
            if let StepProgress::At(offset) = progress {
                stage.offset = offset;
            } else {
                (stage.calls_done, stage.offset) = (stage.calls_done + 1, 0);
                if let LaneStep::Send(send) = stage.step {
                    let peer = roster.peer(program.schedule.sends[send].0.to.peer);
                    stage.marks.push_back(*mux.channel(roster.id, peer).mark());
                }
            }
        }
        mux.flush();
        Ok(has_moved)
    }

    /// Whether all the frames of the first call have left the process, and no credit is owed or awaited.
    fn settle_first<L: Link + ?Sized>(&self, pipeline: &Pipeline, mux: &mut Mux<L>) -> bool {
        let (roster, sends) = (&self.roster, &self.calls[0].program.schedule.sends);
        for stage in &pipeline.stages {
            // No later call has sent anything to a peer that the first has more for.
            if let (LaneStep::Send(send), Some(&mark)) = (stage.step, stage.marks.front())
                && pipeline.stages[stage.last_on_link].calls_done > 0
            {
                let mut channel = mux.channel(roster.id, roster.peer(sends[send].0.to.peer));
                *channel.mark() = mark;
            }
        }
        mux.settle(roster.id)
    }
}
