//! Owns the communicators of one device, on the thread of its Stream actor.
//!
//! A communicator does one thing at a time. It is in `idle` between commands, and in `busy` during one.

#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use actix::Message;
use collectix_core::signature::stable_hash;
use collectix_device::ccl::{CclOperation, CommUniqueId, Communicator, Library};
use collectix_device::{Device, DeviceError, Event, Stream};
use rustc_hash::FxHashMap;

use super::CommId;
use super::call::CommInfo;
use crate::gpu::tracker::InFlightGuard;

/// Closing a communicator needs the other members. If it takes longer than this, the communicator is aborted.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// The library gives these errors when a peer dies. They are reported only after `REMOTE_ERROR_DELAY`, so that the
/// engine can name that peer first.
const REMOTE_ERRORS: [&str; 2] = ["ncclRemoteError", "ncclSystemError"];
const REMOTE_ERROR_DELAY: Duration = Duration::from_millis(600);

/// A command for one communicator.
#[derive(Message)]
#[rtype(result = "()")]
pub struct CommRequest {
    pub(super) id: CommId,
    pub(super) command: CommCommand,
    /// `None` if no call waits for the command.
    pub(super) guard: Option<InFlightGuard>,
}

pub(super) enum CommCommand {
    /// Loads the library. If there is none, the call fails only if it is required.
    Load {
        is_required: bool,
    },
    /// Fills in what this member tells the others.
    Describe {
        info: Arc<OnceLock<CommInfo>>,
        is_first: bool,
    },
    Open {
        unique_id: CommUniqueId,
        rank: usize,
        size: usize,
    },
    /// The operation's ranges must lie in buffers that the guard's call holds.
    Run(CclOperation),
    Split {
        color: i32,
        key: i32,
        child: u64,
    },
    Abort,
    Close,
}

impl CommRequest {
    /// The device whose actor is to take the request.
    pub(crate) fn device(&self) -> &Device {
        &self.id.device
    }
}

#[derive(Default)]
pub(crate) struct CommManager {
    idle: FxHashMap<u64, OpenComm>,
    busy: Vec<PendingCommand>,
}

struct OpenComm {
    communicator: Communicator,
    stream: Stream,
}

struct PendingCommand {
    key: u64,
    comm: OpenComm,
    guard: Option<InFlightGuard>,
    state: CommandState,
}

enum CommandState {
    Opening,
    /// The library is putting an operation on the stream.
    Launching,
    /// The operation is on the stream, before this event.
    Running(Event),
    Splitting {
        child_key: u64,
        child: OpenComm,
    },
    Closing {
        deadline: Instant,
    },
    Failed {
        error: DeviceError,
        report_at: Instant,
    },
}

impl CommManager {
    pub fn accept(&mut self, CommRequest { id, command, guard }: CommRequest) {
        let (key, device) = (id.key, &id.device);
        let library = match (id.kind.library(), &command) {
            (Ok(library), _) => library,
            (Err(_), CommCommand::Load { is_required: false }) => return succeed(guard),
            (Err(why), _) => return fail(guard, &why),
        };
        let (comm, state) = match command {
            CommCommand::Load { .. } => return succeed(guard),
            CommCommand::Describe { info, is_first } => {
                return match describe(library, device, is_first).map(|own| _ = info.set(own)) {
                    Ok(()) => succeed(guard),
                    Err(error) => fail(guard, &error),
                };
            }
            CommCommand::Open { unique_id, rank, size } => {
                let created = Communicator::create(library, device, unique_id, (rank, size));
                match created.and_then(|communicator| OpenComm::new(communicator, device)) {
                    Ok(comm) => (comm, CommandState::Opening),
                    Err(error) => return fail(guard, &error),
                }
            }
            CommCommand::Abort => {
                self.busy.extract_if(.., |pending| pending.key == key).for_each(PendingCommand::abort);
                return drop(self.idle.remove(&key));
            }
            command => {
                let Some(mut comm) = self.idle.remove(&key) else {
                    return fail(guard, &"its communicator has ended");
                };
                let state = comm.start(command).unwrap_or_else(CommandState::failed);
                (comm, state)
            }
        };
        self.busy.push(PendingCommand { key, comm, guard, state });
    }

