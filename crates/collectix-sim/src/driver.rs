//! Runs a simulation: takes steps from the world, and has the ranks carry them out.
//!
//! A rank calls back into the world, so the world is never borrowed while a rank runs.

use std::sync::Arc;
use std::time::Duration;

use collectix::Group;
use collectix::driver::{Copier, CopyRequest, DrivenRank, NextWake};
use collectix_core::call::Options;
use collectix_core::fault::describe_panic;
use collectix_core::topology::Topology;
use rustc_hash::FxHashMap;

use crate::fiber::{Program, Stacks, Task};
use crate::time::NEVER;
use crate::world::{RunId, SimulatedRuntime, Step, World, WorldGuard};
use crate::{Error, ErrorKind, Report, Simulation, deadlock_report, device};

/// How many steps pass between two reports of progress.
const WATCH_EVERY: u64 = 1 << 14;

struct Driver<'a, T> {
    run: RunId,
    guard: WorldGuard,
    ranks: Vec<DrivenRank>,
    /// A program is absent only while it runs.
    programs: Vec<Option<Program<'a, T>>>,
    stacks: Stacks,
    copiers: FxHashMap<usize, Copier>,
}

pub fn run<'a, T: 'a>(
    simulation: &Simulation,
    start: &dyn Fn(Group) -> Task<'a, T>,
    watch: &mut dyn FnMut(u64),
) -> Result<Report<T>, Error> {
    let trace_file = simulation.trace_file.as_deref().map(crate::trace::File::create).transpose()?;
    let mut driver = Driver::new(simulation, start)?;
    let outcome = collectix::driver::unconstrained(|| driver.drive(watch));
    let world = driver.guard.end().expect("a run ends once");
    let written = trace_file.map_or(Ok(()), |file| file.write(&world.trace, world.now()));
    let moment = Duration::from_nanos(world.now());
    outcome.map_err(|error| error.within(format_args!("seed {}, at {moment:?}", simulation.seed)))?;
    written?;

    let returned = |program: &mut Option<Program<T>>| match program
        .take_if(|program| matches!(program, Program::Returned(_)))
    {
        Some(Program::Returned(result)) => Some(result),
        _ => None,
    };
    let report = Report {
        results: driver.programs.iter_mut().map(returned).collect(),
        elapsed: Duration::from_nanos(world.last_return),
        trace_hash: world.trace.hash(),
        messages: world.messages,
        connection_stats: world.connection_stats,
    };
    let is_blocked = |program: &Option<Program<T>>| matches!(program, Some(Program::Blocked(_)));
    if simulation.leaks && !driver.programs.iter().any(is_blocked) {
        std::mem::forget((driver, world));
    }
    Ok(report)
}

impl<'a, T: 'a> Driver<'a, T> {
    fn new(simulation: &Simulation, start: &dyn Fn(Group) -> Task<'a, T>) -> Result<Self, Error> {
        let world = World::new(simulation);
        let (run, guard) = (world.run(), WorldGuard::begin(world)?);
        let hosts = (0..simulation.ranks).map(|rank| simulation.network.host_of(rank));
        let topology = Arc::new(Topology::new(hosts));
        let options = Options::new(simulation.timeout);
        let (ranks, programs) = (0..simulation.ranks)
            .map(|rank| {
                let runtime = Arc::new(SimulatedRuntime::new(&guard, rank));
                let (driven, group) = DrivenRank::start(rank, Arc::clone(&topology), options, runtime);
                (driven, Some(Program::Awaiting(start(group))))
            })
            .unzip();
        Ok(Self { run, guard, ranks, programs, stacks: Stacks::default(), copiers: FxHashMap::default() })
    }

    fn world<R>(&self, visit: impl FnOnce(&mut World) -> R) -> R {
        self.run.with(visit).expect("the world lasts as long as its run")
    }

    fn drive(&mut self, watch: &mut dyn FnMut(u64)) -> Result<(), Error> {
        for count in 0_u64.. {
            match self.world(World::next_step) {
                Step::Poll(rank) => self.poll(rank)?,
                Step::Turn(rank) => self.take_turn(rank),
                Step::Deliver(rank, event) => {
                    if self.ranks[rank].handle_event(event) {
                        self.world(|world| world.wake_scheduler(rank));
                    }
                }
                Step::Copy(rank, transfers) => self.copy(rank, transfers),
                Step::Wake(waker) => waker.wake(),
                Step::Stall(why) => return Err(deadlock_report::explain(why, &self.ranks, self.run)),
                Step::End => break,
            }
            if count.is_multiple_of(WATCH_EVERY) {
                watch(self.world(|world| world.messages));
            }
        }
        Ok(())
    }

    fn poll(&mut self, rank: usize) -> Result<(), Error> {
        let program = self.programs[rank].take().expect("no program polls another");
        let program = program.advance(self.run.waker(rank), &mut self.stacks).map_err(|error| {
            let why = "every rank that blocks needs one, so await the calls instead";
            Error::new(ErrorKind::System, format!("no stack for rank {rank} ({error}): {why}"))
        })?;
        if let Program::Panicked(panic) = &program {
            let message = format!("rank {rank} panicked: {}", describe_panic(&**panic));
            return Err(Error::new(ErrorKind::Panic, message).blaming(vec![rank]));
        }
        self.world(|world| world.end_poll(rank, matches!(program, Program::Returned(_))));
        self.programs[rank] = Some(program);
        Ok(())
    }

    fn take_turn(&self, rank: usize) {
        match self.ranks[rank].take_turn() {
            NextWake::Idle => self.world(|world| world.set_wake_time(rank, NEVER)),
            NextWake::Busy => self.world(|world| world.wake_scheduler(rank)),
            NextWake::Sleep { at_most, .. } => {
                self.world(|world| {
                    world.set_wake_time(rank, world.after(at_most.max(Duration::from_nanos(1))))
                });
            }
            NextWake::Ended => self.ranks[rank].stop("its scheduler stopped"),
        }
    }

    fn copy(&mut self, rank: usize, transfers: Vec<CopyRequest>) {
        let copier = self.copiers.entry(rank).or_insert_with(|| Copier::new(device::of(rank)));
        transfers.into_iter().for_each(|transfer| copier.accept(transfer));
        while copier.poll() {}
    }
}

/// Ends every call before the programs are dropped, because those that are blocked must wake to unwind.
impl<T> Drop for Driver<'_, T> {
    fn drop(&mut self) {
        self.guard.end();
        self.ranks.iter().for_each(|driven| driven.stop("the simulation is over"));
    }
}
