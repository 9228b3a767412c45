//! Leaves collectives to the GPU vendor's library.
//!
//! A vote costs no frame of its own. Each frame says whether its sender votes yes, along with every rank that the sender
//! has heard from. In a call that ends nowhere before all have begun it, every member therefore learns whether anyone has
//! voted no. What the members vote on depends on the group's [`OffloadMode`]:
//!
//! | mode | the vote travels in | the question |
//! | --- | --- | --- |
//! | `Untried` | the call itself, which the engine runs | Could the library have run it? |
//! | `Voting` | a barrier before the call | Can the library run it, on a communicator that is yet to be made? |
//! | `Open` | a barrier beside the call | May the engine run it? |
//!
//! In an `Open` group a rank gives the library each call that it can, without waiting for the vote, and votes no. A rank
//! whose buffers are elsewhere learns from the vote that it must join in.
//!
//! The barrier has the call's signature, so it also finds mismatches and absent ranks while the library hangs on them.
//! Another barrier follows the library's work. So no call succeeds before it has been checked on all ranks, and no member
//! leaves while another may need it.

use std::sync::Arc;

use super::executor::{ExecContext, ExecError, Executor, ForeignFrame};
use super::planner::Program;
use super::queue::{Queue, QueuedCall};
use super::workspace::Workspace;
use crate::algorithm::{Algorithm, Collective};
use crate::call::{Call, Options};
use crate::dtype::DType;
use crate::finished::Finished;
use crate::frame::{Header, Kind};
use crate::layout::Layout;
use crate::link::Link;
use crate::mux::Mux;
use crate::operation::{Buffers, OffloadStep, Operation, Step};
use crate::signature::Signature;

/// Whether a group offloads. All members change this after the same call.
#[derive(Clone, Copy, PartialEq)]
pub enum OffloadMode {
    /// No call has had a unanimous yes.
    Untried,
    /// The next call with a unanimous yes makes a communicator.
    Voting,
    /// The group has a communicator.
    Open,
    /// The engine runs every call from now on.
    Declined,
}

impl OffloadMode {
    /// Whether each call has a barrier for its vote.
    #[inline]
    pub fn votes(self) -> bool {
        matches!(self, Self::Voting | Self::Open)
    }
}

/// What runs in place of the first call's own program.
pub struct OffloadRun {
    phase: OffloadPhase,
    pub program: Arc<Program>,
    scratch: Vec<u8>,
    lengths: PairLengths,
    is_in_kernel: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum OffloadPhase {
    Vote,
    /// The ranks compare the lengths of an uneven all-to-all, which its signature lacks.
    CompareLengths,
    /// The library has asked for a collective.
    Exchange,
    /// The library works, and the closing barrier is held back.
    Work,
    Close,
}

/// How many elements this rank sends to each, and how many each says that it sends here. Both are empty in a barrier.
#[derive(Default)]
struct PairLengths {
    sent: Vec<u64>,
    announced: Vec<u64>,
}

impl Buffers for PairLengths {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        (
            &bytemuck::cast_slice(&self.sent)[input_at.unwrap_or(0)..],
            &mut bytemuck::cast_slice_mut(&mut self.announced)[output_at.unwrap_or(0)..],
        )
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

    /// Whether the device has come to the library's kernel for the running call.
    pub(super) fn is_in_kernel(&self) -> bool {
        self.offload.as_ref().is_some_and(|run| run.is_in_kernel)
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
        let (is_in_reach, buffers): (_, &mut dyn Buffers) = match (run.phase, operation.offload()) {
            (OffloadPhase::Work, Some(library)) => {
                let step = library.proceed().map_err(ExecError::Device)?;
                run.is_in_kernel = matches!(step, OffloadStep::Running);
                return Ok(self.follow(step, mux));
            }
            (OffloadPhase::Work, None) => {
                let why = "other ranks gave this call to the vendor's library, but here it is reproducible or has a \
                           forced algorithm";
                return Err(Box::new(ExecError::Device(why.to_owned())));
            }
            (OffloadPhase::Vote, Some(library)) => {
                (library.is_in_reach().map_err(ExecError::Device)?, &mut run.lengths)
            }
            (OffloadPhase::Exchange, Some(library)) => (Some(false), library.exchange()),
            _ => (Some(false), &mut run.lengths),
        };
        self.awaits_device = is_in_reach.is_none();
        let Some(is_in_reach) = is_in_reach else { return Ok(false) };

        let (roster, program, is_open) =
            (&*self.roster, &*run.program, self.offload_mode == OffloadMode::Open);
        let assents = is_in_reach != is_open;
        let cx = &mut ExecContext {
            roster,
            seq: self.seq,
            ready: usize::MAX,
            assents,
            is_ahead: false,
            skip,
            program,
            mux,
        };
        let moved = self.executor.advance(cx, &mut Workspace { buffers, scratch: &mut run.scratch })?;
        mux.return_credits(roster.id);
        if !(self.executor.is_finished(program) && mux.settle(roster.id)) {
            return Ok(moved);
        }
        match run.phase {
            OffloadPhase::Vote if self.executor.is_vetoed != is_open => self.fall_back(),
            OffloadPhase::Vote if self.calls[0].program.has_private_lengths => self.compare_lengths(mux),
            OffloadPhase::Close => {
                (self.executor, self.offload, self.offload_mode) =
                    (Executor::default(), None, OffloadMode::Open);
                self.end_program(finished);
            }
            _ => {
                self.check_lengths()?;
                self.enter(OffloadPhase::Work, mux, None);
            }
        }
        Ok(true)
    }

