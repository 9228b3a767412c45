//! Ranks as copies of the test binary that may die or stop, which a launcher would take for a failure.
//!
//! The copies run the test from its start, passing over its earlier jobs, and make their own assertions.

pub mod board;
mod cast;
pub mod fate;
pub mod network;

use std::cell::Cell;
use std::time::Duration;
use std::{env, io, process, thread};

use collectix::{Builder, Group};

use self::cast::Cast;

/// Far longer than any healthy call stands still, even on a loaded machine.
pub const TIMEOUT: Duration = Duration::from_secs(30);
/// Tells a copy which of its test's jobs it belongs to.
const JOB: &str = "TEST_JOB";

thread_local! {
    static JOBS: Cell<usize> = const { Cell::new(0) };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Shm,
    Tcp,
    /// Every third rank insists on TCP.
    Mixed,
    /// The host of each rank. Each is a network namespace.
    Hosts(&'static [usize]),
}

#[derive(Clone, Copy, Debug)]
pub struct Job {
    size: usize,
    link: Link,
    timeout: Duration,
    /// After so long, the ranks are taken to hang.
    limit: Duration,
    setting: Option<(&'static str, &'static str)>,
}

impl Job {
    pub fn new(size: usize, link: Link) -> Self {
        Self { size, link, timeout: TIMEOUT, limit: 2 * TIMEOUT, setting: None }
    }

    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Sets a variable for every rank.
    pub fn setting(self, name: &'static str, value: &'static str) -> Self {
        Self { setting: Some((name, value)), ..self }
    }

    /// The ranks start `body` together, and none ends before the rest, so that no exit spreads any news.
    pub fn run(self, body: impl FnOnce(&Group)) {
        self.run_and_exit(|group| {
            board::meet("joined");
            body(&group);
            board::meet("finished");
        });
    }

    /// Each rank starts `body` as soon as it has joined, and exits at its end.
    pub fn run_and_exit(self, body: impl FnOnce(Group)) {
        self.run_joining(|builder| body(builder.init().wait().unwrap()));
    }

    /// Each rank joins by itself, in `body`.
    pub fn run_joining(self, body: impl FnOnce(Builder)) {
        let job = JOBS.replace(JOBS.get() + 1);
        match env::var(JOB) {
            Ok(own) if own == job.to_string() => {
                thread::spawn(|| {
                    await_end_of_test();
                    process::exit(1)
                });
                board::meet("started");
                body(Builder::new().timeout(self.timeout));
                process::exit(0);
            }
            Ok(_) => {}
            Err(_) => Cast::start(self, job).finish(),
        }
    }
}

/// A job over shared memory, and one over TCP.
pub fn jobs(size: usize) -> [Job; 2] {
    [Link::Shm, Link::Tcp].map(|link| Job::new(size, link))
}

/// [`Job::run`], over both links.
pub fn run(size: usize, body: impl Fn(&Group)) {
    jobs(size).into_iter().for_each(|job| job.run(&body));
}

/// [`Job::run_and_exit`], over both links.
pub fn run_and_exit(size: usize, body: impl Fn(Group)) {
    jobs(size).into_iter().for_each(|job| job.run_and_exit(&body));
}

/// The test holds the other end of a rank's input, and writes nothing.
fn await_end_of_test() {
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
}
