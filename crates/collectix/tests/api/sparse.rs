//! Sparse all-reduce against a map of rows.

use std::collections::BTreeMap;

use collectix::ReduceOp::{Avg, Sum};
use collectix::bf16;

use crate::cluster::on_every_link;
use crate::reference::Random;

/// Unsorted, with repeats, and none on rank 1.
fn rows(rank: usize, count: usize, width: usize) -> (Vec<u64>, Vec<f32>) {
    let (mut random, count) = (Random::seeded(rank), if rank == 1 { 0 } else { count + rank * count / 2 });
    let indices = (0..count).map(|_| u64::MAX - (random.below(count) as u64) * (1 << 40)).collect();
    (indices, (0..count * width).map(|_| random.below(100) as f32).collect())
}

#[test]
fn rows_with_one_index_are_added_and_come_back_sorted() {
    on_every_link(4, |group| {
        for (count, width) in [(0, 2), (1, 1), (20, 3), (300, 33)] {
            let mut table = BTreeMap::new();
            for (indices, values) in (0..4).map(|rank| rows(rank, count, width)) {
                for (index, row) in indices.into_iter().zip(values.chunks(width)) {
                    let sums = table.entry(index).or_insert_with(|| vec![0.0; width]);
                    sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
                }
            }
            let (indices, values) = rows(group.rank(), count, width);
            for (op, divisor) in [(Sum, 1.0), (Avg, 4.0)] {
                let result = group.all_reduce_sparse(&indices, &values, width, op).wait().unwrap();
                assert!(result.indices.iter().eq(table.keys()));
                assert!(result.values.into_iter().eq(table.values().flatten().map(|sum| sum / divisor)));
            }
        }
    });
}

#[test]
fn narrow_rows_round_once() {
    on_every_link(3, |group| {
        let own = bf16::from_f32(if group.rank() == 0 { 256.0 } else { 1.0 });
        assert_eq!(
            group.all_reduce_sparse(&[4], &[own], 1, Sum).wait().unwrap().values,
            [bf16::from_f32(258.0)]
        );
    });
}
