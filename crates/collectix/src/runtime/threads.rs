//! The threads that actors run on. They start on first use, and every rank of the process shares them.
//!
//! Transports have a thread of their own, so that a long reduction never delays a heartbeat.

use std::io;
use std::num::NonZero;
use std::sync::{Arc, LazyLock};
use std::task::{Wake, Waker};
use std::thread::Thread;

use actix::dev::channel;
use actix::{Actor, Addr, ArbiterHandle, Context, System};
use collectix_core::critical::assert_may_block;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::error::{Error, ErrorKind};
use crate::platform::{files, fork};

const MAX_SCHEDULER_THREADS: usize = 4;

/// A value that refers to threads, and so starts afresh in a forked child.
pub(crate) struct PerProcess<T>(LazyLock<Mutex<(usize, T)>>);

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(LazyLock::new(|| {
            fork::watch();
            Mutex::new((fork::generation(), T::default()))
        }))
    }

    pub fn lock(&self) -> MappedMutexGuard<'_, T> {
        MutexGuard::map(self.0.lock(), |(generation, value)| {
            if std::mem::replace(generation, fork::generation()) != *generation {
                // The threads did not survive the fork, and even their handles must not be touched.
                std::mem::forget(std::mem::take(value));
            }
            value
        })
    }
}

/// A waker that unparks the current thread.
pub(crate) fn unparker() -> Waker {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    Arc::new(Unpark(std::thread::current())).into()
}

/// How many cores this process may use.
pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

pub(crate) fn transport_thread() -> Result<ArbiterHandle, Error> {
    static THREAD: PerProcess<Option<ArbiterHandle>> = PerProcess::new();
    let mut slot = THREAD.lock();
    let thread = slot.take().map_or_else(|| start_thread("collectix-transport"), Ok)?;
    Ok(slot.insert(thread).clone())
}

/// The thread for a new Scheduler. Schedulers are dealt to the threads in turn.
pub(crate) fn scheduler_thread() -> Result<ArbiterHandle, Error> {
    static THREADS: PerProcess<(Vec<ArbiterHandle>, usize)> = PerProcess::new();
    let (threads, next) = &mut *THREADS.lock();
    let index = *next % cores().min(MAX_SCHEDULER_THREADS);
    if index == threads.len() {
        threads.push(start_thread("collectix-scheduler")?);
    }
    *next = index + 1;
    Ok(threads[index].clone())
}

pub(crate) fn start_thread(name: &str) -> Result<ArbiterHandle, Error> {
    assert_may_block("starting a thread");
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
    start().map_err(|error| {
        Error::new(ErrorKind::System, format!("cannot start a thread: {}", files::describe(&error)))
    })
}

/// An actor's address before the actor exists, so that actors can be given each other's.
pub(crate) struct PendingActor<A: Actor> {
    pub address: Addr<A>,
    mailbox: channel::AddressReceiver<A>,
}

impl<A: Actor<Context = Context<A>>> PendingActor<A> {
    pub fn new() -> Self {
        // No capacity: every message is sent with `do_send`, which ignores it.
        let (sender, mailbox) = channel::channel(0);
        Self { address: Addr::new(sender), mailbox }
    }

    pub fn fill(self, thread: &ArbiterHandle, actor: impl FnOnce() -> A + Send + 'static) {
        thread.spawn_fn(move || drop(Context::with_receiver(self.mailbox).run(actor())));
    }
}
