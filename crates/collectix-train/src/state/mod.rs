//! The state of training, apart from any framework: what a checkpoint stores and what a newcomer is sent.
//!
//! A [`Holder`] copies the state out of a program's model and optimiser, and back in. In between it is a
//! [`Snapshot`] in host memory, which [`format`] turns into the same bytes for a file and for the network.

mod array;
pub(crate) mod format;
mod lent;
mod optimizer;

use std::collections::BTreeMap;

use collectix::Group;

pub(crate) use self::array::{Array, stored_dtype};
pub use self::lent::State;
pub(crate) use self::optimizer::{OptimizerState, Run};
use crate::pace::{CALL_COST, Pacer, SLICE};
use crate::parameter::Spec;
use crate::{Piece, Result};

/// All of the state, or the part of it that one rank sends to another.
#[derive(Default)]
pub(crate) struct Snapshot {
    /// How many steps have been completed, which is also the sampler's position.
    pub step: u64,
    /// One for each parameter, or none at all.
    pub weights: Vec<Array>,
    pub optimizer: OptimizerState,
    /// What DiLoCo and error feedback keep, by the names that it has in a file.
    pub exchange: BTreeMap<String, Array>,
}

/// A program's model and optimiser, borrowed for one call.
pub(crate) trait Holder {
    /// The names of what the optimiser keeps. State can be loaded only where these are the same.
    fn contents(&self) -> Vec<String>;

    async fn read_weights(&mut self, parameters: &[usize], context: &mut Context<'_>) -> Result<Vec<Array>>;

    async fn write_weights(
        &mut self,
        parameters: &[usize],
        weights: Vec<Array>,
        context: &mut Context<'_>,
    ) -> Result<()>;

    /// The state of the context's pieces. A piece that has had no update may have none.
    async fn read_optimizer(&mut self, context: &mut Context<'_>) -> Result<OptimizerState>;

    /// Replaces all that the optimiser has. Each run of `state` covers one of the context's pieces.
    async fn write_optimizer(&mut self, state: OptimizerState, context: &mut Context<'_>) -> Result<()>;
}

/// What a [`Holder`] needs to know of the synchroniser.
pub(crate) struct Context<'a> {
    pub group: &'a Group,
    pub specs: &'a [Spec],
    /// This rank's pieces, oldest first.
    pub pieces: &'a [Piece],
    #[cfg_attr(not(feature = "burn"), expect(dead_code))]
    pub is_sharded: bool,
    pub pacer: &'a mut Pacer,
}

impl Context<'_> {
    /// Does some work on `len` elements, on another thread if they are many.
    pub async fn convert<T: Send + 'static>(
        &mut self,
        len: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        if len > SLICE {
            return Ok(self.group.run_on_worker(work).await?);
        }
        self.pacer.spend(CALL_COST + len).await;
        Ok(work())
    }

    /// Finds the piece that a run covers, by its parameter and its first element.
    pub fn pieces_by_start(&self) -> BTreeMap<(usize, usize), Piece> {
        self.pieces.iter().map(|piece| ((piece.parameter(), piece.range().start), piece.clone())).collect()
    }
}
