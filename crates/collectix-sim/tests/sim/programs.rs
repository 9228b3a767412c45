//! What a rank's program may do.

use std::cell::{Cell, RefCell};

use collectix::{Group, ReduceOp::Sum};
use collectix_sim::{Blank, ErrorKind, Fault, Simulation, compute, now};
use futures::future::join_all;

use super::*;

#[test]
fn every_rank_gets_the_sum_at_any_size_of_group() {
    for ranks in [1, 2, 3, 8, 17, 100] {
        let report = Simulation::new(ranks)
            .run(|group| async move { group.all_reduce(vec![group.rank(); 3000], Sum).await.unwrap() })
            .unwrap();
        assert_eq!(report.into_results(), vec![Some(vec![(0..ranks).sum(); 3000]); ranks]);
    }
}

#[test]
fn a_program_may_block_poll_or_await() {
    let report = Simulation::new(4).run(async |group| {
        compute(group.rank() as u32 * SECOND).await;
        let mut sum = [group.rank() + 1];
        match group.rank() {
            0 => {
                let work = group.all_reduce(sum, Sum);
                while !work.is_completed() {}
                sum = work.wait().unwrap();
            }
            1 => group.blocking().all_reduce(&mut sum, Sum).unwrap(),
            2 => sum = group.all_reduce(sum, Sum).wait().unwrap(),
            _ => sum = group.all_reduce(sum, Sum).await.unwrap(),
        }
        sum
    });
    let report = report.unwrap();
    assert_eq!(report.results(), [Some([10]); 4]);
    assert_near(report.elapsed(), 3 * SECOND);
}

#[test]
fn a_timed_wait_goes_by_the_virtual_clock() {
    let report = Simulation::new(2).run(async |group| {
        compute(group.rank() as u32 * 100 * SECOND).await;
        let work = group.barrier();
        (work.wait_timeout(60 * SECOND), now().as_secs(), work.await.is_ok())
    });
    assert_eq!(report.unwrap().results(), [Some((false, 60, true)), Some((true, 100, true))]);
}

#[test]
fn a_call_advances_while_its_rank_computes() {
    let report = Simulation::new(2).network(plain_network(1, "")).run(async |group| {
        let work = group.all_reduce(vec![1_u8; 8 * MEGABYTE], Sum);
        compute(10 * MILLISECOND).await;
        work.await.unwrap();
    });
    assert_near(report.unwrap().elapsed(), 10 * MILLISECOND);
}

#[test]
fn subgroups_mail_and_values_work_side_by_side() {
    let report = Simulation::new(6).run(async |group| {
        let (rank, half) = (group.rank(), group.split(group.rank() % 2, 0).await.unwrap());
        let sent = [rank, (rank + 1) % 6].map(|to| group.send(vec![rank; 100_000], to, 0));
        let received = [rank, (rank + 5) % 6].map(|from| group.recv(vec![0_usize; 100_000], from, 0));
        let names = half.all_gather_value(&format!("r{rank}")).await.unwrap();
        assert!(join_all(sent).await.iter().all(Result::is_ok));
        let senders = join_all(received).await.into_iter().map(|letter| letter.unwrap()[99_999]);
        format!("{} {:?}", names.concat(), Vec::from_iter(senders))
    });
    assert_eq!(report.unwrap().results()[3].as_deref(), Some("r1r3r5 [3, 2]"));
}

#[test]
fn a_mismatch_is_the_error_that_a_cluster_gives() {
    let report = Simulation::new(2).run(async |group| {
        group.all_reduce(vec![0.0_f32; 1000 + group.rank()], Sum).await.unwrap_err().to_string()
    });
    for (_, error) in report.unwrap().survivors() {
        assert!(error.contains("rank 1 called all_reduce(sum, 1001 × f32) at"), "{error}");
    }
}

#[test]
fn a_panic_ends_the_run_with_its_rank_and_seed() {
    let error = Simulation::new(3).seed(41).run(async |group| {
        assert!(group.rank() != 1, "the loss is not finite");
        group.blocking().barrier().unwrap();
    });
    let error = error.unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Panic, &[1][..]));
    assert_eq!(error.to_string(), "seed 41, at 0ns: rank 1 panicked: the loss is not finite");
}

