//! The adapter for candle.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW, SGD, VarMap};
use collectix::Group;
use collectix_train::candle::{AdamW, Replica, ShardedOptimizer};
use collectix_train::{Options, Result, Step};

use crate::{Batch, EPSILON, HIDDEN, INPUTS, LEARNING_RATE, Learner, WEIGHT_DECAY, noise, on_ranks};

pub const CPU: &Device = &Device::Cpu;

crate::both::tests!(Candle);

struct Candle {
    vars: [Var; 4],
    stock: candle_nn::AdamW,
    optimizer: AdamW,
    sharded: ShardedOptimizer<AdamW>,
    replica: Option<Replica>,
}

impl Candle {
    fn grads(&self, samples: &[usize]) -> candle_core::Result<GradStore> {
        if samples.is_empty() {
            return Ok(GradStore::default());
        }
        let (batch, [first, second, rare, _]) = (Batch::of(samples), &self.vars);
        let rows = |values| Tensor::from_vec(values, (samples.len(), ()), CPU);
        let mut outputs = rows(batch.inputs)?.matmul(first)?.tanh()?.matmul(second)?;
        if let Some(uses) = batch.rare {
            outputs = (outputs + rows(uses)?.matmul(rare)?)?;
        }
        (outputs - rows(batch.targets)?)?.sqr()?.mean_all()?.backward()
    }
}

impl Learner for Candle {
    fn new(seed: usize) -> Self {
        let vars = [(INPUTS, HIDDEN), (HIDDEN, 1), (1, 1), (1, 1)]
            .map(|(rows, columns)| Var::from_vec(noise(seed, rows * columns), (rows, columns), CPU).unwrap());
        let config =
            ParamsAdamW { lr: LEARNING_RATE, eps: EPSILON, weight_decay: WEIGHT_DECAY, ..Default::default() };
        let optimizer = AdamW::new(vars.to_vec(), config.clone()).unwrap();
        let stock = candle_nn::AdamW::new(vars.to_vec(), config.clone()).unwrap();
        Self { vars, stock, optimizer, sharded: ShardedOptimizer::new(config), replica: None }
    }

    fn step_alone(&mut self, samples: &[usize]) {
        self.stock.step(&self.grads(samples).unwrap()).unwrap();
    }

    async fn join(&mut self, group: &Group, options: Options) -> Result<()> {
        let map = map_of(["first", "second", "rare", "idle"].into_iter().zip(&self.vars));
        self.replica = Some(Replica::new(group, &map, options).await?);
        Ok(())
    }

    fn accumulate(&mut self, samples: &[usize]) -> Result<()> {
        let grads = self.grads(samples)?;
        self.replica.as_mut().unwrap().accumulate(&grads, samples.len())
    }

    async fn step(&mut self, samples: &[usize], sharded: bool) -> Result<Step> {
        let mut grads = self.grads(samples)?;
        let replica = self.replica.as_mut().unwrap();
        if sharded {
            return replica.step_sharded(&mut self.sharded, &grads, samples.len()).await;
        }
        let step = replica.average(&mut grads, samples.len()).await?;
        self.optimizer.step(&grads)?;
        Ok(step)
    }

    async fn next_step(&mut self, sharded: bool) -> Result<usize> {
        let replica = self.replica.as_mut().unwrap();
        if sharded {
            replica.next_step(&mut self.sharded).await
        } else {
            replica.next_step(&mut self.optimizer).await
        }
    }

    async fn save(&mut self, sharded: bool) -> Result<()> {
        let replica = self.replica.as_mut().unwrap();
        if sharded { replica.save(&mut self.sharded).await } else { replica.save(&mut self.optimizer).await }
    }

    fn group(&self) -> &Group {
        self.replica.as_ref().unwrap().group()
    }

    fn weights(&self) -> Vec<f32> {
        self.vars.iter().flat_map(|var| values(var)).collect()
    }
}

pub fn map_of<'a>(vars: impl IntoIterator<Item = (&'a str, &'a Var)>) -> VarMap {
    let map = VarMap::new();
    map.data().lock().unwrap().extend(vars.into_iter().map(|(name, var)| (name.into(), var.clone())));
    map
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

fn grads_of(var: &Var, gradient: Tensor) -> GradStore {
    let mut grads = GradStore::default();
    grads.insert(var, gradient);
    grads
}

#[test]
fn a_different_model_is_named() {
    on_ranks(2, async |group| {
        let var = Var::zeros((2, 3 + group.rank()), DType::F32, CPU).unwrap();
        let error = Replica::new(&group, &map_of([("head.weight", &var)]), Options::new()).await.unwrap_err();
        assert!(error.to_string().ends_with("rank 1 has \"head.weight\", [2, 4] × f32"), "{error}");
    });
}

