//! Memory, descriptors, threads and CPU time, each measured in processes that do nothing else.
//!
//! `TEST_STRICT_TIMING=1` holds a waiting rank to 1% of a core, which takes a quiet machine.

use std::time::{Duration, Instant};
use std::{env, thread};

use collectix::ReduceOp::Sum;
use collectix::{Builder, Group, Transport};
use futures::FutureExt;

use crate::cluster::{TIMEOUT, finish, in_processes, in_processes_with, usage};
use crate::reference::{assert_healthy, message};

const TRANSPORTS: [Transport; 2] = [Transport::Shm, Transport::Tcp];

#[test]
fn a_thousand_subgroups_come_and_go_without_a_trace() {
    for transport in TRANSPORTS {
        in_processes(3, transport, |world| {
            let after = |cycles| {
                for _ in 0..cycles {
                    assert_healthy(&world.split(0, 0).wait().unwrap());
                    assert_healthy(&world.new_group(&[2, 0, 1]).wait().unwrap());
                }
                (usage::descriptors(), usage::threads(), usage::resident_bytes())
            };
            // The first cycles open the links, touch the rings and fill the bounded records. Each makes two groups.
            let (before, after) = (after(600), after(500));
            // A scheduler that sleeps holds a second descriptor for each socket that it waits on.
            assert!(after.0 <= before.0 + 4 && after.1 == before.1, "{before:?} became {after:?}");
            assert!(after.2 < before.2 + (512 << 10), "{before:?} became {after:?}");
            world.barrier().wait().unwrap();
        });
    }
}

#[test]
fn unmatched_sends_take_little_of_the_receivers_memory() {
    for transport in TRANSPORTS {
        in_processes(2, transport, |group| {
            assert_healthy(&group);
            // 64 MiB in large messages, and as much in messages short enough to travel at once.
            let lengths = || (0..4096).map(|_| 4096).chain([4 << 20; 4]);
            if group.rank() == 0 {
                let sends: Vec<_> = lengths().map(|len| group.send(message(0, len), 1, 0)).collect();
                group.blocking().send(&[0_u32], 1, 1).unwrap();
                finish(sends);
            } else {
                let before = usage::resident_bytes();
                group.blocking().recv(&mut [0_u32], 0, 1).unwrap();
                let held = usage::peak_resident_bytes().saturating_sub(before);
                assert!(held < 16 << 20, "{held} bytes");
                let received = finish(lengths().map(|len| group.recv(vec![0_u32; len], 0, 0)));
                assert!(received.iter().all(|buffer| *buffer == message(0, buffer.len())));
            }
        });
    }
}

/// Rank 0 is late. Rank 1 waits by blocking, and rank 2 under an executor.
fn wait_for_a_late_peer(transport: Transport) {
    const LATENESS: Duration = Duration::from_secs(2);
    let reduce = |group: &Group| match group.rank() {
        2 => drop(futures::executor::block_on(group.all_reduce(vec![1_u32], Sum)).unwrap()),
        _ => group.blocking().all_reduce(&mut [1_u32], Sum).unwrap(),
    };
    in_processes(3, transport, |group| {
        reduce(&group);
        let (started, cpu_time, sleeps) = (Instant::now(), usage::cpu_time(), usage::sleeps());
        if group.rank() == 0 {
            thread::sleep(LATENESS);
            return reduce(&group);
        }
        reduce(&group);
        let seconds = started.elapsed().max(LATENESS).as_secs_f64();
        let percent = 100.0 * (usage::cpu_time() - cpu_time).as_secs_f64() / seconds;
        let wakings = (usage::sleeps() - sleeps) as f64 / seconds;
        println!("waiting over {transport} took {percent:.2}% of a core, and {wakings:.0} wakings a second");
        // The cost of a waking is the machine's. Spinning would take 50% or more, and polling 1,000 wakings.
        let most_percent = if env::var_os("TEST_STRICT_TIMING").is_some() { 1.0 } else { 10.0 };
        assert!(percent < most_percent && wakings < 200.0);
    });
}

