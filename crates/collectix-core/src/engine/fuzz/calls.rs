//! Invents calls, with the results that they must have.

use std::ops::Range;

use super::Choices;
use crate::algorithm::Algorithm;
use crate::algorithm::Collective::*;
use crate::call::Call;
use crate::dtype::{DType, f16};
use crate::engine::Request;
use crate::frame::GroupId;
use crate::layout::Layout;
use crate::leniency::Leniency;
use crate::operation::{Attempt, Buffers, Operation, TransferOffload};
use crate::reduce::ReduceOp;
use crate::signature::{Method, Signature};

pub(super) const GROUPS: [GroupId; 2] = [GroupId::WORLD, GroupId { key: 1, epoch: 0 }];

#[derive(Default)]
pub(super) struct CheckedBuffers {
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    pub expected: Vec<u8>,
    pub holds_bools: bool,
    pub approved: bool,
    /// Present if a vendor's library could carry the message. The library refuses the step with this number.
    pub library: Option<usize>,
}

impl Operation for CheckedBuffers {
    fn buffers(&mut self) -> Option<&mut dyn Buffers> {
        Some(self)
    }

    fn transfer_offload(&mut self) -> Option<&mut dyn TransferOffload> {
        self.library?;
        Some(self)
    }
}

impl CheckedBuffers {
    fn attempt<T>(&self, step: usize, outcome: T) -> Attempt<T> {
        if self.library == Some(step) { Attempt::Refused } else { Attempt::Done(outcome) }
    }
}

impl TransferOffload for CheckedBuffers {
    fn introduce(&mut self, _: usize) -> Result<Attempt<Vec<u8>>, String> {
        Ok(self.attempt(0, vec![7; 152]))
    }

    fn connect(&mut self, introduction: &[u8]) -> Result<Attempt, String> {
        Ok(if introduction == [7; 152] { self.attempt(1, ()) } else { Attempt::Refused })
    }

    fn reserve(&mut self) -> Attempt {
        self.attempt(2, ())
    }

    fn carry(&mut self, _: usize) -> Result<bool, String> {
        self.output.clone_from(&self.expected);
        Ok(true)
    }

    fn decline(&mut self) {}
}

impl Buffers for CheckedBuffers {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        (&self.input[input_at.unwrap_or(0)..], &mut self.output[output_at.unwrap_or(0)..])
    }
}

/// One rank's part in a call.
pub(super) struct RankCall {
    pub rank: usize,
    pub group: GroupId,
    pub request: Request,
    pub algorithm: Option<Algorithm>,
    pub buffers: CheckedBuffers,
}

pub(super) fn invent(
    choices: &mut Choices,
    number: usize,
    size: usize,
    (from, to): (usize, usize),
    may_be_long: bool,
) -> Vec<RankCall> {
    let (group, dtype) =
        (choices.pick(&GROUPS), choices.pick(&[DType::U32, DType::Bool, DType::F16, DType::U8]));
    let len = match choices.byte() {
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
        RankCall {
            rank,
            group,
            request,
            algorithm: None,
            buffers: CheckedBuffers { input, output, expected, holds_bools, approved: false, library: None },
        }
    };

    match choices.below(8) {
        0..=4 => {
            let collective = choices.pick(&[AllReduce, Broadcast, AllGather, ReduceScatter, AllToAll]);
            let is_flat = matches!(collective, AllReduce | Broadcast);
            let mut call =
                Call::new(collective, dtype, if is_flat { Layout::Flat(len) } else { Layout::Even(len) });
            if collective.reduces() {
                call = call.reducing(if dtype == DType::Bool { ReduceOp::Max } else { ReduceOp::Sum });
            } else if collective.is_rooted() {
                call = call.rooted(from);
            }
            let algorithm = Some(choices.pick(Algorithm::ALL));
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
                RankCall { algorithm, ..part(rank, call.clone().into(), input, in_place, expected) }
            });
            parts.collect()
        }
        5 | 6 => {
            // A receive from anyone has a tag of its own, so that only one send can match it.
            let (sender, tag) = if choices.flip() { (None, number as u32 + 1) } else { (Some(from), 0) };
            let message = |method, peer| Request::Message {
                signature: Signature { root: tag, ..Signature::new(method, dtype, len) },
                peer,
                leniency: Leniency { takes_what_fits: number.is_multiple_of(2), ..Leniency::default() },
            };
            let mut ends = vec![
                part(from, message(Method::Send, Some(to)), of(from, 0..len), None, Vec::new()),
                part(to, message(Method::Recv, sender), Vec::new(), None, of(from, 0..len)),
            ];
            for end in ends.iter_mut().filter(|_| from != to && len > 0) {
                end.buffers.library = choices.below(8).checked_sub(2);
            }
            ends
        }
        _ => {
            let objector = choices.below(2 * size);
            let buffers = || CheckedBuffers { approved: objector >= size, ..CheckedBuffers::default() };
            let vote = |rank| RankCall {
                rank,
                group,
                request: Request::Agree(rank != objector),
                algorithm: None,
                buffers: buffers(),
            };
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
