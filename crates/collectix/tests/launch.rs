//! The launcher as a library.

use std::fs::File;
use std::process::Command;
use std::time::{Duration, Instant};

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
    if let Some(path) = std::env::var_os("LOCK") {
        let file = File::create(&path).unwrap();
        if std::env::var_os("IS_DESCENDANT").is_some() {
            file.lock().unwrap();
            return std::thread::sleep(Duration::from_secs(120));
        }
        let mut descendant = Command::new(std::env::current_exe().unwrap());
        let mut descendant = descendant.args(["--exact", TEST]).env("IS_DESCENDANT", "1").spawn().unwrap();
        while file.try_lock().is_ok() && descendant.try_wait().unwrap().is_none() {
            file.unlock().unwrap();
            std::thread::sleep(Duration::from_millis(10));
        }
        std::process::exit(0);
    }
    let (file, started) = (tempfile::NamedTempFile::new().unwrap(), Instant::now());
    job_of(1, TEST).env("LOCK", file.path()).run().unwrap();
    file.as_file().lock().unwrap();
    assert!(started.elapsed() < Duration::from_secs(100), "it lived out its sleep");
}
