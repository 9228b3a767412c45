//! candle's tensor-parallel layers, against whole `candle_nn::Linear` layers.

use std::thread;

use candle_core::{CpuStorage, DType, Device, Module, Result, Storage, Tensor, Var};
use candle_nn::{Linear, Optimizer, SGD};
use collectix::Group;
use collectix_train::candle::{ColumnParallelLinear, RowParallelLinear, Split};

use crate::noise;

const CPU: &Device = &Device::Cpu;

/// The layers block, so each rank needs a thread.
fn on_threads(ranks: usize, run: impl Fn(Group) -> Result<()> + Sync) {
    thread::scope(|scope| {
        for group in collectix::local(ranks).unwrap() {
            scope.spawn(|| run(group).unwrap());
        }
    });
}

fn random(seed: usize, shape: &[usize]) -> Tensor {
    Tensor::from_vec(noise(seed, shape.iter().product()), shape, CPU).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_dtype(DType::F32).unwrap().to_vec1().unwrap()
}

#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f32) {
    assert_eq!(actual.dims(), expected.dims());
    let (actual, expected) = (values(actual), values(expected));
    let is_close = actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(is_close, "{actual:?} is not {expected:?}");
}

#[track_caller]
fn assert_refused<T>(result: std::result::Result<T, impl ToString>, reason: &str) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(message.contains(reason), "{message}");
}

/// The weight and bias of a layer from 5 features to 7, then of one from 7 to 4. No rank count here divides 7.
fn perceptron() -> [Tensor; 4] {
    [random(1, &[7, 5]), random(2, &[7]), random(3, &[4, 7]), random(4, &[4])]
}

#[test]
fn a_perceptron_gives_the_unsharded_output_for_every_type_and_batch_shape() {
    let types = [(DType::F64, 1e-6), (DType::F32, 1e-6), (DType::F16, 2e-3), (DType::BF16, 1e-2)];
    for ranks in 1..=3 {
        on_threads(ranks, |group| {
            let [w1, b1, w2, b2] = perceptron();
            let whole = [Linear::new(w1, Some(b1)), Linear::new(w2, Some(b2))];
            let inputs = [
                random(5, &[5]),
                random(5, &[3, 5]),
                random(5, &[4, 5]).narrow(0, 1, 2)?,
                random(5, &[2, 5, 3]).t()?,
                random(5, &[2, 1, 3, 2, 5]),
            ];
            for (dtype, tolerance) in types {
                let [w1, b1, w2, b2] = perceptron().map(|tensor| tensor.to_dtype(dtype).unwrap());
                let up = ColumnParallelLinear::new(&group, &w1, Some(&b1), Split::new())?;
                let down = RowParallelLinear::new(&group, &w2, Some(&b2), Split::new())?;
                let gathering = up.clone().gather_output(true);
                for input in &inputs {
                    let batch = &input.dims()[..input.rank() - 1];
                    let hidden = input.reshape(((), 5))?.apply(&whole[0])?;
                    let expected = hidden.tanh()?.apply(&whole[1])?;

                    let input = input.to_dtype(dtype)?;
                    let (gathered, output) =
                        (input.apply(&gathering)?, input.apply(&up)?.tanh()?.apply(&down)?);
                    assert_eq!((gathered.dtype(), output.dtype()), (dtype, dtype));
                    assert_close(&gathered, &hidden.reshape([batch, &[7]].concat())?, tolerance);
                    assert_close(&output, &expected.reshape([batch, &[4]].concat())?, tolerance);
                }
                let empty = Tensor::zeros((2, 0, 5), dtype, CPU)?;
                assert_eq!(empty.apply(&gathering)?.dims(), [2, 0, 7]);
                assert_eq!(empty.apply(&up)?.apply(&down)?.dims(), [2, 0, 4]);
            }
            Ok(())
        });
    }
}

