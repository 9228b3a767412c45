//! Ranks as real processes: copies of the test binary that run only the calling test.

use std::cell::Cell;
use std::{env, process, thread};

use collectix::launch::Job;
use collectix::{Builder, Group, Transport};

use super::{TIMEOUT, watchdog};

/// Tells a copy which of its test's jobs it belongs to.
const JOB: &str = "TEST_JOB";

thread_local! {
    static JOBS: Cell<usize> = const { Cell::new(0) };
}

/// Runs `body` as each rank of a job. The copies run the test from its start, passing over its
/// earlier jobs, and exit at the end of `body`.
pub fn in_processes(size: usize, transport: Transport, body: impl FnOnce(Group)) {
    in_processes_with(&[], size, transport, body);
}

/// As [`in_processes`], with these variables set for every rank.
pub fn in_processes_with(
    variables: &[(&str, &str)],
    size: usize,
    transport: Transport,
    body: impl FnOnce(Group),
) {
    let _watchdog = watchdog();
    let job = JOBS.replace(JOBS.get() + 1).to_string();
    match env::var(JOB) {
        Ok(own) if own == job => {
            body(Builder::new().transport(transport).timeout(TIMEOUT).init().wait().unwrap());
            process::exit(0);
        }
        Ok(_) => {}
        Err(_) => {
            let thread = thread::current();
            // A wrong name would select no test, and so pass.
            let test =
                thread.name().filter(|name| name.contains("::")).expect("called on the test's own thread");
            let copies = Job::new(size, env::current_exe().unwrap())
                .args([test, "--exact", "--include-ignored", "--nocapture", "--quiet"])
                .env("COLLECTIX_DUMP_DIR", "off")
                .env(JOB, job);
            let copies = variables.iter().fold(copies, |copies, &(name, value)| copies.env(name, value));
            copies.run().unwrap_or_else(|failure| panic!("{size} processes over {transport}: {failure}"));
        }
    }
}
