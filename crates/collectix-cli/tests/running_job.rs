//! What can be seen of a job while it runs: its warnings, `collectix status`, and the launcher's flight records.
//!
//! The ranks are copies of this test, under `collectix run`.

#![cfg(target_os = "linux")]

mod launcher;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::{self, Command, Output, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, thread};

use collectix::{Group, ReduceOp, launch};
use rustix::process::{Signal, getpid, kill_process};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

use self::launcher::{COLLECTIX, Launcher, PATIENCE};

const TOKEN: &str = "open sesame";

/// The test with 64 ranks keeps the cores busy for seconds, so it does not run beside the one that counts seconds.
static CORES: Mutex<()> = Mutex::new(());

/// In a rank, this runs `body` and exits.
fn as_rank(body: impl FnOnce(Group)) {
    if launch::is_rank() {
        let group = collectix::init().wait().unwrap();
        if group.rank() == 0 {
            println!("job {}", group.flight_record().job);
        }
        body(group);
        process::exit(0);
    }
}

fn sleep_for_good() {
    thread::sleep(2 * PATIENCE);
}

fn status(arguments: &[&str], token: &str) -> Output {
    Command::new(COLLECTIX).arg("status").args(arguments).env("COLLECTIX_TOKEN", token).output().unwrap()
}

/// Asks until the answer has these words, since a loaded machine may be late with any rank.
#[track_caller]
fn status_once_it_says(arguments: &[&str], token: &str, words: &str) -> String {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let output = status(arguments, token);
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if text.contains(words) {
            return text;
        }
        assert!(Instant::now() < deadline, "no {words:?} in:\n{text}");
        thread::sleep(Duration::from_millis(100));
    }
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no {part:?} in:\n{text}"));
}

fn wait_for_rank_2(group: Group) {
    group.barrier().wait().unwrap();
    if group.rank() == 2 {
        sleep_for_good();
    }
    group.all_reduce([1.0_f32; 10], ReduceOp::Sum).wait().unwrap();
}

#[test]
fn status_shows_each_rank_s_call_and_names_the_one_that_is_late() {
    as_rank(wait_for_rank_2);
    let job = Launcher::start("-n 4", &[]);
    let id = &{ job }.after("job ");
    assert_says(
        &String::from_utf8_lossy(&status(&["fffffffffff"], "").stderr),
        &["no job on this host whose id"],
    );
    status_once_it_says(&[id], "", "no job on this host");

    let mut job = Launcher::start("-n 4", &[]);
    let id = job.after("job ");
    let text = status_once_it_says(&[&id[..10]], "", "straggler: rank 2 is waited for");
    let call = "waiting for rank 2 in all_reduce(sum, 10 × f32) #2 on group \"world\" at crates/collectix-cli/tests/running_job.rs:";
    assert_says(&text, &[&format!("job {id}: 4 ranks"), call, "in no call since barrier() #1"]);
    status_once_it_says(&[], "", &format!("job {id}: 4 ranks"));

    let json: Value =
        serde_json::from_str(&status_once_it_says(&[&id, "--json"], "", "\"ranks\":[2]")).unwrap();
    let states = Vec::from_iter(json["ranks"].as_array().unwrap().iter().map(|rank| rank["state"].clone()));
    assert_eq!(states, ["in_call", "in_call", "no_call", "in_call"]);
    assert_eq!((&json["job"], &json["ranks"][3]["current"]["seq"]), (&id.into(), &2.into()));
}

#[test]
fn status_names_the_one_stopped_rank_of_64() {
    as_rank(|group| {
        group.barrier().wait().unwrap();
        if group.rank() == 37 {
            println!("stopping");
            kill_process(getpid(), Signal::STOP).unwrap();
        }
        group.barrier().wait().unwrap();
    });
    let _cores = CORES.lock();
    let mut job = Launcher::start("-n 64", &[]);
    let id = job.after("job ");
    job.after("stopping");
    status_once_it_says(&[&id], "", "straggler: rank 37 does not answer");
    let started = Instant::now();
    status_once_it_says(&[&id], "", "straggler: rank 37 does not answer");
    println!("status took {:?}", started.elapsed());
    assert!(env::var_os("TEST_STRICT_TIMING").is_none() || started.elapsed() < Duration::from_secs(2));
}

