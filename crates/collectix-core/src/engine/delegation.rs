//! Leaves collectives to the GPU vendor's library, when every member can.
//!
//! A vote costs no frame of its own: each frame says whether its sender, and all that it has heard from, assent.
//! So a call that ends nowhere before all have begun it tells every member alike whether all did.
//!
//! A group begins to delegate after the first such call. From then on a barrier comes before each collective, with
//! that call's signature. It is the vote, and it finds mismatches and absent ranks before the library could hang on
//! them. Another barrier follows the library's work, so that no member leaves while another may need it.

use std::sync::Arc;

use super::memory::{NoBuffers, Space};
use super::planner::Program;
use super::queue::Queue;
use super::run::{Context, Halt, Run};
use super::wire::Wire;
use super::{Engine, Finished};
use crate::algorithm::{Algorithm, Collective};
use crate::call::{Call, Options};
use crate::dtype::DType;
use crate::frame::GroupId;
use crate::layout::Layout;
use crate::link::Link;
use crate::operation::{Buffers, OffloadStep, Operation};
use crate::signature::Signature;

/// Whether a group delegates. All members change it after the same call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stance {
    Untried,
    Voting,
    /// The vote on the first job has left it to the engine.
    Overruled,
    Declined,
}

/// What runs in place of the first job's own program.
pub(super) struct Detour {
    phase: Phase,
    pub program: Arc<Program>,
    scratch: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Vote,
    Exchange,
    /// The closing barrier is held back.
    Work,
    Close {
        ends_call: bool,
    },
}

impl<L: Link + ?Sized, M: Operation> Engine<L, M> {
    /// Has a new group vote from its first call on. All members must do so.
    pub fn offload_from_the_start(&mut self, id: GroupId) {
        self.groups.get_mut(&id).into_iter().for_each(|group| group.queue.stance = Stance::Voting);
    }
}

impl<M: Operation> Queue<M> {
    /// Whether the first job waits in the library, and so perhaps for another member.
    pub fn is_delegated(&self) -> bool {
        self.detour.as_ref().is_some_and(|detour| detour.phase == Phase::Work)
    }

    /// As [`advance`](Self::advance), in a group that votes.
    #[inline(never)]
    pub(super) fn advance_detour<L: Link + ?Sized>(
        &mut self,
        wire: &mut Wire<L>,
        finished: &mut Vec<Finished<M>>,
    ) -> Result<bool, Box<Halt>> {
        let Some(phase) = self.detour.as_ref().map(|detour| detour.phase) else {
            self.enter(Phase::Vote, wire, None);
            return Ok(true);
        };
        let deputy = self.jobs[0].memory.offload();
        let assents = match (phase, deputy) {
            (Phase::Work, Some(deputy)) => {
                let step = deputy.proceed().map_err(Halt::Device)?;
                return Ok(self.follow(step, wire));
            }
            (Phase::Vote, Some(deputy)) => deputy.vote().map_err(Halt::Device)?,
            _ => Some(false),
        };
        self.awaits_device = assents.is_none();
        let Some(assents) = assents else { return Ok(false) };
        let (moved, has_ended) = self.run_detour(assents, wire)?;
        if has_ended {
            match phase {
                Phase::Vote if self.run.has_dissent => self.end_detour(Stance::Overruled),
                Phase::Close { ends_call: false } => self.end_detour(Stance::Overruled),
                Phase::Close { ends_call: true } => {
                    self.end_detour(Stance::Voting);
                    self.finish_job(finished);
                }
                _ => self.enter(Phase::Work, wire, None),
            }
        }
        Ok(moved || has_ended)
    }

    /// Returns whether that is any progress.
    fn follow<L: Link + ?Sized>(&mut self, step: OffloadStep, wire: &mut Wire<L>) -> bool {
        self.awaits_device = matches!(step, OffloadStep::Working);
        match step {
            OffloadStep::Exchange(call) => self.enter(Phase::Exchange, wire, Some(call)),
            OffloadStep::Done => self.enter(Phase::Close { ends_call: true }, wire, None),
            OffloadStep::Assisted => self.enter(Phase::Close { ends_call: false }, wire, None),
            OffloadStep::Declined => self.end_detour(Stance::Declined),
            OffloadStep::Working => {
                // Each member watches the one before it, so that one that stops or dies is named.
                let (roster, size) = (&self.roster, self.roster.size());
                if size > 1 {
                    wire.port(roster.id, roster.peer((roster.rank + size - 1) % size)).peek();
                }
            }
        }
        !self.awaits_device
    }

    /// With no call, the phase has a barrier.
    fn enter<L: Link + ?Sized>(&mut self, phase: Phase, wire: &mut Wire<L>, call: Option<Call>) {
        let job = &self.jobs[0];
        let algorithm = call.is_none().then_some(Algorithm::Dissemination);
        let call = call.unwrap_or_else(|| Call {
            signature: Signature { algorithm: Signature::VOTE, ..job.record.signature },
            ..Call::new(Collective::Barrier, DType::U8, Layout::Flat(0))
        });
        let options = Options { algorithm, ..Options::new(job.timeout) };
        let program = self.plan(wire, &call, &options).expect("a detour only moves bytes");
        let scratch = vec![0; program.geometry.scratch_bytes];
        (self.run, self.detour) = (Run::default(), Some(Box::new(Detour { phase, program, scratch })));
    }

    fn end_detour(&mut self, stance: Stance) {
        (self.run, self.detour, self.stance) = (Run::default(), None, stance);
    }

    /// Returns whether it has moved, and whether it has ended.
    fn run_detour<L: Link + ?Sized>(
        &mut self,
        assents: bool,
        wire: &mut Wire<L>,
    ) -> Result<(bool, bool), Box<Halt>> {
        let Some(Detour { phase, program, scratch }) = self.detour.as_deref_mut() else {
            return Ok((false, true));
        };
        let memory: &mut dyn Buffers = match self.jobs[0].memory.offload() {
            Some(deputy) if *phase == Phase::Exchange => deputy,
            _ => &mut NoBuffers,
        };
        let (roster, seq, space) = (&*self.roster, self.seq, Space { memory, scratch });
        let mut context =
            Context { roster, seq, ready: usize::MAX, is_hollow: false, assents, program, space, wire };
        let moved = self.run.advance(&mut context)?;
        wire.pay_debts(roster.id);
        wire.flush();
        Ok((moved, self.run.is_finished(program) && wire.settle(roster.id)))
    }
}
