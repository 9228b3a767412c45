//! Invents calls, with the results that they must have.

use std::ops::Range;

use super::Dice;
use crate::algorithm::Algorithm;
use crate::algorithm::Collective::*;
use crate::call::Call;
use crate::dtype::{DType, f16};
use crate::frame::GroupId;
use crate::layout::Layout;
use crate::operation::{self, Operation};
use crate::reduce::ReduceOp;
use crate::signature::{Method, Signature};

pub(super) const GROUPS: [GroupId; 2] = [GroupId::WORLD, GroupId { key: 1, epoch: 0 }];

pub(super) enum Request {
    Collective(Call, Option<Algorithm>),
    Letter(Signature, Option<usize>),
    Vote(bool),
}

#[derive(Default)]
pub(super) struct Buffers {
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    pub expected: Vec<u8>,
    pub holds_bools: bool,
    pub approved: bool,
}

impl Operation for Buffers {
    fn buffers(&mut self) -> Option<&mut dyn operation::Buffers> {
        Some(self)
    }
}

impl operation::Buffers for Buffers {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        (&self.input[input_at.unwrap_or(0)..], &mut self.output[output_at.unwrap_or(0)..])
    }
}

/// One rank's part in a call.
pub(super) struct Part {
    pub rank: usize,
    pub group: GroupId,
    pub request: Request,
    pub buffers: Buffers,
}

pub(super) fn invent(
    dice: &mut Dice,
    number: usize,
    size: usize,
    (from, to): (usize, usize),
    may_be_long: bool,
) -> Vec<Part> {
    let (group, dtype) = (dice.pick(&GROUPS), dice.pick(&[DType::U32, DType::Bool, DType::F16, DType::U8]));
    let len = match dice.byte() {
        255 if may_be_long => 270_000,
        254 => 5000,
        choice => [1, 0, 3, 8, 33, 150][usize::from(choice) % 6],
    };
    // The sum over some ranks. The numbers are small, so that every type holds them exactly.
    let sum = |ranks: Range<usize>, at: Range<usize>| {
        let value = |index: usize| ranks.clone().map(|rank| (index * 3 + rank * 5 + number) % 7).sum();
        encode(dtype, at.map(value))
    };
    let of = |rank: usize, at| sum(rank..rank + 1, at);
    let chunk = |rank: usize| rank * len..(rank + 1) * len;
    let part = |rank, request, input, output: Option<Vec<u8>>, expected: Vec<u8>| {
        let (output, holds_bools) = (output.unwrap_or(vec![0; expected.len()]), dtype == DType::Bool);
        Part {
            rank,
            group,
            request,
            buffers: Buffers { input, output, expected, holds_bools, approved: false },
        }
    };

    match dice.below(8) {
        0..=4 => {
            let collective = dice.pick(&[AllReduce, Broadcast, AllGather, ReduceScatter, AllToAll]);
            let is_flat = matches!(collective, AllReduce | Broadcast);
            let mut call =
                Call::new(collective, dtype, if is_flat { Layout::Flat(len) } else { Layout::Even(len) });
            if collective.reduces() {
                call = call.reducing(if dtype == DType::Bool { ReduceOp::Max } else { ReduceOp::Sum });
            } else if collective.is_rooted() {
                call = call.rooted(from);
            }
            let algorithm = Some(dice.pick(Algorithm::ALL));
            let parts = (0..size).map(|rank| {
                let gathered = |at: Range<usize>| (0..size).flat_map(|rank| of(rank, at.clone())).collect();
                let (chunks, expected) = match collective {
                    AllReduce => (1, sum(0..size, 0..len)),
                    Broadcast => (1, of(from, 0..len)),
                    AllGather => (1, gathered(0..len)),
                    ReduceScatter => (size, sum(0..size, chunk(rank))),
                    _ => (size, gathered(chunk(rank))),
                };
                let input = of(rank, 0..chunks * len);
                let in_place = is_flat.then(|| input.clone());
                part(rank, Request::Collective(call.clone(), algorithm), input, in_place, expected)
            });
            parts.collect()
        }
        5 | 6 => {
            // A receive from anyone has a tag of its own, so that only one send can match it.
            let (sender, tag) = if dice.flip() { (None, number as u32 + 1) } else { (Some(from), 0) };
            let letter = |method, peer| {
                Request::Letter(Signature { root: tag, ..Signature::new(method, dtype, len) }, peer)
            };
            vec![
                part(from, letter(Method::Send, Some(to)), of(from, 0..len), None, Vec::new()),
                part(to, letter(Method::Recv, sender), Vec::new(), None, of(from, 0..len)),
            ]
        }
        _ => {
            let objector = dice.below(2 * size);
            let buffers = || Buffers { approved: objector >= size, ..Buffers::default() };
            let vote =
                |rank| Part { rank, group, request: Request::Vote(rank != objector), buffers: buffers() };
            (0..size).map(vote).collect()
        }
    }
}

fn encode(dtype: DType, values: impl Iterator<Item = usize>) -> Vec<u8> {
    let bits = |value: usize| match dtype {
        DType::Bool => u32::from(value > 0),
        DType::F16 => f16::from_f32(value as f32).to_bits().into(),
        _ => value as u32,
    };
    values.flat_map(|value| bits(value).to_le_bytes().into_iter().take(dtype.size())).collect()
}
