//! A future that is dropped at any await gives the other ranks the right result or an error, and never a wrong one.

use collectix_train::{Options, Result};

use crate::drop_after::drop_after;
use crate::on_ranks;
use crate::toy::{self, Toy};

#[test]
fn a_step_that_is_dropped_at_any_await_spends_its_synchroniser_and_misleads_no_rank() {
    for options in [Options::new(), Options::new().sharded(true), Options::new().survive(true)] {
        let is_whole = |&pendings: &usize| {
            let outcomes = on_ranks(2, async |group| {
                let mut toy = Toy::start(&group, options.clone(), 0.0).await.unwrap();
                group.barrier().await.unwrap();
                let limit = if group.rank() == 0 { pendings } else { usize::MAX };
                let step = async {
                    let samples = toy.step(&[group.rank()]).await?.samples();
                    Result::<_>::Ok((samples, toy.sync.mean([group.rank() as f64], 1).await?))
                };
                let outcome = drop_after(limit, step).await;
                match outcome {
                    // With `survive`, rank 1 goes on alone once rank 0 has left.
                    Some(Ok((samples, mean))) => {
                        assert_eq!(mean, [1.0 / toy.sync.group().size() as f64]);
                        toy::assert_close(
                            &toy.weights,
                            &toy::alone([Vec::from_iter(2 - samples as usize..2)], 0.0),
                            1e-4,
                        );
                    }
                    Some(Err(_)) => assert_eq!(group.rank(), 1),
                    None => assert!(toy.sync.begin(1).unwrap_err().to_string().contains("cancelled")),
                }
                outcome.is_some()
            });
            outcomes[0]
        };
        assert!((1..1000).find(is_whole).is_some_and(|pendings| pendings > 1));
    }
}

#[test]
fn a_start_that_is_dropped_at_any_await_hangs_no_rank() {
    let is_whole = |&pendings: &usize| {
        let outcomes = on_ranks(2, async |group| {
            let limit = if group.rank() == 0 { pendings } else { usize::MAX };
            let started = drop_after(limit, Toy::start(&group, Options::new(), 0.0)).await;
            started.map(|toy| toy.map(|toy| assert_eq!(toy.weights, toy::initial(0))))
        });
        outcomes[0].is_some()
    };
    assert!((1..1000).find(is_whole).is_some_and(|pendings| pendings > 1));
}
