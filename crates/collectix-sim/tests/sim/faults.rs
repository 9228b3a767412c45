//! What the real detection and recovery make of each fault.

use collectix::{Error, ErrorKind, ReduceOp::Sum};
use collectix_sim::{Fault, Simulation, compute, inject, now};

use super::*;

fn blame(error: Error) -> (ErrorKind, Vec<usize>) {
    (error.kind(), error.ranks().to_vec())
}

#[test]
fn a_crash_is_named_on_every_rank_within_a_second() {
    for seed in 0..20 {
        let crash = Fault::crash(5).within(Duration::ZERO..2 * MILLISECOND);
        let report = Simulation::new(12).seed(seed).fault(crash).run(async |group| {
            loop {
                if let Err(error) = group.all_reduce(vec![1; 10_000], Sum).await {
                    return blame(error);
                }
            }
        });
        let report = report.unwrap();
        assert_eq!(
            report.survivors().filter(|(_, blame)| **blame == (ErrorKind::PeerLost, vec![5])).count(),
            11
        );
        assert!(report.elapsed() < SECOND);
    }
}

#[test]
fn a_paused_rank_is_named_as_silent_after_a_deadline_of_half_an_hour() {
    let simulation = Simulation::new(4).timeout(1800 * SECOND).fault(Fault::pause(2));
    let report = simulation.run(async |group| group.barrier().await.unwrap_err().to_string()).unwrap();
    assert_eq!(report.survivors().filter(|(_, error)| error.contains("rank 2 is silent")).count(), 3);
    assert_eq!(report.elapsed().as_secs(), 1800);
}

/// The parts of most ranks are empty, and the links to the silent rank never open.
#[test]
fn a_short_compressed_call_times_out_on_a_paused_rank() {
    let simulation = Simulation::new(4).timeout(5 * SECOND).fault(Fault::pause(2));
    let report = simulation.run(async |group| {
        blame(group.compressed(collectix::Codec::Int8).all_reduce([1.0_f32], Sum).await.unwrap_err())
    });
    assert_eq!(
        report.unwrap().survivors().filter(|(_, blame)| **blame == (ErrorKind::Timeout, vec![2])).count(),
        3
    );
}

#[test]
fn a_mismatch_waits_for_the_other_source_line_only_while_it_may_come() {
    let paused = || Fault::pause(1).at(50 * MILLISECOND);
    let crashed = Fault::crash(1).at(50 * MILLISECOND);
    for (fault, lines, second) in [(paused().lasting(3 * SECOND), 2, 3), (paused(), 1, 6), (crashed, 1, 1)] {
        let report = Simulation::new(2).fault(fault).run(async |group| {
            group.barrier().await.unwrap();
            compute((1 - group.rank() as u32) * SECOND).await;
            let error = group.all_reduce(vec![0; 1 + group.rank()], Sum).await.unwrap_err();
            (error.kind(), error.to_string().matches(file!()).count(), now().as_secs())
        });
        assert_eq!(report.unwrap().results()[0], Some((ErrorKind::Mismatch, lines, second)));
    }
}

#[test]
fn a_computation_stands_still_in_a_pause_and_crawls_on_a_straggler() {
    let simulation = Simulation::new(4)
        .fault(Fault::pause(1).at(SECOND).lasting(5 * SECOND))
        .fault(Fault::straggler(2, 3.0))
        .fault(Fault::straggler(3, 4.0).at(2 * SECOND).lasting(4 * SECOND));
    let report = simulation.run(async |_| {
        compute(10 * SECOND).await;
        now().as_secs()
    });
    assert_eq!(report.unwrap().results(), [10, 15, 30, 13].map(Some));
}

#[test]
fn a_straggler_that_misses_the_deadline_is_named_as_absent() {
    let report = Simulation::new(3).timeout(5 * SECOND).fault(Fault::straggler(1, 10.0)).run(async |group| {
        compute(SECOND).await;
        group.barrier().await.unwrap_err().to_string()
    });
    assert!(
        report
            .unwrap()
            .survivors()
            .all(|(_, error)| error.contains("rank 1 is alive but has not made the call"))
    );
}

