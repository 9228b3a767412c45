//! The throughput of the reduction kernels, from L1 out to main memory, and of the codecs.

use std::hint::black_box;

use collectix_core::codec::Codec;
use collectix_core::dtype::{Element, bf16, f16};
use collectix_core::reduce::{Form, Operand, Own, ReduceOp, Reducer, Target};
use criterion::{BenchmarkId, Criterion, Throughput};

const BYTES: [usize; 4] = [16, 4 << 10, 256 << 10, 16 << 20];

/// The one step of an all-reduce on two ranks, which widens, combines and finishes.
fn combine<T: Element>(criterion: &mut Criterion, op: ReduceOp, number: fn(u8) -> T) {
    let reducer = Reducer::new(T::DTYPE, op, 2).unwrap();
    let mut group = criterion.benchmark_group(format!("{}/{}", op.kind(), T::DTYPE));
    for bytes in BYTES {
        let numbers = |first| (first..first + 7).cycle().take(bytes / size_of::<T>()).map(number).collect();
        let (own, incoming): (Vec<T>, Vec<T>) = (numbers(1), numbers(2));
        // Not in place, where repetition would drive the values to infinity.
        let mut result = vec![0; bytes];

        group.throughput(Throughput::Bytes(bytes as u64));
        group.bench_function(BenchmarkId::from_parameter(bytes), |bencher| {
            bencher.iter(|| {
                let target = Target::Finished { bytes: black_box(&mut result), contributions: 2 };
                reducer.combine(target, Own::At(operand(&own)), operand(&incoming), false).unwrap();
            });
        });
    }
}

/// One rounding of values that fit the second-level cache.
fn round(criterion: &mut Criterion, codec: Codec) {
    let mut values = Vec::from_iter((0..1 << 15).map(|index| (index as f32).sin()));
    let mut codes = vec![0; codec.encoded_bytes(values.len())];
    let mut group = criterion.benchmark_group(codec.to_string());
    group.throughput(Throughput::Bytes(size_of_val(&values[..]) as u64));
    group.bench_function("encode", |bencher| bencher.iter(|| codec.encode(black_box(&mut codes), &values)));
    group.bench_function("decode", |bencher| bencher.iter(|| codec.decode(black_box(&mut values), &codes)));
}

fn operand<T: Element>(elements: &[T]) -> Operand<'_> {
    Operand { bytes: black_box(bytemuck::cast_slice(elements)), form: Form::Element }
}

fn main() {
    let criterion = &mut Criterion::default().configure_from_args();
    for op in [ReduceOp::Sum, ReduceOp::Avg, ReduceOp::Max] {
        combine(criterion, op, f32::from);
        combine(criterion, op, f64::from);
        combine(criterion, op, f16::from);
        combine(criterion, op, bf16::from);
        combine(criterion, op, i32::from);
    }
    Codec::ALL.iter().for_each(|&codec| round(criterion, codec));
}
