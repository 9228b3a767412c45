//! Runs a test's ranks over each kind of link, on threads or as processes.
//!
//! Every group has a timeout, and a watchdog stands behind that, so a hang ends as a failure.

mod port;
mod processes;
#[cfg(target_os = "linux")]
pub mod usage;

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{panic, process, thread};

use collectix::{Builder, Group, Transport, Work};

pub use self::port::Port;
pub use self::processes::{in_processes, in_processes_with};

/// Far longer than any healthy call stands still, even on a loaded machine.
pub const TIMEOUT: Duration = Duration::from_secs(30);
const WATCHDOG: Duration = Duration::from_secs(600);

/// How the ranks of one process reach each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Local,
    Shm,
    Tcp,
    /// Every third rank insists on TCP, and so counts as a host of its own.
    Mixed,
}

/// Shared memory where the platform has it.
pub const SHM: Transport =
    if cfg!(any(target_os = "linux", windows)) { Transport::Shm } else { Transport::Auto };

impl Link {
    pub const ALL: [Self; 4] = [Self::Local, Self::Shm, Self::Tcp, Self::Mixed];

    /// Every rank's group. Async calls let one thread play them all, in an order of its choosing.
    pub fn groups(self, size: usize) -> Vec<Group> {
        if self == Self::Local {
            return Builder::new().timeout(TIMEOUT).local(size).unwrap();
        }
        let port = Port::reserve();
        let transport = |rank| match self {
            Self::Shm => SHM,
            Self::Mixed if rank % 3 != 1 => Transport::Auto,
            _ => Transport::Tcp,
        };
        finish((0..size).map(|rank| port.builder(rank, size).transport(transport(rank)).init()))
    }

    /// Runs `body` on a thread for each rank, and returns the results in the order of the ranks.
    pub fn run<R: Send>(self, size: usize, body: impl Fn(Group) -> R + Sync) -> Vec<R> {
        let _watchdog = watchdog();
        thread::scope(|scope| {
            let start = |group: Group| {
                let name = format!("rank {} of {size} over {self:?}", group.rank());
                thread::Builder::new().name(name).spawn_scoped(scope, || body(group)).unwrap()
            };
            let threads: Vec<_> = self.groups(size).into_iter().map(start).collect();
            threads
                .into_iter()
                .map(|rank| rank.join().unwrap_or_else(|why| panic::resume_unwind(why)))
                .collect()
        })
    }
}

/// Runs `body` as each of `size` ranks, over each link in turn.
pub fn on_every_link(size: usize, body: impl Fn(Group) + Sync) {
    for link in Link::ALL {
        link.run(size, &body as &(dyn Fn(Group) + Sync));
    }
}

/// Gives `body` all ranks' groups, over each link in turn.
pub fn with_every_link(size: usize, mut body: impl FnMut(Vec<Group>)) {
    let _watchdog = watchdog();
    for link in Link::ALL {
        println!("over {link:?}");
        body(link.groups(size));
    }
}

/// Starts all the works, then waits for each to succeed.
#[track_caller]
pub fn finish<T>(works: impl IntoIterator<Item = Work<T>>) -> Vec<T> {
    let works: Vec<_> = works.into_iter().collect();
    works.into_iter().map(Work::wait).collect::<Result<_, _>>().unwrap()
}

/// Ends the process unless the result is dropped in time, for a hang that the timeouts themselves miss.
pub fn watchdog() -> mpsc::Sender<()> {
    let (guard, dropped) = mpsc::channel();
    let test = thread::current();
    thread::spawn(move || {
        if dropped.recv_timeout(WATCHDOG) == Err(RecvTimeoutError::Timeout) {
            // `eprintln!` would be captured, and lost.
            let _ = writeln!(io::stderr(), "{} hangs", test.name().unwrap_or("a test"));
            process::exit(1);
        }
    });
    guard
}
