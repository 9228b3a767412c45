//! What a run tells of its faults, and cutting them down.

use collectix::{Group, ReduceOp};
use collectix_sim::{Fault, Simulation, compute, inject};

use super::*;

#[test]
fn a_report_and_an_error_list_each_fault_with_its_time_and_its_call() {
    let simulation = Simulation::new(3)
        .fault(Fault::pause(2).at(SECOND).lasting(MILLISECOND))
        .fault(Fault::crash(1).within(2 * SECOND..3 * SECOND))
        .fault(Fault::crash(0).at(3600 * SECOND));
    let line = line!() + 3;
    let program = async |group: Group| {
        compute(group.rank() as u32 / 2 * 5 * SECOND).await;
        group.all_reduce([1_u8], ReduceOp::Sum).await.map(drop)
    };
    let report = simulation.run(program).unwrap();
    let [pause, crash] = report.faults() else { panic!("{:?}", report.faults()) };
    assert_eq!(pause.to_string(), "at 1s: pause of rank 2 for 1ms, between calls");
    assert!((2 * SECOND..3 * SECOND).contains(&crash.time()));
    assert_eq!(crash.calls(), [(1, format!("all_reduce(sum, 1 × u8) #1 at {}:{line}", file!()))]);

    let error = simulation.run(async |group| program(group).await.unwrap()).unwrap_err();
    assert!(error.to_string().ends_with(&format!("fault {pause}\n  fault {crash}")), "{error}");
}

/// The job fails only if two ranks crash. More faults than are tried exhaustively are harmless.
#[test]
fn planned_and_injected_faults_are_cut_down_to_the_fewest_that_fail() {
    let program = async |group: Group| {
        for _ in 0..3 {
            inject(Fault::straggler(group.rank(), 2.0)).await;
        }
        if group.rank() >= 3 {
            inject(Fault::crash(group.rank()).within(Duration::ZERO..SECOND)).await;
        }
        compute(10 * SECOND).await;
        group.shrink().await.unwrap().size()
    };
    let fails =
        |simulation: &Simulation| simulation.run(program).unwrap().survivors().any(|(_, &size)| size < 4);
    let noisy =
        Simulation::new(5).seed(3).fault(Fault::slow_link(0, 1, 5.0)).fault(Fault::crash(2).at(SECOND));
    let all = noisy.run(program).unwrap();
    assert_eq!(all.faults().len(), 19);

    let fewest = noisy.fewest_faults(fails).unwrap();
    let report = fewest.run(program).unwrap();
    assert!(fails(&fewest) && report.faults().len() == 2, "{:?}", report.faults());
    assert!(report.faults().iter().all(|strike| all.faults().contains(strike)));
    assert!(Simulation::new(4).fewest_faults(|it| it.run(async |_| ()).is_err()).is_none());
}
