//! Runs that cannot end.

use collectix_sim::{ErrorKind, Simulation, compute};

use super::*;

#[test]
fn ranks_that_wait_for_each_other_are_listed_with_their_lines() {
    let error = Simulation::new(4).run(async |group| match group.rank() {
        0 => group.recv([0], 1, 0).await.map(drop),
        1 => group.blocking().recv(&mut [0], 2, 0),
        2 => group.new_group(&[0, 2]).await?.barrier().await,
        _ => Ok(()),
    });
    let (error, file) = (error.unwrap_err(), file!());
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Deadlock, &[0, 1, 2][..]));
    let expected = [
        ": deadlock".to_owned(),
        format!("rank 0 waits for rank 1 in recv(1 × i32, tag 0) on group \"world\" at {file}:10:"),
        format!("rank 1 waits for rank 2 in recv(1 × i32, tag 0) on group \"world\" at {file}:11:"),
        format!("rank 2 waits for rank 0 in barrier() on group \"world/[0, 2]\" at {file}:12:"),
        "returned: rank 3".to_owned(),
    ];
    let message = error.to_string();
    assert_eq!(message.lines().count(), expected.len(), "{message}");
    assert!(
        message.lines().zip(expected).all(|(line, end)| line.ends_with(end.trim_end_matches(':'))),
        "{message}"
    );
}

#[test]
fn waiting_for_something_outside_is_a_deadlock_too() {
    let error = Simulation::new(1).run(async |_| std::future::pending::<()>().await).unwrap_err();
    assert!(error.to_string().ends_with("deadlock\n  rank 0 is in no call"), "{error}");
}

#[test]
fn a_timeout_on_a_rank_that_is_computing_is_the_program_s_to_handle() {
    let report = Simulation::new(2).timeout(SECOND).run(async |group| {
        compute(group.rank() as u32 * 60 * SECOND).await;
        group.barrier().await.unwrap_err().kind()
    });
    assert_eq!(report.unwrap().results(), [Some(collectix::ErrorKind::Timeout); 2]);
}

#[test]
fn a_program_that_never_ends_meets_the_time_limit() {
    let error = Simulation::new(2).run(async |group| {
        while group.rank() == 0 {
            compute(60 * SECOND).await;
        }
        std::future::poll_fn(|context| {
            context.waker().wake_by_ref();
            std::task::Poll::<()>::Pending
        })
        .await;
    });
    let error = error.unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::TimeLimit, &[0, 1][..]));
}
