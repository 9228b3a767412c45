//! Connections that end while both of their ranks live.

use std::net::Shutdown;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use collectix::{ErrorKind, ReduceOp};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::SockRef;

use crate::check::{
    LARGE, Reconnections, SMALL, assert_blames, assert_healthy, assert_within_a_second, sum,
    sum_until_failure,
};
use crate::stage::{self, Job, Link, board, fate};

fn descriptors() -> Vec<i32> {
    let entries = fs::read_dir("/proc/self/fd").unwrap();
    entries.map(|entry| entry.unwrap().file_name().to_str().unwrap().parse().unwrap()).collect()
}

/// Shuts down every TCP connection of this process, as a proxy that restarts would.
#[allow(unsafe_code)]
pub fn close_connections() {
    for descriptor in descriptors() {
        // SAFETY: a descriptor that has been closed since only makes the calls fail.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        // The duplicate keeps the number from being reused between the look and the shutdown.
        let Ok(duplicate) = descriptor.try_clone_to_owned() else { continue };
        let socket = SockRef::from(&duplicate);
        if socket.peer_addr().is_ok_and(|address| address.as_socket().is_some()) {
            _ = socket.shutdown(Shutdown::Both);
        }
    }
}

#[test]
fn calls_go_on_while_a_rank_loses_its_connections_again_and_again() {
    Reconnections::record();
    stage::run(4, |group| {
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..if group.rank() == 3 { 6 } else { 0 } {
                    thread::sleep(Duration::from_millis(150));
                    close_connections();
                }
                is_over.store(true, Relaxed);
            });
            for salt in 0.. {
                sum(group, if salt % 4 == 0 { LARGE } else { SMALL }, salt).unwrap();
                if !group.agree(!is_over.load(Relaxed) || group.rank() != 3).wait().unwrap() {
                    break;
                }
            }
        });
        assert_healthy(&group.shrink().wait().unwrap(), &[0, 1, 2, 3]);
        assert!(group.rank() != 3 || Reconnections::count() > 0);
    });
}

#[test]
fn a_long_message_arrives_whole_though_its_connection_ends_on_the_way() {
    Job::new(2, Link::Tcp).run(|group| {
        let message = Vec::from_iter(0..4 * LARGE as u64);
        let work = match group.rank() {
            0 => group.send(message.clone(), 1, 0),
            _ => group.recv(vec![0; message.len()], 0, 0),
        };
        for _ in 0..3 {
            thread::sleep(Duration::from_millis(5));
            close_connections();
        }
        assert!(work.wait().unwrap() == message);
    });
}

#[test]
fn a_rank_that_is_out_of_descriptors_is_named_with_its_limit() {
    for job in stage::jobs(8) {
        job.timeout(Duration::from_secs(3)).run(|group| {
            let usual = getrlimit(Resource::Nofile);
            if group.rank() == 1 {
                setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..usual }).unwrap();
            }
            // The board needs descriptors too, so rank 1 cannot say when it is ready.
            thread::sleep(Duration::from_millis(if group.rank() == 1 { 0 } else { 500 }));
            let outcome = group.all_to_all(vec![0_u8; 8 << 16]).wait().and_then(|_| group.barrier().wait());
            setrlimit(Resource::Nofile, usual).unwrap();
            let error = outcome.unwrap_err();
            assert_blames(&error, ErrorKind::PeerLost, 1, "cannot be reached");
            assert!(error.to_string().contains("(ulimit -n) is 3"), "{error}");
        });
    }
}

#[test]
fn a_shortage_of_descriptors_that_passes_is_only_a_delay() {
    stage::run(5, |group| {
        let usual = getrlimit(Resource::Nofile);
        if group.rank() == 1 {
            setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..usual }).unwrap();
        }
        let work = group.all_to_all(vec![group.rank() as u8; 5 << 16]);
        thread::sleep(Duration::from_millis(700));
        setrlimit(Resource::Nofile, usual).unwrap();
        assert!(work.wait().unwrap() == Vec::from_iter((0..5 << 16).map(|index| (index >> 16) as u8)));
    });
}

#[test]
fn groups_that_are_busy_on_several_threads_keep_the_count_of_descriptors_steady() {
    Job::new(3, Link::Tcp).run(|group| {
        let groups = [(); 5].map(|()| group.new_group(&[0, 1, 2]).wait().unwrap());
        group.all_to_all(vec![0_u8; 3 << 16]).wait().unwrap();
        board::meet("linked");
        let (before, mut most) = (descriptors().len(), 0);
        thread::scope(|scope| {
            let work = |group: &collectix::Group| {
                (0..100).for_each(|step| {
                    drop(group.all_reduce(vec![1_u32; 1 << (step % 17)], ReduceOp::Sum).wait().unwrap())
                });
            };
            let threads = groups.each_ref().map(|group| scope.spawn(move || work(group)));
            while !threads.iter().all(thread::ScopedJoinHandle::is_finished) {
                most = most.max(descriptors().len());
                thread::sleep(Duration::from_millis(1));
            }
        });
        // A sleeping Scheduler holds one duplicate for each of the two links. A replacement would add two a link.
        assert!(most <= before + 6, "from {before} descriptors to {most}");
    });
}

#[test]
fn under_a_majority_quorum_the_survivors_of_half_the_ranks_stop_and_name_the_dead() {
    Job::new(4, Link::Shm).setting("COLLECTIX_QUORUM", "majority").run(|group| {
        if group.rank() < 2 {
            fate::die();
        }
        sum_until_failure(group, SMALL);
        let started = Instant::now();
        let error = group.shrink().wait().unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Excluded, &[0, 1][..]), "{error}");
        assert_within_a_second(
            "giving up, after a second's grace",
            started.elapsed().saturating_sub(Duration::from_secs(1)),
        );
    });
}

#[test]
fn a_rank_that_runs_out_of_descriptors_while_joining_is_named() {
    for limit in [12, 16, 18, 20] {
        let job = Job::new(8, Link::Tcp).timeout(Duration::from_secs(6));
        job.run_joining(|builder| {
            let usual = getrlimit(Resource::Nofile);
            if board::me() == 1 {
                setrlimit(Resource::Nofile, Rlimit { current: Some(limit), ..usual }).unwrap();
            }
            let exchange = |group: collectix::Group| {
                group.all_to_all(vec![0_u8; 8 << 16]).wait().and(group.barrier().wait())
            };
            let error = builder.init().wait().and_then(exchange).unwrap_err().to_string();
            setrlimit(Resource::Nofile, usual).unwrap();
            let words = if board::me() == 1 { &format!("(ulimit -n) is {limit}") } else { "rank 1" };
            assert!(error.contains(words), "under a limit of {limit}: {error}");
            board::meet("failed");
        });
    }
}
