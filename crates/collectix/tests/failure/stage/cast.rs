//! The test's side of a job: starts the ranks, judges their exits, and leaves nothing behind.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, thread};

use super::board::{BOARD, POLL};
use super::network::{self, Network};
use super::{JOB, Job, Link, TIMEOUT, fate};

#[path = "../../cluster/port.rs"]
#[expect(dead_code, reason = "these ranks take their settings from the environment")]
mod port;

pub(super) struct Cast {
    title: String,
    limit: Duration,
    board: PathBuf,
    ranks: Vec<Child>,
    port: port::Port,
    network: Option<Network>,
}

impl Cast {
    pub fn start(job: Job, number: usize) -> Self {
        static SERIAL: AtomicUsize = AtomicUsize::new(0);
        let name = format!("collectix-test-{}-{}", process::id(), SERIAL.fetch_add(1, Relaxed));
        let thread = thread::current();
        // A wrong name would select no test, and so pass.
        let test = thread.name().filter(|name| name.contains("::")).expect("called on the test's own thread");
        let mut cast = Self {
            title: format!("job {number}, {} ranks over {:?}", job.size, job.link),
            board: Path::new(env!("CARGO_TARGET_TMPDIR")).join(&name),
            limit: job.limit,
            ranks: Vec::new(),
            port: port::Port::reserve(),
            network: None,
        };
        fs::create_dir_all(&cast.board).unwrap();
        let program = env::current_exe().unwrap();
        for rank in 0..job.size {
            let (mut command, master) = match job.link {
                Link::Hosts(hosts) => {
                    let network = cast.network.get_or_insert_with(|| Network::build(&name, hosts));
                    (network.command(hosts[rank], &program), network::address(hosts[0]))
                }
                _ => (Command::new(&program), cast.port.address.ip().to_string()),
            };
            let transport = match job.link {
                Link::Shm if cfg!(any(target_os = "linux", windows)) => "shm",
                Link::Tcp => "tcp",
                Link::Mixed if rank % 3 == 1 => "tcp",
                _ => "auto",
            };
            let log = File::create(cast.log(rank)).unwrap();
            command
                .args([test, "--exact", "--include-ignored", "--nocapture", "--quiet"])
                .envs(
                    [("RANK", rank), ("WORLD_SIZE", job.size), (JOB, number)]
                        .map(|(k, v)| (k, v.to_string())),
                )
                .envs([("MASTER_ADDR", master), ("MASTER_PORT", cast.port.address.port().to_string())])
                .env("COLLECTIX_TRANSPORT", transport)
                .env("COLLECTIX_DUMP_DIR", cast.board.join("dumps"))
                .env(BOARD, &cast.board)
                .envs(job.setting)
                .stdin(Stdio::piped())
                .stdout(log.try_clone().unwrap())
                .stderr(log);
            cast.ranks.push(command.spawn().unwrap());
        }
        cast
    }

    pub fn finish(mut self) {
        let verdict = self.await_ranks();
        let logs = (0..self.ranks.len()).map(|rank| fs::read_to_string(self.log(rank)).unwrap());
        let logs: Vec<_> = logs.collect();
        if let Err(why) = verdict {
            for (rank, log) in logs.iter().enumerate() {
                let lines = log.lines().filter(|line| !line.is_empty() && *line != "running 1 test");
                lines.for_each(|line| println!("[{rank}] {line}"));
            }
            panic!("{}: {why}", self.title);
        }
        let (mut worst, mut totals) = (BTreeMap::<_, u64>::new(), BTreeMap::<_, u64>::new());
        for line in logs.iter().flat_map(|log| log.lines()) {
            if let Some((ms, what)) = line.strip_prefix("took ").and_then(|line| line.split_once(" ms: ")) {
                let entry = worst.entry(what).or_default();
                *entry = ms.parse::<u64>().unwrap().max(*entry);
            } else if let Some((count, what)) =
                line.strip_prefix("counted ").and_then(|line| line.split_once(": "))
            {
                *totals.entry(what).or_default() += count.parse::<u64>().unwrap();
            }
        }
        totals.iter().for_each(|(what, count)| println!("counted {count}: {what}"));
        let thread = thread::current();
        for (what, ms) in worst {
            println!("took {ms} ms: {what} ({}, {})", thread.name().unwrap(), self.title);
        }
    }

    /// A rank that has retired may end by a signal, or not at all. The others must succeed.
    fn await_ranks(&mut self) -> Result<(), String> {
        let started = Instant::now();
        loop {
            let mut running = Vec::new();
            for (rank, child) in self.ranks.iter_mut().enumerate() {
                let status = child.try_wait().unwrap();
                let has_retired = self.board.join(format!("retired-{rank}")).exists();
                match status {
                    Some(status) if status.success() || has_retired && fate::was_struck(status) => {}
                    Some(status) => return Err(format!("rank {rank} ended with {status}")),
                    None if has_retired => {}
                    None => running.push(rank),
                }
            }
            if running.is_empty() {
                return Ok(());
            }
            if started.elapsed() > self.limit {
                return Err(format!("ranks {running:?} hang"));
            }
            thread::sleep(POLL);
        }
    }

    fn log(&self, rank: usize) -> PathBuf {
        self.board.join(format!("log-{rank}"))
    }
}

impl Drop for Cast {
    fn drop(&mut self) {
        self.ranks.iter_mut().for_each(|rank| _ = rank.kill());
        self.ranks.iter_mut().for_each(|rank| _ = rank.wait());
        let _ = fs::remove_dir_all(&self.board);
    }
}
