//! `Work::cancel`, and receives that are dropped.

use std::thread::sleep;
use std::time::Duration;

use collectix::{ErrorKind, Transfer};

use crate::cluster::{finish, on_every_link, with_every_link};
use crate::reference::{assert_error, assert_healthy, message};

#[test]
fn a_cancelled_receive_gives_its_buffer_back_and_leaves_the_message() {
    with_every_link(2, |groups| {
        let (from_one, from_any) = (groups[0].recv(vec![7_u8], 1, 1), groups[0].recv_any([0_u8], 1));
        let value = groups[0].recv_value::<u8>(1, 1);
        from_one.cancel();
        from_any.cancel();
        value.cancel();
        let mut error = from_one.wait().unwrap_err();
        assert_eq!((error.ranks().len(), error.take_buffer()), (0, Some(vec![7_u8])));
        for error in [error, from_any.wait().unwrap_err(), value.wait().unwrap_err()] {
            assert_error(&error, ErrorKind::Cancelled, &["cancelled"]);
        }
        assert_eq!(finish([groups[1].send([9_u8], 0, 1), groups[0].recv([0], 1, 1)]), [[9]; 2]);
    });
}

/// The receiver is in no call, or is reading the link and so holds the offer, or is the sender itself.
#[test]
fn a_cancelled_send_is_never_received() {
    with_every_link(2, |groups| {
        for (to, is_reading) in [(1, false), (0, false), (1, true)] {
            let other = is_reading.then(|| groups[to].recv([0_u8], 0, 2));
            for len in [1, 4000, 100_000] {
                let [first, cancelled, last] =
                    [1, 2, 3].map(|label| groups[0].send(message(label, len), to, 1));
                sleep(Duration::from_millis(5));
                cancelled.cancel();
                let mut error = cancelled.wait().unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Cancelled);
                assert!(error.take_buffer() == Some(message(2, len)));
                for label in [1, 3] {
                    assert!(groups[to].recv(vec![0; len], 0, 1).wait().unwrap() == message(label, len));
                }
                finish([first, last]);
            }
            finish(other.into_iter().flat_map(|other| [other, groups[0].send([1_u8], to, 2)]));
        }
    });
}

#[test]
fn cancelled_sends_do_not_fill_the_link_to_a_rank_that_makes_no_call() {
    with_every_link(2, |groups| {
        finish([groups[0].send([1_u8], 1, 1), groups[1].recv([0], 0, 1)]);
        for _ in 0..1000 {
            let send = groups[0].send(vec![1_u8; 16_000], 1, 1);
            send.cancel();
            assert_eq!(send.wait().unwrap_err().kind(), ErrorKind::Cancelled);
        }
        assert_eq!(finish([groups[0].send([2_u8], 1, 1), groups[1].recv([0], 0, 1)]), [[2]; 2]);
    });
}

#[test]
fn when_both_ends_race_to_cancel_they_agree_on_what_arrived() {
    const END: u32 = u32::MAX;
    on_every_link(2, |group| {
        let mut random = fastrand::Rng::with_seed(group.rank() as u64);
        let mut pause = || Duration::from_micros(random.u64(..200));
        let (mut arrived, len) = (Vec::new(), 5000);
        if group.rank() == 0 {
            for number in 0..1500 {
                let send = group.send(vec![number; len], 1, 1);
                _ = send.wait_timeout(pause());
                send.cancel();
                match send.wait() {
                    Ok(_) => arrived.push(number),
                    Err(error) => assert_eq!(error.kind(), ErrorKind::Cancelled),
                }
            }
            group.send(vec![END; len], 1, 1).wait().unwrap();
        }
        while group.rank() == 1 {
            sleep(pause());
            let receive = group.recv(vec![0; len], 0, 1);
            _ = receive.wait_timeout(pause());
            receive.cancel();
            match receive.wait() {
                Ok(elements) if elements[0] == END => break,
                Ok(elements) => arrived.push(elements[len - 1]),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Cancelled),
            }
        }
        let both = group.all_gather_value(&arrived).wait().unwrap();
        assert!(both[0] == both[1], "{} were sent, and {} received", both[0].len(), both[1].len());
    });
}

#[test]
fn cancelling_does_nothing_to_a_collective_and_ends_what_is_unmatched_of_a_batch() {
    with_every_link(2, |groups| {
        let barrier = groups[0].barrier();
        barrier.cancel();
        finish([barrier, groups[1].barrier()]);

        let transfers =
            [Transfer::Recv { buffer: [0], from: 1, tag: 1 }, Transfer::Send { buffer: [2], to: 1, tag: 2 }];
        let batch = groups[0].batch(transfers);
        groups[1].send([1], 0, 1).wait().unwrap();
        batch.cancel();
        let mut error = batch.wait().unwrap_err();
        assert_eq!((error.kind(), error.take_buffer()), (ErrorKind::Cancelled, Some(vec![[1], [2]])));
    });
}

#[test]
fn a_dropped_receive_does_not_expire_and_takes_its_message_whatever_that_is() {
    on_every_link(2, |group| {
        if group.rank() == 0 {
            let hasty = group.with_timeout(Duration::from_millis(100));
            drop((hasty.recv([0_u8], 1, 1), hasty.recv([0_u8], 1, 1), hasty.recv_any([0_u8], 1)));
        }
        for _ in 0..10 {
            sleep(Duration::from_millis(40));
            assert_healthy(&group);
        }
        if group.rank() == 1 {
            finish([
                group.send(vec![1_u8], 0, 1),
                group.send(vec![2; 100], 0, 1),
                group.send(vec![3; 30_000], 0, 1),
            ]);
            group.send([4_u8], 0, 1).wait().unwrap();
        } else {
            assert_eq!(group.recv([0_u8], 1, 1).wait().unwrap(), [4]);
        }
        assert_healthy(&group);
    });
}

#[test]
fn a_dropped_receive_does_not_fail_the_group_when_its_sender_leaves() {
    with_every_link(3, |mut groups| {
        drop(groups[0].recv([0_u8], 2, 1));
        drop(groups.pop());
        sleep(Duration::from_millis(500));
        assert_eq!(finish([groups[1].send([9_u8], 0, 1), groups[0].recv([0], 1, 1)]), [[9]; 2]);
    });
}
