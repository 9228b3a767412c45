//! Owns the communicators of one device, for its stream actor.

#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use actix::Message;
use collectix_core::signature::stable_hash;
use collectix_device::ccl::{Communicator, Id, Operation};
use collectix_device::{DeviceError, Event, Stream};
use rustc_hash::FxHashMap;

use super::Seat;
use super::delegate::Card;
use crate::gpu::staging::Duty;

/// How long an orderly end may take, which needs the other members.
const FAREWELL: Duration = Duration::from_secs(5);
/// These errors are what a peer's death looks like, so they wait for the engine to name that peer.
const SECOND_HAND: [&str; 2] = ["ncclRemoteError", "ncclSystemError"];
const GRACE: Duration = Duration::from_millis(600);

/// What a call, or a member, asks of a communicator.
#[derive(Message)]
#[rtype(result = "()")]
pub(crate) struct Order {
    pub(super) seat: Seat,
    pub(super) instruction: Instruction,
    pub(super) duty: Option<Duty>,
}

pub(super) enum Instruction {
    Introduce {
        card: Arc<OnceLock<Card>>,
        is_first: bool,
    },
    Open {
        id: Id,
        rank: usize,
        size: usize,
    },
    /// Its ranges must lie in buffers that the duty's call holds.
    Run(Operation),
    Split {
        color: i32,
        key: i32,
        child: u64,
    },
    Abort,
    Close,
}

impl Order {
    pub(super) fn send(self) {
        match crate::actor::stream_actor(&self.seat.device) {
            Ok(actor) => actor.do_send(self),
            Err(error) => self.duty.into_iter().for_each(|duty| duty.fail(&error)),
        }
    }
}

#[derive(Default)]
pub(crate) struct Operator {
    idle: FxHashMap<u64, Post>,
    busy: Vec<Shift>,
}

struct Post {
    communicator: Communicator,
    stream: Stream,
}

/// An order that is under way.
struct Shift {
    key: u64,
    post: Post,
    duty: Option<Duty>,
    wait: Wait,
}

enum Wait {
    Opening,
    Launch,
    Kernel(Event),
    Child(u64, Post),
    Farewell(Instant),
    Grace(Instant, DeviceError),
}

impl Operator {
    pub fn accept(&mut self, Order { seat, instruction, duty }: Order) {
        let key = seat.key;
        let started = match instruction {
            Instruction::Introduce { card, is_first } => {
                return conclude(duty, introduce(&seat, is_first).map(|own| _ = card.set(own)));
            }
            Instruction::Open { id, rank, size } => {
                match Communicator::create(seat.library, &seat.device, id, rank, size)
                    .and_then(|new| Post::new(new, &seat))
                {
                    Ok(post) => Some((post, Ok(Wait::Opening))),
                    Err(error) => return conclude(duty, Err(error)),
                }
            }
            Instruction::Abort => {
                self.busy.extract_if(.., |shift| shift.key == key).for_each(Shift::abort);
                return drop(self.idle.remove(&key));
            }
            instruction => self.idle.remove(&key).map(|mut post| {
                let wait = post.start(instruction, &seat);
                (post, wait)
            }),
        };
        match started {
            Some((post, wait)) => {
                let wait = wait.unwrap_or_else(Wait::after);
                self.busy.push(Shift { key, post, duty, wait });
            }
            None => duty.into_iter().for_each(|duty| duty.fail(&"its communicator has ended")),
        }
    }

    /// Carries the orders on, and returns whether any has ended.
    pub fn poll(&mut self) -> bool {
        let before = self.busy.len();
        for mut shift in std::mem::take(&mut self.busy) {
            match shift.has_ended() {
                Ok(false) => self.busy.push(shift),
                Ok(true) => self.relieve(shift),
                Err(error) => self.busy.push(Shift { wait: Wait::after(error), ..shift }),
            }
        }
        self.busy.len() < before
    }

    pub fn is_idle(&self) -> bool {
        self.busy.is_empty()
    }

    fn relieve(&mut self, shift: Shift) {
        match shift.wait {
            Wait::Farewell(_) => return,
            Wait::Grace(_, ref error) => {
                // The call and its peers hear first, in case the abort hangs.
                shift.duty.iter().for_each(|duty| duty.desk().fail(error.to_string()));
                return shift.abort();
            }
            Wait::Child(key, post) => _ = self.idle.insert(key, post),
            _ => {}
        }
        self.idle.insert(shift.key, shift.post);
        conclude(shift.duty, Ok(()));
    }
}

impl Post {
    fn new(communicator: Communicator, seat: &Seat) -> Result<Self, DeviceError> {
        Ok(Self { communicator, stream: Stream::new(&seat.device)? })
    }

    fn start(&mut self, instruction: Instruction, seat: &Seat) -> Result<Wait, DeviceError> {
        match instruction {
            Instruction::Run(operation) => {
                // SAFETY: the duty keeps the buffers from being freed or returned, and ends only after the stream has.
                unsafe { self.communicator.launch(&operation, &self.stream) }.map(|()| Wait::Launch)
            }
            Instruction::Split { color, key, child } => {
                Ok(Wait::Child(child, Self::new(self.communicator.split(color, key)?, seat)?))
            }
            _ => self.communicator.finalize().map(|()| Wait::Farewell(Instant::now() + FAREWELL)),
        }
    }
}

impl Wait {
    fn after(error: DeviceError) -> Self {
        let grace = if SECOND_HAND.contains(&error.name()) { GRACE } else { Duration::ZERO };
        Self::Grace(Instant::now() + grace, error)
    }
}

impl Shift {
    fn has_ended(&mut self) -> Result<bool, DeviceError> {
        let communicator = &mut self.post.communicator;
        Ok(match &mut self.wait {
            Wait::Grace(until, _) => Instant::now() >= *until,
            Wait::Farewell(until) => communicator.poll()? || Instant::now() >= *until,
            Wait::Opening => communicator.poll()?,
            Wait::Child(_, child) => communicator.poll()? && child.communicator.poll()?,
            // In this order, or a kernel that an error has just cut short would pass for done.
            Wait::Kernel(event) => event.is_done()? & communicator.poll()?,
            Wait::Launch => {
                if communicator.poll()? {
                    self.wait = Wait::Kernel(Event::after(&self.post.stream)?);
                }
                false
            }
        })
    }

    fn abort(self) {
        let Self { post: Post { communicator, stream }, duty, wait, .. } = self;
        // The parent first: a child that is being split off has no handle to abort until the split has ended.
        drop((communicator, wait));
        match duty {
            Some(duty) if stream.drain() => duty.fail(&"its communicator was aborted"),
            // Nobody knows whether its kernel goes on, so its buffers are never used again.
            duty => std::mem::forget(duty),
        }
    }
}

fn introduce(seat: &Seat, is_first: bool) -> Result<Card, DeviceError> {
    let place = format!("{} {}", gethostname::gethostname().display(), seat.device.bus_id()?);
    let id = if is_first { seat.library.new_id(&seat.device)? } else { [0; _] };
    Ok(Card { device: stable_hash(place.bytes().map(u64::from)), edition: seat.library.edition(), id })
}

fn conclude(duty: Option<Duty>, outcome: Result<(), DeviceError>) {
    match (duty, outcome) {
        (Some(duty), Ok(())) => duty.end(0, None),
        (Some(duty), Err(error)) => duty.fail(&error),
        (None, _) => {}
    }
}
