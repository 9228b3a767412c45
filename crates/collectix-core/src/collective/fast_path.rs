//! Runs a short call on the caller's stack, while the engine is idle.
//!
//! For a few bytes, queueing a call and working out where its steps lie cost more than moving them. So the steps
//! of a short program are laid out in advance, in an order that needs no dependency checks. At the first thing that
//! is out of the ordinary the fast path stops. The call is then queued like any other, and the executor resumes
//! where the fast path stopped.

use super::executor::Executor;
use super::pairing::Skip;
use super::planner::{InlineStep, Program};
use super::queue::Queue;
use super::segment::{DataPath, WriteStep};
use super::workspace::Workspace;
use crate::call::{Call, Options};
use crate::frame::{GroupId, Header};
use crate::link::Link;
use crate::mux::Mux;
use crate::operation::{Buffers, Operation};
use crate::signature::Signature;

pub struct ShortCall<'a> {
    pub call: &'a Call,
    pub options: &'a Options,
    pub buffers: &'a mut dyn Buffers,
}

impl<O: Operation> Queue<O> {
    /// Returns the call's number and signature if it has ended. The queue must be empty.
    #[inline(always)]
    pub fn try_fast_path<L: Link + ?Sized>(
        &mut self,
        mux: &mut Mux<L>,
        spare: &mut Vec<u8>,
        ShortCall { call, options, buffers }: ShortCall,
        keep_waiting: impl FnMut(bool) -> bool,
    ) -> Option<(u32, Signature)> {
        if self.offload_mode.votes() || call.has_stages || !self.pairs_plainly() {
            return None;
        }
        let (group, seq, program) = (self.roster.id, self.seq, self.planner.recall(call, options)?);
        let workspace = Workspace { buffers, scratch: spare.get_mut(..program.layout.scratch_bytes)? };
        let (steps, mut executor) = (program.inline_steps.as_deref()?, Executor::default());
        mux.begin_pass();
        let mut run = InlineRun { group, seq, program, workspace, mux };
        let has_finished = run.run(steps, &mut executor, keep_waiting).is_some();
        mux.return_credits(group);
        if !(has_finished && mux.settle(group)) {
            (self.executor, self.scratch) = (executor.resumed(program), std::mem::take(spare));
            return None;
        }
        self.seq = seq.wrapping_add(1);
        Some((seq, program.signature))
    }
}

struct InlineRun<'a, L: ?Sized> {
    group: GroupId,
    seq: u32,
    program: &'a Program,
    workspace: Workspace<'a>,
    mux: &'a mut Mux<L>,
}

impl<L: Link + ?Sized> InlineRun<'_, L> {
    /// Keeps the executor's cursors up to date, and returns `Some` only if it gets to the end.
    #[inline(always)]
    fn run(
        &mut self,
        steps: &[InlineStep],
        executor: &mut Executor,
        mut keep_waiting: impl FnMut(bool) -> bool,
    ) -> Option<()> {
        let Self { group, seq, program, .. } = *self;
        for step in steps {
            let write = program.schedule.writes.get(executor.writing.step).map(|(write, _)| write);
            let (cursor, len, done) = match step {
                InlineStep::Send { peer, slice, header } => {
                    let (header, mut channel) =
                        (|| Header { seq, ..*header }, self.mux.channel(group, *peer));
                    let done = self.workspace.send(&mut channel, *slice, usize::MAX, header)?;
                    (&mut executor.sending, slice.len, done)
                }
                InlineStep::Receive { from, slices } => {
                    self.mux.flush();
                    let (write, mut channel) = (write?, self.mux.channel(group, from.peer));
                    let arrival = channel.await_frame(&mut keep_waiting)?;
                    let header = &arrival.header;
                    if header.seq != seq
                        || header.signature != program.signature
                        || header.flags & Skip::FLAGS != 0
                    {
                        return None;
                    }
                    let incoming = program.admit(&arrival, write, from.step, slices.target.len)?;
                    let step = WriteStep { program, write, slices };
                    let done = self.workspace.receive(&mut channel, step, incoming, usize::MAX).ok()??;
                    (&mut executor.writing, slices.target.len, done)
                }
                InlineStep::Transform { slices } => {
                    let step = WriteStep { program, write: write?, slices };
                    (
                        &mut executor.writing,
                        slices.target.len,
                        self.workspace.transform(step, usize::MAX).ok()?,
                    )
                }
            };
            if done < len {
                cursor.offset = done;
                return None;
            }
            cursor.step += 1;
        }
        Some(())
    }
}