#[test]
fn a_crashed_rank_runs_no_more_and_is_dropped_at_the_end() {
    struct Witness<'a>(&'a RefCell<Vec<usize>>, usize);
    impl Drop for Witness<'_> {
        fn drop(&mut self) {
            self.0.borrow_mut().push(self.1);
        }
    }

    let (dropped, went_on) = (RefCell::new(Vec::new()), Cell::new(false));
    let simulation = (0..4).fold(Simulation::new(5), |run, rank| run.fault(Fault::crash(rank).at(SECOND)));
    let report = simulation.run(async |group| {
        let _witness = Witness(&dropped, group.rank());
        match group.rank() {
            0 => _ = group.blocking().all_reduce(&mut [0; 100], Sum),
            1 => _ = group.all_reduce([0; 100], Sum).wait(),
            2 => _ = group.all_reduce([0; 100], Sum).await,
            3 => std::iter::repeat(&group.all_reduce([0; 100], Sum))
                .take_while(|work| !work.is_completed())
                .for_each(drop),
            _ => return compute(2 * SECOND).await,
        }
        went_on.set(true);
    });
    assert_eq!(report.unwrap().results(), [None, None, None, None, Some(())]);
    assert_eq!((dropped.into_inner(), went_on.get()), (vec![4, 0, 1, 2, 3], false));
}

#[test]
fn a_group_that_outlives_its_run_fails_its_calls() {
    let groups: Vec<Option<Group>> = Simulation::new(2).run(async |group| group).unwrap().into_results();
    let error = groups[0].as_ref().unwrap().barrier().wait().unwrap_err();
    assert!(error.to_string().contains("the simulation is over"), "{error}");
}

#[test]
fn misuse_is_named() {
    let complaint = |simulation: Simulation| simulation.run(async |_| ()).unwrap_err().to_string();
    let with = |fault| complaint(Simulation::new(2).fault(fault));
    assert_eq!(complaint(Simulation::new(0)), "a simulation has 1 to 524288 ranks, not 0");
    assert_eq!(with(Fault::pause(2)), "pause of rank 2: there is no rank 2 among 2");
    assert!(with(Fault::straggler(0, f64::NAN)).contains("its factor is NaN"));
    assert!(with(Fault::partition([0, 1])).contains("a rank on each side"));
    assert!(complaint(Simulation::new(1).trace("no/such/dir/trace.json")).contains("no/such/dir"));

    let nested = Simulation::new(1).run(async |_| complaint(Simulation::new(1))).unwrap();
    assert_eq!(nested.results()[0].as_deref(), Some("a simulation cannot run within another"));
    let blank = Simulation::new(1).run(async |_| Blank::<f32>::new(1)).unwrap_err();
    assert!(blank.to_string().contains("needs a timing-only simulation"), "{blank}");
    let strayed = Simulation::new(2).run(async |group| {
        let outcome = std::thread::scope(|scope| scope.spawn(|| group.barrier().wait()).join());
        *outcome.unwrap_err().downcast::<&str>().unwrap()
    });
    assert_eq!(strayed.unwrap().results()[0], Some("a simulated group must stay on its simulation's thread"));
}

#[test]
fn computing_outside_a_simulation_returns_at_once() {
    assert_eq!(futures::FutureExt::now_or_never(compute(Duration::MAX)), Some(()));
}

/// The hosts have one rank each, or three, three and one.
#[test]
fn a_compressed_average_of_the_greatest_f16_stays_finite() {
    use collectix::{Codec, ReduceOp, f16};

    for (ranks_per_host, &codec) in
        [1, 3].into_iter().flat_map(|it| Codec::ALL.iter().map(move |codec| (it, codec)))
    {
        let report = Simulation::new(7).network(plain_network(ranks_per_host, "")).run(async |group| {
            let (group, values) =
                (group.compressed(codec), [f16::MAX, f16::MIN, f16::INFINITY, f16::ZERO].repeat(112));
            let part = group.reduce_scatter(values.clone(), ReduceOp::Avg).await.unwrap();
            [part, group.all_reduce(values, ReduceOp::Avg).await.unwrap()].concat()
        });
        for means in report.unwrap().survivors().flat_map(|(_, means)| means.chunks(4)) {
            let is_near = |mean: f32| (55_000.0..=65_504.0).contains(&mean);
            assert!(is_near(means[0].to_f32()) && is_near(-means[1].to_f32()), "{codec}: {means:?}");
            assert_eq!(means[2..], [f16::INFINITY, f16::ZERO]);
        }
    }
}
