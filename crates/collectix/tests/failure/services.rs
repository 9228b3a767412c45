//! Patient and isolated calls, inboxes and `failed`, when a rank dies or stops.

use std::time::Duration;

use collectix::{Error, ErrorKind, Group};
use futures::executor::{block_on, block_on_stream};
use futures::{FutureExt, StreamExt};

use crate::check::{LARGE, SILENT, assert_blames, assert_prompt, assert_within_a_second};
use crate::stage::{self, board, fate};

const TIMEOUT: Duration = Duration::from_secs(2);

/// Each waits for rank 1, among others.
const WAITS: [fn(&Group) -> Error; 5] = [
    |group| group.patient().barrier().wait().unwrap_err(),
    |group| group.patient().recv([0_u8], 1, 0).wait().unwrap_err(),
    |group| group.patient().send([0_u8], 1, 0).wait().unwrap_err(),
    |group| block_on(group.inbox::<u8>(0).recv()).unwrap().unwrap_err(),
    |group| block_on(group.failed()),
];

#[test]
fn a_patient_wait_names_a_rank_that_stops_within_the_timeout() {
    for (index, wait) in WAITS.into_iter().enumerate() {
        stage::jobs(3)[index % 2].run(|group| {
            if group.rank() == 1 {
                std::thread::sleep(Duration::from_millis(300));
                fate::stop();
            }
            assert_blames(&wait(&group.with_timeout(TIMEOUT)), ErrorKind::Timeout, 1, SILENT);
            assert_within_a_second(
                "naming a stopped rank, after the timeout",
                board::since("fault").saturating_sub(TIMEOUT),
            );
        });
    }
}

/// Rank 2 has no link to rank 1.
#[test]
fn a_patient_wait_names_a_rank_that_dies_at_once() {
    for (index, wait) in WAITS.into_iter().enumerate() {
        stage::jobs(3)[index % 2].run(|group| {
            if group.rank() == 1 {
                std::thread::sleep(Duration::from_millis(100));
                fate::die();
            }
            assert_blames(&wait(group), ErrorKind::PeerLost, 1, "");
            assert_prompt("naming a dead rank in a patient wait");
        });
    }
}

/// Client 2 makes one request, and then meets its fate without reading the answer. Clients 1 and 3 go on.
fn serve_through(fate: fn() -> !, kind: ErrorKind) {
    // At its exit the server waits for a stopped client for as long as the job's timeout.
    let jobs = stage::jobs(4).map(|job| job.timeout(3 * TIMEOUT));
    let serve = |group: &Group| {
        let group = group.isolated().patient();
        if group.rank() == 0 {
            let (mut failed, mut errors) = (group.failed(), Vec::new());
            for request in block_on_stream(group.inbox::<usize>(0).take(1 + 2 * 5)) {
                let (request, client) = request.unwrap();
                let hasty = if client == 2 { group.with_timeout(TIMEOUT) } else { group.clone() };
                errors.extend(hasty.send(vec![request[0] + 1; LARGE], client, 1).wait().err());
            }
            let [error] = &errors[..] else { panic!("{errors:?}") };
            assert_blames(error, kind, 2, "");
            return assert!((&mut failed).now_or_never().is_none());
        }
        for number in 0..5 {
            group.send([number], 0, 0).wait().unwrap();
            if group.rank() == 2 {
                fate();
            }
            assert!(group.recv(vec![0_usize; LARGE], 0, 1).wait().unwrap() == vec![number + 1; LARGE]);
            board::read("fault");
        }
    };
    jobs.into_iter().for_each(|job| job.run(serve));
}

#[test]
fn an_isolated_server_outlives_a_client_that_dies() {
    serve_through(fate::die, ErrorKind::PeerLost);
}

#[test]
fn an_isolated_server_outlives_a_client_that_stops() {
    serve_through(fate::stop, ErrorKind::Timeout);
}

#[test]
fn a_dropped_receive_does_not_fail_the_group_when_its_sender_dies() {
    stage::run(3, |group| {
        drop((group.recv([0_u8], 2, 0), group.recv_any([0_u8], 0)));
        board::meet("dropped");
        if group.rank() == 2 {
            fate::die();
        }
        board::read("fault");
        std::thread::sleep(Duration::from_millis(500));
        let (sent, received) =
            (group.send([7_u8], 1 - group.rank(), 1), group.recv([0], 1 - group.rank(), 1));
        assert_eq!((sent.wait().unwrap(), received.wait().unwrap()), ([7], [7_u8]));
    });
}

#[test]
fn a_sender_that_pauses_in_mid_message_holds_up_no_other_and_keeps_its_order() {
    stage::run(3, |group| match group.rank() {
        0 => {
            let mut inbox = block_on_stream(group.inbox::<usize>(0)).map(Result::unwrap);
            board::read("fault");
            // Rank 1 stops a moment after its mark.
            std::thread::sleep(Duration::from_millis(200));
            board::mark("serving");
            assert_eq!([inbox.next(), inbox.next()], [Some((vec![0], 2)), Some((vec![1], 2))]);
            fate::resume(1);
            assert!(inbox.next() == Some((vec![7; LARGE], 1)) && inbox.next() == Some((vec![8], 1)));
        }
        1 => {
            let sends = [group.send(vec![7_usize; LARGE], 0, 0), group.send(vec![8], 0, 0)];
            board::mark("fault");
            fate::pause();
            sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        }
        _ => {
            board::read("serving");
            std::thread::sleep(Duration::from_millis(50));
            (0..2_usize).for_each(|number| drop(group.send(vec![number], 0, 0).wait().unwrap()));
        }
    });
}
