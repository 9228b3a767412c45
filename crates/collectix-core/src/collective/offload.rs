//! Leaves collectives to the GPU vendor's library, when every member can.
//!
//! The first vote costs no frame of its own. Each frame says whether its sender can offload the call, along with
//! every rank that the sender has heard from. In a call that ends nowhere before all have begun it, every member
//! therefore learns the same answer.
//!
//! A group starts to offload after the first call with a unanimous yes. From then on a barrier with the call's
//! signature comes before each collective. That barrier is the vote, and it finds mismatches and absent ranks before
//! the library could hang on them. Another barrier follows the library's work, so that no member leaves while
//! another may need it.

use std::sync::Arc;

use super::executor::{ExecContext, ExecError, Executor};
use super::planner::Program;
use super::queue::{Queue, QueuedCall};
use super::workspace::Workspace;
use crate::algorithm::{Algorithm, Collective};
use crate::call::{Call, Options};
use crate::dtype::DType;
use crate::finished::Finished;
use crate::layout::Layout;
use crate::link::Link;
use crate::mux::Mux;
use crate::operation::{Buffers, OffloadStep, Operation};
use crate::signature::Signature;

/// Whether a group offloads. All members change this after the same call.
#[derive(Clone, Copy, PartialEq)]
pub enum OffloadMode {
    /// No call has had a unanimous yes.
    Untried,
    /// A vote comes before each call.
    Voting,
    /// The engine runs the first call itself, and voting resumes after it.
    FellBack,
    /// The engine runs every call from now on.
    Declined,
}

/// What runs in place of the first call's own program.
pub struct OffloadRun {
    phase: OffloadPhase,
    pub program: Arc<Program>,
    scratch: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum OffloadPhase {
    Vote,
    /// The library has asked for a collective.
    Exchange,
    /// The library works, and the closing barrier is held back.
    Work,
    Close {
        ends_call: bool,
    },
}

/// The buffers of a barrier.
struct NoBuffers;

impl Buffers for NoBuffers {
    fn view(&mut self, _: Option<usize>, _: Option<usize>) -> (&[u8], &mut [u8]) {
        (&[], &mut [])
    }
}

impl<O: Operation> Queue<O> {
    pub fn start_voting(&mut self) {
        self.offload_mode = OffloadMode::Voting;
    }

    /// Whether the running call waits in the library, and so perhaps for another member.
    pub fn is_offloaded(&self) -> bool {
        self.offload.as_ref().is_some_and(|run| run.phase == OffloadPhase::Work)
    }

    /// As [`advance`](Self::advance), in a group that votes.
    #[inline(never)]
    pub(super) fn advance_offload<L: Link + ?Sized>(
        &mut self,
        mux: &mut Mux<L>,
        finished: &mut Vec<Finished<O>>,
    ) -> Result<bool, Box<ExecError>> {
        let Some(run) = self.offload.as_deref_mut() else {
            self.enter(OffloadPhase::Vote, mux, None);
            return Ok(true);
        };
        let QueuedCall { operation, skip, .. } = &mut self.calls[0];
        let (can_offload, buffers): (_, &mut dyn Buffers) = match (run.phase, operation.offload()) {
            (OffloadPhase::Work, Some(library)) => {
                let step = library.proceed().map_err(ExecError::Device)?;
                return Ok(self.follow(step, mux));
            }
            (OffloadPhase::Vote, Some(library)) => {
                (library.vote().map_err(ExecError::Device)?, &mut NoBuffers)
            }
            (OffloadPhase::Exchange, Some(library)) => (Some(false), library),
            _ => (Some(false), &mut NoBuffers),
        };
        self.awaits_device = can_offload.is_none();
        let Some(can_offload) = can_offload else { return Ok(false) };

        let (roster, program) = (&*self.roster, &*run.program);
        let cx =
            &mut ExecContext { roster, seq: self.seq, ready: usize::MAX, can_offload, skip, program, mux };
        let moved = self.executor.advance(cx, &mut Workspace { buffers, scratch: &mut run.scratch })?;
        mux.return_credits(roster.id);
        if !(self.executor.is_finished(program) && mux.settle(roster.id)) {
            return Ok(moved);
        }
        match run.phase {
            OffloadPhase::Vote if self.executor.some_cannot_offload => {
                self.end_offload(OffloadMode::FellBack)
            }
            OffloadPhase::Close { ends_call: false } => self.end_offload(OffloadMode::FellBack),
            OffloadPhase::Close { ends_call: true } => {
                self.end_offload(OffloadMode::Voting);
                self.finish_call(finished);
            }
            _ => self.enter(OffloadPhase::Work, mux, None),
        }
        Ok(true)
    }

    /// Does what the library asks for. Returns whether that is any progress.
    fn follow<L: Link + ?Sized>(&mut self, step: OffloadStep, mux: &mut Mux<L>) -> bool {
        self.awaits_device = matches!(step, OffloadStep::Working);
        match step {
            OffloadStep::Exchange(call) => self.enter(OffloadPhase::Exchange, mux, Some(call)),
            OffloadStep::Done => self.enter(OffloadPhase::Close { ends_call: true }, mux, None),
            OffloadStep::Assisted => self.enter(OffloadPhase::Close { ends_call: false }, mux, None),
            OffloadStep::Declined => self.end_offload(OffloadMode::Declined),
            OffloadStep::Working => {
                // Each member waits on the link to the member before it, so that one that stops or dies is named.
                let (roster, size) = (&self.roster, self.roster.size());
                if size > 1 {
                    mux.channel(roster.id, roster.peer((roster.rank + size - 1) % size)).peek();
                }
            }
        }
        !self.awaits_device
    }

    /// Starts a phase that runs `call`, or a barrier if there is none.
    fn enter<L: Link + ?Sized>(&mut self, phase: OffloadPhase, mux: &mut Mux<L>, call: Option<Call>) {
        let running = &self.calls[0];
        let algorithm = call.is_none().then_some(Algorithm::Dissemination);
        let call = call.unwrap_or_else(|| Call {
            signature: Signature { algorithm: Signature::VOTE, ..running.record.signature },
            ..Call::new(Collective::Barrier, DType::U8, Layout::Flat(0))
        });
        let options = Options { algorithm, ..Options::new(running.timeout) };
        let program = self.plan(mux, &call, &options).expect("a vote or an exchange only moves bytes");
        let scratch = vec![0; program.layout.scratch_bytes];
        (self.executor, self.offload) =
            (Executor::default(), Some(Box::new(OffloadRun { phase, program, scratch })));
    }

    fn end_offload(&mut self, mode: OffloadMode) {
        (self.executor, self.offload, self.offload_mode) = (Executor::default(), None, mode);
    }
}
