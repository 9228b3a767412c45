//! The programs of the `service` and `elastic` examples, as they are, on a simulated cluster with faults.

#[path = "../elastic.rs"]
#[expect(dead_code, reason = "its `main` is for a real process")]
mod elastic;
#[cfg_attr(not(unix), expect(dead_code, reason = "its `main` is for a real process"))]
mod service;

use std::time::Duration;

use clap::Parser;
use collectix_sim::{Fault, Simulation};
use tokio::time::sleep;

const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

fn cluster(ranks: usize, seed: u64) -> Simulation {
    Simulation::new(ranks).seed(seed).network("ranks_per_host = 1".parse().unwrap())
}

#[test]
fn the_service_answers_every_request_through_short_faults_and_replays() {
    for seed in 0..6 {
        let (rank, anytime) = (seed as usize % 3, Duration::ZERO..9 * SECOND);
        let simulation = cluster(3, seed)
            .fault(Fault::pause(rank).within(anytime.clone()).lasting(400 * MILLISECOND))
            .fault(Fault::partition([(rank + 1) % 3]).within(anytime).lasting(700 * MILLISECOND))
            .fault(Fault::slow_link(0, 1, 100.0));
        let report = simulation.check_replay().run_main(|| service::serve(sleep(10 * SECOND))).unwrap();
        assert_eq!(report.faults().len(), 3);
        let served = Vec::from_iter(report.into_results().into_iter().map(|served| served.unwrap().unwrap()));
        assert!(served[0] > 10 && served == [served[0]; 3], "seed {seed}: {served:?}");
    }
}

#[tokio::test]
async fn the_service_ends_on_every_rank_with_the_name_of_one_that_has_crashed() {
    for seed in 0..6 {
        let victim = seed as usize % 3;
        let simulation = cluster(3, seed).fault(Fault::crash(victim).within(Duration::ZERO..9 * SECOND));
        let report = simulation.run_main(|| service::serve(sleep(10 * SECOND))).unwrap();
        assert_eq!(report.survivors().count(), 2);
        for (_, result) in report.survivors() {
            let error = result.as_ref().unwrap_err().downcast_ref::<collectix::Error>().unwrap();
            assert_eq!(error.ranks(), [victim], "seed {seed}: {error}");
        }
    }
}

#[test]
fn elastic_training_ends_with_one_set_of_weights_through_crashes_and_restarts() {
    for seed in 0..4 {
        let options = ["elastic", "--steps=25", "--batch=8", "--least=4", "--sharded"];
        let args = elastic::Args::parse_from(&options[..4 + seed as usize % 2]);
        let crash = |rank| Fault::crash(rank).within(MILLISECOND..8 * MILLISECOND).lasting(MILLISECOND);
        let simulation = cluster(4, seed).fault(crash(0)).fault(crash(1 + seed as usize % 3));
        let report = simulation.run_main(|| elastic::train(&args)).unwrap();
        assert_eq!(report.faults().len(), 2);
        let hashes = Vec::from_iter(report.into_results().into_iter().map(|hash| hash.unwrap().unwrap()));
        assert_eq!(hashes, [hashes[0]; 4], "seed {seed}");
    }
}
