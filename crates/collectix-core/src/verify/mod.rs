//! Proves that the schedules of all ranks, taken together, carry out their collective.
//!
//! The proof holds for any data, any length and any interleaving of ranks and lanes. It has four
//! parts, each of which relies on those before it:
//!
//! 1. `shape`: steps stay within their buffers, and every send has its receive.
//! 2. `race`: a send reads the same values whether it runs as early or as late as it may. So one
//!    interleaving stands for all.
//! 3. `machine` runs that interleaving on symbols, and `outcome` compares the results with the
//!    definition of the collective. The machine also shows that no lent chunk changes before it has been read.
//!    In a compressed call, no contribution passes through the codec more than twice, and all ranks get the same roundings.
//! 4. `deadlock`: the schedules also end when a link buffers one segment of an endless message.

mod deadlock;
mod flaw;
mod machine;
mod outcome;
mod race;
mod shape;
mod sweep;
#[cfg(test)]
mod tests;
mod value;

pub use self::flaw::{Flaw, Position, Violation};
pub use self::sweep::{Counterexample, Progress, Sweep, Tally};
use crate::algorithm::{Algorithm, Problem};
use crate::plan::Schedule;

/// Plans `algorithm` for every rank and proves the plans correct.
///
/// # Panics
///
/// If `algorithm` is not among the problem's [`algorithms`](Problem::algorithms).
pub fn verify(problem: &Problem, algorithm: Algorithm) -> Result<(), Flaw> {
    prove(problem, &plan_all(problem, algorithm))
}

fn plan_all(problem: &Problem, algorithm: Algorithm) -> Vec<Schedule> {
    (0..problem.topology.ranks()).map(|rank| problem.plan(algorithm, rank)).collect()
}

fn prove(problem: &Problem, schedules: &[Schedule]) -> Result<(), Flaw> {
    shape::check_steps(problem, schedules)?;
    let pairing = shape::pair_messages(problem, schedules)?;
    race::check(schedules)?;
    let lends = |schedule: &Schedule, index| schedule.may_lend(index, problem.collective);
    outcome::check(problem, machine::run(problem, schedules, &pairing, &lends)?)?;
    deadlock::check(schedules, &pairing)
}