    /// Advances the pending commands, and returns whether any has ended.
    pub fn poll(&mut self) -> bool {
        let before = self.busy.len();
        for mut pending in std::mem::take(&mut self.busy) {
            match pending.poll() {
                Ok(false) => self.busy.push(pending),
                Ok(true) => self.complete(pending),
                Err(error) => {
                    self.busy.push(PendingCommand { state: CommandState::failed(error), ..pending })
                }
            }
        }
        self.busy.len() < before
    }

    pub fn is_idle(&self) -> bool {
        self.busy.is_empty()
    }

    fn complete(&mut self, pending: PendingCommand) {
        match pending.state {
            CommandState::Closing { .. } => return,
            CommandState::Failed { ref error, .. } => {
                // The call and its peers are told first, in case the abort hangs.
                pending.guard.iter().for_each(|guard| guard.tracker.fail(error));
                return pending.abort();
            }
            CommandState::Splitting { child_key, child } => _ = self.idle.insert(child_key, child),
            _ => {}
        }
        self.idle.insert(pending.key, pending.comm);
        succeed(pending.guard);
    }
}

impl OpenComm {
    fn new(communicator: Communicator, device: &Device) -> Result<Self, DeviceError> {
        Ok(Self { communicator, stream: Stream::new(device)? })
    }

    /// Starts `Run`, `Split` or `Close`.
    fn start(&mut self, command: CommCommand) -> Result<CommandState, DeviceError> {
        Ok(match command {
            CommCommand::Run(operation) => {
                // SAFETY: the request's guard keeps the buffers from being freed or returned, and it ends only after
                // the stream has run the operation.
                unsafe { self.communicator.launch(&operation, &self.stream) }?;
                CommandState::Launching
            }
            CommCommand::Split { color, key, child: child_key } => {
                let child = Self::new(self.communicator.split(color, key)?, self.stream.device())?;
                CommandState::Splitting { child_key, child }
            }
            _ => {
                self.communicator.finalize()?;
                CommandState::Closing { deadline: Instant::now() + CLOSE_TIMEOUT }
            }
        })
    }
}

impl CommandState {
    fn failed(error: DeviceError) -> Self {
        let delay = if REMOTE_ERRORS.contains(&error.name()) { REMOTE_ERROR_DELAY } else { Duration::ZERO };
        Self::Failed { error, report_at: Instant::now() + delay }
    }
}

impl PendingCommand {
    /// Returns whether the command has ended.
    fn poll(&mut self) -> Result<bool, DeviceError> {
        let communicator = &mut self.comm.communicator;
        Ok(match &mut self.state {
            CommandState::Failed { report_at, .. } => Instant::now() >= *report_at,
            CommandState::Closing { deadline } => communicator.poll()? || Instant::now() >= *deadline,
            CommandState::Opening => communicator.poll()?,
            CommandState::Splitting { child, .. } => communicator.poll()? && child.communicator.poll()?,
            // The event is queried first. Otherwise a kernel that an error has just cut short would look finished.
            CommandState::Running(event) => event.is_done()? & communicator.poll()?,
            CommandState::Launching => {
                if communicator.poll()? {
                    self.state = CommandState::Running(Event::after(&self.comm.stream)?);
                }
                false
            }
        })
    }

    fn abort(self) {
        let Self { comm: OpenComm { communicator, stream }, guard, state, .. } = self;
        // The parent is aborted first, because a child has no handle to abort until its split has ended.
        drop((communicator, state));
        match guard {
            Some(guard) if stream.drain() => guard.fail(&"its communicator was aborted"),
            // The kernel may still be running, so the call's buffers are leaked.
            guard => std::mem::forget(guard),
        }
    }
}

fn describe(library: &Library, device: &Device, is_first: bool) -> Result<CommInfo, DeviceError> {
    let place = format!("{} {}", gethostname::gethostname().display(), device.bus_id()?);
    let id = if is_first { library.new_id(device)? } else { [0; _] };
    Ok(CommInfo { device: stable_hash(place.bytes().map(u64::from)), fingerprint: library.fingerprint(), id })
}

fn succeed(guard: Option<InFlightGuard>) {
    guard.into_iter().for_each(|guard| guard.end(None));
}

fn fail(guard: Option<InFlightGuard>, error: &dyn ToString) {
    guard.into_iter().for_each(|guard| guard.fail(error));
}
