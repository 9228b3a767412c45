//! After a refusal, no call pairs with another step of the other ranks' loop.

use collectix::ReduceOp::{BitAnd, Max, Sum};
use collectix::untyped::{Collective, Descriptor, SourceLine, Untyped};
use collectix::{Algorithm, DType, ErrorKind, Group, Result, Symmetric};

use crate::cluster::{Link, finish, on_every_link};
use crate::reference::{assert_error, assert_healthy};

/// One step of a loop, whose arguments are bad if the flag is set. Each makes its call from one line.
type Step = fn(&Group, &Symmetric<f32>, bool) -> Result<()>;

/// `good`, or `bad` if the step is to be refused.
fn or<T>(is_bad: bool, bad: T, good: T) -> T {
    if is_bad { bad } else { good }
}

fn ones(is_bad: bool) -> Vec<u32> {
    vec![1; or(is_bad, 5, 6)]
}

fn untyped(group: &Group) -> Untyped {
    Untyped::new(group.clone(), DType::U32, Box::leak(Box::new(SourceLine(file!().to_owned(), 7))))
}

/// A step for each place at which a collective can be refused.
const STEPS: &[Step] = &[
    |group, _, bad| group.reduce_scatter(ones(bad), Sum).wait().map(drop),
    |group, _, bad| group.all_to_all_into(ones(bad), ones(false)).wait().map(drop),
    |group, _, bad| group.broadcast(ones(false), or(bad, 9, 0)).wait().map(drop),
    |group, _, bad| group.blocking().all_gather(&[1, 2], &mut ones(bad)),
    |group, _, bad| group.all_reduce(vec![1.0_f32], or(bad, BitAnd, Sum)).wait().map(drop),
    |group, _, bad| group.blocking().all_reduce(&mut [1.0_f32], or(bad, BitAnd, Sum)),
    |group, _, bad| group.with_algorithm(or(bad, Algorithm::Ring, Algorithm::Dissemination)).barrier().wait(),
    |group, _, bad| group.all_gather_coalesced(vec![[1, 2]], vec![ones(bad)]).wait().map(drop),
    |group, _, bad| group.blocking().all_gather_coalesced(&[&[1, 2]], &mut [&mut ones(bad)]),
    |group, _, bad| group.all_gather_uneven(ones(bad), &[6, 6, 6]).wait().map(drop),
    |group, _, bad| group.gather_value(&1, or(bad, 9, 0)).wait().map(drop),
    |group, _, bad| group.broadcast_value_owned(Some(1), or(bad, 9, 1)).wait().map(drop),
    |group, _, bad| group.all_reduce_sparse(&[1], &ones(bad), 6, Sum).wait().map(drop),
    |group, _, bad| group.all_reduce_sparse_owned(vec![1], vec![1], 1, or(bad, Max, Sum)).wait().map(drop),
    |_, buffer, bad| buffer.all_reduce(or(bad, BitAnd, Sum)).wait(),
    |_, buffer, bad| buffer.broadcast(or(bad, 9, 0)).wait(),
    |group, _, bad| {
        let buffers = vec![vec![0_u8; or(bad, 7, 8)]];
        untyped(group).start(Descriptor::of(Collective::AllReduce), Vec::new(), buffers).wait().map(drop)
    },
];

/// Runs `body` for each step, on a fresh group of three.
fn with_each_step(body: impl Fn(&Group, &dyn Fn(bool) -> Result<()>) + Sync) {
    for link in [Link::Local, Link::Mixed] {
        link.run(3, |world| {
            for step in STEPS {
                let group = world.new_group(&[0, 1, 2]).wait().unwrap();
                let buffer = group.symmetric("buffer", 6).wait().unwrap();
                // The second of these may take the fast path, and so may every later one.
                (0..2).for_each(|_| step(&group, &buffer, false).unwrap());
                world.barrier().wait().unwrap();
                body(&group, &|is_bad| step(&group, &buffer, is_bad));
                world.barrier().wait().unwrap();
            }
        });
    }
}

