//! One simulated call, which all ranks make at the same moment over links that are already open.

use std::cell::Cell;
use std::fmt;
use std::time::Duration;

use collectix::{Algorithm, Group};
use collectix_sim::{Blank, Network};

use super::Args;
use crate::Outcome;
use crate::workload::{Memory, Trial, size};

/// The most that all ranks' buffers may come to. Beyond it the system might end the process with no word.
const MOST_BYTES: usize = 8 << 30;

#[derive(Clone, Copy, PartialEq)]
pub struct Case {
    pub ranks: usize,
    pub bytes: usize,
    /// Absent for the cost model's choice.
    pub algorithm: Option<Algorithm>,
}

pub struct Figure {
    pub case: Case,
    /// Until the last rank has its result.
    pub time: Duration,
    /// The algorithm that ran.
    pub chosen: Option<String>,
    pub messages: u64,
    pub trace_hash: u64,
}

impl Case {
    pub fn algorithm_name(&self) -> &'static str {
        self.algorithm.map_or("auto", <&str>::from)
    }

    pub fn check(&self, args: &Args) -> Outcome {
        let (input, output) = args.op().lengths(self.count(), self.ranks);
        let total = (input + output).saturating_mul(size_of::<f32>()).saturating_mul(self.ranks);
        if total > MOST_BYTES && !args.timing_only {
            return Err(format!("{self}: the buffers come to {} GiB; add --timing-only", total >> 30).into());
        }
        Ok(())
    }

    pub fn run(
        self,
        args: &Args,
        network: &Network,
        is_last: bool,
        watch: impl FnMut(u64),
    ) -> Outcome<Figure> {
        let mut simulation = super::simulation(args, self.ranks, network);
        if is_last {
            simulation = simulation.leaking();
        }
        // The group is returned, so that no farewells are mixed into the call's traffic.
        let chosen = Cell::new(None);
        let program = async |group: Group| {
            self.call(args, &group).await?;
            if group.rank() == 0 {
                chosen.set(group.flight_record().calls.pop().and_then(|call| call.algorithm));
            }
            Outcome::Ok(group)
        };
        let report = simulation.run_watched(program, watch)?;
        let (time, messages, trace_hash) = (report.elapsed(), report.messages(), report.trace_hash());
        if let Some(error) = report.survivors().find_map(|(_, result)| result.as_ref().err()) {
            return Err(format!("{self}: {error}").into());
        }
        if is_last {
            std::mem::forget(report);
        }
        Ok(Figure { case: self, time, chosen: chosen.take(), messages, trace_hash })
    }

    async fn call(&self, args: &Args, group: &Group) -> Outcome {
        let group = self.algorithm.map_or_else(|| group.clone(), |algorithm| group.with_algorithm(algorithm));
        if args.timing_only {
            let (input, output) = args.op().lengths(self.count(), self.ranks);
            args.op().call::<Blank<f32>, false>(&group, (Blank::new(input), Blank::new(output))).await?;
            return Ok(());
        }
        let mut trial = Trial::<f32>::new(args.op(), group, Memory::Heap, None, self.count())?;
        trial.call_once().await?;
        trial.check()
    }

    fn count(&self) -> usize {
        self.bytes / size_of::<f32>()
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ranks, {}, {}", self.ranks, size::show(self.bytes), self.algorithm_name())
    }
}
