use super::super::narrow::Narrow;
use super::*;

/// A narrow format as its specification gives it, and a way to round that only searches its values.
struct Format {
    dtype: DType,
    /// The magnitudes in the order of their bits, then the first that would overflow.
    ladder: Vec<f64>,
    nan: u16,
}

impl Format {
    fn all() -> [Self; 4] {
        let new = |dtype, mantissa: u32, bias: i32, overflow: u32, nan| {
            let value = |bits: u32| {
                let (exponent, fraction) = (bits >> mantissa, f64::from(bits % (1 << mantissa)));
                let significand = fraction / f64::from(1 << mantissa) + f64::from(exponent.min(1));
                significand * 2f64.powi(exponent.max(1) as i32 - bias)
            };
            Self { dtype, ladder: (0..=overflow).map(value).collect(), nan }
        };
        [
            new(DType::F8E4M3, 3, 7, 0x7f, 0x7f),
            new(DType::F8E5M2, 2, 15, 0x7c, 0x7e),
            new(DType::F16, 10, 15, 0x7c00, 0x7e00),
            new(DType::BF16, 7, 127, 0x7f80, 0x7fc0),
        ]
    }

    fn sign(&self) -> u16 {
        1 << (8 * self.dtype.size() - 1)
    }

    fn decode(&self, bits: u16) -> f32 {
        let magnitude = match (usize::from(bits & !self.sign()) + 1).cmp(&self.ladder.len()) {
            std::cmp::Ordering::Less => self.ladder[usize::from(bits & !self.sign())] as f32,
            std::cmp::Ordering::Equal if self.dtype != DType::F8E4M3 => f32::INFINITY,
            _ => f32::NAN,
        };
        if bits & self.sign() == 0 { magnitude } else { -magnitude }
    }

    fn encode(&self, value: f64) -> u16 {
        let above = self.ladder.partition_point(|&rung| rung < value.abs()).clamp(1, self.ladder.len() - 1);
        let middle = self.ladder[above - 1].midpoint(self.ladder[above]);
        let down = value.abs() < middle || (value.abs() == middle && above % 2 == 1);
        let bits = (above - usize::from(down)) as u16;
        if value.is_nan() || bits == self.nan {
            return self.nan;
        }
        bits | if value.is_sign_negative() { self.sign() } else { 0 }
    }

    fn patterns(&self) -> impl Iterator<Item = u16> + Clone {
        0..=(self.sign() - 1) * 2 + 1
    }

    fn pack(&self, bits: impl Iterator<Item = u16>) -> Vec<u8> {
        match self.dtype.size() {
            1 => bits.map(|bits| bits as u8).collect(),
            _ => bits.flat_map(u16::to_ne_bytes).collect(),
        }
    }
}

/// `op` over two values, as IEEE 754 defines it.
macro_rules! scalar {
    ($T:ty, $op:expr, $a:expr, $b:expr) => {{
        let (a, b): ($T, $T) = ($a, $b);
        match $op {
            _ if a.is_nan() || b.is_nan() => <$T>::NAN,
            ReduceOp::Sum => a + b,
            ReduceOp::Avg => (a + b) / 2.0,
            ReduceOp::Product => a * b,
            ReduceOp::Min => std::cmp::min_by(a, b, <$T>::total_cmp),
            ReduceOp::Max => std::cmp::max_by(a, b, <$T>::total_cmp),
            ReduceOp::PreMulSum(factor) => a * factor as $T + b * factor as $T,
            _ => unreachable!(),
        }
    }};
}

const ON_FLOATS: [ReduceOp; 6] = {
    use ReduceOp::*;
    [Sum, Avg, Product, Min, Max, PreMulSum(0.75)]
};

#[test]
fn narrow_operators_round_the_f32_answer_once() {
    for format in Format::all() {
        // For 8 bits this is every pair, and for 16 every value on each side.
        let mask = format.patterns().last().unwrap();
        let pairs = (0..=u16::MAX).map(|i| (i & mask, i.swap_bytes() & mask));
        let ranks =
            [format.pack(pairs.clone().map(|pair| pair.0)), format.pack(pairs.clone().map(|pair| pair.1))];
        for op in ON_FLOATS {
            let answer = |(a, b)| match (op, format.decode(a), format.decode(b)) {
                (ReduceOp::Avg, a, b) => format.encode(scalar!(f64, op, a.into(), b.into())),
                (_, a, b) => format.encode(scalar!(f32, op, a, b).into()),
            };
            let expected = format.pack(pairs.clone().map(answer));
            assert!(reduce_as(format.dtype, op, &ranks) == expected, "{} {op:?}", format.dtype);
        }
    }
}

