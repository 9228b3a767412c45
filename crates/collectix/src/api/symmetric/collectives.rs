//! Collectives in place on a symmetric buffer.
//!
//! Each lies between two barriers. If all members map each other, they read and write each other's copies
//! directly. Otherwise the usual collective runs on a private copy. Either way the work is done in bounded steps.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use collectix_core::algorithm::Collective::*;
use collectix_core::call::Call;
use collectix_core::dtype::NoMemory;
use collectix_core::layout::Layout;
use collectix_core::operation::{Buffers, Stages, Step};
use collectix_core::reduce::{Form, Operand, Own, Reducer, Target};
use collectix_core::rma::Window;
use collectix_core::signature::Method;

use super::{Segment, Shared, Symmetric};
use crate::api::descriptor::Descriptor;
use crate::error::{Error, Result};
use crate::runtime::job::Job;
use crate::runtime::worker::{LARGE_BYTES, dispose};
use crate::{DType, Element, ReduceOp, Work};

/// How many elements are reduced at a time, within the first-level cache.
const BLOCK: usize = 2048;

struct SymmetricCall {
    shared: Arc<Shared>,
    dtype: DType,
    /// The stages that remain, last first.
    stages: Vec<Stage>,
    /// The private copy, and for an all-gather this rank's part of it.
    output: Vec<u8>,
    input: Vec<u8>,
}

/// Each range holds the bytes that are still to be done.
enum Stage {
    /// Waits for this rank's earlier puts, and then runs the first barrier.
    Enter(Job<()>),
    Reduce(Reducer, Range<usize>),
    /// Copies from the copy of the given rank.
    CopyFrom(usize, Range<usize>),
    ReadOutput(Range<usize>),
    ReadInput(Range<usize>),
    Run(Call),
    WriteBack(Range<usize>),
}

/// # Collectives
///
/// These work in place on the whole buffer, and have a place in the group's order of collectives. They
/// include the puts that have taken effect. Nothing may access the buffer while one runs. On one host they
/// pass through no link.
impl<T: Element + Pod> Symmetric<T> {
    /// Leaves every copy with the reduction of all.
    #[track_caller]
    pub fn all_reduce(&self, op: ReduceOp) -> Work<()> {
        let (group, method) = (self.group(), Method::SymmetricAllReduce);
        let reducer = Reducer::new(T::DTYPE, op, group.size()).map_err(|why| Error::invalid(method, why));
        let reducer = match group.admit(reducer) {
            Ok(reducer) => reducer,
            Err(error) => return Work::ready(Err(error)),
        };
        let usual = Descriptor::of(AllReduce).op(op).call(group, T::DTYPE, Layout::Flat(self.len()));
        let is_plain =
            !matches!(op, ReduceOp::PreMulSum(_) | ReduceOp::Custom(_)) && !group.options.reproducible;
        let direct = is_plain.then(|| vec![Stage::Reduce(reducer, self.part(group.rank()))]);
        self.start_collective(method, Some(op), usual, direct)
    }

    /// Leaves every copy as the root's.
    #[track_caller]
    pub fn broadcast(&self, root: usize) -> Work<()> {
        let usual =
            Descriptor::of(Broadcast).root(root).call(self.group(), T::DTYPE, Layout::Flat(self.len()));
        let copy = (root != self.group().rank()).then(|| Stage::CopyFrom(root, self.whole()));
        self.start_collective(Method::SymmetricBroadcast, None, usual, Some(Vec::from_iter(copy)))
    }

    /// Cuts the buffer into a part for each rank, and leaves part `r` of every copy as rank `r` has it.
    #[track_caller]
    pub fn all_gather(&self) -> Work<()> {
        let (group, descriptor) = (self.group(), Descriptor::of(AllGather));
        let usual = descriptor
            .divide(group, self.len())
            .and_then(|part| descriptor.call(group, T::DTYPE, Layout::Even(part)));
        let others = (0..group.size()).filter(|&rank| rank != group.rank());
        let copies = self
            .shared
            .is_all_mapped
            .then(|| others.map(|rank| Stage::CopyFrom(rank, self.part(rank))).collect());
        self.start_collective(Method::SymmetricAllGather, None, usual, copies)
    }