#[test]
fn a_fused_weight_is_divided_by_whole_heads_and_gathered_in_its_own_order() {
    // Three heads, each with two query features, one key feature and one value feature.
    let split = Split::new().heads(3).fused([6, 3, 3]);
    let shares: [&[f32]; 2] = [&[0., 1., 2., 3., 6., 7., 9., 10.], &[4., 5., 8., 11.]];
    on_threads(2, |group| {
        let numbers = Tensor::arange(0_f32, 12.0, CPU)?;
        let column =
            ColumnParallelLinear::new(&group, &numbers.unsqueeze(1)?, Some(&numbers), split.clone())?;
        let row = RowParallelLinear::new(&group, &numbers.unsqueeze(0)?, None, split.clone())?;
        for shard in [column.weight(), column.bias().unwrap(), row.weight()] {
            assert_eq!(values(shard), shares[group.rank()]);
        }
        let output = Tensor::new(&[[1_f32], [9.0]], CPU)?.apply(&column.gather_output(true))?;
        assert_close(&output, &Tensor::stack(&[(&numbers * 2.0)?, (&numbers * 10.0)?], 0)?, 0.0);
        Ok(())
    });
}

#[test]
fn a_layer_keeps_a_contiguous_copy_of_its_share_and_no_more() {
    on_threads(3, |group| {
        let share = [3, 2, 2][group.rank()];
        let bias = random(2, &[20]).narrow(0, 4, 7)?;
        for weight in [random(1, &[7, 7]), random(1, &[7, 7]).t()?] {
            let column = ColumnParallelLinear::new(&group, &weight, Some(&bias), Split::new())?;
            let row = RowParallelLinear::new(&group, &weight, Some(&bias), Split::new())?;
            let kept = [column.weight(), column.bias().unwrap(), row.weight(), row.bias().unwrap()];
            for (tensor, len) in kept.into_iter().zip([share * 7, share, share * 7, 7]) {
                let (storage, layout) = tensor.storage_and_layout();
                let Storage::Cpu(CpuStorage::F32(stored)) = &*storage else { panic!("not f32 on the CPU") };
                assert_eq!((stored.len(), layout.contiguous_offsets()), (len, Some((0, len))));
            }
        }
        Ok(())
    });
}

/// The input is trained too. It reaches the loss through a residual connection as well as through the layers.
#[test]
fn training_takes_the_same_steps_as_unsharded_training() {
    fn train(layers: [&dyn Module; 3], mut vars: Vec<Var>) -> Result<[Tensor; 2]> {
        let input = Var::from_tensor(&random(5, &[2, 3, 5]))?;
        vars.push(input.clone());
        let [up, down, head] = layers;
        let model = || head.forward(&(down.forward(&up.forward(&input)?.tanh()?)? + input.narrow(2, 0, 4)?)?);
        let mut optimizer = SGD::new(vars, 0.5)?;
        for _ in 0..3 {
            optimizer.backward_step(&(model()? - random(6, &[2, 3, 9]))?.sqr()?.mean_all()?)?;
        }
        Ok([model()?, input.as_tensor().clone()])
    }

    let head = random(7, &[9, 4]);
    let vars =
        Vec::from_iter(perceptron().iter().chain([&head]).map(|whole| Var::from_tensor(whole).unwrap()));
    let var = |index: usize| vars[index].as_tensor().clone();
    let whole =
        [Linear::new(var(0), Some(var(1))), Linear::new(var(2), Some(var(3))), Linear::new(var(4), None)];
    let expected = train([&whole[0], &whole[1], &whole[2]], vars).unwrap();

    for ranks in 1..=3 {
        on_threads(ranks, |group| {
            let [w1, b1, w2, b2] = perceptron();
            let mut up = ColumnParallelLinear::new(&group, &w1, Some(&b1), Split::new())?;
            let mut down = RowParallelLinear::new(&group, &w2, Some(&b2), Split::new())?;
            let mut head = ColumnParallelLinear::new(&group, &head, None, Split::new().fused([4, 5]))?
                .gather_output(true);
            let vars = [up.make_trainable()?, down.make_trainable()?, head.make_trainable()?].concat();
            for (actual, expected) in train([&up, &down, &head], vars)?.iter().zip(&expected) {
                assert_close(actual, expected, 1e-5);
            }
            Ok(())
        });
    }
}

