//! The real plans pass, and the same plans with a bug planted do not.

use super::*;
use crate::algorithm::Algorithm::*;
use crate::algorithm::Collective::{self, *};
use crate::plan::{Arithmetic, Dependency, Exchange, ExchangeKind, Place, Plan, Write};
use crate::topology::Topology;

const PLAIN: Arithmetic = Arithmetic { widened: false, premultiplied: false, compressed: false };
const WIDENED: Arithmetic = Arithmetic { widened: true, ..PLAIN };
const PREMULTIPLIED: Arithmetic = Arithmetic { premultiplied: true, ..PLAIN };

fn assert_proves(sweep: Sweep) {
    let mut last = None;
    let tallies = sweep.run(|progress| last = Some(progress)).unwrap_or_else(|found| panic!("{found}"));
    assert!(last.is_some_and(|progress| progress.done == progress.total));
    assert!(tallies.iter().all(|tally| tally.cases > 0 && tally.steps > 0));
    assert!(Algorithm::ALL.iter().all(|&algorithm| tallies.iter().any(|tally| tally.algorithm == algorithm)));
}

#[test]
fn every_algorithm_is_correct_on_small_groups() {
    assert_proves(Sweep::over((1..=13).chain([16, 23, 30])));
}

#[test]
#[ignore = "slow; `collectix verify` runs the same sweep"]
fn every_algorithm_is_correct_in_the_full_sweep() {
    assert_proves(Sweep::full());
}

#[test]
fn a_loan_that_is_overwritten_too_early_is_found() {
    let topology = Topology::one_host(4);
    for (collective, algorithm) in [(AllReduce, RecursiveDoubling), (ExclusiveScan, Ring)] {
        let problem = Problem::new(collective, &topology);
        let schedules = plan_all(&problem, algorithm);
        let pairing = shape::pair_messages(&problem, &schedules).unwrap();
        let flaw = machine::run(&problem, &schedules, &pairing, &|_, _| true).err();
        assert_eq!(flaw.map(|flaw| flaw.violation), Some(Violation::ChangesLoan), "{collective}");
    }
}

/// What is found in an algorithm's schedules once `plant` has changed them.
fn planted(
    (collective, algorithm, ranks, arithmetic): (Collective, Algorithm, usize, Arithmetic),
    plant: impl FnOnce(&mut [Schedule]),
) -> Violation {
    let topology = Topology::one_host(ranks);
    let problem = Problem { arithmetic, ..Problem::new(collective, &topology) };
    let mut schedules = plan_all(&problem, algorithm);
    plant(&mut schedules);
    prove(&problem, &schedules).expect_err("the bug went unnoticed").violation
}

/// The verdict on an algorithm given as a function of the rank.
fn written(
    collective: Collective,
    ranks: usize,
    chunks: usize,
    steps: impl Fn(&mut Plan, usize),
) -> Result<(), Violation> {
    let topology = Topology::one_host(ranks);
    let problem = Problem::new(collective, &topology);
    let schedule = |rank| {
        let mut plan = Plan::new(rank, problem.buffers(chunks, rank), PLAIN);
        steps(&mut plan, rank);
        plan.schedule()
    };
    prove(&problem, &(0..ranks).map(schedule).collect::<Vec<_>>()).map_err(|flaw| flaw.violation)
}

/// The last write of a schedule, which must be a `RecvReduce`: its target, order and finish.
fn last_reduction(schedule: &mut Schedule) -> (&mut Place, &mut bool, &mut Option<u32>) {
    match schedule.writes.last_mut() {
        Some((Write::RecvReduce { into, incoming_first, finish, .. }, _)) => {
            (&mut into.place, incoming_first, finish)
        }
        other => panic!("the schedule ends with {other:?}"),
    }
}

#[test]
fn dropping_any_step_of_any_algorithm_is_caught() {
    let topology = Topology::new([0, 0, 1, 1, 1]);
    for &collective in Collective::ALL {
        let problem = Problem { arithmetic: WIDENED, root: 3, ..Problem::new(collective, &topology) };
        for algorithm in problem.algorithms() {
            let sound = plan_all(&problem, algorithm);
            for (rank, schedule) in sound.iter().enumerate() {
                for step in 0..schedule.sends.len() + schedule.writes.len() {
                    let mut schedules = sound.clone();
                    match step.checked_sub(schedule.sends.len()) {
                        None => _ = schedules[rank].sends.remove(step),
                        Some(write) => _ = schedules[rank].writes.remove(write),
                    }
                    assert!(
                        prove(&problem, &schedules).is_err(),
                        "{collective} by {algorithm}: {rank}, {step}"
                    );
                }
            }
        }
    }
}

