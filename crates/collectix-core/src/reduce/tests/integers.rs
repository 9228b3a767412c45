use super::*;

macro_rules! for_each_integer {
    ($check:ident) => {
        for_each_integer!($check: i8, u8, i16, u16, i32, u32, i64, u64, i128, u128, isize, usize)
    };
    ($check:ident: $($integer:ty),*) => {{ $($check!($integer);)* }};
}

#[test]
fn every_operator_agrees_with_the_standard_library() {
    macro_rules! check {
        ($T:ty) => {
            let ranks = [1, 2, 3].map(|seed| values::<$T>(&noise(131 * size_of::<$T>(), seed)));
            let operators: [(_, fn($T, $T) -> $T); _] = [
                (ReduceOp::Sum, <$T>::wrapping_add),
                (ReduceOp::Product, <$T>::wrapping_mul),
                (ReduceOp::Min, Ord::min),
                (ReduceOp::Max, Ord::max),
                (ReduceOp::BitAnd, |a, b| a & b),
                (ReduceOp::BitOr, |a, b| a | b),
                (ReduceOp::BitXor, |a, b| a ^ b),
            ];
            for (op, f) in operators {
                let expected: Vec<_> =
                    (0..131).map(|i| f(f(ranks[0][i], ranks[1][i]), ranks[2][i])).collect();
                assert_eq!(reduce(op, &ranks), expected, "{op:?}");
            }
        };
    }
    for_each_integer!(check);
}

#[test]
fn an_average_is_exact_and_truncated_toward_zero() {
    macro_rules! check {
        ($T:ty) => {
            let ranks = [1, 2, 3].map(|seed| values::<$T>(&noise(131 * size_of::<$T>(), seed)));
            // Dividing first keeps the reference in range with no wider type.
            let mean = |i: usize| {
                let rest: $T = ranks.iter().map(|rank| rank[i].rem_euclid(3)).sum();
                let floor = ranks.iter().fold(rest / 3, |sum, rank| sum.wrapping_add(rank[i].div_euclid(3)));
                floor + <$T>::from(floor.cmp(&0).is_lt() && rest % 3 != 0)
            };
            assert_eq!(reduce(ReduceOp::Avg, &ranks), (0..131).map(mean).collect::<Vec<_>>());
        };
    }
    for_each_integer!(check);
    assert_eq!(reduce(ReduceOp::Avg, &[[-1i128, -3, 3], [0, 0, 0]]), [0, -1, 1]);
}

#[test]
fn an_average_of_extremes_does_not_overflow_in_a_large_group() {
    macro_rules! check {
        ($T:ty) => {
            let extremes = [<$T>::MIN, <$T>::MAX];
            for ranks in [1 << 16, (1 << 16) + 2] {
                assert_eq!(reduce(ReduceOp::Avg, &vec![extremes; ranks]), extremes);
            }
        };
    }
    for_each_integer!(check);
}
