//! One seed gives one run.

use std::collections::{BTreeMap, BTreeSet};

use collectix::{Group, ReduceOp::Sum};
use collectix_sim::{Fault, Simulation, compute};
use serde_json::Value;

use super::*;

async fn recover(group: Group) -> Vec<String> {
    let mut errors = Vec::new();
    for _ in 0..5 {
        compute(100 * MICROSECOND).await;
        errors.extend(group.all_reduce(vec![1; 20_000], Sum).await.err().map(|error| error.to_string()));
    }
    errors
        .push(group.shrink().await.map_or_else(|error| error.to_string(), |group| group.size().to_string()));
    errors
}

fn troubled(seed: u64) -> Simulation {
    Simulation::new(11).seed(seed).fault(Fault::crash(3).within(Duration::ZERO..MILLISECOND))
}

#[test]
fn a_seed_replays_exactly_and_others_differ() {
    let reports = || (0..20).map(|seed| troubled(seed).run(recover).unwrap()).collect::<Vec<_>>();
    let (first, again) = (reports(), std::thread::spawn(reports).join().unwrap());
    assert_eq!(first, again);
    assert_eq!(first.iter().map(|report| report.trace_hash()).collect::<BTreeSet<_>>().len(), 20);
}

#[test]
fn seeds_find_every_order_of_a_race() {
    let order = |seed| {
        let report =
            Simulation::new(4).seed(seed).network("ranks_per_host = 1".parse().unwrap()).run(async |group| {
                group.all_to_all([0; 4]).await.unwrap();
                compute(SECOND - collectix_sim::now()).await;
                let mut senders = Vec::new();
                if group.rank() > 0 {
                    group.send([0], 0, 0).await.unwrap();
                }
                while group.rank() == 0 && senders.len() < 3 {
                    senders.push(group.recv_any([0], 0).await.unwrap().1);
                }
                senders
            });
        report.unwrap().into_results().remove(0)
    };
    assert_eq!((0..100).map(order).collect::<BTreeSet<_>>().len(), 6);
}

#[test]
fn a_trace_shows_the_run_and_does_not_change_it() {
    let file = std::env::temp_dir().join(format!("collectix-trace-{}.json", std::process::id()));
    let trace = || (troubled(1).trace(&file).run(recover).unwrap(), std::fs::read(&file).unwrap());
    let ((report, bytes), (_, again)) = (trace(), trace());
    std::fs::remove_file(&file).unwrap();
    assert_eq!((report, &bytes), (troubled(1).run(recover).unwrap(), &again));

    let (trace, mut counts) = (serde_json::from_slice::<Value>(&bytes).unwrap(), BTreeMap::new());
    for event in trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["pid"] == 1) {
        *counts.entry((event["name"].as_str().unwrap(), event["ph"].as_str().unwrap())).or_insert(0) += 1;
    }
    for (name, count) in [("all_reduce", 5), ("compute", 5), ("shrink", 1)] {
        assert_eq!([counts[&(name, "b")], counts[&(name, "e")]], [count; 2], "{name}");
    }
    assert!(String::from_utf8(bytes).unwrap().contains("crash of rank 3"));
}