#[test]
fn rounding_is_to_nearest_even_on_both_sides_of_every_tie() {
    for format in Format::all() {
        let ties = format.ladder.windows(2).map(|pair| pair[0].midpoint(pair[1]) as f32);
        let near = ties.flat_map(|tie| [tie.next_down(), tie, tie.next_up()]);
        let special =
            [f32::MAX, f32::INFINITY, f32::from_bits(1), f32::from_bits(0x7f80_0001), f32::from_bits(!0)];
        let sums: Vec<f32> = special.into_iter().chain(near).flat_map(|value| [value, -value]).collect();
        let expected = format.pack(sums.iter().map(|&sum| format.encode(sum.into())));

        let reducer = Reducer::new(format.dtype, ReduceOp::Sum, 2).unwrap();
        // Runs shorter than a vector take the portable conversion even where the CPU has its own.
        for run in [7, sums.len()] {
            let mut rounded = vec![0; expected.len()];
            for (bytes, sums) in rounded.chunks_mut(run * format.dtype.size()).zip(sums.chunks(run)) {
                reducer.convert(
                    Target::Finished { bytes, contributions: 2 },
                    Own::At(partials(cast_slice(sums))),
                );
            }
            assert!(rounded == expected, "{} in runs of {run}", format.dtype);
        }
    }
}

#[test]
fn every_value_means_the_same_here_as_in_the_crate_that_defines_its_type() {
    macro_rules! check {
        ($T:ty, $format:expr) => {
            for bits in $format.patterns() {
                let (value, expected) = (<$T>::from_bits(bits as _), $format.decode(bits));
                for got in [value.widen(), value.to_f32()] {
                    assert!(
                        got.to_bits() == expected.to_bits() || got.is_nan() && expected.is_nan(),
                        "{bits:#x}"
                    );
                }
                assert!(!expected.is_finite() || <$T>::from_f32(expected).to_bits() == value.to_bits());
            }
        };
    }
    let [e4m3, e5m2, half, brain] = Format::all();
    check!(F8E4M3, e4m3);
    check!(F8E5M2, e5m2);
    check!(f16, half);
    check!(bf16, brain);
}

#[test]
fn the_average_of_equal_values_is_that_value_from_the_least_to_the_greatest() {
    for format in Format::all() {
        let greatest = format.ladder.len() as u16 - 2;
        let buffer = format.pack([0, format.sign(), 1, 3, greatest, greatest | format.sign()].into_iter());
        for ranks in [1, 2, 3, 8, 1000] {
            assert_eq!(
                reduce_as(format.dtype, ReduceOp::Avg, &vec![&buffer; ranks]),
                buffer,
                "{ranks} ranks"
            );
        }
        let ranks = [1.0, 2.0, 3.0, 4.0].map(|value| format.pack([format.encode(value)].into_iter()));
        assert_eq!(
            reduce_as(format.dtype, ReduceOp::Avg, &ranks),
            format.pack([format.encode(2.5)].into_iter())
        );
    }
}

#[test]
fn real_and_complex_operators_agree_with_scalar_arithmetic() {
    macro_rules! check {
        ($T:ty, $nan:literal) => {
            let least = <$T>::from_bits(1);
            let magnitudes =
                [0.0, least, 0.1, 1.0, 3.0, <$T>::MAX, <$T>::INFINITY, <$T>::from_bits($nan | 5)];
            let special = magnitudes.map(|value| [value, -value]).concat();
            let a: Vec<$T> = special.iter().flat_map(|&value| [value; 16]).collect();
            let b = special.repeat(16);
            let bits = |value: $T| if value.is_nan() { $nan } else { value.to_bits() };

            let complex = [&a, &b].map(|parts| cast_slice::<$T, Complex<$T>>(parts));
            for op in ON_FLOATS {
                let mut expected: Vec<_> =
                    a.iter().zip(&b).map(|(&a, &b)| bits(scalar!($T, op, a, b))).collect();
                assert_eq!(
                    cast_slice::<_, u8>(&expected),
                    cast_slice::<_, u8>(&reduce(op, &[&a, &b])),
                    "{op:?}"
                );
                match op {
                    ReduceOp::Min | ReduceOp::Max => continue,
                    ReduceOp::Product => {
                        let products = complex[0].iter().zip(complex[1]).map(|(a, b)| a * b);
                        expected =
                            products.flat_map(|product| [bits(product.re), bits(product.im)]).collect();
                    }
                    _ => {}
                }
                assert_eq!(
                    cast_slice::<_, u8>(&expected),
                    cast_slice::<_, u8>(&reduce(op, &complex)),
                    "complex {op:?}"
                );
            }
        };
    }
    check!(f32, 0x7fc0_0000);
    check!(f64, 0x7ff8_0000_0000_0000);
}

#[test]
fn premultiplying_works_in_place() {
    let mut buffer = [2.0f32, -4.0, 1.0];
    let reducer = Reducer::new(DType::F32, ReduceOp::PreMulSum(0.25), 2).unwrap();
    reducer.premultiply(bytemuck::cast_slice_mut(&mut buffer), None);
    assert_eq!(buffer, [0.5, -1.0, 0.25]);
}