#[test]
fn tied_narrow_and_integer_variables_and_a_strided_gradient_all_work() {
    on_ranks(2, async |group| {
        let tied = Var::zeros((2, 2), DType::BF16, CPU).unwrap();
        let counter = Var::new(&[i64::MAX - group.rank() as i64], CPU).unwrap();
        let map = map_of([("input", &tied), ("output", &tied), ("counter", &counter)]);
        let mut replica = Replica::new(&group, &map, Options::new().clip_norm(9.0)).await.unwrap();
        assert_eq!(counter.to_vec1::<i64>().unwrap(), [i64::MAX]);
        counter.set(&Tensor::new(&[7 + group.rank() as i64], CPU).unwrap()).unwrap();
        replica.broadcast().await.unwrap();
        assert_eq!(counter.to_vec1::<i64>().unwrap(), [7]);

        let gradient = Tensor::new(&[[0_f32, 3.0], [4.0, 0.0]], CPU).unwrap().t().unwrap();
        let mut grads = grads_of(&tied, gradient);
        assert_eq!(replica.average(&mut grads, 1).await.unwrap().norm(), Some(5.0));
        let average = grads.get(&tied).unwrap();
        assert_eq!((average.dtype(), values(average)), (DType::BF16, vec![0.0, 4.0, 3.0, 0.0]));
    });
}

#[test]
fn our_adamw_gives_the_bits_of_the_stock_one() {
    let (mut ours, mut stock) = (Candle::new(0), Candle::new(0));
    for step in 0..30 {
        let grads = ours.grads(&[step, step + 1]).unwrap();
        ours.optimizer.step(&grads).unwrap();
        stock.step_alone(&[step, step + 1]);
    }
    crate::both::assert_identical(&[ours.weights(), stock.weights()]);
    assert_ne!(ours.weights(), Candle::new(0).weights());
}

#[test]
fn a_checkpoint_restores_variables_of_any_type_and_refuses_another_optimiser() {
    let folder = tempfile::tempdir().unwrap();
    on_ranks(1, async |group| {
        let start = async |value: i64| {
            let counter = Var::new(&[value], CPU).unwrap();
            let narrow = Var::from_tensor(&counter.to_dtype(DType::BF16).unwrap().detach()).unwrap();
            let map = map_of([("input", &narrow), ("output", &narrow), ("counter", &counter)]);
            let replica = Replica::new(&group, &map, Options::new().checkpoints(folder.path(), 10)).await;
            (replica.unwrap(), AdamW::new_lr(vec![narrow.clone()], 0.1).unwrap(), narrow, counter)
        };
        let (mut replica, mut adam, ..) = start(1 << 60).await;
        replica.next_step(&mut adam).await.unwrap();
        replica.save(&mut adam).await.unwrap();

        let (mut replica, mut adam, narrow, counter) = start(0).await;
        let error = replica.next_step(&mut ShardedOptimizer::<SGD>::new(0.1)).await.unwrap_err();
        assert!(error.to_string().ends_with("needs `Options::sharded(true)`"), "{error}");
        let error = replica.next_step(&mut SGD::empty(0.1).unwrap()).await.unwrap_err();
        assert!(
            error.to_string().ends_with("[first_moment, second_moment], and this program's keeps []"),
            "{error}"
        );
        replica.next_step(&mut adam).await.unwrap();
        assert_eq!((values(&narrow), counter.to_vec1().unwrap()), (vec![2_f32.powi(60)], vec![1_i64 << 60]));
    });
}

#[test]
fn a_variable_that_comes_after_the_replica_is_refused() {
    on_ranks(1, async |group| {
        let map = map_of([("early", &Var::new(0_f32, CPU).unwrap())]);
        let mut replica = Replica::new(&group, &map, Options::new()).await.unwrap();
        map.get(1, "late", candle_nn::init::ZERO, DType::F32, CPU).unwrap();
        let error = replica.average(&mut GradStore::default(), 1).await.unwrap_err();
        assert!(error.to_string().contains("has 2 variables, and had 1"), "{error}");
    });
}

#[test]
fn a_sharded_optimiser_has_its_share_and_follows_the_learning_rate() {
    on_ranks(3, async |group| {
        let var = Var::zeros(12, DType::F32, CPU).unwrap();
        let mut replica =
            Replica::new(&group, &map_of([("w", &var)]), Options::new().sharded(true)).await.unwrap();
        let (mut optimizer, grads) =
            (ShardedOptimizer::<SGD>::new(1.0), grads_of(&var, var.ones_like().unwrap()));
        replica.step_sharded(&mut optimizer, &grads, 1).await.unwrap();
        optimizer.set_learning_rate(0.5);
        replica.step_sharded(&mut optimizer, &grads, 1).await.unwrap();
        assert_eq!(values(&var), [-1.5; 12]);
        assert_eq!(format!("{optimizer:?}"), "ShardedOptimizer { weights: 4, .. }");
    });
}
