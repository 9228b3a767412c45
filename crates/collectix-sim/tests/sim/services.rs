//! Inboxes, cancelling and patience, on virtual time.

use std::pin::pin;

use collectix::ErrorKind;
use collectix_sim::{Simulation, compute, now};
use futures::future::{Either, select, try_join_all};

use super::*;

#[test]
fn a_hundred_thousand_messages_that_are_raced_against_a_timer_all_come_once_and_in_order() {
    const EACH: usize = 50_000;
    let numbered = |number: usize| vec![number; if number % 5000 == 4999 { 10_000 } else { 1 + number % 13 }];
    let report = Simulation::new(3).network(plain_network(2, "")).run(async |group| {
        let (mut inbox, mut counts, mut lost_races) = (group.inbox::<usize>(7), [0; 3], 0);
        for first in (0..EACH).step_by(100).filter(|_| group.rank() > 0) {
            try_join_all((first..first + 100).map(|number| group.send(numbered(number), 0, 7)))
                .await
                .unwrap();
        }
        while group.rank() == 0 {
            match select(pin!(inbox.recv()), pin!(compute(30 * MICROSECOND))).await {
                Either::Left((Some(received), _)) => {
                    let (elements, sender) = received.unwrap();
                    assert_eq!(elements, numbered(counts[sender]));
                    counts[sender] += 1;
                }
                Either::Left((None, _)) => break,
                Either::Right(_) => lost_races += 1,
            }
        }
        (counts, lost_races > 100)
    });
    assert_eq!(report.unwrap().results()[0], Some(([0, EACH, EACH], true)));
}

#[test]
fn a_patient_call_waits_for_an_hour_and_values_move_even_if_calls_are_only_timed() {
    let report = Simulation::new(2).timeout(SECOND).timing_only().run(async |group| {
        if group.rank() == 0 {
            return group.patient().recv_value::<String>(1, 0).await.unwrap();
        }
        let unwanted = group.send([1], 0, 1);
        unwanted.cancel();
        assert_eq!(unwanted.await.unwrap_err().kind(), ErrorKind::Cancelled);
        compute(3600 * SECOND).await;
        group.send_value("late", 0, 0).await.unwrap();
        now().as_secs().to_string()
    });
    assert_eq!(report.unwrap().into_results(), [Some("late".to_owned()), Some("3600".to_owned())]);
}
