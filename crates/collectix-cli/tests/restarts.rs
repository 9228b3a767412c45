//! `collectix run --max-restarts`. The ranks are copies of this test.

#![cfg(target_os = "linux")]

mod launcher;

use std::process::{self, Command};
use std::time::Duration;
use std::{env, fs, thread};

use collectix::{Group, ReduceOp, launch};
use rustix::process::{Pid, Signal, getpid, kill_process};

use self::launcher::{COLLECTIX, Launcher, PATIENCE};

/// In a rank, this runs `body` and exits.
fn as_rank(body: impl FnOnce(Group)) {
    if launch::is_rank() {
        body(collectix::init().wait().unwrap());
        process::exit(0);
    }
}

fn die() -> ! {
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!()
}

fn me(group: &Group) -> usize {
    group.world_rank(group.rank()).unwrap()
}

/// Takes steps with `size` ranks until `last`. In each of the first `deaths` steps, the oldest rank dies.
fn count(mut group: Group, size: usize, deaths: usize, last: usize) -> Group {
    let mut next = 0;
    while next < last {
        let step = group.all_reduce([next], ReduceOp::Max).wait();
        if step.as_ref().is_ok_and(|&[step]| step < deaths && step == me(&group)) {
            die();
        }
        let is_whole = group.barrier().wait().is_ok();
        match group.agree(step.is_ok() && is_whole).wait().unwrap() {
            true => next = step.unwrap()[0] + 1,
            false => group = group.grow_to(size..).wait().unwrap(),
        }
    }
    println!("world rank {} has finished among {}", me(&group), group.size());
    group
}

#[test]
fn every_rank_in_turn_is_replaced_and_the_job_succeeds() {
    as_rank(|group| drop(count(group, 3, 5, 7)));
    for variables in [&[][..], &[("COLLECTIX_TRANSPORT", "tcp")]] {
        let mut launcher = Launcher::start("-n 3 --max-restarts 5", variables);
        let (code, output) = launcher.finish();
        assert_eq!(code, Some(0));
        assert!(output.contains("rank 0 was killed by SIGKILL: starting a replacement (restart 1 of 5)"));
        assert!(output.contains("[rank 1, restart 5] world rank 7 has finished among 3"));
    }
}

#[test]
fn a_death_that_finds_no_restart_left_stops_the_job() {
    as_rank(|group| drop(count(group, 3, 2, 7)));
    let mut launcher = Launcher::start("-n 3 --max-restarts 1", &[]);
    let (code, output) = launcher.finish();
    assert_eq!(code, Some(137));
    assert!(output.contains("rank 1 was killed by SIGKILL, and no restart is left"));
    assert!(output.trim_end().ends_with("collectix: rank 1 was killed by SIGKILL"));
}

#[test]
fn survivors_that_go_on_without_the_replacement_succeed_unless_they_are_stopped() {
    as_rank(|group| {
        if group.rank() == 1 {
            die();
        }
        group.barrier().wait().unwrap_err();
        let group = group.shrink().wait().unwrap();
        if env::var_os("TEST_STAYS").is_some() {
            thread::sleep(PATIENCE);
        }
        group.barrier().wait().unwrap();
    });
    for options in ["-n 3 --max-restarts 1", "-n 3 --max-restarts 0 --keep-going"] {
        assert_eq!(Launcher::start(options, &[]).finish().0, Some(0), "{options}");
    }
    let mut launcher = Launcher::start("-n 3", &[("TEST_STAYS", "1")]);
    let (code, output) = launcher.finish();
    assert!(code == Some(137) && output.contains("To keep them, use --max-restarts N"));
}

#[test]
fn a_failure_that_the_others_never_noticed_is_not_forgiven() {
    as_rank(|group| {
        group.barrier().wait().unwrap();
        if group.rank() == 0 {
            process::exit(3);
        }
        thread::sleep(Duration::from_millis(200));
    });
    assert_eq!(Launcher::start("-n 2 --max-restarts 4", &[]).finish().0, Some(3));
}

#[test]
fn a_job_whose_ranks_have_all_failed_starts_again() {
    as_rank(|group| {
        let runs = env::var("TEST_RUNS").unwrap();
        let run = fs::read(&runs).unwrap().len();
        group.barrier().wait().unwrap();
        if group.rank() == 0 && run < 2 {
            fs::write(runs, vec![0; run + 1]).unwrap();
            die();
        }
        group.barrier().wait().unwrap();
    });
    for (options, expected) in
        [("-n 3 --max-restarts 2", 0), ("-n 1 --max-restarts 2", 0), ("-n 3 --max-restarts 1", 137)]
    {
        let runs = tempfile::NamedTempFile::new().unwrap();
        let mut launcher = Launcher::start(options, &[("TEST_RUNS", runs.path().to_str().unwrap())]);
        let (code, output) = launcher.finish();
        assert_eq!(code, Some(expected), "{options}");
        assert!(output.contains("and no rank is left: starting the job again (restart 1 of"));
    }
}

#[test]
fn a_launcher_that_has_lost_its_only_rank_finds_the_members_on_other_nodes() {
    as_rank(|group| drop(count(group, 2, 4, 5)));
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let options = |node| format!("-n 1 --max-restarts 2 --nnodes 2 --node-rank {node} --master {port}");
    for mut launcher in [0, 1].map(|node| Launcher::start(&options(node), &[])) {
        assert_eq!(launcher.finish().0, Some(0));
    }
}

