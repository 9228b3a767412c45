//! A collective call as data, so that one function for each type can make any of them and check it.

use collectix::{Algorithm, Complex, DType, F8E4M3, F8E5M2, Group, ReduceOp, Result, bf16, f16};
use collectix_core::algorithm::Collective::{self, *};

use super::number::{Number, factor};
use super::{Random, tile};

#[derive(Clone, Copy, Debug)]
pub enum Form {
    Allocating,
    Filling,
    Blocking,
    /// Blocking, on buffers from `Group::alloc`. Every third rank stays on the heap.
    Shared,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub collective: Collective,
    pub algorithm: Option<Algorithm>,
    pub dtype: DType,
    pub op: ReduceOp,
    pub root: usize,
    /// Each rank's part. A call that works in place takes their sum.
    pub lengths: Vec<usize>,
    pub uneven: bool,
    pub form: Form,
    pub seed: u64,
}

impl Case {
    /// Makes the call, and panics if it succeeds with a wrong result.
    pub fn check(&self, group: &Group) -> Result<()> {
        let group =
            &self.algorithm.map_or_else(|| group.clone(), |algorithm| group.with_algorithm(algorithm));
        macro_rules! dispatch {
            ($($type:ty),*) => {
                $(if self.dtype == <$type as collectix::Element>::DTYPE { return self.check_as::<$type>(group); })*
            };
        }
        dispatch!(bool, i8, u8, i16, u16, i32, u32, i64, u64, i128, u128);
        dispatch!(F8E4M3, F8E5M2, f16, bf16, f32, f64, Complex<f32>, Complex<f64>);
        panic!("there is no reference for {}", self.dtype)
    }

    fn check_as<T: Number>(&self, group: &Group) -> Result<()> {
        let (input, expected) = self.input_and_answer::<T>(group.rank());
        let actual = self.call(group, input, expected.len())?;
        assert_eq!(actual.len(), expected.len(), "{self:?}");
        // The sign of a zero may differ, but comparing bytes first is much quicker.
        if bytemuck::cast_slice::<T, u8>(&actual) != bytemuck::cast_slice::<T, u8>(&expected)
            && let Some(at) = (0..actual.len()).find(|&at| actual[at] != expected[at])
        {
            panic!("element {at} is {:?} rather than {:?} in {self:?}", actual[at], expected[at]);
        }
        Ok(())
    }

    fn input_and_answer<T: Number>(&self, me: usize) -> (Vec<T>, Vec<T>) {
        let Self { root, op, ref lengths, .. } = *self;
        let (size, total) = (lengths.len(), lengths.iter().sum::<usize>());
        let period = total.clamp(1, 127);
        let pattern = |rank| {
            let mut random = Random::new(self.seed, rank);
            (0..period).map(|_| T::draw(&mut random, op)).collect()
        };
        let patterns: Vec<Vec<T>> = (0..size).map(pattern).collect();
        let data = |rank: usize, len| tile(&patterns[rank], len);
        let reduced = |ranks: usize| {
            let column = |at: usize| patterns[..ranks].iter().map(|pattern| pattern[at]).collect::<Vec<_>>();
            tile(&(0..period).map(|at| T::reduce(&column(at), op)).collect::<Vec<_>>(), total)
        };
        let own_part =
            |whole: Vec<T>, lengths: &[usize]| whole[lengths[..me].iter().sum()..][..lengths[me]].to_vec();
        let joined = |part: &dyn Fn(usize) -> Vec<T>| (0..size).map(part).collect::<Vec<_>>().concat();
        let answer = match self.collective {
            Reduce if me != root => data(me, total),
            ExclusiveScan if me == 0 => data(me, total),
            AllReduce | Reduce => reduced(size),
            Scan => reduced(me + 1),
            ExclusiveScan => reduced(me),
            Broadcast => data(root, total),
            Gather if me != root => Vec::new(),
            AllGather | Gather => joined(&|rank| data(rank, lengths[rank])),
            Scatter => own_part(data(root, total), lengths),
            ReduceScatter => own_part(reduced(size), lengths),
            AllToAll => joined(&|rank| own_part(data(rank, total), &self.sent_by(rank))),
            Barrier => Vec::new(),
        };
        let input_len = match self.collective {
            AllGather | Gather => lengths[me],
            Scatter if me != root => 0,
            _ => total,
        };
        (data(me, input_len), answer)
    }

