//! Marks change when burn's gradients leave, and none of their bits.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::module::{Module, ModuleVisitor, Param};
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderLayer};
use burn::optim::GradientsParams;
use burn::tensor::Tensor;
use collectix_train::Options;
use collectix_train::burn::{Marks, Replica};

use crate::both::{ROUNDING, assert_identical, distance};
use crate::burn::{device, matrix, values};
use crate::{noise, on_ranks};

const WIDTH: usize = 8;

fn square(seed: usize) -> Tensor<2> {
    matrix(noise(seed, WIDTH * WIDTH), WIDTH)
}

/// A transformer whose two ends share a weight.
#[derive(Module, Debug)]
struct Model {
    tied: Param<Tensor<2>>,
    blocks: Vec<TransformerEncoderLayer>,
    unused: Param<Tensor<2>>,
}

impl Model {
    fn new(norm_first: bool) -> Self {
        let config =
            TransformerEncoderConfig::new(WIDTH, 16, 2, 3).with_dropout(0.0).with_norm_first(norm_first);
        let [tied, unused] = [0, 1].map(|seed| Param::from_tensor(square(seed)));
        Self { tied, blocks: config.init(&device()).layers, unused }
    }

    fn loss(&self, seed: usize, marks: &Marks) -> Tensor<1> {
        let mut features = square(10 + seed).matmul(self.tied.val()).tanh().reshape([2, WIDTH / 2, WIDTH]);
        for block in &self.blocks {
            features = block.forward(marks.mark(features), None, None);
        }
        features.reshape([WIDTH, WIDTH]).matmul(self.tied.val().transpose()).square().mean()
    }
}

fn flat(model: &impl Module, grads: &GradientsParams) -> Vec<f32> {
    struct Collector<'a>(&'a GradientsParams, Vec<f32>);
    impl ModuleVisitor for Collector<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.1.extend(self.0.get::<D>(param.id).into_iter().flat_map(values));
        }
    }
    let mut collector = Collector(grads, Vec::new());
    model.visit(&mut collector);
    collector.1
}

#[test]
fn marks_change_no_bit_of_the_average() {
    for norm_first in [false, true] {
        on_ranks(3, async |group| {
            let (mut model, samples) = (Model::new(norm_first), 1 + group.rank());
            let mut replica =
                Replica::new(&group, &mut model, Options::new().bucket_bytes(512)).await.unwrap();
            for seed in [group.rank(), 3 + group.rank()] {
                let loss = model.loss(seed, &Marks::default());
                let mut plain = GradientsParams::from_grads(loss.backward(), &model);
                replica.average(&model, &mut plain, samples).await.unwrap();
                let (marked_loss, mut marked) =
                    replica.backward(&model, samples, |model, marks| model.loss(seed, marks)).unwrap();
                replica.average(&model, &mut marked, samples).await.unwrap();

                assert_eq!(flat(&model, &plain).len(), model.num_params() - WIDTH * WIDTH);
                assert_identical(&[flat(&model, &plain), flat(&model, &marked)]);
                assert_identical(&[values(loss), values(marked_loss)]);
            }
        });
    }
}

/// One weight in every block, and a skip connection from the first block to the last.
fn recurrent(weight: &Param<Tensor<2>>, marks: &Marks, skip: &Marks) -> Tensor<1> {
    let embedded = skip.mark(square(1).matmul(weight.val()));
    let block = |features, _| marks.mark(features).matmul(weight.val()).tanh();
    ((0..3).fold(embedded.clone().tanh(), block) + embedded).square().mean()
}

#[test]
fn a_weight_that_every_block_uses_gets_its_whole_gradient_through_either_copy_of_the_model() {
    on_ranks(1, async |group| {
        let (mut weight, none) = (Param::from_tensor(square(0)), &Marks::default());
        let mut replica = Replica::new(&group, &mut weight, Options::new()).await.unwrap();
        let expected = GradientsParams::from_grads(recurrent(&weight, none, none).backward(), &weight);
        for uses_own in [false, true] {
            let forward =
                |given: &_, marks: &_| recurrent(if uses_own { &weight } else { given }, marks, marks);
            let (_, mut grads) = replica.backward(&weight, 1, forward).unwrap();
            replica.average(&weight, &mut grads, 1).await.unwrap();
            assert!(distance(&flat(&weight, &grads), &flat(&weight, &expected)) <= ROUNDING);
        }
    });
}

#[test]
fn a_panic_in_the_backward_pass_fails_the_other_ranks() {
    on_ranks(2, async |group| {
        let mut weight = Param::from_tensor(square(0));
        let mut replica = Replica::new(&group, &mut weight, Options::new()).await.unwrap();
        group.barrier().await.unwrap();
        if group.rank() == 0 {
            let skip_is_unmarked = |weight: &_, marks: &_| recurrent(weight, marks, &Marks::default());
            catch_unwind(AssertUnwindSafe(|| replica.backward(&weight, 1, skip_is_unmarked))).unwrap_err();
        }
        let error = replica.average(&weight, &mut GradientsParams::new(), 0).await.unwrap_err();
        assert!(error.to_string().contains(["an earlier call failed", "abort"][group.rank()]), "{error}");
        group.barrier().await.unwrap();
    });
}

#[test]
fn a_gradient_leaves_at_its_mark_and_a_term_that_comes_later_is_an_error() {
    on_ranks(1, async |group| {
        let mut model = [0, 1].map(|seed| Param::from_tensor(square(seed)));
        let mut replica = Replica::new(&group, &mut model, Options::new()).await.unwrap();
        // The first block reaches the second's weight behind the replica's back, so its term comes too late.
        let forward = |given: &[Param<Tensor<2>>; 2], marks: &Marks| {
            marks.mark(given[0].val().matmul(model[1].val())).matmul(given[1].val()).sum()
        };
        let error = replica.backward(&model, 1, forward).unwrap_err();
        assert!(error.to_string().ends_with("this pass has had \"1\" already"), "{error}");
    });
}
