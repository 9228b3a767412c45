//! Runs a simulation: takes steps from the world, and has the ranks carry them out.
//!
//! A rank calls back into the world, so the world is never borrowed while a rank runs.

use std::sync::Arc;
use std::time::Duration;

use collectix::driver::{Copier, CopyRequest, DrivenRank, NextWake};
use collectix::{Group, Work};
use collectix_core::call::Options;
use collectix_core::fault::describe_panic;
use collectix_core::roster::Roster;
use collectix_core::topology::Topology;
use rustc_hash::FxHashMap;

use crate::fiber::{Program, Stacks, Task};
use crate::time::NEVER;
use crate::world::{RunId, SimulatedRuntime, Step, World, WorldGuard};
use crate::{Error, ErrorKind, Report, Simulation, deadlock_report, device};

/// How many steps pass between two reports of progress.
const WATCH_EVERY: u64 = 1 << 14;

/// How a process comes by its group.
pub enum Start {
    Founder(Group),
    Newcomer(Box<Work<Group>>),
}

impl Start {
    /// Returns nothing for a newcomer whose admission has come to nothing.
    pub async fn group(self) -> Option<Group> {
        match self {
            Self::Founder(group) => Some(group),
            Self::Newcomer(joining) => joining.await.ok(),
        }
    }
}

/// Makes the task of a process.
type Starter<'a, 's, T> = &'s dyn Fn(Start) -> Task<'a, Option<T>>;

/// The lists have one entry for each process.
struct Driver<'a, 's, T> {
    start: Starter<'a, 's, T>,
    options: Options,
    run: RunId,
    guard: WorldGuard,
    /// A newcomer has no rank until it has been admitted.
    ranks: Vec<Option<DrivenRank>>,
    /// A program is also absent while it runs.
    programs: Vec<Option<Program<'a, Option<T>>>>,
    stacks: Stacks,
    copiers: FxHashMap<usize, Copier>,
}

pub fn run<'a, T: 'a>(
    simulation: &Simulation,
    start: Starter<'a, '_, T>,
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

    let mut results = Vec::from_iter((0..simulation.ranks).map(|_| None));
    for (node, program) in driver.programs.iter_mut().enumerate() {
        if let Some(Program::Returned(result @ Some(_))) = program {
            results[world.rank_of(node)] = result.take();
        }
    }
    let report = Report {
        results,
        elapsed: Duration::from_nanos(world.last_return),
        trace_hash: world.trace.hash(),
        messages: world.messages,
        connection_stats: world.connection_stats,
    };
    let is_blocked = |program: &Option<Program<_>>| matches!(program, Some(Program::Blocked(_)));
    if simulation.leaks && !driver.programs.iter().any(is_blocked) {
        std::mem::forget((driver, world));
    }
    Ok(report)
}

impl<'a, 's, T: 'a> Driver<'a, 's, T> {
    fn new(simulation: &Simulation, start: Starter<'a, 's, T>) -> Result<Self, Error> {
        let world = World::new(simulation);
        let (run, guard) = (world.run(), WorldGuard::begin(world)?);
        let locations = (0..simulation.ranks).map(|rank| simulation.network.location_of(rank));
        let topology = Arc::new(Topology::located(locations, Some(Arc::clone(&simulation.network.model))));
        let options = Options::new(simulation.timeout);
        let (ranks, programs) = (0..simulation.ranks)
            .map(|rank| {
                let runtime = Arc::new(SimulatedRuntime::new(&guard, rank));
                let (driven, group) = DrivenRank::start(rank, Arc::clone(&topology), options, runtime);
                (Some(driven), Some(Program::Awaiting(start(Start::Founder(group)))))
            })
            .unzip();
        Ok(Self {
            start,
            options,
            run,
            guard,
            ranks,
            programs,
            stacks: Stacks::default(),
            copiers: FxHashMap::default(),
        })
    }

    fn world<R>(&self, visit: impl FnOnce(&mut World) -> R) -> R {
        self.run.with(visit).expect("the world lasts as long as its run")
    }

    fn drive(&mut self, watch: &mut dyn FnMut(u64)) -> Result<(), Error> {
        for count in 0_u64.. {
            match self.world(World::next_step) {
                Step::Poll(rank) => self.poll(rank)?,
                Step::Turn(rank) => self.take_turn(rank),
                Step::Join(node, roster) => self.join(node, *roster),
                Step::Deliver(rank, event) => {
                    if self.rank(rank).handle_event(event) {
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

    fn rank(&self, node: usize) -> &DrivenRank {
        self.ranks[node].as_ref().expect("a newcomer takes no step before it has been admitted")
    }

    fn join(&mut self, node: usize, roster: Roster) {
        let runtime = Arc::new(SimulatedRuntime::new(&self.guard, node));
        let (driven, joining) = DrivenRank::join(roster, self.options, runtime);
        let processes = self.ranks.len().max(node + 1);
        self.ranks.resize(processes, None);
        self.programs.resize_with(processes, || None);
        self.ranks[node] = Some(driven);
        self.programs[node] = Some(Program::Awaiting((self.start)(Start::Newcomer(Box::new(joining)))));
    }

    fn poll(&mut self, rank: usize) -> Result<(), Error> {
        let program = self.programs[rank].take().expect("no program polls another");
        let program = program.advance(self.run.waker(rank), &mut self.stacks).map_err(|error| {
            let why = "every rank that blocks needs one, so await the calls instead";
            Error::new(ErrorKind::System, format!("no stack for rank {rank} ({error}): {why}"))
        })?;
        if let Program::Panicked(panic) = &program {
            let rank = self.world(|world| world.rank_of(rank));
            let message = format!("rank {rank} panicked: {}", describe_panic(&**panic));
            return Err(Error::new(ErrorKind::Panic, message).blaming(vec![rank]));
        }
        self.world(|world| world.end_poll(rank, matches!(program, Program::Returned(Some(_)))));
        if let Program::Returned(None) = program {
            self.world(|world| world.apply_again(rank));
        }
        self.programs[rank] = Some(program);
        Ok(())
    }

    fn take_turn(&self, rank: usize) {
        match self.rank(rank).take_turn() {
            NextWake::Idle => self.world(|world| world.set_wake_time(rank, NEVER)),
            NextWake::Busy => self.world(|world| world.wake_scheduler(rank)),
            NextWake::Sleep { at_most, .. } => {
                self.world(|world| {
                    world.set_wake_time(rank, world.after(at_most.max(Duration::from_nanos(1))))
                });
            }
            NextWake::Ended => self.rank(rank).stop("its scheduler stopped"),
        }
    }

    fn copy(&mut self, rank: usize, transfers: Vec<CopyRequest>) {
        let copier = self.copiers.entry(rank).or_insert_with(|| Copier::new(device::of(rank)));
        transfers.into_iter().for_each(|transfer| copier.accept(transfer));
        while copier.poll() {}
    }
}

/// Ends every call before the programs are dropped, because those that are blocked must wake to unwind.
impl<T> Drop for Driver<'_, '_, T> {
    fn drop(&mut self) {
        self.guard.end();
        self.ranks.iter().flatten().for_each(|driven| driven.stop("the simulation is over"));
    }
}