    /// Each rank of an all-to-all has the lengths in another order.
    fn sent_by(&self, rank: usize) -> Vec<usize> {
        let mut sent = self.lengths.clone();
        Random::new(self.seed, rank).shuffle(&mut sent);
        sent
    }

    #[rustfmt::skip]
    fn call<T: Number>(&self, group: &Group, mut input: Vec<T>, output_len: usize) -> Result<Vec<T>> {
        let (me, root, lengths, blocking) = (group.rank(), self.root, &self.lengths[..], group.blocking());
        let op = match self.op {
            ReduceOp::PreMulSum(_) => ReduceOp::PreMulSum(factor(me)),
            op => op,
        };
        let sent = &self.sent_by(me);
        let received = &(0..group.size()).map(|rank| self.sent_by(rank)[me]).collect::<Vec<_>>();
        // Not zeros, which would hide an output that is added to rather than overwritten.
        let mut output = tile(&[T::draw(&mut Random::new(self.seed, usize::MAX), op)], output_len);
        macro_rules! in_place {
            ($call:ident($($argument:expr),*)) => {
                match self.form {
                    Form::Blocking => blocking.$call(&mut input, $($argument),*).map(|()| input),
                    Form::Shared => on_shared(group, &[], &input, |_, buffer| blocking.$call(buffer, $($argument),*)),
                    _ => futures::executor::block_on(group.$call(input, $($argument),*)),
                }
            };
        }
        macro_rules! apart {
            ($call:ident, $into:ident($($argument:expr),*) $(, $part_len:expr)?) => {
                match self.form {
                    Form::Allocating => group.$call(input, $($part_len,)? $($argument),*).wait(),
                    Form::Filling => futures::executor::block_on(group.$into(input, output, $($argument),*)).map(|both| both.1),
                    Form::Blocking => blocking.$call(&input, &mut output, $($argument),*).map(|()| output),
                    Form::Shared => on_shared(group, &input, &output, |input, output| blocking.$call(input, output, $($argument),*)),
                }
            };
        }
        match (self.collective, self.uneven) {
            (AllReduce, _) => in_place!(all_reduce(op)),
            (Reduce, _) => in_place!(reduce(op, root)),
            (Broadcast, _) => in_place!(broadcast(root)),
            (Scan, _) => in_place!(scan(op)),
            (ExclusiveScan, _) => in_place!(exclusive_scan(op)),
            (AllGather, false) => apart!(all_gather, all_gather_into()),
            (AllGather, true) => apart!(all_gather_uneven, all_gather_uneven_into(lengths)),
            (Gather, false) => apart!(gather, gather_into(root)),
            (Gather, true) => apart!(gather_uneven, gather_uneven_into(lengths, root)),
            (Scatter, false) => apart!(scatter, scatter_into(root), lengths[me]),
            (Scatter, true) => apart!(scatter_uneven, scatter_uneven_into(lengths, root)),
            (ReduceScatter, false) => apart!(reduce_scatter, reduce_scatter_into(op)),
            (ReduceScatter, true) => apart!(reduce_scatter_uneven, reduce_scatter_uneven_into(lengths, op)),
            (AllToAll, false) => apart!(all_to_all, all_to_all_into()),
            (AllToAll, true) => apart!(all_to_all_uneven, all_to_all_uneven_into(sent, received)),
            (Barrier, _) if matches!(self.form, Form::Blocking) => blocking.barrier().map(|()| output),
            (Barrier, _) => group.barrier().wait().map(|()| output),
        }
    }
}

/// Makes a call twice on copies of its buffers. The peers map them during the first call, and read them in place in the second.
fn on_shared<T: Number>(
    group: &Group,
    input: &[T],
    output: &[T],
    call: impl Fn(&[T], &mut [T]) -> Result<()>,
) -> Result<Vec<T>> {
    // One element comes first, so that the buffers begin inside the allocation.
    let len = 1 + input.len() + output.len();
    let (mut shared, mut heap) = (group.alloc::<T>(len)?, vec![T::default(); len]);
    let memory = if group.rank() % 3 == 2 { &mut heap[1..] } else { &mut shared[1..] };
    let (own_input, own_output) = memory.split_at_mut(input.len());
    own_input.copy_from_slice(input);
    for _ in 0..2 {
        own_output.copy_from_slice(output);
        call(own_input, own_output)?;
    }
    Ok(own_output.to_vec())
}
