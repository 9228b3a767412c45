//! The state of a candle model and its optimiser, for checkpoints and newcomers.

use std::iter::zip;

use candle_core::{Tensor, Var};
use candle_nn::{Optimizer, SGD};

use self::sealed::{AnyOptimizer, Kept};
use super::{Replica, ShardedOptimizer};
use crate::error::refuse;
use crate::pace::CALL_COST;
use crate::state::{Array, Context, Holder, OptimizerState, stored_dtype};
use crate::{Piece, Result};

/// The name under which [`Resumable::updates`] is saved.
const UPDATES: &str = "updates";

/// An optimiser that shows its state, so that the state can be saved and sent to a newcomer.
///
/// [`AdamW`](super::AdamW) and candle's [`SGD`] have this trait. Settings such as the learning rate are not part of
/// the state: the program sets them.
pub trait Resumable: Optimizer {
    /// The names of the tensors that it keeps for each variable. None may contain a `/`.
    const TENSORS: &[&str];

    /// Those tensors of `var` in the order of their names, or none if it does not update `var`. Loading overwrites them.
    fn tensors(&self, var: &Var) -> Vec<Var>;

    /// Its count of updates, if it keeps one.
    fn updates(&mut self) -> Option<&mut u64> {
        None
    }
}

impl Resumable for SGD {
    const TENSORS: &[&str] = &[];

    fn tensors(&self, _var: &Var) -> Vec<Var> {
        Vec::new()
    }
}

impl Replica {
    /// Prepares a step and returns its number, as [`Synchronizer::next_step`](crate::Synchronizer::next_step) does.
    /// `optimizer` is a [`Resumable`], or a [`ShardedOptimizer`] of one.
    #[doc = cancel_safety!(step)]
    pub async fn next_step(&mut self, optimizer: &mut impl AnyOptimizer) -> Result<usize> {
        let mut lent = Lent::new("next_step", &self.vars, optimizer, self.sync.is_sharded())?;
        self.sync.next_step_of(&mut lent).await
    }

    /// Writes a checkpoint now, as [`Synchronizer::save`](crate::Synchronizer::save) does.
    #[doc = cancel_safety!(step)]
    pub async fn save(&mut self, optimizer: &mut impl AnyOptimizer) -> Result<()> {
        let mut lent = Lent::new("save", &self.vars, optimizer, self.sync.is_sharded())?;
        self.sync.save_from(&mut lent).await
    }

    /// Ends DiLoCo with the same weights on all ranks, as [`Synchronizer::average_weights`](crate::Synchronizer::average_weights) does.
    #[doc = cancel_safety!(step)]
    pub async fn average_weights(&mut self) -> Result<()> {
        // Only the weights are touched, so any optimiser will do.
        let optimizer = &mut SGD::new(Vec::new(), 0.0)?;
        self.sync.average_weights_of(&mut Lent { vars: &self.vars, optimizer }).await
    }
}

mod sealed {
    use super::{Piece, Result, Var};

    /// What an optimiser keeps.
    pub struct Kept {
        pub tensors: &'static [&'static str],
        pub is_sharded: bool,
    }

    /// A [`Resumable`](super::Resumable), or a [`ShardedOptimizer`](super::ShardedOptimizer) of one.
    pub trait AnyOptimizer {
        const KEPT: Kept;

        /// The tensors of a piece of `var`.
        fn tensors_of(&self, piece: &Piece, var: &Var) -> Vec<Var>;

        fn update_count(&mut self) -> Option<&mut u64>;

        /// Gets ready to hold the state of exactly these pieces of `vars`.
        fn make_room(&mut self, pieces: &[Piece], vars: &[Var]) -> Result<()>;
    }
}

impl<O: Resumable> AnyOptimizer for O {
    const KEPT: Kept = Kept { tensors: O::TENSORS, is_sharded: false };

    fn tensors_of(&self, _piece: &Piece, var: &Var) -> Vec<Var> {
        self.tensors(var)
    }

    fn update_count(&mut self) -> Option<&mut u64> {
        self.updates()
    }

    fn make_room(&mut self, _pieces: &[Piece], _vars: &[Var]) -> Result<()> {
        Ok(())
    }
}

impl<O: Resumable<Config: Clone>> AnyOptimizer for ShardedOptimizer<O> {
    const KEPT: Kept = Kept { tensors: O::TENSORS, is_sharded: true };

    fn tensors_of(&self, piece: &Piece, _var: &Var) -> Vec<Var> {
        let Some(var) = self.vars.get(piece) else { return Vec::new() };
        self.optimizers.iter().flat_map(|optimizer| optimizer.tensors(var)).collect()
    }

    /// The oldest optimiser has made every update.
    fn update_count(&mut self) -> Option<&mut u64> {
        self.optimizers.first_mut()?.updates()
    }

