//! Reductions driven as the engine drives them, against answers computed another way.

mod custom;
mod floats;
mod integers;
mod shapes;

use bytemuck::{NoUninit, Pod, cast_slice, pod_read_unaligned};

use super::*;
use crate::dtype::*;

const BUILT_IN: [ReduceOp; 9] = {
    use ReduceOp::*;
    [Sum, Avg, Product, Min, Max, BitAnd, BitOr, BitXor, PreMulSum(0.75)]
};

fn elements(bytes: &[u8]) -> Operand<'_> {
    Operand { bytes, form: Form::Element }
}

fn partials(bytes: &[u8]) -> Operand<'_> {
    Operand { bytes, form: Form::Partial }
}

fn values<T: Pod>(bytes: &[u8]) -> Vec<T> {
    bytes.chunks(size_of::<T>()).map(pod_read_unaligned).collect()
}

/// Repeatable bytes, half of them from those that make up extremes, infinities and NaNs.
fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut state = seed;
    let next = |_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        let [.., choice, byte] = state.to_le_bytes();
        if choice < 128 { byte } else { [0, 0x7f, 0x80, 0xff][usize::from(byte >> 6)] }
    };
    (0..len).map(next).collect()
}

/// Reduces one buffer a rank, in order, as a ring does.
fn reduce_as<T: NoUninit>(dtype: DType, op: ReduceOp, ranks: &[impl AsRef<[T]>]) -> Vec<u8> {
    let reducer = Reducer::new(dtype, op, ranks.len()).unwrap();
    let mut result = vec![0; size_of_val(ranks[0].as_ref())];
    let mut sum = vec![0; result.len() / dtype.size() * reducer.partial_size()];
    let mut weighted = sum.clone();
    for (rank, buffer) in ranks.iter().enumerate() {
        let mut operand = elements(cast_slice(buffer.as_ref()));
        if reducer.premultiplies() {
            reducer.premultiply(&mut weighted, Some(operand.bytes));
            operand = partials(&weighted);
        }
        match rank {
            0 => reducer.convert(Target::Partial(&mut sum), Own::At(operand)),
            _ => reducer.combine(Target::Partial(&mut sum), Own::InTarget, operand, false).unwrap(),
        }
    }
    let contributions = ranks.len() as u32;
    reducer.convert(Target::Finished { bytes: &mut result, contributions }, Own::At(partials(&sum)));
    result
}

fn reduce<T: Element + Pod>(op: ReduceOp, ranks: &[impl AsRef<[T]>]) -> Vec<T> {
    values(&reduce_as(T::DTYPE, op, ranks))
}
