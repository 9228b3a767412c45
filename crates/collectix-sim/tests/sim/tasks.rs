//! Tokio's tasks, timers and channels on virtual time, and what the simulator cannot control.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use collectix::{Builder, Group, ReduceOp};
use collectix_sim::{Error, ErrorKind, Fault, Simulation, compute, now, random};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, interval, sleep, timeout};

use super::*;

/// Uses all that the simulator supports, and returns the times of some events.
async fn busy_program(group: Group) -> Vec<Duration> {
    let (began, (sender, mut receiver)) = (Instant::now(), mpsc::unbounded_channel());
    let lane = group.lane("task");
    let producer = tokio::spawn(async move {
        for _ in 0..5 {
            sleep(MILLISECOND * random(1..50) as u32).await;
            let [sum] = lane.all_reduce([1], ReduceOp::Sum).await.unwrap();
            (0..200).for_each(|_| sender.send(sum).unwrap());
            compute(MICROSECOND).await;
        }
    });
    let (mut times, mut total) = (Vec::new(), 0);
    while let Some(sum) = receiver.recv().await {
        total += sum;
        if total % 100 == 0 {
            tokio::task::yield_now().await;
        }
    }
    producer.await.unwrap();
    assert_eq!(total, 1000 * group.size());
    times.push(now());
    group.blocking().barrier().unwrap();
    let mut unmatched = group.recv([0_u8], (group.rank() + 1) % group.size(), 0);
    assert!(timeout(SECOND, &mut unmatched).await.is_err());
    unmatched.cancel();
    assert_eq!(began.elapsed(), now());
    times.push(now());
    times
}

fn run_busy_program() {
    let times = |seed| Simulation::new(3).seed(seed).check_replay().run(busy_program).unwrap().into_results();
    let first = times(1);
    for times in first.iter().flatten() {
        assert!(
            times[0] < 260 * MILLISECOND && (times[1] - times[0]).abs_diff(SECOND) < 3 * MILLISECOND,
            "{times:?}"
        );
    }
    assert_ne!(first, times(2));
}

#[test]
fn tasks_timers_and_channels_run_on_virtual_time() {
    run_busy_program();
}

#[tokio::test]
async fn they_do_so_within_an_async_test() {
    run_busy_program();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn they_do_so_within_a_test_of_several_threads() {
    tokio::spawn(async { run_busy_program() }).await.unwrap();
}

#[test]
fn a_timer_is_never_early_and_a_round_one_is_within_a_millisecond() {
    for (delay, latest) in [(7, 7), (1500, 1501), (3_600_000, 3_600_001), (123_456, 124_690)] {
        let (delay, latest) = (delay * MILLISECOND, latest * MILLISECOND + MICROSECOND);
        let report = Simulation::new(2).run(async |group| match group.rank() {
            0 => sleep(delay).await,
            _ => tokio::spawn(sleep(delay)).await.unwrap(),
        });
        assert!((delay..=latest).contains(&report.unwrap().elapsed()), "{delay:?}");
    }
}

#[test]
fn a_pause_stops_a_rank_s_tasks_and_a_crash_or_a_return_ends_them() {
    let counts = Arc::new([(); 4].map(|()| AtomicU32::new(0)));
    let simulation = Simulation::new(4)
        .fault(Fault::pause(1).at(SECOND).lasting(2 * SECOND))
        .fault(Fault::crash(2).at(SECOND));
    let report = simulation.run(async |group| {
        let (counts, rank) = (Arc::clone(&counts), group.rank());
        tokio::spawn(async move {
            let mut ticks = interval(100 * MILLISECOND);
            ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
            loop {
                ticks.tick().await;
                counts[rank].fetch_add(1, Relaxed);
            }
        });
        sleep(if rank == 3 { 2050 } else { 5050 } * MILLISECOND).await;
    });
    assert_eq!(report.unwrap().survivors().count(), 3);
    let found = counts.each_ref().map(|count| count.load(Relaxed));
    assert!(
        found.into_iter().zip([51, 31, 10, 21]).all(|(found, expected)| found.abs_diff(expected) <= 1),
        "{found:?}"
    );
}

#[test]
fn a_task_that_spins_lets_time_pass() {
    let report = Simulation::new(2).run(async |group| {
        compute(group.rank() as u32 * 20 * MILLISECOND).await;
        let spin = async move {
            let work = group.barrier();
            while !work.is_completed() {
                tokio::task::yield_now().await;
            }
        };
        tokio::spawn(spin).await.unwrap();
    });
    assert!(report.unwrap().elapsed() < 23 * MILLISECOND);
}

#[test]
fn a_timeout_on_a_rank_that_is_asleep_is_the_program_s_to_handle() {
    let report = Simulation::new(2).timeout(SECOND).run(async |group| {
        sleep(group.rank() as u32 * 60 * SECOND).await;
        group.barrier().await.unwrap_err().kind()
    });
    assert_eq!(report.unwrap().results(), [Some(collectix::ErrorKind::Timeout); 2]);

    let error = Simulation::new(1).time_limit(SECOND).run(async |_| sleep(2 * SECOND).await).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimeLimit);
}