/// Two launchers stand for two hosts. Returns them, the job's id, and rank 3's address.
fn on_two_nodes(token: &str) -> ([Launcher; 2], String, String) {
    // While this socket is bound, rank 0 can listen on its port, and no other test is given it.
    let reserved = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    reserved.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    reserved.set_reuse_address(true).unwrap();
    let master = reserved.local_addr().unwrap().as_socket().unwrap();
    let start = |node| format!("-n 2 --nnodes 2 --node-rank {node} --master {master}");
    let mut nodes = [0, 1].map(|node| Launcher::start(&start(node), &[("COLLECTIX_TOKEN", token)]));
    let id = nodes[0].after("job ");
    let json: Value =
        serde_json::from_str(&status_once_it_says(&[&id, "--json"], "", "\"ranks\":[2]")).unwrap();
    let port = json["ranks"][3]["address"].as_str().unwrap().rsplit(':').next().unwrap().to_owned();
    (nodes, id, format!("127.0.0.1:{port}"))
}

#[test]
fn a_job_on_two_nodes_answers_at_any_rank_s_address_only_to_its_token() {
    as_rank(|group| {
        println!("local rank {} of {}", env::var("LOCAL_RANK").unwrap(), group.size());
        wait_for_rank_2(group);
    });
    let (mut nodes, id, address) = on_two_nodes(TOKEN);
    nodes[1].after("[rank 3] local rank 1 of 4");
    for (token, refusal) in [("guess", "did not accept the question"), ("", "set COLLECTIX_TOKEN")] {
        assert!(!status_once_it_says(&[&address], token, refusal).contains(&id));
        assert!(!status(&[&address], token).status.success());
    }

    // An observer that has proved nothing gets only a challenge: a length, and 16 random bytes.
    let (mut stranger, mut heard) = (TcpStream::connect(&address).unwrap(), Vec::new());
    let message = |body: &[u8]| [&(body.len() as u32).to_le_bytes(), body].concat();
    stranger.write_all(&[b"cllobs\0\x01".to_vec(), message(&[7; 16]), message(&[0; 33])].concat()).unwrap();
    stranger.read_to_end(&mut heard).unwrap();
    assert_eq!(heard.len(), 4 + 16);

    assert_says(&status_once_it_says(&[&address], TOKEN, "straggler: rank 2 is waited for"), &[&id]);
}

#[test]
fn a_job_with_no_token_answers_only_to_its_own_user_on_its_own_hosts() {
    as_rank(wait_for_rank_2);
    let (mut nodes, _, address) = on_two_nodes("");
    nodes[1].after("COLLECTIX_TOKEN is not set");
    status_once_it_says(&[&address], "guess", "did not accept the question");
}

#[test]
fn watch_reports_until_the_job_ends() {
    as_rank(wait_for_rank_2);
    let mut job = Launcher::start("-n 3", &[]);
    let id = job.after("job ");
    status_once_it_says(&[&id], "", "straggler: rank 2");
    let mut watch = Command::new(COLLECTIX);
    let mut watch = watch.args(["status", "--watch", "--json", &id]).stdout(Stdio::piped()).spawn().unwrap();
    let mut reports = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(
        reports.by_ref().take(2).all(|report| serde_json::from_str::<Value>(&report).unwrap()["job"] == id)
    );
    drop(job);
    reports.for_each(drop);
    assert!(watch.wait().unwrap().success());
}

#[test]
fn an_interrupted_job_leaves_flight_records_and_gets_a_verdict() {
    as_rank(wait_for_rank_2);
    for (signal, code) in [(Signal::TERM, 143), (Signal::INT, 130)] {
        let mut job = Launcher::start("-n 3", &[]);
        status_once_it_says(&[&job.after("job ")], "", "straggler: rank 2");
        job.signal(signal);
        let folder = job.after("the flight records are in ");
        assert!((0..3).all(|rank| Path::new(&folder).join(format!("rank-{rank}.json")).exists()));
        let (exit_code, output) = job.finish();
        assert_eq!(exit_code, Some(code));
        assert_says(output, &["dumps from 3 of 3 ranks", "=> rank 2 had no call in flight"]);
    }
}

