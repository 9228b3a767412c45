//! Collectives in place on a symmetric buffer.
//!
//! Each lies between two barriers. If all members map each other, they read and write each other's copies
//! directly. Otherwise the usual collective runs on a private copy.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use collectix_core::algorithm::Collective::{self, *};
use collectix_core::call::Call;
use collectix_core::layout::Layout;
use collectix_core::operation::Buffers;
use collectix_core::reduce::{Form, Operand, Own, Reducer, Target};
use collectix_core::rma::Window;
use collectix_core::signature::Method;

use super::{Segment, Shared, Symmetric};
use crate::api::descriptor::Descriptor;
use crate::error::{Error, Result};
use crate::progress::OwnedBuffers;
use crate::{DType, Element, ReduceOp, Work};
use collectix_core::operation::{self, Step};

/// How many elements are reduced at a time, within the first-level cache.
const BLOCK: usize = 2048;

struct Stages {
    has_begun: bool,
    shared: Arc<Shared>,
    task: Task,
    dtype: DType,
    /// What runs on the private copy, until it has.
    usual: Option<Call>,
    stage: usize,
    input: Vec<u8>,
    output: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Task {
    /// With no reducer, it cannot be done directly.
    Reduce(Option<Reducer>),
    Broadcast(usize),
    Gather,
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
        let reducer = match Reducer::new(T::DTYPE, op, group.size()) {
            Ok(reducer) => reducer,
            Err(why) => return Work::ready(Err(Error::invalid(method, why))),
        };
        let usual = Descriptor::of(AllReduce).op(op).call(group, T::DTYPE, Layout::Flat(self.len()));
        let is_plain =
            !matches!(op, ReduceOp::PreMulSum(_) | ReduceOp::Custom(_)) && !group.options.reproducible;
        self.start_stages(method, Task::Reduce(is_plain.then_some(reducer)), usual, Some(op))
    }

    /// Leaves every copy as the root's.
    #[track_caller]
    pub fn broadcast(&self, root: usize) -> Work<()> {
        let usual =
            Descriptor::of(Broadcast).root(root).call(self.group(), T::DTYPE, Layout::Flat(self.len()));
        self.start_stages(Method::SymmetricBroadcast, Task::Broadcast(root), usual, None)
    }

    /// Cuts the buffer into a part for each rank, and leaves part `r` of every copy as rank `r` has it.
    #[track_caller]
    pub fn all_gather(&self) -> Work<()> {
        let draft = Descriptor::of(Collective::AllGather);
        let usual = draft
            .divide(self.group(), self.len())
            .and_then(|part| draft.call(self.group(), T::DTYPE, Layout::Even(part)));
        self.start_stages(Method::SymmetricAllGather, Task::Gather, usual, None)
    }

    #[track_caller]
    fn start_stages(
        &self,
        method: Method,
        task: Task,
        usual: Result<Call>,
        op: Option<ReduceOp>,
    ) -> Work<()> {
        let usual = match usual {
            Ok(usual) => usual,
            Err(error) => return Work::ready(Err(error)),
        };
        let agreed = [self.shared.number, usual.signature().root.into(), usual.signature().digest.into()];
        let first =
            barrier().named(method).describing(T::DTYPE, op, self.len()).agreeing_on(agreed.into_iter());
        let is_direct = self.shared.is_all_mapped && !matches!(task, Task::Reduce(None));
        let (shared, usual) = (Arc::clone(&self.shared), (!is_direct).then(|| usual.with_stages()));
        let stages = Stages {
            has_begun: false,
            shared,
            task,
            dtype: T::DTYPE,
            usual,
            stage: 0,
            input: Vec::new(),
            output: Vec::new(),
        };
        self.group().start(Ok(first), stages, |_, result| result.map(drop))
    }
}

fn barrier() -> Call {
    Call::new(Barrier, DType::U8, Layout::Flat(0)).with_stages()
}

impl Stages {
    fn copy_of(&self, rank: usize) -> &Segment {
        self.shared.segments[rank].as_ref().expect("all are mapped")
    }

    /// A rank's share of the bytes, in whole elements.
    fn part(&self, rank: usize) -> Range<usize> {
        let (unit, ranks) = (self.dtype.size(), self.shared.group.size());
        let count = self.shared.own().bytes() / unit;
        let start = |rank| (count / ranks * rank + usize::min(rank, count % ranks)) * unit;
        start(rank)..start(rank + 1)
    }

    fn run_directly(&self) {
        let (me, own) = (self.shared.group.rank(), self.shared.own());
        match self.task {
            Task::Reduce(reducer) => self.reduce_own_part(&reducer.expect("it is plain")),
            Task::Broadcast(root) if root == me => {}
            Task::Broadcast(root) => own.copy_from(self.copy_of(root), 0..own.bytes()),
            Task::Gather => {
                let others = (0..self.shared.group.size()).filter(|&rank| rank != me);
                others.for_each(|rank| own.copy_from(self.copy_of(rank), self.part(rank)));
            }
        }
    }

    fn reduce_own_part(&self, reducer: &Reducer) {
        let (part, ranks, unit) =
            (self.part(self.shared.group.rank()), self.shared.group.size(), self.dtype.size());
        let longest = BLOCK.min(part.len() / unit);
        let [mut elements, mut sums] = [unit, reducer.partial_size()].map(|size| vec![0; longest * size]);
        for at in part.clone().step_by(BLOCK * unit) {
            let count = BLOCK.min((part.end - at) / unit);
            let (elements, sums) =
                (&mut elements[..count * unit], &mut sums[..count * reducer.partial_size()]);
            for rank in 0..ranks {
                self.copy_of(rank).read(at, elements);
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
            (0..ranks).for_each(|rank| self.copy_of(rank).write(at, elements));
        }
    }
}

impl Buffers for Stages {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        (&self.input[input_at.unwrap_or(0)..], &mut self.output[output_at.unwrap_or(0)..])
    }
}

impl Stages {
    fn next_stage(&mut self) -> Option<Call> {
        self.stage += 1;
        match (self.stage, self.usual.take()) {
            (1, None) => self.run_directly(),
            (1, Some(usual)) => {
                self.output = vec![0; self.shared.own().bytes()];
                self.shared.own().read(0, &mut self.output);
                if let Task::Gather = self.task {
                    self.input = self.output[self.part(self.shared.group.rank())].to_vec();
                }
                return Some(usual);
            }
            _ if self.output.is_empty() => return None,
            _ => self.shared.own().write(0, &std::mem::take(&mut self.output)),
        }
        Some(barrier())
    }
}

impl OwnedBuffers for Stages {
    fn stages(&mut self) -> Option<&mut dyn operation::Stages> {
        Some(self)
    }
}

impl operation::Stages for Stages {
    fn step(&mut self) -> Step {
        if std::mem::replace(&mut self.has_begun, true) {
            self.next_stage().map_or(Step::Done, Step::Run)
        } else {
            Step::Begin
        }
    }
}
