//! The adapter for burn.

use burn::grad_clipping::GradientClippingConfig;
use burn::module::{Module, Param, ParamGroup, ParamId, RunningState};
use burn::nn::LinearConfig;
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer, SgdConfig};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use collectix::Group;
use collectix_train::burn::Replica;
use collectix_train::{Options, Result, Step};

use crate::{Batch, EPSILON, HIDDEN, INPUTS, LEARNING_RATE, Learner, WEIGHT_DECAY, noise, on_ranks};

crate::both::tests!(Burn);

struct Burn {
    model: [Param<Tensor<2>>; 4],
    optimizer: ModuleOptimizer,
    replica: Option<Replica>,
}

impl Burn {
    fn grads(&self, samples: &[usize]) -> GradientsParams {
        if samples.is_empty() {
            return GradientsParams::new();
        }
        let (batch, [first, second, rare, _]) = (Batch::of(samples), self.model.each_ref().map(Param::val));
        let rows = |values| matrix(values, samples.len());
        let mut outputs = rows(batch.inputs).matmul(first).tanh().matmul(second);
        if let Some(uses) = batch.rare {
            outputs = outputs + rows(uses).matmul(rare);
        }
        GradientsParams::from_grads((outputs - rows(batch.targets)).square().mean().backward(), &self.model)
    }
}

impl Learner for Burn {
    fn new(seed: usize) -> Self {
        let model = [(INPUTS, HIDDEN), (HIDDEN, 1), (1, 1), (1, 1)]
            .map(|(rows, columns)| Param::from_tensor(matrix(noise(seed, rows * columns), rows)));
        let config = AdamWConfig::new().with_epsilon(EPSILON as f32).with_weight_decay(WEIGHT_DECAY as f32);
        Self { model, optimizer: config.init(), replica: None }
    }

    fn step_alone(&mut self, samples: &[usize]) {
        self.model = self.optimizer.step(LEARNING_RATE, self.model.clone(), self.grads(samples));
    }

    async fn join(&mut self, group: &Group, options: Options) -> Result<()> {
        self.replica = Some(Replica::new(group, &mut self.model, options).await?);
        Ok(())
    }

    fn accumulate(&mut self, samples: &[usize]) -> Result<()> {
        let grads = self.grads(samples);
        self.replica.as_mut().unwrap().accumulate(&self.model, &grads, samples.len())
    }

    async fn step(&mut self, samples: &[usize], sharded: bool) -> Result<Step> {
        let mut grads = self.grads(samples);
        let (replica, model) = (self.replica.as_mut().unwrap(), &mut self.model);
        if sharded {
            return replica
                .step_sharded(&mut self.optimizer, LEARNING_RATE, model, &grads, samples.len())
                .await;
        }
        let step = replica.average(model, &mut grads, samples.len()).await?;
        *model = self.optimizer.step(LEARNING_RATE, model.clone(), grads);
        Ok(step)
    }

    async fn next_step(&mut self, _sharded: bool) -> Result<usize> {
        self.replica.as_mut().unwrap().next_step(&mut self.model, &mut self.optimizer).await
    }

    async fn save(&mut self, _sharded: bool) -> Result<()> {
        self.replica.as_mut().unwrap().save(&self.model, &self.optimizer).await
    }

    fn group(&self) -> &Group {
        self.replica.as_ref().unwrap().group()
    }

    fn weights(&self) -> Vec<f32> {
        self.model.iter().flat_map(|param| values(param.val())).collect()
    }
}

pub fn device() -> Device {
    Device::flex().autodiff()
}

pub fn matrix(values: Vec<f32>, rows: usize) -> Tensor<2> {
    let shape = [rows, values.len() / rows];
    Tensor::from_data(TensorData::new(values, shape), &device())
}

pub fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter().collect()
}

#[test]
fn a_different_model_is_named() {
    on_ranks(2, async |group| {
        let mut model = vec![LinearConfig::new(2, 3 + group.rank()).init(&device())];
        let error = Replica::new(&group, &mut model, Options::new()).await.unwrap_err();
        assert!(error.to_string().ends_with("rank 1 has \"0.weight\", [2, 4] × f32"), "{error}");
    });
}

#[test]
fn everything_in_a_model_is_broadcast_and_keeps_its_nature() {
    on_ranks(2, async |group| {
        let own = || matrix(vec![1.0 + group.rank() as f32], 1);
        let tied = Param::from_tensor(own().cast(DType::BF16));
        let counter = Param::initialized(
            ParamId::new(),
            Tensor::<1, Int>::from_data([7 + group.rank() as i32], &device()),
        );
        let mut model =
            (tied.clone(), tied, Param::from_tensor(own()).no_grad(), RunningState::new(own()), counter);
        let mut replica = Replica::new(&group, &mut model, Options::new()).await.unwrap();

        let (input, output, frozen, running, counter) = &model;
        assert_eq!([output.val(), frozen.val(), running.value()].map(values), [[1.0]; 3]);
        assert_eq!(counter.val().into_scalar::<i32>(), 7);
        assert!(input.is_require_grad() && !frozen.is_require_grad());

        let mut grads =
            GradientsParams::from_grads((input.val() + output.val() * 2.0).sum().backward(), &model);
        replica.average(&model, &mut grads, 1).await.unwrap();
        let average = grads.get::<2>(input.id).unwrap();
        assert_eq!((grads.len(), average.dtype(), values(average)), (1, DType::BF16, vec![3.0]));
    });
}

