//! What a step makes of the ranks' gradients.

use collectix_train::{Options, Sampler, Synchronizer, Wire};

use crate::toy::{self, LENGTHS, Toy, assert_close, assert_identical};
use crate::{gradients, on_ranks, start};

#[test]
fn any_ranks_with_any_options_match_one_process() {
    // Of eight ranks, some get no sample in each step.
    let sampler = Sampler::new(30, 7, 1).unwrap();
    let whole = &collectix::local(1).unwrap()[0];
    let expected = toy::alone((0..12).map(|step| sampler.batch(step, whole)), 0.5);
    for ranks in [1, 2, 3, 8] {
        for (wire, tolerance) in [(Wire::F32, 1e-6), (Wire::Bf16, 2e-2)] {
            for [sharded, survive] in [[false, false], [false, true], [true, false], [true, true]] {
                let weights = on_ranks(ranks, async |group| {
                    let options = Options::new().wire(wire).sharded(sharded).survive(survive);
                    let mut toy = Toy::start(&group, options, 0.5).await.unwrap();
                    for step in 0..12 {
                        toy.step(&sampler.batch(step, &group)).await.unwrap();
                    }
                    toy.weights
                });
                assert_identical(&weights);
                assert_close(&weights[0], &expected, tolerance);
            }
        }
    }
}

#[test]
fn ranks_may_push_in_different_orders_and_accumulate_different_amounts() {
    const PASSES: [&[&[usize]]; 3] = [&[&[0, 1], &[], &[2]], &[&[3]], &[&[4], &[5, 6, 7]]];
    let weights = on_ranks(3, async |group| {
        let mut toy = Toy::start(&group, Options::new(), 0.0).await.unwrap();
        let mut rng = fastrand::Rng::with_seed(group.rank() as u64);
        let passes = PASSES[group.rank()];
        for _ in 0..3 {
            for (pass, samples) in passes.iter().enumerate() {
                let open =
                    if pass + 1 < passes.len() { Synchronizer::accumulate } else { Synchronizer::begin };
                open(&mut toy.sync, samples.len()).unwrap();
                let mut order = Vec::from_iter(0..LENGTHS.len());
                rng.shuffle(&mut order);
                order.into_iter().for_each(|parameter| toy.push(parameter, samples).unwrap());
            }
            assert_eq!(toy.finish_and_update().await.unwrap().samples(), 8);
        }
        toy.weights
    });
    assert_identical(&weights);
    assert_close(&weights[0], &toy::alone(vec![Vec::from_iter(0..8); 3], 0.0), 1e-6);
}

#[test]
fn an_unused_parameter_counts_as_zero_or_if_none_uses_it_is_left_out() {
    on_ranks(2, async |group| {
        let mut sync = start(&group, &[1, 1, 1], Options::new()).await;
        // The first step leaves values in the bucket, which must not leak into the second.
        sync.begin(1).unwrap();
        (0..3).for_each(|parameter| sync.push(parameter, &vec![100.0]).unwrap());
        sync.finish().await.unwrap();

        sync.begin(1).unwrap();
        sync.push(0, &vec![2.0]).unwrap();
        match group.rank() {
            0 => sync.push(2, &vec![6.0]).unwrap(),
            _ => sync.skip(2).unwrap(),
        }
        sync.finish().await.unwrap();
        assert_eq!(gradients(&sync), [(0, vec![2.0]), (2, vec![3.0])]);
    });
}

#[test]
fn ranks_that_run_out_of_batches_keep_up_until_all_have() {
    let ends = on_ranks(3, async |group| {
        let mut toy = Toy::start(&group, Options::new(), 0.5).await.unwrap();
        let mut batches = (0..2 * group.rank()).map(|step| [10 * step + group.rank()]);
        loop {
            if let Some(batch) = batches.next() {
                toy.backward(&batch).unwrap();
            }
            let step = toy.finish_and_update().await.unwrap();
            if step.samples() == 0 {
                assert_eq!(step.completed(), 4);
                return toy.weights;
            }
        }
    });
    assert_identical(&ends);
    assert_close(&ends[0], &toy::alone([vec![1, 2], vec![11, 12], vec![22], vec![32]], 0.5), 1e-6);
}