#[test]
fn status_and_inspect_show_a_newcomer_by_its_world_rank() {
    as_rank(|group| {
        let group = count(group, 2, 1, 2);
        println!("job {}", group.flight_record().job);
        if group.is_newcomer() {
            thread::sleep(PATIENCE);
        }
        _ = group.barrier().wait();
    });
    let mut launcher = Launcher::start("-n 2 --max-restarts 1", &[]);
    let job = launcher.after("[rank 0, restart 1] job ");
    let is_named = || {
        thread::sleep(Duration::from_millis(100));
        let output = Command::new(COLLECTIX).args(["status", &job]).output().unwrap();
        String::from_utf8_lossy(&output.stdout).contains("straggler: rank 2 is waited for")
    };
    assert!(std::iter::repeat_with(is_named).take(300).any(|is_named| is_named));
    launcher.signal(Signal::TERM);
    let (code, output) = launcher.finish();
    assert!(code == Some(143) && output.contains("dumps from 1 of 2 ranks and from 1 newcomer"));
}

#[test]
fn a_launcher_that_has_lost_all_its_ranks_replaces_them_if_added_ranks_live_on() {
    as_rank(|mut group| {
        if !group.is_newcomer() {
            println!("master port {}", env::var("MASTER_PORT").unwrap());
            group = group.grow_to(2..).wait().unwrap();
        }
        count(group, 2, 1, 3);
    });
    let token = ("COLLECTIX_TOKEN", "shared");
    let mut first = Launcher::start("-n 1 --max-restarts 2", &[token, ("COLLECTIX_EXPECT_NEWCOMERS", "1")]);
    let port = first.after("master port ");
    let joining =
        [token, ("COLLECTIX_JOIN_RUNNING", "1"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port)];
    let mut second = Launcher::start("-n 1 --max-restarts 2", &joining);
    let (code, output) = first.finish();
    assert!(code == Some(0) && output.contains("world rank 2 has finished among 2"));
    assert!(!output.contains("starting the job again") && second.finish().0 == Some(0));
}

#[test]
fn a_launcher_none_of_whose_ranks_can_join_fails_once() {
    as_rank(drop);
    let joining = [("COLLECTIX_JOIN_RUNNING", "1"), ("COLLECTIX_MEMBERS", "not an address")];
    let mut launcher = Launcher::start("-n 2 --max-restarts 2", &joining);
    let (code, output) = launcher.finish();
    assert!(code == Some(101) && !output.contains("restart 1"));
}

#[test]
fn a_stopped_rank_that_the_others_have_left_out_is_replaced() {
    as_rank(|mut group| {
        if me(&group) == 1 {
            kill_process(getpid(), Signal::STOP).unwrap();
        } else if !group.is_newcomer() {
            let hurried = group.with_timeout(Duration::from_secs(2));
            hurried.barrier().wait().unwrap_err();
            group = hurried.shrink().wait().unwrap().with_timeout(PATIENCE).grow_to(3..).wait().unwrap();
        }
        count(group, 3, 0, 1);
    });
    let mut launcher = Launcher::start("-n 3 --max-restarts 1", &[]);
    let (code, output) = launcher.finish();
    assert!(code == Some(0) && output.contains("gone on without rank 1, which has not exited"));
    assert!(output.contains("[rank 1, restart 1] world rank 3 has finished among 3"));
}

#[test]
fn a_failed_job_does_not_wait_for_its_stopped_rank() {
    as_rank(|group| {
        match me(&group) {
            0 => group.with_timeout(Duration::from_secs(1)).barrier().wait().unwrap(),
            _ => kill_process(getpid(), Signal::STOP).unwrap(),
        };
    });
    let mut launcher = Launcher::start("-n 2 --max-restarts 0 --keep-going", &[]);
    let (code, output) = launcher.finish();
    assert!(code == Some(101) && output.contains("the ranks that are left do not answer"));
}

#[test]
fn a_replacement_that_takes_the_dead_rank_s_port_does_not_hide_the_death() {
    as_rank(|group| {
        if me(&group) == 0 {
            println!("pid {}", process::id());
        }
        if me(&group) == 1 {
            println!("victim {}", process::id());
        }
        let mut group = group;
        if !group.is_newcomer() {
            futures::executor::block_on(group.failed());
            group = group.grow_to(2..).wait().unwrap();
        }
        count(group, 2, 0, 1);
    });
    // Outside the range from which the system picks ports.
    let mut launcher = Launcher::start("-n 2 --max-restarts 1", &[("COLLECTIX_PORTS", "28710-28729")]);
    let pids =
        ["pid ", "victim "].map(|words| Pid::from_raw(launcher.after(words).parse().unwrap()).unwrap());
    // The survivor dials only when the replacement has the port.
    kill_process(pids[0], Signal::STOP).unwrap();
    kill_process(pids[1], Signal::KILL).unwrap();
    launcher.after("[rank 1, restart 1] running 1 test");
    thread::sleep(Duration::from_millis(300));
    kill_process(pids[0], Signal::CONT).unwrap();
    launcher.after("world rank 2 has finished among 2");
    assert_eq!(launcher.finish().0, Some(0));
}