#[test]
fn a_checkpoint_restores_everything_in_a_model_and_refuses_another_optimiser() {
    let folder = tempfile::tempdir().unwrap();
    on_ranks(1, async |group| {
        let start = async |value: f32| {
            let own = || matrix(vec![value], 1);
            let counter = Tensor::<1, Int>::from_data([value as i32], &device());
            let flags = Param::initialized(ParamId::new(), counter.clone().greater_elem(1));
            let narrow = Param::from_tensor(own().cast(DType::BF16));
            let mut model =
                (narrow, RunningState::new(own()), Param::initialized(ParamId::new(), counter), flags);
            let options = Options::new().checkpoints(folder.path(), 10);
            (Replica::new(&group, &mut model, options).await.unwrap(), model)
        };
        let ((mut replica, mut model), mut adam) = (start(4.0).await, AdamWConfig::new().init());
        replica.next_step(&mut model, &mut adam).await.unwrap();
        let mut grads = GradientsParams::from_grads(model.0.val().sum().backward(), &model);
        replica.average(&model, &mut grads, 1).await.unwrap();
        model = adam.step(1.0, model, grads);
        replica.save(&model, &adam).await.unwrap();

        let (mut replica, mut loaded) = start(0.0).await;
        let error = replica.next_step(&mut loaded, &mut SgdConfig::new().init()).await.unwrap_err();
        assert!(error.to_string().contains("another kind of optimiser"), "{error}");
        assert_eq!(replica.next_step(&mut loaded, &mut AdamWConfig::new().init()).await.unwrap(), 1);
        let (narrow, running, counter, flags) = loaded;
        assert!(narrow.is_require_grad() && narrow.dtype() == DType::BF16);
        assert_eq!([narrow.val(), running.value()].map(values), [values(model.0.val()), vec![4.0]]);
        assert_eq!((counter.val().into_scalar::<i32>(), flags.val().into_scalar::<bool>()), (4, true));
    });
}

#[test]
fn a_model_that_has_changed_is_refused() {
    on_ranks(1, async |group| {
        let linear = |outputs| LinearConfig::new(2, outputs).init(&device());
        let mut model = linear(3);
        model.bias = model.bias.no_grad();
        let mut replica = Replica::new(&group, &mut model, Options::new()).await.unwrap();
        let mut refusal =
            |model: Vec<_>| replica.accumulate(&model, &GradientsParams::new(), 1).unwrap_err().to_string();
        assert!(refusal(vec![]).contains("has 0 parameters, and had 2"));
        assert!(refusal(vec![linear(4)]).contains("and had \"weight\", [2, 3] × f32"));

        let model = model.unfreeze();
        let grads =
            GradientsParams::from_grads(model.forward(matrix(vec![1.0; 2], 1)).sum().backward(), &model);
        assert!(
            replica.accumulate(&model, &grads, 1).unwrap_err().to_string().contains("\"bias\" was frozen")
        );
    });
}

#[test]
fn a_sharded_optimiser_keeps_its_groups_and_must_not_clip() {
    on_ranks(3, async |group| {
        let mut model = [(); 2].map(|()| Param::from_tensor(matrix(vec![1.0; 6], 2)));
        let mut replica = Replica::new(&group, &mut model, Options::new().sharded(true)).await.unwrap();
        let grads = GradientsParams::from_grads((model[0].val() + model[1].val()).sum().backward(), &model);

        let mut clipping =
            SgdConfig::new().with_gradient_clipping(Some(GradientClippingConfig::Norm(1.0))).init();
        let error = replica.step_sharded(&mut clipping, 0.5, &mut model, &grads, 1).await.unwrap_err();
        assert!(error.to_string().contains("use `Options::clip_norm`"), "{error}");

        let decaying =
            SgdConfig::new().with_weight_decay(Some(burn::optim::decay::WeightDecayConfig::new(2.0)));
        let second = ParamGroup::from_ids(vec![model[1].id]);
        let mut optimizer = SgdConfig::new().init().with_group(second, decaying.build(), None);
        replica.step_sharded(&mut optimizer, 0.5, &mut model, &grads, 1).await.unwrap();
        assert_eq!(model.map(|param| values(param.val())), [[0.5; 6], [-0.5; 6]]);
    });
}

#[test]
fn sharding_divides_the_optimiser_state() {
    let saved_bytes = |ranks| {
        on_ranks(ranks, async |group| {
            let mut model = Param::from_tensor(matrix(vec![1.0; 10_000], 100));
            let mut replica = Replica::new(&group, &mut model, Options::new().sharded(true)).await.unwrap();
            let grads = GradientsParams::from_grads(model.val().sum().backward(), &model);
            let mut optimizer = AdamWConfig::new().init();
            replica.step_sharded(&mut optimizer, 0.1, &mut model, &grads, 1).await.unwrap();
            optimizer.into_bytes().unwrap().len()
        })
    };
    for ranks in [1, 4] {
        // Two moments of four bytes for each weight, and a header.
        assert!(saved_bytes(ranks).iter().all(|bytes| (0..2000).contains(&(bytes - 80_000 / ranks))));
    }
}