#[test]
fn an_unmatched_message_is_caught_at_either_end() {
    let case = (Broadcast, Ring, 3, PLAIN);
    assert_eq!(planted(case, |ranks| ranks[1].sends.clear()), Violation::NeverSent(1));
    assert_eq!(planted(case, |ranks| ranks[2].writes.clear()), Violation::NeverReceived(2));
    assert_eq!(planted(case, |ranks| ranks[0].sends[0].0.to.step = 1), Violation::Misnumbered(0));
}

#[test]
fn a_duplicated_contribution_is_caught_though_the_count_is_right() {
    let verdict = written(Reduce, 3, 1, |plan, rank| match rank {
        0 => {
            (0..2).for_each(|_| plan.recv_reduce(1, 0..1));
            plan.finish(0..1, 3);
        }
        1 => (0..2).for_each(|_| plan.send(0, 0..1)),
        _ => {}
    });
    assert_eq!(verdict, Err(Violation::Miscounted { contributor: 1, times: 2 }));
}

#[test]
fn a_wrong_chunk_is_caught() {
    let violation = planted((AllReduce, Ring, 4, PLAIN), |ranks| ranks[0].sends[0].0.from.chunks = 1..2);
    assert_eq!(violation, Violation::ChunksDiffer);
    let violation = planted((AllToAll, Direct, 4, PLAIN), |ranks| ranks[0].sends[0].0.from.chunks = 2..3);
    assert_eq!(violation, Violation::WrongData);
}

#[test]
fn packing_uneven_parts_is_caught() {
    let topology = Topology::one_host(4);
    let even = Problem::new(AllToAll, &topology);
    let flaw = prove(&Problem { uneven: true, ..even }, &plan_all(&even, Bruck)).unwrap_err();
    assert_eq!(flaw.violation, Violation::ChunksDiffer);
}

#[test]
fn swapped_operands_are_caught() {
    let violation =
        planted((AllReduce, RecursiveDoubling, 4, PLAIN), |ranks| *last_reduction(&mut ranks[2]).1 ^= true);
    assert_eq!(violation, Violation::TreesDiffer);
}

#[test]
fn the_ring_is_not_reproducible() {
    let topology = Topology::one_host(5);
    let problem = Problem::new(AllReduce, &topology);
    let flaw = prove(&Problem { reproducible: true, ..problem }, &plan_all(&problem, Ring)).unwrap_err();
    assert_eq!(flaw.violation, Violation::NotReproducible);
}

#[test]
fn a_removed_dependency_is_caught_in_either_lane() {
    let case = (AllReduce, RecursiveDoubling, 4, PLAIN);
    assert_eq!(planted(case, |ranks| ranks[1].sends[1].1 = Dependency::None), Violation::Race(0));
    assert_eq!(planted(case, |ranks| ranks[1].writes[1].1 = Dependency::None), Violation::Race(1));
}

#[test]
fn trailing_a_step_over_other_chunks_is_caught() {
    let case = (AllReduce, HalvingDoubling, 4, PLAIN);
    assert_eq!(
        planted(case, |ranks| ranks[0].sends[1].1 = Dependency::Trailing(0)),
        Violation::BadDependency
    );
}

#[test]
fn receiving_before_sending_all_around_a_ring_deadlocks() {
    let verdict = written(Barrier, 3, 1, |plan, rank| {
        plan.recv((rank + 2) % 3, 0..1);
        plan.send((rank + 1) % 3, 0..1);
    });
    assert_eq!(verdict, Err(Violation::Deadlock));
}

#[test]
fn an_exchange_that_needs_whole_messages_buffered_deadlocks() {
    let violation = planted((AllReduce, RecursiveDoubling, 2, PLAIN), |ranks| {
        ranks.iter_mut().for_each(|rank| rank.writes[0].1 = Dependency::After(0));
    });
    assert_eq!(violation, Violation::Deadlock);
}

/// The rank that is folded into its twin gets the result only after the twin has exchanged its sum with the third.
#[test]
fn a_send_whose_answer_depends_on_it_cannot_be_an_exchange() {
    let violation = planted((AllReduce, HalvingDoubling, 3, PLAIN), |ranks| {
        ranks[1].sends[0].0.to.exchange = Some(Exchange { kind: ExchangeKind::Swap, counterpart: 0 });
    });
    assert_eq!(violation, Violation::Deadlock);
}

#[test]
fn an_order_that_needs_whole_messages_buffered_deadlocks() {
    // Rank 2 takes chunk 1 first, which rank 0 gives to rank 1 only after giving rank 2 chunk 0.
    let broadcast = |sources: [(usize, usize); 2]| {
        written(Broadcast, 3, 2, move |plan, rank| match rank {
            0 => [(2, 0..1), (1, 0..2)].into_iter().for_each(|(peer, chunks)| plan.send(peer, chunks)),
            1 => {
                plan.recv(0, 0..2);
                plan.send(2, 1..2);
            }
            _ => sources.into_iter().for_each(|(peer, chunk)| plan.recv(peer, chunk..chunk + 1)),
        })
    };
    assert_eq!(broadcast([(0, 0), (1, 1)]), Ok(()));
    assert_eq!(broadcast([(1, 1), (0, 0)]), Err(Violation::Deadlock));
}

