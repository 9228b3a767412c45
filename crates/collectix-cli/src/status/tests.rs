use collectix::status::{RankSnapshot, Snapshot, Unanswered};
use collectix_core::dump::{CallRecord, CallState, Dump, GroupRecord};

use super::Summary;

const NOW_NS: u64 = 100_000_000_000;

/// A pending call that has lasted so many milliseconds.
fn pending(call: &str, millis: u64, waiting_for: &[usize]) -> CallRecord {
    CallRecord {
        group: "0.0".into(),
        seq: None,
        call: call.into(),
        algorithm: None,
        peer: None,
        origin: "main.rs:7".into(),
        made_ns: NOW_NS - millis * 1_000_000,
        ended_ns: None,
        state: CallState::Pending,
        waiting_for: waiting_for.to_vec(),
    }
}

fn summarise<const N: usize>(answers: [Result<Vec<CallRecord>, Unanswered>; N]) -> Summary {
    let groups = vec![GroupRecord { id: "0.0".into(), name: "world".into(), ..GroupRecord::default() }];
    let dump = |rank, calls| Dump {
        rank,
        world_size: N,
        written_ns: NOW_NS,
        groups: groups.clone(),
        calls,
        ..Dump::default()
    };
    let answer = |(rank, calls): (_, Result<_, _>)| RankSnapshot {
        address: None,
        record: calls.map(|it| dump(rank, it)),
    };
    Summary::new(Snapshot {
        job: "7f3a".into(),
        ranks: answers.into_iter().enumerate().map(answer).enumerate().collect(),
    })
}

fn straggler<const N: usize>(answers: [Result<Vec<CallRecord>, Unanswered>; N]) -> Option<Vec<usize>> {
    summarise(answers).straggler.map(|straggler| straggler.ranks)
}

#[test]
fn the_straggler_is_at_the_end_of_the_chain_of_waits() {
    let waits = |peer| Ok(vec![pending("barrier()", 3000, &[peer])]);
    assert_eq!(straggler([waits(1), waits(2), Ok(vec![]), waits(0)]), Some(vec![2]));
    assert_eq!(straggler([waits(1), waits(2), Err(Unanswered::Gone)]), Some(vec![2]));
    assert_eq!(straggler([waits(1), waits(2), waits(1)]), Some(vec![1, 2]));
    assert_eq!(straggler([waits(1), Ok(vec![]), Err(Unanswered::Silent)]), Some(vec![2]));
}

#[test]
fn a_brief_wait_an_idle_inbox_and_a_rank_that_has_finished_make_no_straggler() {
    let inbox = pending("inbox(u8, tag 1)", 90_000, &[]);
    assert_eq!(
        straggler([Ok(vec![pending("barrier()", 5, &[1])]), Ok(vec![inbox]), Err(Unanswered::Gone)]),
        None
    );
}

#[test]
fn ranks_that_do_the_same_share_a_row_and_an_inbox_comes_last() {
    let calls =
        |millis| Ok(vec![pending("inbox(u8, tag 1)", 90_000, &[]), pending("barrier()", millis, &[2])]);
    let expected = "job 7f3a: 3 ranks
  ranks 0-1      4.0s  waiting for rank 2 in barrier() on group \"world\" at main.rs:7, and 1 more
  rank 2               does not answer: it may be stopped or cut off
straggler: rank 2 does not answer, and may be stopped or cut off
";
    assert_eq!(summarise([calls(3000), calls(4000), Err(Unanswered::Silent)]).to_string(), expected);
}