    fn make_room(&mut self, pieces: &[Piece], vars: &[Var]) -> Result<()> {
        self.optimizers.clear();
        collectix::dispose(std::mem::take(&mut self.vars));
        self.add_pieces(pieces, vars)
    }
}

struct Lent<'a, O> {
    vars: &'a [Var],
    optimizer: &'a mut O,
}

impl<'a, O: AnyOptimizer> Lent<'a, O> {
    fn new(call: &str, vars: &'a [Var], optimizer: &'a mut O, is_sharded: bool) -> Result<Self> {
        match (is_sharded, O::KEPT.is_sharded) {
            (true, false) => refuse!("{call}: the replica is sharded, so this needs its `ShardedOptimizer`"),
            (false, true) => refuse!("{call}: a `ShardedOptimizer` needs `Options::sharded(true)`"),
            _ => {}
        }
        if let Some(name) = O::KEPT.tensors.iter().find(|name| name.contains('/')) {
            refuse!("{call}: the name {name:?} of the optimiser's state may not contain a `/`");
        }
        Ok(Self { vars, optimizer })
    }

    fn named_tensors(&self, piece: &Piece) -> Result<Vec<(&'static str, Var)>> {
        let (names, tensors) =
            (O::KEPT.tensors, self.optimizer.tensors_of(piece, &self.vars[piece.parameter()]));
        if !tensors.is_empty() && tensors.len() != names.len() {
            refuse!("the optimiser has {} tensors for a variable, and names {names:?}", tensors.len());
        }
        Ok(zip(names.iter().copied(), tensors).collect())
    }
}

impl<O: AnyOptimizer> Holder for Lent<'_, O> {
    fn contents(&self) -> Vec<String> {
        O::KEPT.tensors.iter().map(|&name| name.into()).collect()
    }

    async fn read_weights(&mut self, parameters: &[usize], context: &mut Context<'_>) -> Result<Vec<Array>> {
        let mut arrays = Vec::new();
        for &parameter in parameters {
            arrays.push(read(&self.vars[parameter], context).await?);
        }
        Ok(arrays)
    }

    async fn write_weights(
        &mut self,
        parameters: &[usize],
        arrays: Vec<Array>,
        context: &mut Context<'_>,
    ) -> Result<()> {
        for (&parameter, array) in zip(parameters, arrays) {
            write(&self.vars[parameter], array, context).await?;
        }
        Ok(())
    }

    async fn read_optimizer(&mut self, context: &mut Context<'_>) -> Result<OptimizerState> {
        let mut state = OptimizerState::default();
        for piece in context.pieces {
            for (name, tensor) in self.named_tensors(piece)? {
                state.add(piece, name, read(&tensor, context).await?);
            }
        }
        if let Some(updates) = self.optimizer.update_count() {
            state.values.insert(UPDATES.into(), Array::from_value(updates)?);
        }
        Ok(state)
    }

    async fn write_optimizer(&mut self, state: OptimizerState, context: &mut Context<'_>) -> Result<()> {
        self.optimizer.make_room(context.pieces, self.vars)?;
        if let Some(updates) = self.optimizer.update_count() {
            *updates = state.values.get(UPDATES).map_or(Ok(0), |saved| saved.to_value(UPDATES))?;
        }
        for piece in context.pieces {
            let runs = state.runs.get(&piece.parameter()).map_or(&[][..], Vec::as_slice);
            for (name, tensor) in self.named_tensors(piece)? {
                match runs.iter().find(|run| run.name == name && run.start == piece.range().start) {
                    Some(run) => write(&tensor, run.array.clone(), context).await?,
                    None => context.pacer.spend(CALL_COST).await,
                }
            }
        }
        Ok(())
    }
}

/// A variable is shared and not borrowed, so the worker can copy a large one.
async fn read(var: &Var, context: &mut Context<'_>) -> Result<Array> {
    let tensor = var.as_detached_tensor();
    let copy = move || {
        let mut bytes = Vec::with_capacity(tensor.elem_count() * tensor.dtype().size_in_bytes());
        tensor.write_bytes(&mut bytes)?;
        Ok(Array::new(stored_dtype(tensor.dtype().as_str())?, tensor.dims().to_vec(), bytes))
    };
    context.convert(var.elem_count(), copy).await?
}

async fn write(var: &Var, array: Array, context: &mut Context<'_>) -> Result<()> {
    if array.len() != var.elem_count() || array.dtype != stored_dtype(var.dtype().as_str())? {
        refuse!("a saved tensor is {:?} × {}, and is to go into {var:?}", array.shape, array.dtype);
    }
    let (dtype, shape, device) = (var.dtype(), var.dims().to_vec(), var.device().clone());
    let make = move || Tensor::from_raw_buffer(&array.bytes, dtype, &shape, &device);
    // The variable itself changes on this thread, so that it never changes after the future is dropped.
    var.set(&context.convert(var.elem_count(), make).await??)?;
    Ok(())
}