    /// `direct` has the stages that do the work on mapped memory, if any can.
    #[track_caller]
    fn start_collective(
        &self,
        method: Method,
        op: Option<ReduceOp>,
        usual: Result<Call>,
        direct: Option<Vec<Stage>>,
    ) -> Work<()> {
        let (group, member) = (self.group(), &self.group().member);
        let usual = match group.admit(member.rank.check_process().and(usual)) {
            Ok(usual) => usual,
            Err(error) => return Work::ready(Err(error)),
        };
        let agreed = [self.shared.number, usual.signature().root.into(), usual.signature().digest.into()];
        let first =
            barrier().named(method).describing(T::DTYPE, op, self.len()).agreeing_on(agreed.into_iter());
        let mut stages = direct.filter(|_| self.shared.is_all_mapped).unwrap_or_else(|| {
            let input = if method == Method::SymmetricAllGather { self.part(group.rank()) } else { 0..0 };
            vec![
                Stage::ReadOutput(self.whole()),
                Stage::ReadInput(input),
                Stage::Run(usual.with_stages()),
                Stage::WriteBack(self.whole()),
            ]
        });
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
        let call = SymmetricCall { shared, dtype: T::DTYPE, stages, output: Vec::new(), input: Vec::new() };
        group.start(Ok(first), call, |SymmetricCall { output, input, .. }, result| {
            if output.len() >= LARGE_BYTES {
                dispose((output, input));
            }
            result.map(drop)
        })
    }

    fn whole(&self) -> Range<usize> {
        0..self.shared.own().bytes()
    }

    /// A rank's share of the bytes, in whole elements.
    fn part(&self, rank: usize) -> Range<usize> {
        let (count, ranks) = (self.len(), self.group().size());
        let start = |rank| (count / ranks * rank + usize::min(rank, count % ranks)) * size_of::<T>();
        start(rank)..start(rank + 1)
    }
}

fn barrier() -> Call {
    Call::new(Barrier, DType::U8, Layout::Flat(0)).with_stages()
}

/// Takes up to `limit` bytes off the front of a range.
fn take(range: &mut Range<usize>, limit: usize) -> Range<usize> {
    let taken = range.start..range.end.min(range.start + limit);
    range.start = taken.end;
    taken
}

/// Appends the next piece of `bytes` in `segment` to `private`.
fn read_into(private: &mut Vec<u8>, segment: &Segment, bytes: &mut Range<usize>) -> Step {
    if private.try_reserve_exact(bytes.len()).is_err() {
        return Step::NoMemory(NoMemory(bytes.len()));
    }
    let (piece, filled) = (take(bytes, Step::MAX_BYTES), private.len());
    private.resize(filled + piece.len(), 0);
    segment.read(piece.start, &mut private[filled..]);
    Step::Worked(piece.len())
}

/// Reduces the next piece of `bytes` in every copy, writes it to every copy, and returns how many bytes that moved.
fn reduce(shared: &Shared, reducer: &Reducer, unit: usize, bytes: &mut Range<usize>) -> usize {
    let ranks = shared.group.size();
    let piece = take(bytes, (Step::MAX_BYTES / ranks / unit).max(1) * unit);
    let longest = BLOCK.min(piece.len() / unit);
    let [mut elements, mut sums] = [unit, reducer.partial_size()].map(|size| vec![0; longest * size]);
    for at in piece.clone().step_by(BLOCK * unit) {
        let count = BLOCK.min((piece.end - at) / unit);
        let (elements, sums) = (&mut elements[..count * unit], &mut sums[..count * reducer.partial_size()]);
        for rank in 0..ranks {
            shared.mapped(rank).read(at, elements);
            let operand = Operand { bytes: elements, form: Form::Element };
            if rank == 0 {
                reducer.convert(Target::Partial(sums), Own::At(operand));
            } else {
                let combined = reducer.combine(Target::Partial(sums), Own::InTarget, operand, false);
                combined.unwrap_or_else(|_| unreachable!("only a custom operator fails"));
            }
        }
        let finished = Target::Finished { bytes: elements, contributions: ranks as u32 };
        reducer.convert(finished, Own::At(Operand { bytes: sums, form: Form::Partial }));
        (0..ranks).for_each(|rank| shared.mapped(rank).write(at, elements));
    }
    piece.len() * ranks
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
            Stage::Reduce(reducer, bytes) => {
                (Step::Worked(reduce(&self.shared, reducer, self.dtype.size(), bytes)), bytes.len())
            }
            Stage::CopyFrom(rank, bytes) => {
                let piece = take(bytes, Step::MAX_BYTES);
                own.copy_from(self.shared.mapped(*rank), piece.clone());
                (Step::Worked(piece.len()), bytes.len())
            }
            Stage::ReadOutput(bytes) => (read_into(&mut self.output, own, bytes), bytes.len()),
            Stage::ReadInput(bytes) => (read_into(&mut self.input, own, bytes), bytes.len()),
            Stage::Run(call) => (Step::Run(call.clone()), 0),
            Stage::WriteBack(bytes) => {
                let piece = take(bytes, Step::MAX_BYTES);
                own.write(piece.start, &self.output[piece.clone()]);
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
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        (&self.input[input_at.unwrap_or(0)..], &mut self.output[output_at.unwrap_or(0)..])
    }
}