#[test]
fn a_missing_wrong_or_repeated_finish_is_caught() {
    let case = (Reduce, Ring, 3, PLAIN);
    assert_eq!(planted(case, |ranks| *last_reduction(&mut ranks[0]).2 = None), Violation::Unfinished);
    let violation = planted(case, |ranks| *last_reduction(&mut ranks[0]).2 = Some(2));
    assert_eq!(violation, Violation::WrongCount { actual: 3, claimed: 2 });
    let twice = written(AllReduce, 1, 1, |plan, _| (0..2).for_each(|_| plan.finish(0..1, 1)));
    assert_eq!(twice, Err(Violation::AlreadyFinished));
}

#[test]
fn reducing_a_finished_value_is_caught() {
    let verdict = written(Scan, 2, 1, |plan, rank| {
        if rank == 0 {
            plan.finish(0..1, 1);
            plan.send(1, 0..1);
        } else {
            plan.recv_reduce(0, 0..1);
            plan.finish(0..1, 2);
        }
    });
    assert_eq!(verdict, Err(Violation::AlreadyFinished));
}

#[test]
fn a_partial_result_in_a_plain_receive_is_caught() {
    let verdict = written(ExclusiveScan, 2, 1, |plan, rank| {
        if rank == 0 {
            plan.send(1, 0..1);
        } else {
            plan.recv(0, 0..1);
            plan.finish(0..1, 1);
        }
    });
    assert_eq!(verdict, Err(Violation::Unfinished));
}

#[test]
fn rounding_early_is_caught() {
    let topology = Topology::one_host(4);
    let narrow = Problem::new(AllReduce, &topology);
    let flaw = prove(&Problem { arithmetic: WIDENED, ..narrow }, &plan_all(&narrow, Ring)).unwrap_err();
    assert_eq!(flaw.violation, Violation::RoundedEarly);
}

#[test]
fn premultiplying_twice_or_never_is_caught() {
    let case = (Reduce, Direct, 3, PREMULTIPLIED);
    assert_eq!(planted(case, |ranks| _ = ranks[0].writes.remove(0)), Violation::WrongScaling);
    assert_eq!(
        planted(case, |ranks| ranks[0].writes.insert(0, ranks[0].writes[0].clone())),
        Violation::WrongScaling
    );
}

#[test]
fn writing_to_a_buffer_that_must_stay_unchanged_is_caught() {
    let violation =
        planted((Reduce, Ring, 3, PLAIN), |ranks| *last_reduction(&mut ranks[2]).0 = Place::Output);
    assert_eq!(violation, Violation::ForbiddenWrite);
    let violation =
        planted((ReduceScatter, Ring, 3, PLAIN), |ranks| *last_reduction(&mut ranks[2]).0 = Place::Input);
    assert_eq!(violation, Violation::ForbiddenWrite);
}

#[test]
fn a_barrier_that_misses_a_rank_is_caught() {
    let verdict = written(Barrier, 3, 1, |plan, rank| {
        plan.send((rank + 1) % 3, 0..1);
        plan.recv((rank + 2) % 3, 0..1);
    });
    assert_eq!(verdict, Err(Violation::LeavesEarly(1)));
}

#[test]
fn a_compressed_plan_that_rounds_unequally_or_at_every_hop_is_found() {
    let case = (AllReduce, Direct, 4, Arithmetic { compressed: true, ..PLAIN });
    let forget_own_rounding = |schedules: &mut [Schedule]| {
        for (write, _) in &mut schedules[1].writes {
            if let Write::Round { region } = write.clone() {
                *write = Write::Widen { from: region.clone(), into: region };
            }
        }
    };
    assert_eq!(planted(case, forget_own_rounding), Violation::TreesDiffer);
    assert_eq!(
        planted(case, |schedules| schedules[1].sends[0].0.to.is_coded = false),
        Violation::CodingDiffers
    );

    let topology = Topology::one_host(3);
    let problem = Problem { arithmetic: case.3, ..Problem::new(ReduceScatter, &topology) };
    let around_a_ring = |rank: usize| {
        let mut plan = Plan::new(rank, problem.buffers(3, rank), case.3);
        let part_behind = |distance: usize| (rank + 3 - distance) % 3..(rank + 3 - distance) % 3 + 1;
        for step in 1..3 {
            plan.send_coded((rank + 1) % 3, part_behind(step));
            plan.recv_reduce_coded((rank + 2) % 3, part_behind(step + 1));
        }
        plan.finish(part_behind(0), 3);
        plan.schedule()
    };
    let flaw = prove(&problem, &[0, 1, 2].map(around_a_ring)).unwrap_err();
    assert_eq!(flaw.violation, Violation::RoundedTooOften(1));
}