#[test]
fn the_next_step_after_a_refusal_on_one_rank_is_a_mismatch_that_names_it() {
    with_each_step(|group, step| {
        let refusal = (group.rank() == 1).then(|| step(true).unwrap_err());
        // A rank that only sends, or that hears nothing from rank 1, learns of it in a later call.
        let error = step(false).and_then(|()| group.barrier().wait()).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, &[&format!("after its call at {}:", file!())]);
        assert!(error.ranks().contains(&1), "{error}");
        if let Some(refusal) = refusal {
            assert_error(&error, ErrorKind::Mismatch, &[&format!("was refused: {refusal}")]);
        }
    });
}

#[test]
fn steps_that_all_ranks_refuse_leave_the_group_healthy() {
    with_each_step(|group, step| {
        for is_bad in [true, false, true, true, true, false, false, true] {
            let expected = or(is_bad, Err(ErrorKind::InvalidArgument), Ok(()));
            assert_eq!(step(is_bad).map_err(|error| error.kind()), expected);
        }
        assert_healthy(group);
    });
}

#[test]
fn a_rank_that_refuses_more_steps_than_the_others_is_a_mismatch() {
    for refusals in 1..4 {
        Link::Local.run(3, |group| {
            let step = |is_bad| group.reduce_scatter(ones(is_bad), Sum).wait();
            (0..refusals + usize::from(group.rank() == 2)).for_each(|_| drop(step(true).unwrap_err()));
            assert_error(&step(false).unwrap_err(), ErrorKind::Mismatch, &["do not divide"]);
        });
    }
}

#[test]
fn a_corrected_call_from_another_line_pairs_in_every_step() {
    on_every_link(3, |group| {
        for step in 0..6 {
            let mut result = group.reduce_scatter(vec![step; or(step % 3 == group.rank(), 5, 6)], Sum).wait();
            if result.is_err() {
                result = group.reduce_scatter(vec![step; 6], Sum).wait();
            }
            assert_eq!(result.unwrap(), [3 * step; 2]);
        }
    });
}

#[test]
fn after_a_refusal_on_all_ranks_only_some_need_stay_on_its_line() {
    on_every_link(3, |group| {
        let step = |is_bad| group.reduce_scatter(ones(is_bad), Sum).wait();
        step(true).unwrap_err();
        let result =
            if group.rank() == 0 { step(false) } else { group.reduce_scatter(ones(false), Sum).wait() };
        assert_eq!(result.unwrap(), [3, 3]);
    });
}

#[test]
fn a_corrected_call_relays_nothing_to_a_rank_that_has_skipped_the_step() {
    let groups = Link::Local.groups(3);
    let chain = |rank: usize, root| groups[rank].with_algorithm(Algorithm::Ring).broadcast([rank], root);
    chain(1, 9).wait().unwrap_err();
    chain(2, 9).wait().unwrap_err();
    let corrected = groups[1].with_algorithm(Algorithm::Ring).broadcast([1], 0);
    assert_eq!(finish([chain(0, 0), corrected]), [[0], [0]]);
    assert_error(&chain(2, 0).wait().unwrap_err(), ErrorKind::Mismatch, &["the root is rank 9"]);
}

#[test]
fn after_many_refusals_on_all_ranks_each_may_go_on_from_any_line() {
    on_every_link(3, |group| {
        let step = |is_bad| group.reduce_scatter(ones(is_bad), Sum).wait();
        let other_step = |is_bad| group.reduce_scatter(ones(is_bad), Sum).wait();
        for refusals in [2, 3, 1000] {
            (1..refusals).for_each(|_| drop(step(true).unwrap_err()));
            let result = match group.rank() {
                0 => step(true).or_else(|_| step(false)),
                1 => step(true).or_else(|_| other_step(false)),
                _ => other_step(true).or_else(|_| other_step(false)),
            };
            assert_eq!(result.unwrap(), [3, 3]);
        }
    });
}

#[test]
fn a_correction_cannot_stand_for_more_steps_than_were_refused() {
    for (refusals, root) in [(1, 0), (1, 1), (70_000, 0), (70_000, 1)] {
        let groups = Link::Local.groups(2);
        let step = |rank: usize, root| groups[rank].broadcast([rank], root);
        (0..refusals)
            .flat_map(|_| [0, 1])
            .chain([0])
            .for_each(|rank| drop(step(rank, 9).wait().unwrap_err()));
        let works = [step(0, root), groups[1].broadcast([1], root)];
        let received = works.into_iter().nth(1 - root).unwrap().wait();
        assert_error(&received.unwrap_err(), ErrorKind::Mismatch, &["the root is rank 9"]);
    }
}