#[test]
fn a_job_that_fails_gets_a_verdict_unless_records_are_off() {
    as_rank(|group| {
        group.all_reduce(vec![1_u8; 1 + group.rank()], ReduceOp::Sum).wait().unwrap_err();
        process::exit(3);
    });
    let mut job = Launcher::start("-n 2", &[]);
    let (code, output) = job.finish();
    assert_says(output, &["call #1 is the first on which the members disagree", "the flight records are in"]);
    assert!(code == Some(3) && output.ends_with("exited with status 3\n"));
    assert!(!Launcher::start("-n 2", &[("COLLECTIX_DUMP_DIR", "off")]).finish().1.contains("records"));
}

#[test]
fn a_long_wait_prints_one_line_unless_that_is_switched_off() {
    const LATENESS: Duration = Duration::from_secs(4);
    if env::var("RANK").is_ok_and(|rank| rank == "2") {
        thread::sleep(LATENESS);
    }
    as_rank(|group| {
        let mut inbox = group.inbox::<u8>(9);
        assert!(futures::FutureExt::now_or_never(inbox.recv()).is_none());
        if group.rank() == 2 {
            thread::sleep(LATENESS);
        }
        let barrier = group.barrier();
        let agreement = group.agree(true);
        match group.rank() {
            0 => drop(group.recv([0_u8], 2, 5).wait().unwrap()),
            2 => drop(group.send([0_u8], 0, 5).wait().unwrap()),
            _ => {}
        }
        barrier.wait().and(agreement.wait()).unwrap();
    });
    let _cores = CORES.lock();
    let mut jobs = ["2", "off"].map(|setting| Launcher::start("-n 3", &[("COLLECTIX_WARN_AFTER", setting)]));
    let (code, output) = jobs[0].finish();
    let lines = Vec::from_iter(output.lines().filter(|line| line.contains("has waited 2s: ")));
    let count = |rank: usize, call: &str, why: &str| {
        let start = format!("collectix: rank {rank}: {call} at crates/collectix-cli/tests/running_job.rs:");
        lines.iter().filter(|line| line.contains(&start) && line.ends_with(why)).count()
    };
    for rank in [0, 1] {
        assert_eq!(count(rank, "init", "rank 2 of 3 has not arrived"), 1);
        assert_eq!(
            count(rank, "barrier() #1 on group \"world\"", "rank 2 is alive but has not made the call"),
            1
        );
    }
    assert_eq!(count(0, "recv(1 × u8, tag 5) from rank 2 on group \"world\"", "has not made the call"), 1);
    assert_eq!(count(0, "agree() on group \"world\"", "it waits for rank 2"), 1);
    assert!(code == Some(0) && !output.contains("inbox"));
    assert!(!jobs[1].finish().1.contains("has waited"));
}

#[test]
fn a_dropped_receive_says_once_for_each_line_that_it_has_discarded_a_message() {
    as_rank(|group| {
        for _ in 0..3 {
            if group.rank() == 1 {
                (0..3).for_each(|tag| group.send_value(&[7; 5000][..], 0, tag).wait().unwrap());
            } else {
                drop(group.recv(vec![0_u8; 5003], 1, 0));
                let arrived = group.recv_any(vec![0_u8; 5003], 1);
                let decoded = group.recv_value::<Vec<u8>>(1, 2);
                assert!(arrived.wait_timeout(PATIENCE) && decoded.wait_timeout(PATIENCE));
                // These take no message, and so say nothing.
                group.recv([0_u8], 1, 3).cancel();
                drop(group.recv([0_u8], 1, 4));
            }
            group.barrier().wait().unwrap();
        }
    });
    let mut job = Launcher::start("-n 2", &[]);
    let (code, output) = job.finish();
    let warning = "rank 0: the receive at crates/collectix-cli/tests/running_job.rs:";
    assert_eq!((code, output.matches(warning).count()), (Some(0), 3));
    assert_eq!(output.matches("has discarded a message from rank 1").count(), 3);
}

#[test]
fn wrong_arguments_for_several_nodes_are_named() {
    let cases = [
        ("--nnodes 2", "--master"),
        ("--nnodes 2 --node-rank 2 --master 127.0.0.1:1", "the node rank is 2"),
        ("--nnodes 2 --node-rank 0 --master 127.0.0.1", "not HOST:PORT"),
    ];
    for (options, why) in cases {
        let output = Command::new(COLLECTIX)
            .args(["run", "-n", "1"])
            .args(options.split(' '))
            .arg("true")
            .output()
            .unwrap();
        assert_says(&String::from_utf8_lossy(&output.stderr), &[why]);
        assert_eq!(output.status.code(), Some(2));
    }
}
