//! With `COLLECTIX_STRICT=1`, collectives pair only if they come from the same source line.

use collectix::ReduceOp::Sum;
use collectix::{ErrorKind, Group, Transfer, Transport};

use crate::cluster::in_processes_with;
use crate::reference::{assert_error, assert_healthy};

/// `body` gets a subgroup, which inherits the mode. No rank exits before all have seen what became of it.
fn strictly(body: fn(&Group)) {
    in_processes_with(&[("COLLECTIX_STRICT", "1")], 2, Transport::Auto, |world| {
        let group = world.new_group(&[0, 1]).wait().unwrap();
        body(&group);
        assert_healthy(&world);
    });
}

#[test]
fn two_tasks_that_call_in_opposite_orders_are_a_mismatch() {
    strictly(|group| {
        let (small, small_line) = (|| group.all_reduce([1], Sum), line!());
        let (large, large_line) = (|| group.all_reduce([100], Sum), line!());
        assert_eq!([small(), large(), small()].map(|work| work.wait().unwrap()), [[2], [200], [2]]);
        for work in if group.rank() == 0 { [small(), large()] } else { [large(), small()] } {
            let error = work.wait().unwrap_err();
            let call = |rank, line| {
                format!("rank {rank}, in strict mode, called all_reduce(sum, 1 × i32) at {}:{line}", file!())
            };
            assert_error(&error, ErrorKind::Mismatch, &[&call(0, small_line), &call(1, large_line)]);
        }
    });
}

#[test]
fn a_correction_on_one_rank_is_a_mismatch() {
    strictly(|group| {
        if group.rank() == 1 {
            group.reduce_scatter([1; 3], Sum).wait().unwrap_err();
        }
        let error = group.reduce_scatter([1; 4], Sum).wait().unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, &["3 elements do not divide among 2 ranks"]);
    });
}

#[test]
fn a_refusal_on_one_rank_is_a_mismatch_even_if_no_call_follows() {
    strictly(|group| {
        let error = group.reduce_scatter(vec![1; 4 - group.rank()], Sum).wait().unwrap_err();
        assert_error(
            &error,
            [ErrorKind::Mismatch, ErrorKind::InvalidArgument][group.rank()],
            &["do not divide"],
        );
    });
}

#[test]
fn a_receive_from_any_rank_does_not_take_the_message_of_a_refused_receive() {
    strictly(|group| {
        let error = if group.rank() == 0 {
            group.send([1], 1, 0).wait().unwrap_err()
        } else {
            let receives = [(0, 0), (9, 1)].map(|(from, tag)| Transfer::Recv { buffer: [0], from, tag });
            assert_eq!(group.batch(receives).wait().unwrap_err().kind(), ErrorKind::InvalidArgument);
            group.recv_any([0], 0).wait().unwrap_err()
        };
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
    });
}

#[test]
fn calls_that_agree_run_as_usual() {
    strictly(|group| {
        group.reduce_scatter([1; 3], Sum).wait().unwrap_err();
        assert_eq!(group.all_gather_value(&group.rank()).wait().unwrap(), [0, 1]);
        assert_eq!(group.all_gather(vec![7_u8; 3 << 20]).wait().unwrap().len(), 6 << 20);
        assert_healthy(&group.split(0, 0).wait().unwrap());
        match group.rank() {
            0 => drop(group.send([5], 1, 0).wait().unwrap()),
            _ => assert_eq!(group.recv([0], 0, 0).wait().unwrap(), [5]),
        }
    });
}

#[test]
fn many_calls_in_flight_may_each_follow_a_refusal_on_all_ranks() {
    strictly(|group| {
        let step = |_| {
            group.reduce_scatter([1; 3], Sum).wait().unwrap_err();
            // Rank 0 makes all its calls meanwhile, and probes.
            static PAUSE: std::sync::Once = std::sync::Once::new();
            PAUSE.call_once(|| {
                std::thread::sleep(std::time::Duration::from_millis(500) * group.rank() as u32)
            });
            group.reduce_scatter([1; 4], Sum)
        };
        Vec::from_iter((0..200).map(step))
            .into_iter()
            .for_each(|work| assert_eq!(work.wait().unwrap(), [2, 2]));
    });
}

#[test]
fn a_corrected_send_is_a_mismatch() {
    strictly(|group| {
        let work = if group.rank() == 0 {
            group.send([5], 9, 0).wait().unwrap_err();
            group.send([5], 1, 0)
        } else {
            group.recv([0], 0, 0)
        };
        assert_error(&work.wait().unwrap_err(), ErrorKind::Mismatch, &["refused"]);
    });
}
