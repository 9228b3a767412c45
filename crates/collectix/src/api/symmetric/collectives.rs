//! Collectives in place on a symmetric buffer.
//!
//! Each is the usual collective between two barriers. It runs on the buffer itself where this rank's copy is
//! [lendable](super::segment::InPlace), so that the other ranks of the host read it where it lies. Otherwise it runs on a
//! private copy. Ranks may differ in that.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use collectix_core::algorithm::Collective::*;
use collectix_core::call::Call;
use collectix_core::dtype::NoMemory;
use collectix_core::layout::Layout;
use collectix_core::operation::{Buffers, Stages, Step};
use collectix_core::reduce::Reducer;
use collectix_core::rma::Window;
use collectix_core::signature::Method;

use super::segment::InPlace;
use super::{Shared, Symmetric};
use crate::api::descriptor::Descriptor;
use crate::error::{Error, Result};
use crate::runtime::job::Job;
use crate::runtime::worker::{LARGE_BYTES, dispose};
use crate::{DType, Element, ReduceOp, Work};

struct SymmetricCall {
    /// Dropped before `shared`, which has the worker unmap the memory.
    in_place: Option<InPlace>,
    shared: Arc<Shared>,
    /// The stages that remain, last first.
    stages: Vec<Stage>,
    /// Empty if the call runs in place.
    private: Vec<u8>,
}

/// Each range holds the bytes that are still to be done.
enum Stage {
    /// Waits for this rank's earlier puts, and then runs the first barrier.
    Enter(Job<()>),
    CopyOut(Range<usize>),
    Run(Call),
    CopyBack(Range<usize>),
}

/// # Collectives
///
/// These work in place on the whole buffer, and have a place in the group's order of collectives. They
/// include the puts that have taken effect. Nothing may access the buffer while one runs. On one host the
/// ranks read each other's copies in place, as they do a [`SharedBuffer`](crate::SharedBuffer).
impl<T: Element + Pod> Symmetric<T> {
    /// Leaves every copy with the reduction of all.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn all_reduce(&self, op: ReduceOp) -> Work<()> {
        let (group, method) = (self.group(), Method::SymmetricAllReduce);
        let reducer = Reducer::new(T::DTYPE, op, group.size()).map_err(|why| Error::invalid(method, why));
        let descriptor = Descriptor::of(AllReduce).named(method).op(op);
        let usual = reducer.and_then(|_| descriptor.call(group, T::DTYPE, Layout::Flat(self.len())));
        self.start_collective(method, Some(op), usual)
    }

    /// Leaves every copy as the root's.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn broadcast(&self, root: usize) -> Work<()> {
        let usual =
            Descriptor::of(Broadcast).root(root).call(self.group(), T::DTYPE, Layout::Flat(self.len()));
        self.start_collective(Method::SymmetricBroadcast, None, usual)
    }

    /// Cuts the buffer into a part for each rank, and leaves part `r` of every copy as rank `r` has it.
    #[doc = cancel_safety!(collective)]
    #[track_caller]
    pub fn all_gather(&self) -> Work<()> {
        let (group, descriptor) = (self.group(), Descriptor::of(AllGather));
        let usual = descriptor
            .divide(group, self.len())
            .and_then(|part| descriptor.call(group, T::DTYPE, Layout::Even(part)));
        self.start_collective(Method::SymmetricAllGather, None, usual.map(Call::with_part_in_place))
    }

    #[track_caller]
    fn start_collective(&self, method: Method, op: Option<ReduceOp>, usual: Result<Call>) -> Work<()> {
        let (group, member) = (self.group(), &self.group().member);
        let usual = match group.admit(member.rank.check_process().and(usual)) {
            Ok(usual) => usual,
            Err(error) => return Work::ready(Err(error)),
        };
        let agreed = [self.shared.number, usual.signature().root.into(), usual.signature().digest.into()];
        let first =
            barrier().named(method).describing(T::DTYPE, op, self.len()).agreeing_on(agreed.into_iter());
        // A user's operator must not see elements that a racing put changes.
        let memory = self.shared.lendable.as_ref().filter(|_| !matches!(op, Some(ReduceOp::Custom(_))));
        let (in_place, whole) = (memory.map(InPlace::new), 0..self.shared.own().bytes());
        let run = Stage::Run(usual.with_stages());
        let mut stages = match in_place {
            Some(_) => vec![run],
            None => vec![Stage::CopyOut(whole.clone()), run, Stage::CopyBack(whole)],
        };
        stages.push(Stage::Run(barrier()));
        stages.reverse();

        let earlier_puts = if member.copy_queue.is_empty() {
            Job::ready(())
        } else {
            let (job, marker) = Job::new(member.rank.runtime(), || ());
            member.copy_queue.push(&**member.rank.runtime(), marker);
            job
        };
        stages.push(Stage::Enter(earlier_puts));
        let shared = Arc::clone(&self.shared);
        let call = SymmetricCall { shared, stages, in_place, private: Vec::new() };
        group.start(Ok(first), call, |SymmetricCall { private, .. }, result| {
            if private.len() >= LARGE_BYTES {
                dispose(private);
            }
            result.map(drop)
        })
    }
}

fn barrier() -> Call {
    Call::new(Barrier, DType::U8, Layout::Flat(0)).with_stages()
}

/// Takes one step's bytes off the front of a range.
fn take(range: &mut Range<usize>) -> Range<usize> {
    let taken = range.start..range.end.min(range.start + Step::MAX_BYTES);
    range.start = taken.end;
    taken
}

impl Stages for SymmetricCall {
    fn step(&mut self) -> Step {
        let Some(stage) = self.stages.last_mut() else { return Step::Done };
        let own = self.shared.own();
        let (step, bytes_left) = match stage {
            Stage::Enter(earlier_puts) => match earlier_puts.try_take() {
                Some(()) => (Step::Begin, 0),
                None => return Step::Waiting { on_device: false },
            },
            Stage::CopyOut(bytes) => {
                if self.private.try_reserve_exact(bytes.len()).is_err() {
                    return Step::NoMemory(NoMemory(bytes.len()));
                }
                let piece = take(bytes);
                self.private.resize(piece.end, 0);
                own.read(piece.start, &mut self.private[piece.clone()]);
                (Step::Worked(piece.len()), bytes.len())
            }
            Stage::Run(call) => (Step::Run(call.clone()), 0),
            Stage::CopyBack(bytes) => {
                let piece = take(bytes);
                own.write(piece.start, &self.private[piece.clone()]);
                (Step::Worked(piece.len()), bytes.len())
            }
        };
        if bytes_left == 0 {
            self.stages.pop();
        }
        step
    }
}

impl Buffers for SymmetricCall {
    fn view(&mut self, _: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        let bytes = self.in_place.as_mut().map_or(&mut self.private[..], InPlace::bytes);
        (&[], &mut bytes[output_at.unwrap_or(0)..])
    }
}
