//! Patient and isolated calls, and `failed`, among ranks that stay alive. `failure/services.rs` has the others.

use std::thread::sleep;
use std::time::Duration;

use collectix::ReduceOp::Sum;
use collectix::{Compare, ErrorKind, Group};
use futures::FutureExt;
use futures::executor::block_on;

use crate::cluster::{Link, finish, with_every_link};
use crate::reference::assert_error;

/// Long enough for a loaded machine to answer a probe.
const TIMEOUT: Duration = Duration::from_secs(2);

#[test]
fn patient_calls_wait_past_the_timeout() {
    let worlds = Link::ALL.map(|link| link.groups(2));
    let start = |groups: &Vec<Group>| {
        let patient = groups[0].with_timeout(TIMEOUT).patient();
        let signals = [patient.symmetric::<u64>("signal", 1), groups[1].symmetric("signal", 1)];
        let (signals, mut inbox) = (finish(signals), groups[0].with_timeout(TIMEOUT).inbox::<i32>(4));
        assert!(inbox.recv().now_or_never().is_none());
        let works = [patient.all_reduce([1], Sum), patient.recv([0], 1, 1), patient.send([3], 1, 2)];
        (
            works,
            patient.recv_any([0], 3),
            signals[0].wait_until(0, Compare::Equal(1)),
            signals,
            inbox,
            patient.failed(),
        )
    };
    let pending = worlds.each_ref().map(start);
    sleep(2 * TIMEOUT);
    for (groups, (works, from_any, signalled, signals, mut inbox, failed)) in worlds.iter().zip(pending) {
        let late = &groups[1];
        finish([
            late.all_reduce([1], Sum),
            late.send([7], 0, 1),
            late.recv([0], 0, 2),
            late.send([8], 0, 3),
            late.send([9], 0, 4),
        ]);
        signals[1].put([1], 0, 0).wait().unwrap();
        assert_eq!(finish(works), [[2], [7], [3]]);
        assert_eq!((from_any.wait().unwrap(), signalled.wait().unwrap()), (([8], 1), 1));
        assert_eq!(block_on(inbox.recv()).unwrap().unwrap(), (vec![9], 1));
        assert!(failed.now_or_never().is_none());
    }
}

#[test]
fn a_patient_call_fails_when_the_rank_that_it_needs_leaves() {
    let calls: [fn(&Group) -> collectix::Error; 3] = [
        |group| group.barrier().wait().unwrap_err(),
        |group| group.recv([0], 1, 1).wait().unwrap_err(),
        |group| group.recv_any([0], 1).wait().unwrap_err(),
    ];
    for call in calls {
        with_every_link(2, |mut groups| {
            drop(groups.pop());
            assert_error(&call(&groups[0].patient()), ErrorKind::PeerLost, &["rank 1"]);
        });
    }
}

#[test]
fn an_isolated_message_that_times_out_fails_alone_and_is_not_delivered_later() {
    with_every_link(2, |groups| {
        finish(groups.iter().map(Group::barrier));
        let hasty = groups[0].isolated().with_timeout(Duration::from_millis(100));
        let errors = [hasty.send([1], 1, 1), hasty.recv([0], 1, 2)].map(|work| work.wait().unwrap_err());
        errors.iter().for_each(|error| assert_error(error, ErrorKind::Timeout, &["rank 1"]));
        assert_eq!(hasty.recv_any([0], 2).wait().unwrap_err().kind(), ErrorKind::Timeout);
        // Agreements travel with the retraction, so this one cannot overtake it.
        finish(groups.iter().map(|group| group.agree(true)));
        assert_eq!(finish([groups[0].send([5], 1, 1), groups[1].recv([0], 0, 1)]), [[5]; 2]);
    });
}

#[test]
fn failed_ends_with_the_error_of_any_member_and_again_when_asked_again() {
    with_every_link(3, |groups| {
        let failed = groups[0].failed();
        let mismatched = [1, 2].map(|rank| groups[rank].lane("a").all_reduce(vec![0; rank], Sum));
        drop(groups[0].lane("a").all_reduce(vec![0], Sum));
        assert_error(
            &block_on(failed),
            ErrorKind::Mismatch,
            &["failed on group \"world\"", "the ranks disagree"],
        );
        assert_eq!(block_on(groups[0].failed()).kind(), ErrorKind::Mismatch);
        drop(mismatched);
    });
}

#[test]
fn failed_takes_no_departure_for_a_failure_and_keeps_no_rank_from_leaving() {
    with_every_link(2, |mut groups| {
        let [mut stays, leaves] = [0, 1].map(|rank| groups[rank].failed());
        drop(groups.pop());
        assert_eq!(block_on(leaves).kind(), ErrorKind::Cancelled);
        sleep(Duration::from_millis(400));
        assert!((&mut stays).now_or_never().is_none());
        assert_eq!(groups[0].barrier().wait().unwrap_err().kind(), ErrorKind::PeerLost);
        assert_eq!(block_on(stays).kind(), ErrorKind::PeerLost);
    });
}
