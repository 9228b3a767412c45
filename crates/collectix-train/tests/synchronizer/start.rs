//! The check and the broadcast.

use collectix::{bf16, f16};
use collectix_train::{Error, Options, Parameter, Synchronizer, Wire};

use crate::{on_ranks, parameters};

/// Of four ranks, those from 2 on have `odd` where the others have a 2 × 3 matrix. All get the same error.
fn complaint(
    odd: impl Fn(&mut Vec<f32>, &mut Vec<f16>) -> Option<(&'static str, Vec<usize>, bool)>,
) -> String {
    let mut errors = on_ranks(4, async |group| {
        let (mut bias, mut wide, mut narrow) = (vec![0.0_f32], vec![0.0_f32; 6], Vec::new());
        let second =
            if group.rank() < 2 { Some(("w", vec![2, 3], true)) } else { odd(&mut wide, &mut narrow) };
        let second = second.map(|(name, shape, is_trained)| {
            let parameter = match narrow.is_empty() {
                true => Parameter::new(name, &shape, &mut wide),
                false => Parameter::new(name, &shape, &mut narrow),
            };
            if is_trained { parameter } else { parameter.frozen() }
        });
        let parameters = [Parameter::new("b", &[1], &mut bias)].into_iter().chain(second);
        Synchronizer::new(&group, parameters, Options::new()).await.unwrap_err().to_string()
    });
    errors.dedup();
    assert_eq!(errors.len(), 1, "{errors:?}");
    errors.remove(0)
}

#[test]
fn the_first_difference_is_named_on_every_rank() {
    let expected = |odd: &str| {
        let start = "the ranks cannot train together: parameter 1 differs";
        format!("{start}\n  rank 0 has \"w\", [2, 3] × f32\n  rank 2 has {odd}")
    };
    assert_eq!(complaint(|_, _| Some(("v", vec![2, 3], true))), expected("\"v\", [2, 3] × f32"));
    assert_eq!(complaint(|_, _| Some(("w", vec![3, 2], true))), expected("\"w\", [3, 2] × f32"));
    assert_eq!(complaint(|_, _| Some(("w", vec![2, 3], false))), expected("\"w\", [2, 3] × f32, frozen"));
    assert_eq!(complaint(|_, _| None), expected("none, of 1 in all"));
    let in_f16 = complaint(|_, narrow| {
        narrow.resize(6, f16::ZERO);
        Some(("w", vec![2, 3], true))
    });
    assert_eq!(in_f16, expected("\"w\", [2, 3] × f16"));
}

#[test]
fn weights_that_do_not_fill_their_shape_on_one_rank_fail_all() {
    let error = complaint(|wide, _| wide.pop().map(|_| ("w", vec![2, 3], true)));
    assert_eq!(error, "rank 2 cannot train: there are 5 weights for \"w\", [2, 3] × f32");
}

#[test]
fn options_must_agree() {
    on_ranks(2, async |group| {
        let options = Options::new().wire([Wire::F32, Wire::Bf16][group.rank()]);
        let error = Synchronizer::new(&group, parameters(&mut [vec![0.0]]), options).await.unwrap_err();
        assert!(matches!(error, Error::Mismatch { rank: 1, .. }));
        assert!(error.to_string().ends_with("rank 0 has wire(F32)\n  rank 1 has wire(Bf16)"), "{error}");
    });
}

#[test]
fn a_model_or_a_limit_that_makes_no_sense_is_refused() {
    on_ranks(1, async |group| {
        let refusal = async |names: &[&str], options| {
            let mut weights = vec![vec![0.0_f32]; names.len()];
            let named =
                names.iter().zip(&mut weights).map(|(name, weights)| Parameter::new(*name, &[], weights));
            Synchronizer::new(&group, named, options).await.unwrap_err().to_string()
        };
        assert!(refusal(&[], Options::new()).await.ends_with("no trainable parameter"));
        assert!(refusal(&["w", "w"], Options::new()).await.ends_with("two parameters are named \"w\""));
        for limit in [0.0, -1.0, f64::NAN] {
            assert!(refusal(&["w"], Options::new().clip_norm(limit)).await.ends_with("must be above zero"));
        }
    });
}

#[test]
fn every_rank_gets_the_weights_of_rank_0_frozen_or_not() {
    on_ranks(3, async |group| {
        let own = 1.1 + group.rank() as f32;
        let (mut wide, mut narrow) = (vec![own; 3], vec![bf16::from_f32(own); 2]);
        let parameters =
            [Parameter::new("a", &[3], &mut wide), Parameter::new("b", &[2], &mut narrow).frozen()];
        Synchronizer::new(&group, parameters, Options::new()).await.unwrap();
        assert_eq!((wide, narrow), (vec![1.1; 3], vec![bf16::from_f32(1.1); 2]));
    });
}