    /// Does what the library asks for. Returns whether that is any progress.
    fn follow<L: Link + ?Sized>(&mut self, step: OffloadStep, mux: &mut Mux<L>) -> bool {
        self.awaits_device = matches!(step, OffloadStep::Working | OffloadStep::Running);
        match step {
            OffloadStep::Exchange(call) => _ = self.enter(OffloadPhase::Exchange, mux, Some(call)),
            OffloadStep::Done => _ = self.enter(OffloadPhase::Close, mux, None),
            OffloadStep::Copied => mux.add_work(Step::MAX_BYTES),
            OffloadStep::Declined => {
                self.fall_back();
                self.offload_mode = OffloadMode::Declined;
            }
            OffloadStep::Working | OffloadStep::Running => {
                // Each member waits on the link to the member before it, so that one that stops or dies is named.
                let (roster, size) = (&self.roster, self.roster.size());
                if size > 1 {
                    mux.channel(roster.id, roster.peer((roster.rank + size - 1) % size)).peek();
                }
            }
        }
        !self.awaits_device
    }

    /// The signature of the running all-to-all for one of its parts. Those that it sends come first.
    fn signature_of_part(&self, part: usize) -> Signature {
        let Program { signature, layout, .. } = &*self.calls[0].program;
        Signature {
            count: (layout.rounds.origin(part + 1) - layout.rounds.origin(part)) as u64,
            ..*signature
        }
    }

    fn compare_lengths<L: Link + ?Sized>(&mut self, mux: &mut Mux<L>) {
        let sent = Vec::from_iter((0..self.roster.size()).map(|rank| self.signature_of_part(rank).count));
        let call = Call::new(Collective::AllToAll, DType::U64, Layout::Even(1));
        self.enter(OffloadPhase::CompareLengths, mux, Some(call)).lengths =
            PairLengths { announced: vec![0; sent.len()], sent };
    }

    /// Fails if a rank has announced another length than this rank expects of it.
    fn check_lengths(&self) -> Result<(), Box<ExecError>> {
        let announced = self.offload.iter().flat_map(|run| &run.lengths.announced);
        for (rank, &count) in announced.enumerate() {
            let expected = self.signature_of_part(self.roster.size() + rank);
            if count != expected.count {
                let header =
                    Header::new(Kind::Data, self.roster.id, self.seq, Signature { count, ..expected });
                let peer = self.roster.peer(rank);
                return Err(Box::new(ExecError::Mismatch(ForeignFrame { peer, header, expected })));
            }
        }
        Ok(())
    }

    /// Starts a phase that runs `call`, or a barrier if there is none.
    fn enter<L: Link + ?Sized>(
        &mut self,
        phase: OffloadPhase,
        mux: &mut Mux<L>,
        call: Option<Call>,
    ) -> &mut OffloadRun {
        let running = &self.calls[0];
        let algorithm = call.is_none().then_some(Algorithm::Dissemination);
        let call = call.unwrap_or_else(|| Call {
            signature: Signature { algorithm: Signature::VOTE, ..running.record.signature },
            ..Call::new(Collective::Barrier, DType::U8, Layout::Flat(0))
        });
        let options = Options { algorithm, ..Options::new(running.timeout) };
        let program = self.plan(mux, &call, &options).expect("a vote or an exchange only moves bytes");
        let scratch = vec![0; program.layout.scratch_bytes];
        self.executor = Executor::default();
        self.offload.insert(Box::new(OffloadRun {
            phase,
            program,
            scratch,
            lengths: PairLengths::default(),
            is_in_kernel: false,
        }))
    }

    /// Has the engine run the first call itself.
    fn fall_back(&mut self) {
        (self.executor, self.offload, self.has_fallen_back) = (Executor::default(), None, true);
    }
}