#[test]
fn a_deadlock_among_tasks_is_still_one() {
    let error = Simulation::new(2).timeout(SECOND).run(async |group| {
        let lanes = ["a", "b"].map(|name| group.lane(name));
        tokio::spawn(async move { lanes[group.rank()].barrier().await.is_ok() }).await.unwrap()
    });
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Deadlock);
}

#[test]
fn init_gives_the_simulated_group_once() {
    let report = Simulation::new(2).run_main(async || {
        let group = Builder::new().timeout(SECOND).init().await.unwrap();
        assert!(collectix::init().await.unwrap_err().to_string().contains("call `init` once"));
        compute(group.rank() as u32 * 5 * SECOND).await;
        (group.size(), group.barrier().await.is_err())
    });
    assert_eq!(report.unwrap().results(), [Some((2, true)); 2]);
}

#[track_caller]
fn assert_named<T>(outcome: Result<T, Error>, words: &str) {
    let error = outcome.err().expect("the run has succeeded");
    assert!(error.kind() == ErrorKind::Uncontrolled && error.to_string().contains(words), "{error:?}");
}

#[tokio::test]
async fn what_the_simulator_cannot_control_is_named() {
    let pair = Simulation::new(2).timeout(SECOND);
    assert_named(pair.run(async |_| tokio::task::spawn_blocking(|| ()).await), "spawn_blocking");
    assert_named(pair.run(async |_| tokio::net::TcpListener::bind("127.0.0.1:0").await), "sockets");
    let blocking_task = async |group: Group| tokio::spawn(async move { group.blocking().barrier() }).await;
    assert_named(pair.run(blocking_task), "blocks on a call within a tokio task");

    let woken_by_thread = async |_| {
        let (sender, mut receiver) = oneshot::channel();
        assert!(futures::poll!(&mut receiver).is_pending());
        std::thread::spawn(move || sender.send(())).join().unwrap().unwrap();
    };
    assert_named(pair.run(woken_by_thread), "woken by another thread");
    let never_woken = async |group: Group| {
        let (_sender, receiver) = oneshot::channel::<()>();
        if group.rank() == 1 {
            receiver.await.unwrap();
        }
        group.barrier().await.is_ok()
    };
    assert_named(pair.run(never_woken), "nothing in the simulation will wake rank 1");

    let large = Simulation::new(1025);
    assert_named(large.run(async |_| sleep(SECOND).await), "up to 1,024 ranks");
    assert_named(large.run(async |_| tokio::spawn(async {}).await), "up to 1,024 ranks");
}

fn run_detached_tasks_that_fail() {
    let error = Simulation::new(2).run(async |group| {
        tokio::spawn(async move { assert!(group.rank() == 0, "a broken invariant") });
        sleep(SECOND).await;
    });
    let error = error.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Panic && error.to_string().contains("rank 1 panicked: a broken"),
        "{error}"
    );
    let listening = async |_| {
        tokio::spawn(tokio::net::TcpListener::bind("127.0.0.1:0"));
        sleep(SECOND).await;
    };
    assert_named(Simulation::new(1).run(listening), "sockets");
}

#[test]
fn a_detached_task_that_fails_ends_the_run() {
    run_detached_tasks_that_fail();
}

#[tokio::test]
async fn it_does_so_within_an_async_test() {
    run_detached_tasks_that_fail();
}

#[test]
fn a_runtime_of_the_program_s_own_is_named() {
    let program = async |group: Group| {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(group.barrier()).is_ok()
    };
    assert_named(Simulation::new(2).run(program), "a tokio runtime of its own");
}

#[test]
fn a_seed_that_does_not_replay_is_found_with_its_first_difference() {
    let runs = Cell::new(0);
    let program = async |group: Group| {
        runs.set(runs.get() + 1);
        group.barrier().await.unwrap();
        group.all_reduce(vec![0_u8; runs.get()], ReduceOp::Sum).await.unwrap();
    };
    assert_named(Simulation::new(1).check_replay().run(program), "the second has all_reduce(sum, 2 × u8) at");
}

#[test]
fn random_numbers_differ_by_seed_and_by_rank_and_work_outside() {
    let draw =
        |seed| Simulation::new(2).seed(seed).run(async |_| random(0..u64::MAX)).unwrap().into_results();
    assert!(draw(1) == draw(1) && draw(1) != draw(2) && draw(1)[0] != draw(1)[1]);
    assert!(random(0..u64::MAX) != random(0..u64::MAX) && random(7..8) == 7);
}
