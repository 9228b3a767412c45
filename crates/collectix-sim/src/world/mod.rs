//! All that surrounds the simulated ranks: the clock, the links, the devices and the faults.
//!
//! The world never calls a rank. It hands the driver a [`Step`] instead.

mod access;
mod agenda;
mod fabric;
mod gpus;
mod lines;
mod nodes;
mod pipes;
mod runtime;
mod timers;
mod troubles;

use std::task::Waker;
use std::time::Duration;

use collectix::driver::{Transfer, TransportEvent as News};
use rustc_hash::FxHashMap;
use slab::Slab;

pub use self::access::{Run, Tenancy, with};
use self::agenda::{Agenda, Event};
use self::fabric::Fabric;
use self::gpus::Gpu;
use self::lines::Lines;
pub use self::nodes::Life;
use self::nodes::Node;
use self::pipes::Pipe;
pub use self::runtime::SimulatedRuntime;
use self::timers::Timer;
use self::troubles::Troubles;
use crate::Simulation;
use crate::time::{Time, nanos};
use crate::trace::Trace;

/// What the driver does next.
pub enum Step {
    Poll(usize),
    NextWake(usize),
    Hear(usize, News),
    Copy(usize, Vec<Transfer>),
    Wake(Waker),
    Halt(Halt),
    End,
}

#[derive(Clone, Copy)]
pub enum Halt {
    Deadlock,
    TimeLimit(Time),
}

pub struct World {
    run: Run,
    agenda: Agenda,
    time_limit: Time,
    nodes: Vec<Node>,
    fabric: Fabric,
    pipes: Vec<Pipe>,
    lines: Lines,
    timers: Slab<Timer>,
    gpus: FxHashMap<usize, Gpu>,
    troubles: Troubles,
    /// How many ranks have neither returned nor crashed.
    unfinished: usize,
    /// Until when some computation, copy, message or timed wait is known to last.
    eventful_until: Time,
    has_failure: bool,
    is_deadlocked: bool,

    pub is_timing_only: bool,
    /// The rank whose program is running.
    pub polled: Option<usize>,
    pub last_return: Time,
    pub messages: u64,
    pub trace: Trace,
}

impl World {
    pub fn new(simulation: &Simulation) -> Self {
        let size = simulation.ranks;
        let mut world = Self {
            run: Run::new(),
            agenda: Agenda::new(simulation.seed),
            time_limit: nanos(simulation.time_limit),
            nodes: (0..size).map(|_| Node::default()).collect(),
            fabric: Fabric::new(simulation.network.clone(), size),
            pipes: Vec::new(),
            lines: Lines::default(),
            timers: Slab::new(),
            gpus: FxHashMap::default(),
            troubles: Troubles::default(),
            unfinished: size,
            eventful_until: 0,
            has_failure: false,
            is_deadlocked: false,
            is_timing_only: simulation.is_timing_only,
            polled: None,
            last_return: 0,
            messages: 0,
            trace: Trace::new(simulation.trace_file.is_some()),
        };
        // Joining leaves a binary tree of links behind.
        (1..size).for_each(|child| world.connect((child - 1) / 2, child, 0));
        simulation.faults.iter().for_each(|fault| world.plan(fault));
        let mut order: Vec<u32> = (0..size as u32).collect();
        world.agenda.shuffle(&mut order);
        order.into_iter().for_each(|rank| world.agenda.book(0, Event::Poll(rank)));
        world
    }

    pub fn run(&self) -> Run {
        self.run
    }

    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    pub fn now(&self) -> Time {
        self.agenda.now()
    }

    pub fn after(&self, delay: Duration) -> Time {
        self.now().saturating_add(nanos(delay))
    }

    /// Lets time pass until a rank has something to do.
    pub fn next_step(&mut self) -> Step {
        while self.unfinished > 0 && !self.is_deadlocked {
            let Some(event) = self.agenda.next(self.time_limit) else {
                return match self.lives().contains(&Life::Running) {
                    false => Step::End,
                    true if self.agenda.is_empty() => Step::Halt(Halt::Deadlock),
                    true => Step::Halt(Halt::TimeLimit(self.time_limit)),
                };
            };
            if !self.hold(event)
                && let Some(step) = self.dispatch(event)
            {
                return step;
            }
        }
        if self.is_deadlocked { Step::Halt(Halt::Deadlock) } else { Step::End }
    }

    fn dispatch(&mut self, event: Event) -> Option<Step> {
        match event {
            Event::Poll(rank) => return self.begin_poll(rank as usize),
            Event::NextWake(rank) => return self.begin_turn(rank as usize),
            Event::Timer(key) => return self.ring_timer(key as usize),
            Event::Copy(rank) => return self.begin_copying(rank as usize),
            Event::Post(pipe) => return self.deliver(pipe),
            Event::Refusal { from, to } => return self.refuse(from as usize, to as usize),
            Event::Alarm(rank) => self.ring_alarm(rank as usize),
            Event::Dial { from, to } => self.answer(from as usize, to as usize),
            Event::Launch(pipe) => self.launch(pipe),
            Event::Arrive(pipe) => self.arrive(pipe),
            Event::Strike(fault) => self.strike(fault as usize),
            Event::Heal(fault) => self.heal(fault as usize),
        }
        None
    }

    /// Books the end of something that a stalled rank may be waiting for.
    fn expect(&mut self, at: Time, event: Event) {
        self.eventful_until = self.eventful_until.max(at);
        self.agenda.book(at, event);
    }

    /// A timeout is how a deadlock ends on a cluster. It is taken for one if nothing else explains it.
    fn note_failure(&mut self, is_timeout: bool) {
        let is_first = !std::mem::replace(&mut self.has_failure, true);
        self.is_deadlocked |=
            is_timeout && is_first && !self.troubles.have_struck() && self.eventful_until < self.now();
    }
}
