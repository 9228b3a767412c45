//! The network model, against times worked out by hand.

use collectix::{Algorithm, ReduceOp::Sum};
use collectix_sim::{Blank, Fault, Simulation, now};

use super::*;

/// When the last of these transfers of ten megabytes arrives.
fn transfer(simulation: Simulation, pairs: &[(usize, usize)]) -> Duration {
    let report = simulation.timing_only().run(async |group| {
        let buffer = || Blank::<u8>::new(10 * MEGABYTE);
        let work = |&(from, to): &(usize, usize)| match group.rank() {
            rank if rank == from => Some(group.send(buffer(), to, 0)),
            rank if rank == to => Some(group.recv(buffer(), from, 0)),
            _ => None,
        };
        futures::future::try_join_all(pairs.iter().filter_map(work)).await.unwrap();
    });
    // The offer, its acceptance, and the last frame.
    report.unwrap().elapsed() - 300 * MICROSECOND
}

#[test]
fn a_small_message_takes_the_latency() {
    let report = Simulation::new(2).network(plain_network(1, "")).run(async |group| {
        for _ in 0..10 {
            group.barrier().await.unwrap();
        }
    });
    assert_near(report.unwrap().elapsed(), MILLISECOND);
}

#[test]
fn jitter_stays_within_its_bound() {
    let network = plain_network(1, "[[link]]\nranks = [0, 1]\njitter = '50 us'");
    let time = |seed| {
        let simulation = Simulation::new(2).seed(seed).network(network.clone());
        simulation.run(async |group| group.broadcast([0], 0).await.unwrap()).unwrap().elapsed().as_micros()
    };
    let times: Vec<u128> = (0..100).map(time).collect();
    assert!(
        (100..105).contains(times.iter().min().unwrap()) && (145..=150).contains(times.iter().max().unwrap())
    );
}

#[test]
fn transfers_share_a_nic_in_each_direction() {
    let time = |pairs| transfer(Simulation::new(6).network(plain_network(2, "")), pairs);
    assert_near(time(&[(0, 2)]), 10 * MILLISECOND);
    assert_near(time(&[(0, 2), (3, 1)]), 10 * MILLISECOND);
    assert_near(time(&[(0, 2), (1, 4)]), 20 * MILLISECOND);
    assert_near(time(&[(0, 4), (1, 5), (2, 4)]), 30 * MILLISECOND);
}

#[test]
fn transfers_to_one_host_share_it_evenly_and_leave_their_senders_the_rest() {
    let time = |pairs| transfer(Simulation::new(6).network(plain_network(1, "buffer = '512 KiB'")), pairs);
    assert_near(time(&[(0, 3), (1, 3), (2, 3)]), 30 * MILLISECOND);
    assert_near(time(&[(0, 3), (1, 3), (2, 3), (0, 4), (0, 5)]), 30 * MILLISECOND);
}

#[test]
fn a_burst_passes_at_once_only_after_a_pause() {
    let network = plain_network(1, "burst = 2000000");
    let report = Simulation::new(2).network(network).timing_only().run(async |group| {
        collectix_sim::compute(SECOND).await;
        for _ in 0..2 {
            group.broadcast(Blank::<u8>::new(10 * MEGABYTE), 0).await.unwrap();
        }
    });
    assert_near(report.unwrap().elapsed() - SECOND - 100 * MICROSECOND, 18 * MILLISECOND);
}

#[test]
fn a_rank_forwards_only_whole_frames() {
    const FRAME: usize = 256 << 10;
    let report = Simulation::new(4).network(plain_network(1, "")).timing_only().run(async |group| {
        group.with_algorithm(Algorithm::Ring).broadcast(Blank::<u8>::new(FRAME), 0).await.unwrap();
    });
    // Three hops, at a nanosecond for each byte.
    assert_near(report.unwrap().elapsed(), 3 * (Duration::from_nanos(FRAME as u64) + 100 * MICROSECOND));
}

#[test]
fn only_traffic_between_racks_feels_their_oversubscription() {
    let network = plain_network(1, "[rack]\nhosts = 4\noversubscription = 4\nlatency = 0");
    let time = |pairs| transfer(Simulation::new(8).network(network.clone()), pairs);
    assert_near(time(&[(0, 1), (1, 2), (2, 3), (3, 0)]), 10 * MILLISECOND);
    assert_near(time(&[(0, 4), (1, 5), (2, 6), (3, 7)]), 40 * MILLISECOND);
}

#[test]
fn one_link_can_be_slower_than_the_rest() {
    let network = plain_network(2, "[[link]]\nhosts = [0, 1]\nbandwidth = '100 MByte/s'");
    let time = |pairs| transfer(Simulation::new(6).network(network.clone()), pairs);
    assert_near(time(&[(0, 2), (1, 3)]), 200 * MILLISECOND);
    assert_near(time(&[(0, 4)]), 10 * MILLISECOND);
    let slowed = Simulation::new(2).network(plain_network(1, "")).fault(Fault::slow_link(1, 0, 3.0));
    assert_near(transfer(slowed, &[(0, 1)]), 30 * MILLISECOND + 600 * MICROSECOND);
}

#[test]
fn an_all_reduce_takes_what_its_algorithm_should() {
    let time = |algorithm| {
        let report = Simulation::new(8).network(plain_network(1, "")).timing_only().run(async |group| {
            group.with_algorithm(algorithm).all_reduce(Blank::<u8>::new(80 * MEGABYTE), Sum).await.unwrap();
        });
        report.unwrap().elapsed().as_secs_f64() * 1e3
    };
    // The bytes on the wire, and a little more for latency and for rounds that overlap.
    for (algorithm, least) in [(Algorithm::Ring, 140.0), (Algorithm::RecursiveDoubling, 240.0)] {
        assert!((least..least * 1.15).contains(&time(algorithm)), "{algorithm}: {}", time(algorithm));
    }
}

#[test]
fn a_timing_only_run_takes_as_long_as_a_real_one_and_touches_nothing() {
    for (ranks, len) in [(2, 10), (5, 70_000), (12, 1_500_000)] {
        let run = |simulation: Simulation| {
            let report = simulation.network(plain_network(4, "")).run(async |group| {
                let half = group.split(group.rank() % 2, 0).await.unwrap();
                let sum = group.all_reduce(vec![1_u32; len], Sum).await.unwrap();
                half.all_gather(vec![1_u32; len / 8]).await.unwrap();
                (sum[len - 1], half.size(), now())
            });
            report.unwrap().into_results().remove(0).unwrap()
        };
        let (real, timed) = (run(Simulation::new(ranks)), run(Simulation::new(ranks).timing_only()));
        assert_eq!([real.0, timed.0], [ranks as u32, 1]);
        assert_eq!(real.1, timed.1);
        assert_near(timed.2, real.2);
    }
}
