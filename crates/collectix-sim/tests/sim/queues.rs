//! A call that waits behind others does not expire while they advance, and one that does expire is named.

use collectix::{Compare, ErrorKind, Group, Work};
use collectix_sim::{Simulation, compute, now};

use crate::{MILLISECOND, SECOND};

const CALLS: u32 = 400;

/// Rank 0 makes all its calls at once. Rank 1 answers one every 50 ms, which takes longer than the timeout in all.
fn drain(post: fn(&Group, u32) -> Work<Vec<u32>>, answer: fn(&Group, u32) -> Work<Vec<u32>>) {
    let report = Simulation::new(2).timeout(8 * SECOND).run(async |group| {
        let mut posted =
            (0..CALLS * (1 - group.rank() as u32)).map(|at| post(&group, at)).collect::<Vec<_>>();
        for at in 0..CALLS {
            let work = if group.rank() == 0 {
                posted.remove(0)
            } else {
                compute(50 * MILLISECOND).await;
                answer(&group, at)
            };
            assert_eq!(work.await.unwrap()[0], at);
        }
    });
    assert_eq!(report.unwrap().elapsed().as_secs(), 20);
}

#[test]
fn queued_sends_all_arrive() {
    drain(|group, at| group.send(vec![at], 1, 0), |group, _| group.recv(vec![0], 0, 0));
    drain(|group, at| group.send(vec![at; 9000], 1, at), |group, at| group.recv(vec![0; 9000], 0, at));
}

#[test]
fn queued_receives_are_all_filled() {
    drain(|group, _| group.recv(vec![0], 1, 0), |group, at| group.send(vec![at], 0, 0));
    drain(|group, at| group.recv(vec![0], 1, at), |group, at| group.send(vec![at], 0, at));
}

#[test]
fn queued_receives_from_any_rank_and_signal_waits_all_end() {
    let report = Simulation::new(2).timeout(8 * SECOND).run(async |group| {
        let signal = group.symmetric::<u64>("signal", 1).await.unwrap();
        let numbers = 1..=u64::from(CALLS);
        if group.rank() == 0 {
            let post = |at| (at, group.recv_any([0], 0), signal.wait_until(0, Compare::AtLeast(at)));
            for (at, receive, wait) in numbers.map(post).collect::<Vec<_>>() {
                assert_eq!((receive.await.unwrap(), wait.await.unwrap()), (([at], 1), at));
            }
        } else {
            for at in numbers {
                compute(50 * MILLISECOND).await;
                signal.put_signal([at; 0], 0, 0, signal.set(0, at)).await.unwrap();
                group.send([at], 0, 0).await.unwrap();
            }
        }
        group.barrier().await.unwrap();
    });
    assert_eq!(report.unwrap().elapsed().as_secs(), 20);
}

#[test]
fn later_traffic_does_not_keep_a_forgotten_receive_alive_and_the_error_names_it() {
    let report = Simulation::new(2).timeout(8 * SECOND).run(async |group| {
        let (rank, other) = (group.rank(), 1 - group.rank());
        let (_forgotten, line) =
            ((rank == 0).then(|| [7, 8].map(|tag| group.recv([0_u8; 4], 1, tag))), line!());
        let error = loop {
            compute(50 * MILLISECOND).await;
            let exchange = if rank == 0 { group.send([1], other, 0) } else { group.recv([0], other, 0) };
            if let Err(error) = exchange.await.and(group.barrier().await) {
                break error;
            }
        };
        let call = format!("expired: recv(4 × u8, tag 7) from rank 1, by rank 0 at {}:{line}", file!());
        assert!(error.to_string().contains(&call), "{error}");
        (error.kind(), now().as_secs())
    });
    assert_eq!(report.unwrap().results(), [Some((ErrorKind::Timeout, 8)); 2]);
}

#[test]
fn a_later_call_names_the_collective_that_expired() {
    let report = Simulation::new(2).timeout(8 * SECOND).run(async |group| {
        let (_first, line) = ((group.rank() == 0).then(|| group.barrier()), line!());
        compute(9 * SECOND).await;
        let error = group.send([1], 0, 0).await.unwrap_err().to_string();
        error.contains(&format!("expired: barrier() #1, by rank 0 at {}:{line}", file!()))
    });
    assert_eq!(report.unwrap().results(), [Some(true); 2]);
}

#[test]
fn each_of_ten_thousand_stalled_groups_times_out_on_time() {
    let report = Simulation::new(2).timeout(5 * SECOND).run(async |world| {
        let mut groups = Vec::new();
        for _ in 0..10_000 {
            groups.push(world.new_group(&[0, 1]).await.unwrap());
        }
        if world.rank() == 1 {
            compute(20 * SECOND).await;
            return now();
        }
        for work in Vec::from_iter(groups.iter().map(Group::barrier)) {
            let error = work.await.unwrap_err().to_string();
            assert!(error.contains("rank 1 is alive but has not made the call"), "{error}");
            assert!(now() >= 5 * SECOND);
        }
        now()
    });
    let last = report.unwrap().results()[0].unwrap();
    assert!(last < 5500 * MILLISECOND, "{last:?}");
}
