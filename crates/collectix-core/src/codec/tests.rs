//! One rounding keeps the bound that `Codec` documents.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::dtype::bf16;

fn round(codec: Codec, values: &[f32]) -> Vec<f32> {
    let (mut codes, mut rounded) = (vec![0; codec.encoded_bytes(values.len())], vec![0.0; values.len()]);
    codec.encode(&mut codes, values);
    codec.decode(&mut rounded, &codes);
    rounded
}

/// Blocks of any bits, of values of like size, and of those with some extremes among them.
fn blocks() -> impl Strategy<Value = Vec<f32>> {
    let extremes =
        vec![f32::MAX, f32::MIN, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, -0.0, f32::from_bits(1)];
    let alike = move |(exponent, odds): (i32, u32)| {
        let ordinary = (-1.0..=1.0_f64).prop_map(move |value| (value * 2_f64.powi(exponent)) as f32);
        let value = prop_oneof![odds => ordinary, 1 => prop::sample::select(extremes.clone())];
        prop::collection::vec(value, BLOCK)
    };
    prop_oneof![
        1 => prop::collection::vec(any::<u32>().prop_map(f32::from_bits), BLOCK),
        4 => (-150..=128, prop::sample::select(vec![30, 10_000])).prop_flat_map(alike),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_rounding_keeps_its_bound_and_what_is_not_finite(values in blocks()) {
        let finite = || values.iter().filter(|value| value.is_finite());
        let greatest = f64::from(finite().fold(0_f32, |greatest, value| greatest.max(value.abs())));
        for &codec in Codec::ALL {
            for (&value, rounded) in values.iter().zip(round(codec, &values)) {
                let bound = match codec {
                    Codec::Bf16 => f64::from(value.abs()) / 256.0,
                    Codec::Int8 => greatest / 250.0,
                    Codec::Int4 => greatest / if finite().count() == BLOCK { 13.0 } else { 11.0 },
                };
                let is_right = match value.is_finite() {
                    true => (f64::from(rounded) - f64::from(value)).abs() <= bound.max(f32::MIN_POSITIVE.into()),
                    false => rounded == value || rounded.is_nan() && value.is_nan(),
                };
                prop_assert!(is_right, "{codec} makes {rounded:e} of {value:e}");
            }
        }
    }

    #[test]
    fn bf16_rounds_as_the_type_does_wherever_that_stays_finite(values in blocks()) {
        for (&value, rounded) in values.iter().zip(round(Codec::Bf16, &values)) {
            let expected = bf16::from_f32(value).to_f32();
            prop_assert!(!expected.is_finite() || rounded.to_bits() == expected.to_bits());
        }
    }
}

#[test]
fn every_step_and_code_decodes() {
    for codec in [Codec::Int8, Codec::Int4] {
        let (mut block, mut values) = (vec![0; codec.block_bytes()], [0.0; BLOCK]);
        block[2..6].copy_from_slice(&[0x00, 0x7f, 0x80, 0x88]);
        for step in 0..=u16::MAX {
            block[..2].copy_from_slice(&step.to_le_bytes());
            codec.decode(&mut values, &block);
            assert!(values[0] == 0.0 || !bf16::from_bits(step).is_finite());
        }
    }
}
