//! Marks change when candle's gradients leave, and none of their bits.

use std::time::Duration;

use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, CustomOp1, D, DType, Layout, Result, Shape, Tensor, Var};
use candle_nn::{SGD, VarMap, ops};
use collectix_sim::Simulation;
use collectix_train::Options;
use collectix_train::candle::{Marks, Replica, ShardedOptimizer};

use crate::both::{ROUNDING, assert_identical, distance};
use crate::candle::{CPU, map_of, values};
use crate::{noise, on_ranks};

const WIDTH: usize = 8;
/// In the order of the forward pass, which is not that of the names.
const NAMES: [&str; 6] = ["tied", "c", "a", "shared", "b", "unused"];

fn square(seed: usize) -> Tensor {
    Tensor::from_vec(noise(seed, WIDTH * WIDTH), (WIDTH, WIDTH), CPU).unwrap()
}

fn model() -> ([Var; 6], VarMap) {
    let vars = [0, 1, 2, 3, 4, 5].map(|seed| Var::from_tensor(&square(seed)).unwrap());
    let map = map_of(NAMES.into_iter().zip(&vars));
    (vars, map)
}

/// It has residual blocks, a weight that its two ends share, one that every block uses twice, and a long skip connection.
fn loss([tied, c, a, shared, b, _]: &[Var; 6], seed: usize, marks: &Marks, skip: &Marks) -> Result<Tensor> {
    let embedded = skip.mark(&square(10 + seed).matmul(tied)?)?;
    let mut features = embedded.tanh()?;
    for weights in [c, a, b] {
        let input = marks.mark(&features)?;
        let attention = ops::softmax(&input.matmul(shared)?.matmul(&input.t()?)?, D::Minus1)?;
        features = (&input + attention.matmul(&input.matmul(&weights.t()?)?)?.matmul(shared)?)?;
    }
    (features + embedded)?.matmul(&tied.t()?)?.sqr()?.mean_all()
}

fn flat(vars: &[Var], grads: &GradStore) -> Vec<f32> {
    vars.iter().filter_map(|var| grads.get(var)).flat_map(values).collect()
}

#[test]
fn marks_change_no_bit_of_the_average() {
    on_ranks(3, async |group| {
        let ((vars, map), none, me) = (model(), &Marks::default(), group.rank());
        let mut replica =
            Replica::new(&group, &map, Options::new().bucket_bytes(512).clip_norm(1.0)).await.unwrap();
        for step in 0..3 {
            // One rank has no batch in the last step, and all have an earlier pass in the second.
            let samples = if (step, me) == (2, 1) { 0 } else { 1 + me };
            let mut averages = Vec::new();
            for is_marked in [false, true] {
                if step == 1 {
                    replica.accumulate(&loss(&vars, 9, none, none).unwrap().backward().unwrap(), 1).unwrap();
                }
                let mut grads = match (samples, is_marked) {
                    (0, _) => GradStore::default(),
                    (_, false) => loss(&vars, step + me, none, none).unwrap().backward().unwrap(),
                    (_, true) => {
                        replica.backward(samples, |marks| loss(&vars, step + me, marks, marks)).unwrap().1
                    }
                };
                replica.average(&mut grads, samples).await.unwrap();
                averages.push(flat(&vars, &grads));
            }
            assert_eq!(averages[0].len(), 5 * WIDTH * WIDTH);
            assert_identical(&averages);
        }
    });
}

#[test]
fn a_tensor_that_goes_round_the_marks_and_a_variable_outside_the_replica_get_their_gradients() {
    on_ranks(1, async |group| {
        let ((vars, _), none) = (model(), &Marks::default());
        let mut replica = Replica::new(&group, &map_of([("tied", &vars[0])]), Options::new()).await.unwrap();
        let (_, mut grads) = replica.backward(1, |marks| loss(&vars, 0, marks, none)).unwrap();
        replica.average(&mut grads, 1).await.unwrap();
        let expected = loss(&vars, 0, none, none).unwrap().backward().unwrap();
        assert!(distance(&flat(&vars, &grads), &flat(&vars, &expected)) <= ROUNDING);
    });
}

#[test]
fn a_sharded_step_follows_marks_and_a_call_out_of_turn_is_refused() {
    on_ranks(2, async |group| {
        let mut ends = Vec::new();
        for is_marked in [false, true] {
            let ((vars, map), none) = (model(), &Marks::default());
            let mut replica = Replica::new(&group, &map, Options::new().sharded(true)).await.unwrap();
            let mut optimizer = ShardedOptimizer::<SGD>::new(0.1);
            let forward = |marks: &Marks| loss(&vars, group.rank(), marks, marks);
            let mut grads = forward(none).unwrap().backward().unwrap();
            if is_marked {
                replica.backward(2, |_| candle_core::bail!("no data")).unwrap_err();
                grads = replica.backward(2, forward).unwrap().1;
                assert!(replica.backward(2, forward).unwrap_err().to_string().contains("only one such pass"));
                let error = replica.step_sharded(&mut optimizer, &grads, 3).await.unwrap_err();
                assert!(
                    error.to_string().ends_with("given 3 samples, and `backward` was given 2"),
                    "{error}"
                );
            }
            replica.step_sharded(&mut optimizer, &grads, 2).await.unwrap();
            ends.push(vars.iter().flat_map(|var| values(var)).collect());
        }
        assert_identical(&ends);
    });
}

/// Passes a tensor on, and spends this much of the simulator's time in the backward pass.
struct Slow(Duration);

impl CustomOp1 for Slow {
    fn name(&self) -> &'static str {
        "slow"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((storage.clone(), layout.shape().clone()))
    }

    fn bwd(&self, _input: &Tensor, _output: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let stream = collectix::device::Stream::new(&collectix_sim::device()).unwrap();
        collectix_sim::compute_on(&stream, self.0);
        stream.synchronize().unwrap();
        Ok(Some(gradient.clone()))
    }
}

#[test]
fn in_virtual_time_marks_hide_the_exchange_whatever_the_names_of_the_variables() {
    const BLOCKS: u32 = 12;
    let network = "ranks_per_host = 1\nnetwork.bandwidth = '100 Mbit/s'".parse().unwrap();
    let report = Simulation::new(2).network(network).run(async |group| {
        // In the order of the names, blocks 10 and 11 come before block 2.
        let map = VarMap::new();
        let get = |block: u32| map.get((1, 4096), &block.to_string(), candle_nn::init::ONE, DType::F32, CPU);
        let blocks = Vec::from_iter((0..BLOCKS).map(|block| get(block).unwrap()));
        let mut replica = Replica::new(&group, &map, Options::new().bucket_bytes(16 << 10)).await.unwrap();
        let mut time = async |backward: Duration| {
            let start = collectix_sim::now();
            let forward = |marks: &Marks| {
                let block =
                    |input, weights| marks.mark(&input)?.mul(weights)?.apply_op1(Slow(backward / BLOCKS));
                blocks.iter().try_fold(blocks[0].ones_like()?, block)?.sum_all()
            };
            let (_, mut grads) = replica.backward(1, forward).unwrap();
            replica.average(&mut grads, 1).await.unwrap();
            collectix_sim::now() - start
        };
        time(Duration::ZERO).await;
        let exchange = time(Duration::ZERO).await;
        2.0 - time(exchange).await.div_duration_f64(exchange)
    });
    let hidden = report.unwrap().into_results();
    assert!(hidden.iter().all(|hidden| hidden.unwrap() > 0.85), "{hidden:?}");
}