#[test]
fn bad_parameters_are_named() {
    on_threads(3, |group| {
        let (weight, bias) = (random(1, &[6, 6]), random(2, &[6]));
        let refused = |weight: &Tensor, bias: Option<&Tensor>, split: Split, reason: &str| {
            assert_refused(ColumnParallelLinear::new(&group, weight, bias, split.clone()), reason);
            assert_refused(RowParallelLinear::new(&group, weight, bias, split), reason);
        };
        let even = Split::new;
        refused(&bias, None, even(), "neither of them zero, and got [6]");
        refused(&random(1, &[6, 0]), None, even(), "neither of them zero, and got [6, 0]");
        refused(&weight.to_dtype(DType::I64)?, None, even(), "the weight is I64");
        refused(&weight, Some(&random(2, &[5])), even(), "the bias needs the shape [6], and got [5]");
        refused(&weight, Some(&bias.to_dtype(DType::F16)?), even(), "the bias is F16, and the weight is F32");
        refused(&Var::from_tensor(&weight)?.t()?, None, even(), "make_trainable");
        refused(&weight, Some(Var::from_tensor(&bias)?.as_tensor()), even(), "make_trainable");
        refused(&random(1, &[2, 2]), None, even(), "2 features cannot be divided among 3 ranks");
        refused(&weight, None, even().heads(2), "2 heads cannot be divided among 3 ranks");
        refused(&weight, None, even().heads(0), "0 heads cannot be divided among 3 ranks");
        refused(&weight, None, even().heads(4), "6 features cannot be divided into 4 heads");
        refused(&weight, None, even().heads(3).fused([6, 0]), "0 features cannot be divided into 3 heads");
        refused(&weight, None, even().fused([3, 4]), "[3, 4] do not add up to the weight's 6 features");
        Ok(())
    });
}

#[test]
fn a_bad_input_is_named_and_leaves_the_group_usable() {
    on_threads(2, |group| {
        let (weight, input) = (random(1, &[6, 6]), random(2, &[1, 6]));
        let column = ColumnParallelLinear::new(&group, &weight, None, Split::new())?;
        let row = RowParallelLinear::new(&group, &weight, None, Split::new())?;
        assert_refused(input.apply(&row), "needs the shape [.., 3], and got [1, 6]");
        assert_refused(input.t()?.apply(&column), "needs the shape [.., 6], and got [6, 1]");
        assert_refused(input.sum_all()?.apply(&column), "and got []");
        assert_refused(input.to_dtype(DType::F16)?.apply(&column), "the input is F16, and the layer is F32");

        let whole = Linear::new(weight, None);
        assert_close(&input.apply(&column)?.apply(&row)?, &input.apply(&whole)?.apply(&whole)?, 1e-6);
        Ok(())
    });
}

#[test]
fn an_error_names_the_rank_that_left_in_either_pass() {
    on_threads(2, |group| {
        if group.rank() == 1 {
            return Ok(());
        }
        let (weight, input) = (random(1, &[6, 6]), Var::from_tensor(&random(2, &[1, 6]))?);
        let column = ColumnParallelLinear::new(&group, &weight, None, Split::new())?;
        let row = RowParallelLinear::new(&group, &weight, None, Split::new())?;
        let share = input.apply(&column)?;
        assert_refused(share.apply(&row), "rank 1");
        assert_refused(share.sum_all()?.backward(), "rank 1");
        assert_refused(input.apply(&column.gather_output(true)), "rank 1");
        Ok(())
    });
}
