//! Linear layers whose weight is divided among the ranks, as in Megatron-LM.
//!
//! Constructors send nothing. A `forward` checks its input before it sends anything.

use std::sync::Arc;

use candle_core::{DType, Module, Tensor, Var};
use collectix::Group;

use super::exchange::{DTYPES, Exchange};
use super::split::{Assignment, Split};
use crate::Result;
use crate::error::refuse;

/// A linear layer in which each rank computes some of the output features.
///
/// Every rank passes the same input, of shape `[.., inputs]`, and gets its own features of the output. That takes no
/// communication, and is the input that a [`RowParallelLinear`] needs. So this perceptron costs one all-reduce:
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use collectix_train::candle::{ColumnParallelLinear, RowParallelLinear, Split};
///
/// let group = collectix::init().wait()?;
/// let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, &Device::Cpu);
/// let up = ColumnParallelLinear::new(&group, &ones(&[32, 2])?, None, Split::new())?;
/// let down = RowParallelLinear::new(&group, &ones(&[2, 32])?, Some(&ones(&[2])?), Split::new())?;
///
/// let output = down.forward(&up.forward(&ones(&[2])?)?.relu()?)?;
/// assert_eq!(output.to_vec1::<f32>()?, [65.0, 65.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Collectives block the calling thread, and all ranks must call their layers in the same order. Gradients flow
/// through both kinds of layer, provided that every rank computes the same loss and calls `backward` on it.
#[derive(Clone, Debug)]
pub struct ColumnParallelLinear {
    shard: Shard,
    outputs: Arc<Assignment>,
    gather_output: bool,
}

impl ColumnParallelLinear {
    /// Copies this rank's share of a whole `weight` and `bias`, which can then be freed.
    ///
    /// The shapes are `[outputs, inputs]` and `[outputs]`, as in `candle_nn::Linear`, and `split` divides the outputs.
    /// All ranks must pass the same arguments. The type is `f64`, `f32`, `f16` or `bf16`. On a CPU, a `bf16` shard is
    /// kept as `f32`, because candle cannot multiply `bf16` there.
    ///
    /// A tensor that tracks gradients is refused, because the copy would not follow its updates. See
    /// [`make_trainable`](Self::make_trainable).
    pub fn new(group: &Group, weight: &Tensor, bias: Option<&Tensor>, split: Split) -> Result<Self> {
        let (outputs, _) = check_parameters(weight, bias)?;
        let outputs = split.assign(outputs, group.size())?;
        let cut = |whole| outputs.cut(whole, 0, group.rank());
        let shard = Shard::new(group, cut(weight)?, bias.map(cut).transpose()?)?;
        Ok(Self { shard, outputs: Arc::new(outputs), gather_output: false })
    }

    /// Whether `forward` ends with an all-gather, which gives every rank the whole output in the order of the whole
    /// weight. The default is `false`.
    #[must_use]
    pub fn gather_output(self, gather_output: bool) -> Self {
        Self { gather_output, ..self }
    }

    /// This rank's share of the weight, of shape `[its outputs, inputs]`.
    pub fn weight(&self) -> &Tensor {
        &self.shard.weight
    }

    /// This rank's share of the bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.shard.bias.as_ref()
    }

    /// Turns this rank's weight and bias into variables, and returns them in that order for an optimiser.
    /// Until then they are constants.
    pub fn make_trainable(&mut self) -> Result<Vec<Var>> {
        self.shard.make_trainable()
    }
}

impl Module for ColumnParallelLinear {
    fn forward(&self, input: &Tensor) -> candle_core::Result<Tensor> {
        let Self { shard, outputs, gather_output } = self;
        let rows = shard.rows_of(input, "a column-parallel layer takes the whole input")?;
        let rows = Exchange::Replicate(shard.group.clone()).apply(&rows)?;
        let mut output = shard.finish(rows.matmul(&shard.weight.t()?)?)?;
        if *gather_output {
            output = Exchange::Gather(shard.group.clone(), outputs.clone()).apply(&output)?;
        }
        with_batch_of(input, &output)
    }
}

/// A linear layer in which each rank multiplies some of the input features.
///
/// Each rank passes its own features, of shape `[.., its inputs]`, as a [`ColumnParallelLinear`] with the same
/// [`Split`] gives them. An all-reduce sums the products, and the bias is added once, after that. Every rank gets the
/// whole output, with the same bits. [`ColumnParallelLinear`] has an example, and the rules for both layers.
#[derive(Clone, Debug)]
pub struct RowParallelLinear {
    shard: Shard,
}

