//! Gives any bytes to the calls that decode what other ranks contribute.

use std::collections::{BTreeMap, BTreeSet};

use collectix_core::reduce::Reducer;
use collectix_core::signature::Method;
use serde::de::DeserializeOwned;

use super::sparse::{check_rows, merge};
use super::values::decode;
use crate::{DType, Element, ReduceOp, f16};

/// Reads the input as sparse rows and as a value.
pub fn values(input: &[u8]) {
    let [width, cut, rest @ ..] = input else { return };
    let width = 1 + usize::from(width % 4);
    for op in [ReduceOp::Sum, ReduceOp::Avg] {
        for rows in [rows::<bool>, rows::<i8>, rows::<u64>, rows::<i128>, rows::<f16>, rows::<f32>] {
            rows(rest, usize::from(*cut), width, op);
        }
    }
    value::<String>(input);
    value::<Vec<Option<(u64, f32)>>>(input);
    value::<BTreeMap<String, Vec<u8>>>(input);
    value::<ciborium::Value>(input);
}

fn rows<T: Element>(input: &[u8], cut: usize, width: usize, op: ReduceOp) {
    let Ok(reducer) = Reducer::new(T::DTYPE, op, 1 << 16) else { return };
    let row = 8 + width * size_of::<T>();
    let (first, second) = input.split_at(cut.min(input.len()));
    let is_whole = first.len().is_multiple_of(row) && second.len().is_multiple_of(row);
    assert_eq!(check_rows(&[first, second], row - 8).is_ok(), is_whole);

    // The same part twice, so that rows meet.
    let parts = [first, second, first].map(|part| &part[..part.len() / row * row]);
    let sum = merge::<T>(&parts, T::DTYPE, width, 3, &reducer).unwrap();
    let indices = parts.iter().flat_map(|part| part.as_chunks().0.iter().take(part.len() / row));
    let indices: BTreeSet<u64> = indices.map(|&index| u64::from_le_bytes(index)).collect();
    assert!(sum.indices.iter().eq(&indices) && sum.values.len() == indices.len() * width);
    assert!(
        T::DTYPE != DType::Bool || bytemuck::cast_slice::<_, u8>(&sum.values).iter().all(|&byte| byte <= 1)
    );
}

fn value<V: DeserializeOwned>(input: &[u8]) {
    if let Err(error) = decode::<V>(Method::BroadcastValue, 1, input) {
        assert_eq!(error.ranks(), [1]);
    }
}
