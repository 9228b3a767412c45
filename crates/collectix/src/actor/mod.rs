//! The actors of a rank, and the threads that they run on.
//!
//! Threads start on first use and are shared by every rank of the process. Transports have a thread
//! of their own, so that a long reduction never delays a heartbeat.

mod crew;
pub(crate) mod scheduler;
mod stream;
pub(crate) mod switchboard;
pub(crate) mod transport;
#[cfg(test)]
mod transport_tests;

use std::io;
use std::num::NonZero;
use std::sync::LazyLock;
use std::time::Duration;

use actix::dev::channel;
use actix::{Actor, Addr, ArbiterHandle, Context, Message, System};
use collectix_device::Device;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use self::stream::StreamActor;
use crate::error::{Error, ErrorKind};
use crate::platform::fork;

const MAX_SCHEDULER_THREADS: usize = 4;

/// Asks a transport for a link from one of its ranks to a peer.
#[derive(Message)]
#[rtype(result = "()")]
pub(crate) struct Dial {
    pub from: usize,
    pub to: usize,
}

#[derive(Default)]
struct Threads {
    /// Of the process that started them.
    generation: usize,
    transport: Option<ArbiterHandle>,
    schedulers: Vec<ArbiterHandle>,
    turn: usize,
    disposal: Option<ArbiterHandle>,
    streams: FxHashMap<Device, Addr<StreamActor>>,
}

fn threads() -> MutexGuard<'static, Threads> {
    static THREADS: LazyLock<Mutex<Threads>> = LazyLock::new(|| {
        fork::watch();
        Mutex::default()
    });
    let (mut threads, generation) = (THREADS.lock(), fork::generation());
    if threads.generation != generation {
        // They did not survive the fork, and even their handles must not be touched.
        std::mem::forget(std::mem::replace(&mut *threads, Threads { generation, ..Threads::default() }));
    }
    threads
}

/// How many cores this process may use.
pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

pub(crate) fn transport_thread() -> Result<ArbiterHandle, Error> {
    let mut threads = threads();
    let thread = threads.transport.take().map_or_else(|| start_thread("collectix-transport"), Ok)?;
    Ok(threads.transport.insert(thread).clone())
}

fn scheduler_thread() -> Result<ArbiterHandle, Error> {
    let mut threads = threads();
    let index = threads.turn % cores().min(MAX_SCHEDULER_THREADS);
    if index == threads.schedulers.len() {
        threads.schedulers.push(start_thread("collectix-scheduler")?);
    }
    threads.turn = index + 1;
    Ok(threads.schedulers[index].clone())
}

/// Drops something on a thread that nothing waits for, because freeing device memory waits for the
/// whole device, and for ever if that has hung.
pub(crate) fn dispose(garbage: impl Send + 'static) {
    dispose_when(|| true, garbage);
}

/// The same, once it is no longer in use.
pub(crate) fn dispose_when(is_unused: impl Fn() -> bool + Send + 'static, garbage: impl Send + 'static) {
    const PAUSE: Duration = Duration::from_millis(100);
    let mut threads = threads();
    threads.disposal = threads.disposal.take().or_else(|| start_thread("collectix-disposal").ok());
    let thread = threads.disposal.clone();
    drop(threads);
    match thread {
        Some(thread) => {
            thread.spawn(async move {
                while !is_unused() {
                    tokio::time::sleep(PAUSE).await;
                }
                drop(garbage);
            });
        }
        None if is_unused() => drop(garbage),
        None => std::mem::forget(garbage),
    }
}

/// A device's actor, which is started anew if it has died.
pub(crate) fn stream_actor(device: &Device) -> Result<Addr<StreamActor>, Error> {
    let mut threads = threads();
    if let Some(actor) = threads.streams.get(device).filter(|actor| actor.connected()) {
        return Ok(actor.clone());
    }
    let (vacancy, owned) = (Vacancy::new(), device.clone());
    let actor = vacancy.address.clone();
    vacancy.fill(&start_thread("collectix-stream")?, || StreamActor::new(owned));
    threads.streams.insert(device.clone(), actor.clone());
    Ok(actor)
}

fn start_thread(name: &str) -> Result<ArbiterHandle, Error> {
    let start = || -> io::Result<ArbiterHandle> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (sender, receiver) = flume::bounded(1);
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            let system = System::with_tokio_rt(|| runtime);
            let _ = sender.send(System::current().arbiter().clone());
            system.run()
        })?;
        receiver.recv().map_err(io::Error::other)
    };
    start().map_err(|error| Error::new(ErrorKind::System, format!("cannot start a thread: {error}")))
}

/// An actor's address before the actor exists, so that actors can be given each other's.
pub(crate) struct Vacancy<A: Actor> {
    pub address: Addr<A>,
    mailbox: channel::AddressReceiver<A>,
}

impl<A: Actor<Context = Context<A>>> Vacancy<A> {
    pub fn new() -> Self {
        // No capacity: every message is sent with `do_send`, which ignores it.
        let (sender, mailbox) = channel::channel(0);
        Self { address: Addr::new(sender), mailbox }
    }

    pub fn fill(self, thread: &ArbiterHandle, actor: impl FnOnce() -> A + Send + 'static) {
        thread.spawn_fn(move || drop(Context::with_receiver(self.mailbox).run(actor())));
    }
}