#[test]
fn waiting_over_shared_memory_neither_spins_nor_polls() {
    wait_for_a_late_peer(Transport::Shm);
}

#[test]
fn waiting_over_tcp_neither_spins_nor_polls() {
    wait_for_a_late_peer(Transport::Tcp);
}

/// Each wait is a fifth of the time for which a rank would spin. So a rank that spun would hardly ever sleep.
#[test]
fn a_rank_that_is_told_not_to_spin_sleeps_in_every_wait() {
    const CALLS: usize = 200;
    for transport in TRANSPORTS {
        in_processes_with(&[("COLLECTIX_SPIN", "0")], 2, transport, |group| {
            let sleeps = usage::sleeps();
            for _ in 0..CALLS {
                if group.rank() == 0 {
                    // The message says that rank 1 is about to wait.
                    group.blocking().recv(&mut [0_u8], 1, 0).unwrap();
                    thread::sleep(Duration::from_micros(200));
                } else {
                    group.blocking().send(&[0_u8], 0, 0).unwrap();
                }
                assert_eq!(group.all_reduce([1_u32], Sum).wait().unwrap(), [2]);
            }
            let sleeps = usage::sleeps() - sleeps;
            assert!(sleeps >= CALLS, "{sleeps} sleeps");
        });
    }
}

#[test]
fn hundreds_of_local_ranks_share_a_handful_of_threads() {
    in_processes(1, Transport::Auto, |_| {
        let groups = Builder::new().timeout(TIMEOUT).local(256).unwrap();
        for len in [1, 10_000] {
            let sums =
                finish(groups.iter().map(|group| group.all_reduce(vec![group.rank() as u32; len], Sum)));
            assert!(sums == vec![vec![255 * 256 / 2; len]; 256]);
        }
        println!(
            "256 ranks: {} threads in all, {} MiB",
            usage::threads(),
            usage::peak_resident_bytes() >> 20
        );
        // Three are the test's own.
        assert!(usage::threads() <= 3 + 5);
    });
}

#[test]
fn a_thousand_local_ranks_all_reduce_within_a_gigabyte() {
    in_processes(1, Transport::Auto, |_| {
        let start = std::time::Instant::now();
        let groups = Builder::new().timeout(TIMEOUT).local(1024).unwrap();
        let sums = finish(groups.iter().map(|group| group.all_reduce(vec![group.rank() as u32; 1024], Sum)));
        assert!(sums == vec![vec![1023 * 1024 / 2; 1024]; 1024]);
        println!("1,024 ranks: {:.2?}, {} MiB", start.elapsed(), usage::peak_resident_bytes() >> 20);
        assert!(usage::peak_resident_bytes() < 1 << 30);
    });
}

#[test]
fn an_idle_service_neither_spins_nor_polls() {
    const IDLE: Duration = Duration::from_secs(4);
    for transport in [Transport::Shm, Transport::Tcp] {
        in_processes(3, transport, |group| {
            let (mut inbox, mut failed) = (group.inbox::<u8>(0), group.failed());
            assert!(inbox.recv().now_or_never().is_none() && (&mut failed).now_or_never().is_none());
            // Probes are frequent at first.
            thread::sleep(IDLE / 4);
            let (cpu_time, sleeps) = (usage::cpu_time(), usage::sleeps());
            thread::sleep(IDLE);
            let percent = 100.0 * (usage::cpu_time() - cpu_time).as_secs_f64() / IDLE.as_secs_f64();
            let wakings = (usage::sleeps() - sleeps) as f64 / IDLE.as_secs_f64();
            println!(
                "idling over {transport} took {percent:.2}% of a core, and {wakings:.0} wakings a second"
            );
            let most_percent = if env::var_os("TEST_STRICT_TIMING").is_some() { 0.5 } else { 10.0 };
            assert!(percent < most_percent && wakings < 100.0);
            drop((inbox, failed));
            group.barrier().wait().unwrap();
        });
    }
}