impl RowParallelLinear {
    /// Copies this rank's share of a whole `weight`, and all of `bias`.
    ///
    /// The arguments are those of [`ColumnParallelLinear::new`], except that `split` divides the inputs.
    pub fn new(group: &Group, weight: &Tensor, bias: Option<&Tensor>, split: Split) -> Result<Self> {
        let (_, inputs) = check_parameters(weight, bias)?;
        let weight = split.assign(inputs, group.size())?.cut(weight, 1, group.rank())?;
        Ok(Self { shard: Shard::new(group, weight, bias.map(Tensor::force_contiguous).transpose()?)? })
    }

    /// This rank's share of the weight, of shape `[outputs, its inputs]`.
    pub fn weight(&self) -> &Tensor {
        &self.shard.weight
    }

    /// The whole bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.shard.bias.as_ref()
    }

    /// Turns this rank's weight and bias into variables, and returns them in that order for an optimiser.
    /// Until then they are constants. The bias gets the same gradient on every rank.
    pub fn make_trainable(&mut self) -> Result<Vec<Var>> {
        self.shard.make_trainable()
    }
}

impl Module for RowParallelLinear {
    fn forward(&self, input: &Tensor) -> candle_core::Result<Tensor> {
        let shard = &self.shard;
        let rows = shard.rows_of(input, "a row-parallel layer takes only its rank's share of the input")?;
        let sum = Exchange::Sum(shard.group.clone()).apply(&rows.matmul(&shard.weight.t()?)?)?;
        with_batch_of(input, &shard.finish(sum)?)
    }
}

/// What one rank holds of a layer.
#[derive(Clone, Debug)]
struct Shard {
    group: Group,
    weight: Tensor,
    bias: Option<Tensor>,
    /// The type of inputs and outputs. The weight and the bias may be wider.
    dtype: DType,
}

impl Shard {
    fn new(group: &Group, weight: Tensor, bias: Option<Tensor>) -> Result<Self> {
        let dtype = weight.dtype();
        let stored = if dtype == DType::BF16 && weight.device().is_cpu() { DType::F32 } else { dtype };
        let bias = bias.map(|bias| bias.to_dtype(stored)).transpose()?;
        Ok(Self { group: group.clone(), weight: weight.to_dtype(stored)?, bias, dtype })
    }

    fn make_trainable(&mut self) -> Result<Vec<Var>> {
        let mut vars = Vec::new();
        for tensor in [&mut self.weight].into_iter().chain(&mut self.bias) {
            let var = Var::from_tensor(tensor)?;
            *tensor = var.as_tensor().clone();
            vars.push(var);
        }
        Ok(vars)
    }

    /// Checks `input`, and flattens it to a matrix of the weight's type. `rule` explains a wrong shape.
    fn rows_of(&self, input: &Tensor, rule: &str) -> Result<Tensor> {
        let (features, dims) = (self.weight.dim(1)?, input.dims());
        if dims.last() != Some(&features) {
            refuse!("{rule}: rank {} needs the shape [.., {features}], and got {dims:?}", self.group.rank());
        }
        if input.dtype() != self.dtype {
            refuse!("the input is {:?}, and the layer is {:?}", input.dtype(), self.dtype);
        }
        Ok(input.reshape((input.elem_count() / features, features))?.to_dtype(self.weight.dtype())?)
    }

    /// Adds the bias, and rounds to the layer's type.
    fn finish(&self, product: Tensor) -> candle_core::Result<Tensor> {
        match &self.bias {
            Some(bias) => product.broadcast_add(bias)?.to_dtype(self.dtype),
            None => product.to_dtype(self.dtype),
        }
    }
}

/// Returns the numbers of output and input features.
fn check_parameters(weight: &Tensor, bias: Option<&Tensor>) -> Result<(usize, usize)> {
    let &[outputs @ (1..), inputs @ (1..)] = weight.dims() else {
        refuse!(
            "a weight needs the shape [outputs, inputs], neither of them zero, and got {:?}",
            weight.dims()
        );
    };
    if !DTYPES.contains(&weight.dtype()) {
        refuse!("the weight is {:?}, and must be one of {DTYPES:?}", weight.dtype());
    }
    if let Some(bias) = bias {
        if bias.dims() != [outputs] {
            refuse!("the bias needs the shape [{outputs}], and got {:?}", bias.dims());
        }
        if bias.dtype() != weight.dtype() {
            refuse!("the bias is {:?}, and the weight is {:?}", bias.dtype(), weight.dtype());
        }
    }
    if weight.track_op() || bias.is_some_and(Tensor::track_op) {
        refuse!(
            "the weight or bias tracks gradients, but the layer keeps a copy that would not be trained with it: \
             pass `tensor.detach()`, and train the variables that `make_trainable` returns"
        );
    }
    Ok((outputs, inputs))
}

/// Gives the rows of `output` the leading dimensions of `input`.
fn with_batch_of(input: &Tensor, output: &Tensor) -> candle_core::Result<Tensor> {
    output.reshape([&input.dims()[..input.rank() - 1], &[output.dim(1)?]].concat())
}