#[test]
fn a_partition_that_heals_in_time_only_delays() {
    let cut = Fault::partition([0, 1]).at(300 * MICROSECOND).lasting(20 * SECOND);
    let report = Simulation::new(5)
        .network(plain_network(1, ""))
        .fault(cut)
        .run(async |group| group.all_reduce(vec![1_u8; MEGABYTE], Sum).await.unwrap() == vec![5; MEGABYTE]);
    let report = report.unwrap();
    assert_eq!((report.results(), report.elapsed().as_secs()), (&[Some(true); 5][..], 20));
}

#[test]
fn a_partition_that_follows_a_grow_by_choice_and_heals_costs_no_member() {
    let cut = Fault::partition([0, 1]).at(SECOND).lasting(20 * SECOND);
    let report = Simulation::new(5).timeout(60 * SECOND).fault(cut).run(async |group| {
        let group = group.grow().await.unwrap();
        collectix_sim::compute(2 * SECOND).await;
        group.with_timeout(4 * SECOND).barrier().await.unwrap_err();
        assert!(!group.agree(false).await.unwrap());
        group.shrink().await.map(|group| group.size()).ok()
    });
    assert_eq!(report.unwrap().results(), [Some(Some(5)); 5]);
}

#[test]
fn only_the_majority_goes_on_after_a_partition() {
    let report = Simulation::new(5).timeout(10 * SECOND).fault(Fault::partition([0, 3])).run(async |group| {
        assert_eq!(group.barrier().await.unwrap_err().kind(), ErrorKind::Timeout);
        let survivors = group.shrink().await.map_err(|error| error.kind())?;
        Ok(survivors.all_gather([group.rank()]).await.unwrap())
    });
    let (stayed, left) = (Some(Ok(vec![1, 2, 4])), Some(Err(ErrorKind::Excluded)));
    assert_eq!(report.unwrap().results(), [&left, &stayed, &stayed, &left, &stayed].map(Clone::clone));
}

#[test]
fn a_fault_can_be_tied_to_a_line_of_the_program() {
    let report = Simulation::new(3).run(async |group| {
        for step in 0.. {
            if (group.rank(), step) == (2, 4) {
                inject(Fault::crash(2)).await;
                unreachable!();
            }
            if let Err(error) = group.barrier().await {
                return (step, blame(error));
            }
        }
        unreachable!()
    });
    let expected = Some((4, (ErrorKind::PeerLost, vec![2])));
    assert_eq!(report.unwrap().results(), [expected.clone(), expected, None]);
}

#[test]
fn a_rank_that_comes_back_after_the_job_has_ended_does_not_go_on_alone() {
    for (seed, absence) in (0..40).flat_map(|seed| [(seed, Fault::pause(2)), (seed, Fault::partition([2]))]) {
        let absence = absence.within(Duration::ZERO..600 * MICROSECOND).lasting(20 * SECOND);
        let simulation = Simulation::new(5).seed(seed).timeout(4 * SECOND).fault(Fault::crash(0));
        let report = simulation.network(plain_network(1, "")).fault(absence).run(async |mut group| {
            loop {
                group = group.shrink().await.map_err(|error| error.kind())?;
                if group.agree(group.barrier().await.is_ok()).await.map_err(|error| error.kind())? {
                    return Ok(group.size());
                }
            }
        });
        let (went_on, left_out) = (Some(Ok(3)), Some(Err(ErrorKind::Excluded)));
        assert_eq!(report.unwrap().results(), [None, went_on, left_out, went_on, went_on], "seed {seed}");
    }
}

#[test]
fn the_last_rank_goes_on_when_all_others_have_crashed() {
    let simulation = (0..15).fold(Simulation::new(16), |run, rank| run.fault(Fault::crash(rank).at(SECOND)));
    let report = simulation.run(async |group| {
        compute(2 * SECOND).await;
        group.shrink().await.unwrap().size()
    });
    assert_eq!(report.unwrap().results()[15], Some(1));
}

#[test]
fn a_leader_that_was_cut_off_evicts_nobody_when_it_is_back() {
    let cut = Fault::partition([0]).lasting(15 * SECOND);
    let report = Simulation::new(5).timeout(10 * SECOND).fault(cut).run(async |group| {
        compute(if group.rank() == 0 { Duration::ZERO } else { 9 * SECOND }).await;
        group.shrink().await.map(|group| group.size()).ok()
    });
    assert_eq!(report.unwrap().results(), [Some(Some(5)); 5]);
}
