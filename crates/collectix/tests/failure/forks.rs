//! A forked child cannot use its parent's group, nor harm it.

use collectix::{ErrorKind, ReduceOp};

use crate::check::{LARGE, assert_healthy};
use crate::stage::{self, board, fate};

#[test]
fn a_child_is_refused_and_harms_nothing() {
    stage::run_and_exit(3, |group| {
        assert_healthy(&group, &[0, 1, 2]);
        if group.rank() != 1 {
            board::read("forked");
        }
        let mut held = Some((group.all_reduce(vec![1_u64; LARGE], ReduceOp::Sum), group));
        if board::me() == 1 {
            assert!(fate::in_child(|| {
                let (pending, group) = held.take().unwrap();
                let mut refused = group.all_reduce(vec![5_u8], ReduceOp::Sum).wait().unwrap_err();
                assert_eq!(refused.take_buffer(), Some(vec![5_u8]));
                let results = [
                    Err(refused),
                    pending.wait().map(drop),
                    group.blocking().all_reduce(&mut [1_u8][..], ReduceOp::Sum),
                    group.send([1_u8], 0, 0).wait().map(drop),
                    group.new_group(&[1]).wait().map(drop),
                    group.split(0, 0).wait().map(drop),
                    group.agree(true).wait().map(drop),
                    group.shrink().wait().map(drop),
                    group.write_flight_record(board::folder()).map(drop),
                ];
                assert_eq!(results.map(|result| result.unwrap_err().kind()), [ErrorKind::Forked; 9]);
                group.abort();
            }));
            board::mark("forked");
        }
        let (pending, group) = held.unwrap();
        assert!(pending.wait().unwrap() == vec![3; LARGE]);
        assert_healthy(&group, &[0, 1, 2]);
    });
}

#[test]
fn a_child_does_not_wait_for_its_parents_worker() {
    stage::run(1, |group| {
        let (_release, stuck) = std::sync::mpsc::channel::<()>();
        let mut work = Some(group.run_on_worker(move || stuck.recv()));
        assert!(fate::in_child(|| assert_eq!(
            work.take().unwrap().wait().unwrap_err().kind(),
            ErrorKind::Forked
        )));
    });
}

#[test]
fn a_child_can_form_groups_of_its_own() {
    stage::run(2, |group| {
        assert!(fate::in_child(|| {
            let own = collectix::local(2).unwrap();
            let works = [&own[0], &own[1]].map(|group| group.all_reduce([1], ReduceOp::Sum));
            assert_eq!(works.map(|work| work.wait().unwrap()), [[2], [2]]);
        }));
        assert_healthy(group, &[0, 1]);
    });
}
