//! An abort or a panic ends every call on every rank, and gives the buffers back.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use collectix::{Buffer, BufferMut, Elements, ElementsMut, ErrorKind, ReduceOp};

use crate::check::{LARGE, SMALL, assert_blames, assert_healthy, assert_prompt};
use crate::stage::{self, board};

#[test]
fn an_abort_returns_every_work_and_its_buffer() {
    stage::run(4, |group| {
        let other = group.new_group(&[0, 1, 2, 3]).wait().unwrap();
        let mut pending = Vec::new();
        // Rank 3 makes no call, so none can end.
        if group.rank() != 3 {
            for (index, count) in [LARGE, SMALL, LARGE, 1, LARGE].into_iter().enumerate() {
                let buffer = vec![1_u64; count];
                let place = (buffer.as_ptr(), count);
                let work = match index {
                    3 => group.recv(buffer, 3, 0),
                    4 => group.send(buffer, 3, 0),
                    _ => group.all_reduce(buffer, ReduceOp::Sum),
                };
                pending.push((work, place));
            }
            assert!(!pending[0].0.wait_timeout(Duration::from_millis(20)));
        }
        board::meet("called");
        if group.rank() == 1 {
            board::mark("fault");
            group.abort();
        }
        for (work, place) in pending {
            let mut error = work.wait().map(drop).unwrap_err();
            assert_blames(&error, ErrorKind::Aborted, 1, "aborted");
            assert_eq!(
                error.take_buffer::<Vec<u64>>().map(|buffer| (buffer.as_ptr(), buffer.len())),
                Some(place)
            );
        }
        assert_prompt("ending calls on an abort");
        assert_healthy(&other, &[0, 1, 2, 3]);
    });
}

/// On Windows, `process::exit` runs no exit handlers.
#[cfg(unix)]
#[test]
fn a_rank_that_aborts_and_exits_at_once_leaves_its_flight_record() {
    stage::run_and_exit(2, |group| match group.rank() {
        1 => {
            group.abort();
            std::process::exit(0)
        }
        _ => board::until(|| board::has("dumps/rank-1.json")),
    });
}

#[test]
fn an_abort_ends_a_pending_agreement() {
    stage::run(3, |group| {
        if group.rank() == 1 {
            let work = group.agree(true);
            board::mark("fault");
            group.abort();
            assert_blames(&work.wait().unwrap_err(), ErrorKind::Aborted, 1, "aborted");
            assert_prompt("ending calls on an abort");
        }
    });
}

#[test]
fn a_panic_in_an_operator_is_an_error_on_every_rank() {
    static IS_FAULTY: AtomicBool = AtomicBool::new(false);
    let op = ReduceOp::custom("faulty", &|a: u64, b: u64| {
        if IS_FAULTY.load(Relaxed) { panic!("bad luck") } else { a + b }
    });
    for count in [SMALL, 50_000] {
        stage::run(4, |group| {
            // The second call of a shape may take a faster path.
            group.all_reduce(vec![1_u64; count], op).wait().unwrap();
            board::meet("warm");
            IS_FAULTY.store(group.rank() == 2, Relaxed);
            let result = group.all_reduce(vec![1_u64; count], op).wait();
            let error = result.and_then(|total| {
                assert!(total == vec![4; count] && group.rank() != 2);
                group.barrier().wait()
            });
            assert_blames(&error.unwrap_err(), ErrorKind::Panic, 2, "panicked");
        });
    }
}

/// Panics when it is to be written, if it is told to.
struct Brittle(Vec<u64>, bool);

impl Buffer for Brittle {
    type Element = u64;

    fn elements(&self) -> Elements<'_, u64> {
        self.0.elements()
    }
}

impl BufferMut for Brittle {
    fn elements_mut(&mut self) -> ElementsMut<'_, u64> {
        assert!(!self.1, "the buffer broke");
        self.0.elements_mut()
    }
}

#[test]
fn a_panic_in_a_buffer_is_an_error_on_every_rank() {
    for count in [SMALL, 50_000] {
        stage::run(4, |group| {
            let call =
                |breaks| group.all_reduce(Brittle(vec![1; count], breaks), ReduceOp::Sum).wait().map(drop);
            call(false).unwrap();
            board::meet("warm");
            let mut error = call(group.rank() == 2).unwrap_err();
            assert_blames(&error, ErrorKind::Panic, 2, "panicked: the buffer broke");
            assert!(error.take_buffer::<Brittle>().is_some());
        });
    }
}

/// The scheduler drops the buffer of a call that nobody waits for, so this kills that actor.
struct Explosive;

impl Drop for Explosive {
    fn drop(&mut self) {
        panic!("the destructor broke");
    }
}

#[test]
fn a_panic_in_an_actor_is_an_error_on_every_rank() {
    stage::run(3, |group| {
        if group.rank() == 1 {
            #[allow(unsafe_code)]
            // SAFETY: it has no elements.
            let buffer = unsafe { collectix::ForeignBuffer::<u8>::new(std::ptr::null_mut(), 0, Explosive) };
            drop(group.all_reduce(buffer, ReduceOp::Sum));
        }
        // Nobody sends, so only the failure can end this.
        let pending = group.recv([0_u8], (group.rank() + 1) % 3, 0);
        board::meet("posted");
        if group.rank() != 1 {
            drop(group.all_reduce([0_u8; 0], ReduceOp::Sum));
        }
        assert_blames(&pending.wait().unwrap_err(), ErrorKind::Panic, 1, "panicked: its scheduler stopped");
        assert_blames(
            &group.barrier().wait().unwrap_err(),
            ErrorKind::Panic,
            1,
            "panicked: its scheduler stopped",
        );
    });
}
