//! After a refused send, receive or batch, no message is taken for that of another step.

use collectix::untyped::{Patience, SourceLine, Untyped};
use collectix::{DType, ErrorKind, Group, Result, Transfer};

use crate::cluster::{finish, on_every_link, with_every_link};
use crate::reference::{assert_error, assert_healthy};

const NO_RANK: usize = 9;

/// Sends the step's number to `to`, and returns the number that `from` has sent.
type Exchange = fn(&Group, u32, [usize; 2]) -> Result<u32>;

const EXCHANGES: &[Exchange] = &[
    |group, step, [to, from]| {
        let send = Transfer::Send { buffer: [step], to, tag: 7 };
        Ok(group.batch([send, Transfer::Recv { buffer: [0], from, tag: 7 }]).wait()?[1][0])
    },
    |group, step, [to, from]| {
        let mut received = [0];
        let send = Transfer::Send { buffer: &[step][..], to, tag: 7 };
        group.blocking().batch([send, Transfer::Recv { buffer: &mut received[..], from, tag: 7 }])?;
        Ok(received[0])
    },
];

fn neighbours(group: &Group) -> [usize; 2] {
    [1, group.size() - 1].map(|distance| (group.rank() + distance) % group.size())
}

fn with_each_exchange(body: impl Fn(&Group, Exchange) + Sync) {
    on_every_link(3, |world| {
        for &exchange in EXCHANGES {
            let group = world.new_group(&[0, 1, 2]).wait().unwrap();
            body(&group, exchange);
            world.barrier().wait().unwrap();
        }
    });
}

#[test]
fn the_next_step_after_a_refused_send_or_receive_is_a_mismatch_that_names_it() {
    for refuser in 0..2 {
        with_every_link(2, |groups| {
            let step = |rank: usize, peer| match rank {
                0 => groups[0].batch([Transfer::Send { buffer: [1], to: peer, tag: 7 }]),
                _ => groups[1].batch([Transfer::Recv { buffer: [0], from: peer, tag: 7 }]),
            };
            let refusal = step(refuser, NO_RANK).wait().unwrap_err();
            let errors = [step(0, 1), step(1, 0)].map(|work| work.wait().unwrap_err());
            let named = [&format!("after its call at {}:", file!())[..], &format!("was refused: {refusal}")];
            assert_error(&errors[refuser], ErrorKind::Mismatch, &named);
            let told = format!("rank {refuser} skipped a refused {}(tag 7)", ["send", "recv"][refuser]);
            assert_error(&errors[1 - refuser], ErrorKind::Mismatch, &[&told]);
        });
    }
}

#[test]
fn a_blocking_batch_is_tracked_by_its_callers_line() {
    on_every_link(2, |group| {
        let step =
            |to| group.blocking().batch([Transfer::<_, &mut [i32]>::Send { buffer: &[1][..], to, tag: 0 }]);
        if group.rank() == 0 {
            step(NO_RANK).unwrap_err();
            group.blocking().send(&[1], 1, 0).unwrap();
            step(NO_RANK).unwrap_err();
            assert_error(&step(1).unwrap_err(), ErrorKind::Mismatch, &[file!()]);
        } else {
            group.blocking().recv(&mut [0], 0, 0).unwrap();
            assert_error(&group.blocking().recv_any(&mut [0], 0).unwrap_err(), ErrorKind::Mismatch, &[]);
        }
    });
}

#[test]
fn a_batch_that_one_rank_refuses_more_often_than_the_others_is_a_mismatch() {
    for refusals in 0..3 {
        with_each_exchange(|group, exchange| {
            let [to, from] = neighbours(group);
            let own_refusals = refusals + u32::from(group.rank() == 1);
            (0..own_refusals).for_each(|step| drop(exchange(group, step, [NO_RANK, from]).unwrap_err()));
            assert_error(&exchange(group, own_refusals, [to, from]).unwrap_err(), ErrorKind::Mismatch, &[]);
        });
    }
}

#[test]
fn batches_that_all_ranks_refuse_leave_the_group_healthy() {
    with_each_exchange(|group, exchange| {
        let good @ [to, from] = neighbours(group);
        let steps = [[NO_RANK, from], good, [to, NO_RANK], [NO_RANK; 2], [NO_RANK, from], good, good];
        for (step, ends) in (0..).zip(steps) {
            let expected = if ends == good { Ok(step) } else { Err(ErrorKind::InvalidArgument) };
            assert_eq!(exchange(group, step, ends).map_err(|error| error.kind()), expected);
        }
        assert_healthy(group);
    });
}

#[test]
fn a_corrected_batch_from_another_line_pairs_in_every_step() {
    on_every_link(3, |group| {
        let [to, from] = neighbours(&group);
        for step in 0..6 {
            let first_try = if step as usize % 3 == group.rank() { NO_RANK } else { to };
            let received = EXCHANGES[0](&group, step, [first_try, from]);
            assert_eq!(received.or_else(|_| EXCHANGES[1](&group, step, [to, from])).unwrap(), step);
        }
    });
}

#[test]
fn a_refusal_does_not_touch_other_tags() {
    with_every_link(2, |groups| {
        let send = |to, tag| groups[0].batch([Transfer::Send { buffer: [tag], to, tag }]);
        send(NO_RANK, 1).wait().unwrap_err();
        let _sent = send(1, 2);
        assert_eq!(groups[1].recv([0_u32], 0, 2).wait().unwrap(), [2]);
    });
}

#[test]
fn a_receive_that_takes_whatever_fits_does_not_take_a_skipped_send() {
    with_every_link(2, |groups| {
        let send = |to| groups[0].batch([Transfer::Send { buffer: [1_u8], to, tag: 0 }]);
        send(NO_RANK).wait().unwrap_err();
        let line = Box::leak(Box::new(SourceLine(file!().to_owned(), 1)));
        let receiver = Untyped::new(groups[1].clone(), DType::U8, line);
        let (_sent, received) = (send(1), receiver.recv(vec![[0_u8]], Some(0), 0, Patience::default()));
        assert_error(&received.wait().unwrap_err(), ErrorKind::Mismatch, &["skipped a refused send"]);
    });
}

#[test]
fn a_lone_transfer_with_no_such_rank_may_stand_for_a_missing_neighbour() {
    with_every_link(2, |groups| {
        let (send, recv) = (|to| groups[0].send([5], to, 0), |from| groups[1].recv([0], from, 0));
        for _ in 0..2 {
            assert_eq!(send(NO_RANK).wait().unwrap_err().kind(), ErrorKind::InvalidArgument);
            assert_eq!(finish([send(1), recv(0)]), [[5], [5]]);
        }
    });
}
