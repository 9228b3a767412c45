//! The method: after a warm-up, seven batches of back-to-back calls, each begun with a barrier. A
//! batch's figure is the slowest rank's time per call, and the result is the median batch.

use std::time::Instant;

use collectix::{Group, ReduceOp};

use super::route::Route;
use crate::Outcome;
use crate::workload::{Api, Number, Trial};

const BATCHES: usize = 7;
const BATCH_SECONDS: f64 = 0.04;

pub struct Figure {
    /// The size of the whole buffer, after rounding to elements and parts.
    pub bytes: usize,
    pub seconds: f64,
    pub route: Route,
}

/// One rank's side of what is timed.
pub trait Timed {
    fn bytes(&self) -> usize;
    /// Makes calls back to back.
    fn repeat(&mut self, api: Api, calls: usize) -> collectix::Result<()>;
    fn check(&mut self, api: Api) -> Outcome;
    /// Whether its check may end with a collective that was timed.
    fn is_collective(&self) -> bool {
        false
    }
}

impl<T: Number> Timed for Trial<T> {
    fn bytes(&self) -> usize {
        self.bytes()
    }

    fn repeat(&mut self, api: Api, calls: usize) -> collectix::Result<()> {
        self.repeat(api, calls)
    }

    fn check(&mut self, api: Api) -> Outcome {
        self.refill()?;
        self.repeat(api, 1)?;
        self.check()
    }

    fn is_collective(&self) -> bool {
        true
    }
}

pub fn measure(group: &Group, api: Api, mut trial: impl Timed) -> Outcome<Figure> {
    let mut batch = |calls: usize| -> collectix::Result<f64> {
        group.blocking().barrier()?;
        let start = Instant::now();
        trial.repeat(api, calls)?;
        let mut seconds = [start.elapsed().as_secs_f64() / calls as f64];
        group.blocking().all_reduce(&mut seconds, ReduceOp::Max)?;
        Ok(seconds[0])
    };
    let calls_for = |target: f64, seconds: f64| ((target / seconds) as usize).max(2);

    batch(2)?;
    let rough = batch(3)?;
    let calls = calls_for(BATCH_SECONDS, batch(calls_for(BATCH_SECONDS / 8.0, rough))?);
    let mut batches = (0..BATCHES).map(|_| batch(calls)).collect::<Result<Vec<_>, _>>()?;
    batches.sort_by(f64::total_cmp);

    trial.check(api)?;
    let algorithm = trial.is_collective().then(|| Route::last_algorithm(group)).flatten();
    // No figure is printed unless every rank's check has passed, and so every rank has come to this collective.
    let route = Route::gather(group, algorithm)?;
    Ok(Figure { bytes: trial.bytes(), seconds: batches[BATCHES / 2], route })
}
