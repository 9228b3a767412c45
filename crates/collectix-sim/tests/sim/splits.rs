//! A rank that finds the others gone goes on alone only if they cannot have finished the job without it.

use std::time::Duration;

use collectix::{ErrorKind, Group, Result};
use collectix_sim::{Fault, Report, Simulation, compute, inject, now};

use crate::{MILLISECOND, SECOND};

const TIMEOUT: Duration = Duration::from_secs(4);
const EXCLUDED: Option<Result<usize, ErrorKind>> = Some(Err(ErrorKind::Excluded));

/// Links every pair of ranks, and leaves each rank in touch.
async fn meet(group: &Group) -> Result<()> {
    group.with_algorithm(collectix::Algorithm::Direct).all_to_all(vec![0_u8; group.size()]).await?;
    group.agree(true).await?;
    compute(MILLISECOND).await;
    Ok(())
}

/// Has a rank miss all that is sent to it until the others have stopped lingering.
async fn cut_off(group: &Group, rank: usize) {
    if group.rank() == rank {
        inject(Fault::flap(rank).lasting(100 * SECOND)).await;
        compute(101 * SECOND).await;
    }
}

async fn shrunk_size(group: &Group) -> Result<usize> {
    Ok(group.shrink().await?.size())
}

/// The size of the group with which each rank went on.
fn sizes(report: &Report<Result<usize>>) -> Vec<Option<Result<usize, ErrorKind>>> {
    let size = |outcome: &Result<usize>| outcome.as_ref().copied().map_err(collectix::Error::kind);
    report.results().iter().map(|outcome| outcome.as_ref().map(size)).collect()
}

#[test]
fn a_close_that_a_proxy_forged_does_not_show_that_all_messages_have_arrived() {
    for seed in 0..10 {
        let report = Simulation::new(3).seed(seed).timeout(TIMEOUT).run(async |group| {
            meet(&group).await?;
            if group.rank() == 2 {
                inject(Fault::pause(2).at(MILLISECOND).lasting(30 * SECOND)).await;
                inject(Fault::close_connections(2).at(2 * MILLISECOND)).await;
                compute(SECOND).await;
            }
            shrunk_size(&group).await
        });
        assert_eq!(sizes(&report.unwrap()), [Some(Ok(2)), Some(Ok(2)), EXCLUDED], "seed {seed}");
    }
}

#[test]
fn a_member_that_died_over_a_sound_link_may_still_have_been_of_the_majority() {
    // Ranks 1 and 2 are a quorum only with rank 0, whose end is the only one that rank 3 sees.
    let report = Simulation::new(4).timeout(TIMEOUT).run(async |group| {
        meet(&group).await?;
        if group.rank() == 3 {
            inject(Fault::forget_flow(1, 3)).await;
            inject(Fault::forget_flow(2, 3)).await;
            inject(Fault::pause(3).lasting(30 * SECOND)).await;
            compute(SECOND).await;
            return shrunk_size(&group).await;
        }
        group.agree(true).await.map(|_| group.size())
    });
    assert_eq!(sizes(&report.unwrap())[3], EXCLUDED);
}

#[test]
fn a_rank_that_was_told_that_it_is_left_out_cannot_shrink_to_itself() {
    let report = Simulation::new(3).timeout(600 * SECOND).run(async |group| {
        meet(&group).await?;
        if group.rank() == 2 {
            compute(30 * SECOND).await;
            return shrunk_size(&group).await;
        }
        group.with_timeout(TIMEOUT).agree(true).await.map(|_| group.size())
    });
    assert_eq!(sizes(&report.unwrap())[2], EXCLUDED);
}

#[test]
fn the_shrinking_of_another_group_does_not_put_a_rank_in_touch() {
    let report = Simulation::new(3).timeout(TIMEOUT).run(async |group| {
        meet(&group).await?;
        cut_off(&group, 2).await;
        group.new_group(&[group.rank()]).await?.shrink().await?;
        shrunk_size(&group).await
    });
    assert_eq!(sizes(&report.unwrap()), [Some(Ok(2)), Some(Ok(2)), EXCLUDED]);
}

#[test]
fn a_rank_is_out_of_touch_after_the_shortest_timeout_of_its_calls() {
    let report = Simulation::new(3).timeout(600 * SECOND).run(async |group| {
        meet(&group).await?;
        cut_off(&group, 2).await;
        group.with_timeout(TIMEOUT).barrier().await.unwrap_err();
        shrunk_size(&group).await
    });
    assert_eq!(sizes(&report.unwrap()), [Some(Ok(2)), Some(Ok(2)), EXCLUDED]);
}

#[test]
fn a_rank_that_saw_the_others_die_in_time_goes_on_however_much_later() {
    let report = Simulation::new(2).timeout(TIMEOUT).fault(Fault::crash(0).at(SECOND)).run(async |group| {
        while group.barrier().await.is_ok() {
            compute(100 * MILLISECOND).await;
        }
        compute(10 * TIMEOUT).await;
        shrunk_size(&group).await
    });
    assert_eq!(sizes(&report.unwrap()), [None, Some(Ok(1))]);
}

#[test]
fn a_group_is_in_touch_from_the_shrinking_that_made_it() {
    let report = Simulation::new(2).timeout(TIMEOUT).run(async |group| {
        compute(10 * TIMEOUT).await;
        let group = group.shrink().await?;
        compute(SECOND).await;
        inject(Fault::crash(0)).await;
        shrunk_size(&group).await
    });
    assert_eq!(sizes(&report.unwrap()), [None, Some(Ok(1))]);
}

#[test]
fn a_rank_that_may_not_go_on_is_told_so_without_waiting_out_its_timeout() {
    let simulation = Simulation::new(2).timeout(60 * SECOND).fault(Fault::crash(0).at(100 * SECOND));
    let report = simulation.run(async |group| {
        compute(101 * SECOND).await;
        (group.shrink().await.err().map(|error| error.kind()), now().as_secs())
    });
    assert_eq!(report.unwrap().results()[1], Some((Some(ErrorKind::Excluded), 102)));
}

#[test]
fn a_rank_that_has_no_quorum_is_not_said_to_have_aborted() {
    let report = Simulation::new(5).timeout(TIMEOUT).fault(Fault::partition([1, 3])).run(async |group| {
        if group.rank() == 1 {
            assert_eq!(group.agree(true).await.unwrap_err().kind(), ErrorKind::Excluded);
        } else {
            compute(30 * SECOND).await;
        }
        group.barrier().await.unwrap_err()
    });
    let report = report.unwrap();
    let error = report.results()[3].as_ref().unwrap();
    assert!(error.to_string().contains("rank 1 has stopped: it reaches too few members to go on"), "{error}");
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[1][..]));
}

#[test]
fn a_rank_that_waits_on_a_subgroup_for_a_blamed_member_is_not_left_out() {
    let report = Simulation::new(5).timeout(TIMEOUT).run(async |group| {
        meet(&group).await?;
        cut_off(&group, 4).await;
        assert!(group.barrier().await.is_err());
        if group.rank() == 1 {
            let pair = group.new_group(&[1, 4]).await?.with_timeout(20 * TIMEOUT);
            assert_eq!(pair.barrier().await.unwrap_err().ranks(), [4]);
        }
        shrunk_size(&group).await
    });
    assert_eq!(sizes(&report.unwrap())[..4], [Some(Ok(4)); 4]);
}