#[test]
fn bf16_rounds_only_what_travels() {
    on_ranks(2, async |group| {
        let mut sync = start(&group, &[2], Options::new().wire(Wire::Bf16)).await;
        // In bf16, a sum of ones would stop at 256.
        for _ in 0..512 {
            sync.accumulate(1).unwrap();
            sync.push(0, &vec![1.0, 1.001]).unwrap();
        }
        sync.finish().await.unwrap();
        assert_eq!(gradients(&sync), [(0, vec![1.0, 1.0])]);
    });
}

#[test]
fn the_norm_of_the_average_is_clipped_over_all_buckets_and_shards() {
    for sharded in [false, true] {
        for (limit, expected) in [(2.5, [1.5, 2.0]), (6.0, [3.0, 4.0]), (f64::INFINITY, [3.0, 4.0])] {
            let pieces = on_ranks(2, async |group| {
                let options = Options::new().clip_norm(limit).bucket_bytes(4).sharded(sharded);
                let mut sync = start(&group, &[1, 1], options).await;
                sync.begin(1).unwrap();
                sync.push(group.rank(), &vec![[6.0, 8.0][group.rank()]]).unwrap();
                assert_eq!(sync.finish().await.unwrap().norm(), Some(5.0));
                gradients(&sync)
            });
            let pieces = pieces.concat();
            assert_eq!(pieces.len(), if sharded { 2 } else { 4 });
            assert!(pieces.iter().all(|(parameter, gradient)| *gradient == [expected[*parameter]]));
        }
    }
}

#[test]
fn one_rank_that_overflows_shows_in_the_norm_on_all() {
    on_ranks(2, async |group| {
        let mut sync = start(&group, &[1], Options::new().clip_norm(1.0)).await;
        sync.begin(1).unwrap();
        sync.push(0, &vec![[1.0, f32::INFINITY][group.rank()]]).unwrap();
        assert_eq!(sync.finish().await.unwrap().norm(), Some(f64::INFINITY));
    });
}

#[test]
fn metrics_are_weighted_by_their_samples() {
    on_ranks(3, async |group| {
        let mut sync = start(&group, &[1], Options::new()).await;
        let (metrics, samples) = [([1.0, 8.0], 3), ([5.0, 0.0], 1), ([f64::NAN; 2], 0)][group.rank()];
        assert_eq!(sync.mean(metrics, samples).await.unwrap(), [2.0, 6.0]);
        assert!(sync.mean([1.0], 0).await.unwrap()[0].is_nan());
    });
}

#[test]
fn the_program_may_make_its_own_calls_between_pushes() {
    on_ranks(2, async |group| {
        let mut sync = start(&group, &[1], Options::new()).await;
        sync.begin(1).unwrap();
        // The call looks just like the bucket's, and comes before it on one rank and after it on the other.
        let call = || group.all_reduce(vec![100.0_f32], collectix::ReduceOp::Sum);
        let early = (group.rank() == 0).then(call);
        sync.push(0, &vec![1.0]).unwrap();
        assert_eq!(early.unwrap_or_else(call).await.unwrap(), [200.0]);
        sync.finish().await.unwrap();
        assert_eq!(gradients(&sync), [(0, vec![1.0])]);
    });
}

#[test]
fn buckets_are_reused() {
    on_ranks(2, async |group| {
        let mut sync = start(&group, &[1000], Options::new()).await;
        let mut addresses = Vec::new();
        for _ in 0..3 {
            sync.begin(1).unwrap();
            sync.push(0, &vec![1.0; 1000]).unwrap();
            sync.finish().await.unwrap();
            addresses.extend(sync.gradients().map(|(_, gradient)| gradient.as_ptr()));
        }
        assert_eq!(addresses, [addresses[0]; 3]);
    });
}
