//! `collectix run`, with shell scripts for ranks.

#![cfg(unix)]

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

const COLLECTIX: &str = env!("CARGO_BIN_EXE_collectix");
const PATIENCE: Duration = Duration::from_secs(60);

struct Launcher {
    child: Child,
    stdout: flume::Receiver<String>,
    stderr: flume::Receiver<String>,
}

struct Outcome {
    code: Option<i32>,
    /// Sorted, because ranks write in any order.
    stdout: Vec<String>,
    stderr: Vec<String>,
}

impl Launcher {
    /// Runs `script` as every rank.
    fn start(options: &str, script: &str) -> Self {
        Self::spawn(
            Command::new(COLLECTIX).arg("run").args(options.split(' ')).args(["--", "sh", "-c", script]),
        )
    }

    /// Runs a command line in which `$0` is `collectix`.
    fn in_shell(line: &str) -> Self {
        Self::spawn(Command::new("sh").args(["-c", line, COLLECTIX]))
    }

    fn spawn(command: &mut Command) -> Self {
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // The tests themselves may be under `nohup`, which the launcher would inherit and respect.
        #[allow(unsafe_code)]
        // SAFETY: `signal` is async-signal-safe.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGHUP, libc::SIG_DFL);
                Ok(())
            })
        };
        let mut child = command.spawn().unwrap();
        Self {
            stdout: lines(child.stdout.take().unwrap()),
            stderr: lines(child.stderr.take().unwrap()),
            child,
        }
    }

    /// The next line of stdout, without its prefix.
    fn line(&self) -> String {
        self.stdout.recv_timeout(PATIENCE).unwrap().split_once("] ").unwrap().1.into()
    }

    /// The process ids on the next `count` lines.
    fn pids(&self, count: usize) -> Vec<Pid> {
        let lines: Vec<_> = (0..count).map(|_| self.line()).collect();
        lines.join(" ").split(' ').map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    fn finish(mut self) -> Outcome {
        eventually("the launcher exits", || self.child.try_wait().unwrap().is_some());
        let mut stdout: Vec<_> = self.stdout.iter().collect();
        stdout.sort();
        Outcome { code: self.child.wait().unwrap().code(), stdout, stderr: self.stderr.iter().collect() }
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Outcome {
    #[track_caller]
    fn assert_reports(&self, code: i32, message: &str) {
        assert_eq!(self.stderr.last(), Some(&format!("collectix: {message}")));
        assert_eq!(self.code, Some(code));
    }
}

fn lines(pipe: impl Read + Send + 'static) -> flume::Receiver<String> {
    let (sender, receiver) = flume::unbounded();
    let mut lines = BufReader::new(pipe).split(b'\n').map_while(Result::ok);
    thread::spawn(move || lines.try_for_each(|line| sender.send(line.escape_ascii().to_string())));
    receiver
}

#[track_caller]
fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// A zombie counts as ended: in a container, nobody may be reaping orphans.
#[track_caller]
fn assert_all_end(pids: &[Pid]) {
    for pid in pids {
        eventually("the process ends", || {
            let pid = pid.as_raw_nonzero().to_string();
            let ps = Command::new("ps").args(["-o", "stat=", "-p", &pid]).output().unwrap();
            matches!(ps.stdout.trim_ascii(), [] | [b'Z', ..])
        });
    }
}

#[test]
fn each_rank_learns_its_place() {
    let script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR";
    let outcome = Launcher::start("-n 2", script).finish();
    assert_eq!(outcome.stdout, ["[rank 0] 0 0 2 2 127.0.0.1", "[rank 1] 1 1 2 2 127.0.0.1"]);
    assert_eq!(outcome.code, Some(0));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux reserves the port")]
fn simultaneous_jobs_get_ports_of_their_own() {
    let jobs: Vec<_> =
        (0..32).map(|_| Launcher::start("-n 1", "echo $MASTER_ADDR:$MASTER_PORT; cat")).collect();
    let listeners: Vec<_> = jobs.iter().map(|job| TcpListener::bind(job.line()).unwrap()).collect();
    for listener in listeners {
        TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    }
}

#[test]
fn streams_stay_apart_and_carry_any_bytes() {
    let outcome = Launcher::start("-n 1", r"printf 'a\377\nno newline'; echo oops >&2").finish();
    assert_eq!(outcome.stdout, [r"[rank 0] a\xff", "[rank 0] no newline"]);
    assert_eq!(outcome.stderr, ["[rank 0] oops"]);
}

#[test]
fn the_prefix_can_be_left_off() {
    assert_eq!(Launcher::start("-n 2 --no-prefix", "printf $RANK").finish().stdout, ["0", "1"]);
}

#[test]
fn only_rank_0_reads_the_input() {
    assert_eq!(Launcher::in_shell(r#"echo hi | "$0" run -n 3 cat"#).finish().stdout, ["[rank 0] hi"]);
}

#[test]
fn lines_never_mix_even_in_one_pipe() {
    let script = "yes $(printf %09000d 0 | tr 0 $RANK) | head -n 100 >&$((RANK % 2 + 1))";
    let outcome = Launcher::in_shell(&format!(r#""$0" run -n 4 -- sh -c '{script}' 2>&1"#)).finish();
    let expected =
        (0..4).flat_map(|rank| vec![format!("[rank {rank}] {}", rank.to_string().repeat(9000)); 100]);
    assert!(outcome.stdout.into_iter().eq(expected));
}

#[test]
fn a_slow_reader_loses_nothing() {
    // The ranks are long gone by the time that the reader starts.
    let outcome = Launcher::in_shell(r#""$0" run -n 4 seq 10000 | { sleep 2; cat; }"#).finish();
    assert_eq!(outcome.stdout.len(), 40_000);
}

#[test]
fn a_closed_stdout_ends_a_job_that_keeps_writing() {
    let outcome = Launcher::in_shell(r#""$0" run -n 2 --no-prefix yes | head -n 1"#).finish();
    assert_eq!(outcome.stdout, ["y"]);
    assert!(outcome.stderr.concat().ends_with("was killed by SIGPIPE"), "{:?}", outcome.stderr);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs /dev/full")]
fn lost_output_is_a_failure() {
    let outcome = Launcher::in_shell(r#""$0" run -n 1 echo hi >/dev/full"#).finish();
    outcome.assert_reports(1, "could not write the output: No space left on device (os error 28)");
}

#[test]
fn a_failure_stops_the_rest_even_if_they_resist() {
    let mut job = Launcher::start(
        "-n 3",
        "trap '' TERM; sleep 600 & echo $$ $!; if [ $RANK = 0 ]; then read _; exit 7; fi; wait",
    );
    let pids = job.pids(3);
    job.child.stdin.take().unwrap().write_all(b"\n").unwrap();
    job.finish().assert_reports(7, "rank 0 exited with status 7");
    assert_all_end(&pids);
}

#[test]
fn a_killed_rank_is_blamed_and_its_peers_have_their_say() {
    // Rank 0 stands in for a peer: it fails as soon as a pipe from rank 1 closes.
    let fifo = format!("{}/peer-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    let script = format!(
        "if [ $RANK = 1 ]; then exec 3>'{fifo}'; kill -9 $$; fi; read _ <'{fifo}'; echo lost; exit 1"
    );
    for _ in 0..20 {
        let outcome = Launcher::start("-n 2", &script).finish();
        outcome.assert_reports(137, "rank 1 was killed by SIGKILL");
        assert_eq!(outcome.stdout, ["[rank 0] lost"]);
    }
    std::fs::remove_file(fifo).unwrap();
}

#[test]
fn keep_going_lets_the_rest_finish() {
    // The work outlasts the second that survivors are otherwise given.
    let outcome =
        Launcher::start("-n 2 --keep-going", "[ $RANK = 0 ] || exit 3; sleep 2; echo done").finish();
    assert_eq!(outcome.stdout, ["[rank 0] done"]);
    outcome.assert_reports(3, "rank 1 exited with status 3");
}

#[test]
fn signals_are_forwarded() {
    for (signal, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::HUP, "HUP")] {
        let script = format!("trap 'echo bye; exit' {name}; echo $$; while :; do sleep 0.1; done");
        let job = Launcher::start("-n 2", &script);
        job.pids(2);
        job.signal(signal);
        let outcome = job.finish();
        assert_eq!(outcome.stdout, ["[rank 0] bye", "[rank 1] bye"]);
        outcome.assert_reports(128 + signal.as_raw(), &format!("the job was interrupted by SIG{name}"));
    }
}

#[test]
fn a_job_under_nohup_outlives_a_hang_up() {
    let job = Launcher::in_shell(r#"exec nohup "$0" run -n 1 -- sh -c 'echo $$; exec sleep 600'"#);
    job.pids(1);
    job.signal(Signal::HUP);
    job.signal(Signal::TERM);
    job.finish().assert_reports(143, "the job was interrupted by SIGTERM");
}

#[test]
fn a_second_ctrl_c_kills_at_once() {
    let job = Launcher::start("-n 1", "trap 'echo no' INT; echo $$; while :; do sleep 0.1; done");
    let pids = job.pids(1);
    let start = Instant::now();
    job.signal(Signal::INT);
    assert_eq!(job.line(), "no");
    job.signal(Signal::INT);
    job.finish().assert_reports(130, "the job was interrupted by SIGINT");
    assert!(start.elapsed() < Duration::from_secs(5), "the grace period ran out");
    assert_all_end(&pids);
}

#[test]
fn nothing_survives_a_killed_launcher() {
    let job = Launcher::start("-n 4", "sleep 600 & echo $$ $!; [ $RANK = 1 ] || wait");
    let pids = job.pids(4);
    job.signal(Signal::KILL);
    assert_all_end(&pids);
}

#[test]
fn a_grandchild_ends_with_its_rank() {
    let job = Launcher::start("-n 2", "sleep 600 & echo $!");
    let pids = job.pids(2);
    assert_eq!(job.finish().code, Some(0));
    assert_all_end(&pids);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs setsid")]
fn a_daemon_that_holds_the_pipe_does_not_hang_the_launcher() {
    // Each of these dies of SIGPIPE once the launcher lets go.
    for daemon in ["yes", "sh -c 'while echo; do sleep 0.1; done'"] {
        assert_eq!(Launcher::start("-n 1", &format!("setsid {daemon} &")).finish().code, Some(0));
    }
}

#[test]
fn a_job_that_cannot_start_says_why() {
    Launcher::start("-n 0", "true").finish().assert_reports(2, "a job needs at least one rank");
    Launcher::in_shell(r#""$0" run -n 2 ./missing"#)
        .finish()
        .assert_reports(127, "rank 0 could not start `./missing`: No such file or directory (os error 2)");
}

#[test]
fn many_ranks_fit_the_usual_descriptor_limit() {
    let job = Launcher::in_shell(r#"ulimit -n 1024; exec "$0" run -n 256 sh -c 'echo $$; exec sleep 600'"#);
    job.pids(256);
    job.signal(Signal::TERM);
    assert_eq!(job.finish().code, Some(143));
}

#[cfg(target_os = "linux")]
#[test]
fn pinned_ranks_divide_the_processors() {
    let counts = |options| {
        let outcome =
            Launcher::start(options, "OMP_NUM_THREADS= nproc; grep Cpus_allowed_list /proc/self/status")
                .finish();
        let (lists, counts): (Vec<_>, Vec<_>) =
            outcome.stdout.into_iter().partition(|line| line.contains("Cpus"));
        (counts.iter().map(|count| count.parse::<usize>().unwrap()).sum::<usize>(), lists)
    };
    let (all, _) = counts("-n 1 --no-prefix");
    let (shared_out, lists) = counts("-n 2 --no-prefix --pin");
    assert_eq!(shared_out, all.max(2));
    assert_eq!(lists[0] == lists[1], all == 1);
}
