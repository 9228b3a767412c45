//! The launcher as a library.

use std::io::{ErrorKind, Read};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

use collectix::launch::{self, Failure, Job};

/// A job whose ranks run one test of this file.
fn job_of(ranks: usize, test: &str) -> Job {
    Job::new(ranks, std::env::current_exe().unwrap()).args(["--exact", test]).env("IS_INNER", "1")
}

fn is_inner() -> bool {
    launch::is_rank() && std::env::var_os("IS_INNER").is_some()
}

#[tokio::test]
async fn a_job_runs_inside_an_async_runtime() {
    if is_inner() {
        std::process::exit(if std::env::var("RANK").unwrap() == "2" { 5 } else { 0 });
    }
    let failure: Failure = job_of(3, "a_job_runs_inside_an_async_runtime").run().unwrap_err();
    assert_eq!((failure.rank(), failure.exit_code()), (Some(2), 5));
    let error: Box<dyn std::error::Error + Send + Sync> = failure.into();
    assert_eq!(error.to_string(), "rank 2 exited with status 5");
}

#[test]
#[cfg(unix)]
fn ctrl_c_ends_the_caller_again_after_its_jobs() {
    use rustix::process::{Signal, getpid, kill_process};

    if is_inner() {
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| Job::new(2, "true").run().unwrap());
            }
        });
        kill_process(getpid(), Signal::INT).unwrap();
        std::thread::park_timeout(std::time::Duration::from_secs(30));
        return;
    }
    let failure = job_of(1, "ctrl_c_ends_the_caller_again_after_its_jobs").run().unwrap_err();
    assert_eq!(failure.to_string(), "rank 0 was killed by SIGINT");
}

#[test]
fn a_rank_s_descendants_end_with_it() {
    const TEST: &str = "a_rank_s_descendants_end_with_it";
    if let Ok(address) = std::env::var("WITNESS") {
        let mut witness = TcpStream::connect(address).unwrap();
        if std::env::var_os("IS_DESCENDANT").is_some() {
            return std::thread::sleep(Duration::from_secs(120));
        }
        let mut descendant = Command::new(std::env::current_exe().unwrap());
        drop(descendant.args(["--exact", TEST]).env("IS_DESCENDANT", "1").spawn());
        std::process::exit(witness.read(&mut [0]).unwrap() as i32);
    }
    let witness = TcpListener::bind("127.0.0.1:0").unwrap();
    let job = job_of(1, TEST).env("WITNESS", witness.local_addr().unwrap().to_string());
    let job = std::thread::spawn(move || job.run());
    let [rank, mut descendant] = [(); 2].map(|()| witness.accept().unwrap().0);
    drop(rank);
    job.join().unwrap().unwrap();
    descendant.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let end = descendant.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(end, Ok(0) | Err(ErrorKind::ConnectionReset)), "{end:?}");
}
