//! What holds for every type and operator.

use super::*;

fn supported() -> impl Iterator<Item = (DType, ReduceOp, Reducer)> {
    let pairs = DType::ALL.iter().flat_map(|&dtype| BUILT_IN.map(|op| (dtype, op)));
    pairs.filter_map(|(dtype, op)| Some((dtype, op, Reducer::new(dtype, op, 2).ok()?)))
}

/// A copy that starts at index one, which no allocator aligns.
fn shifted(bytes: &[u8]) -> Vec<u8> {
    [&[0], bytes].concat()
}

#[test]
fn exactly_the_meaningless_pairs_are_refused() {
    for &dtype in DType::ALL {
        let refused: &[&str] = match dtype.to_string().as_bytes() {
            b"bool" => &["avg", "pre_mul_sum"],
            [b'i' | b'u', ..] => &["pre_mul_sum"],
            [b'c', ..] => &["min", "max", "bit_and", "bit_or", "bit_xor"],
            _ => &["bit_and", "bit_or", "bit_xor"],
        };
        for op in BUILT_IN {
            let expected = refused.contains(&&*op.kind().to_string());
            assert_eq!(Reducer::new(dtype, op, 4).is_err(), expected, "{dtype} {op:?}");
        }
    }
    let error = Reducer::new(DType::ComplexF32, ReduceOp::Min, 4).unwrap_err();
    assert_eq!(error.to_string(), "cannot reduce complex_f32 with min: complex numbers have no order");
}

#[test]
fn codes_lead_back_to_their_operator() {
    for kind in BUILT_IN.map(|op| op.kind()).into_iter().chain([OpKind::Custom]) {
        assert_eq!(OpKind::from_code(kind as u8), Some(kind));
    }
    assert_eq!(OpKind::from_code(OpKind::Custom as u8 + 1), None);
}

#[test]
fn order_form_place_and_alignment_do_not_change_the_bits() {
    for (dtype, op, reducer) in supported() {
        // Premultiplied contributions go on as a plain sum.
        let op = if reducer.premultiplies() { ReduceOp::Sum } else { op };
        for count in [0, 1, 7, 65, 4099] {
            let (a, b) = (noise(count * dtype.size(), 1), noise(count * dtype.size(), 2));
            // One element at a time, so that no vector loop has a part in the expected answer.
            let pairs = a.chunks(dtype.size()).zip(b.chunks(dtype.size()));
            let expected: Vec<u8> = pairs.flat_map(|(a, b)| reduce_as(dtype, op, &[a, b])).collect();
            for (a, b) in [(&a, &b), (&b, &a)] {
                let results = every_way(reducer, count, a, b);
                let wrong = results.iter().position(|result| *result != expected);
                assert_eq!(wrong, None, "{count} × {dtype}, {op:?}");
            }
        }
    }
}

/// The result of `a ⊕ b` for each form of each operand and each kind of target.
fn every_way(reducer: Reducer, count: usize, a: &[u8], b: &[u8]) -> Vec<Vec<u8>> {
    let widen = |bytes| {
        let mut wide = vec![0; 1 + count * reducer.partial_size()];
        reducer.convert(Target::Partial(&mut wide[1..]), Own::At(elements(bytes)));
        wide
    };
    let (wide_a, wide_b, a, b) = (widen(a), widen(b), shifted(a), shifted(b));
    let mut results = Vec::new();
    for incoming in [elements(&b[1..]), partials(&wide_b[1..])] {
        for own in [Own::InTarget, Own::At(elements(&a[1..])), Own::At(partials(&wide_a[1..]))] {
            let start = |own_bytes: &[u8]| match own {
                Own::InTarget => own_bytes.to_vec(),
                Own::At(_) => noise(own_bytes.len(), 3),
            };
            let (mut direct, mut sum, mut later) = (start(&a), start(&wide_a), start(&a));
            let finished = |bytes| Target::Finished { bytes, contributions: 2 };
            reducer.combine(finished(&mut direct[1..]), own, incoming, false).unwrap();
            reducer.combine(Target::Partial(&mut sum[1..]), own, incoming, true).unwrap();
            if reducer.is_widened() {
                reducer.convert(finished(&mut later[1..]), Own::At(partials(&sum[1..])));
            } else {
                later = sum;
                reducer.convert(finished(&mut later[1..]), Own::InTarget);
            }
            results.extend([direct.split_off(1), later.split_off(1)]);
        }
    }
    results
}

#[test]
fn no_partials_from_a_peer_cause_a_panic() {
    for (dtype, _, reducer) in supported() {
        let size = reducer.partial_size();
        assert!(size.is_power_of_two() && size <= 32);
        assert_eq!(reducer.is_widened(), size != dtype.size());
        let extremes = [i128::MAX, i128::MIN, i128::MAX, i128::MAX, i128::MIN, i128::MIN, -1, -1];
        let wild = [cast_slice(&extremes), &noise(4096, 4)[..]].concat();
        for contributions in [0, 1, 3, u32::MAX] {
            let bytes = &mut noise(wild.len() / size * dtype.size(), 5);
            reducer
                .combine(Target::Finished { bytes, contributions }, Own::InTarget, partials(&wild), false)
                .unwrap();
            reducer.convert(Target::Finished { bytes, contributions }, Own::At(partials(&wild)));
        }
    }
}

#[test]
fn any_byte_but_zero_is_true_and_results_are_zero_or_one() {
    use ReduceOp::*;
    let ranks = [[0u8, 0, 2, 0x80], [0, 0xff, 0, 1]];
    let (or, and, xor) = ([0, 1, 1, 1], [0, 0, 0, 1], [0, 1, 1, 0]);
    let cases = [(Sum, or), (Max, or), (BitOr, or), (Product, and), (Min, and), (BitAnd, and), (BitXor, xor)];
    for (op, expected) in cases.into_iter().chain([(ReduceOp::custom("xor", &|a: bool, b| a ^ b), xor)]) {
        assert_eq!(reduce_as(DType::Bool, op, &ranks), expected, "{op:?}");
        assert_eq!(reduce_as(DType::Bool, op, &ranks[..1]), [0, 0, 1, 1], "{op:?}");
    }
}
