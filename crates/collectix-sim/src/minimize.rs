//! Cuts a failing run down to the fewest faults that still fail.

use std::sync::{Arc, Mutex};

use crate::Simulation;
use crate::strike::FaultId;

/// Up to this many faults, every smaller set of them is tried.
const MAX_EXHAUSTIVE: usize = 10;

impl Simulation {
    /// This simulation with the fewest of its faults under which it still fails, or `None` if it does not fail.
    ///
    /// `fails` runs the simulation that it is given, and judges the outcome. Faults that the program
    /// [injects](crate::inject) are left out like planned ones. The result can be run again, or traced, and its report lists
    /// the faults that remain. If more than ten remain, it is only certain that no single one can go.
    ///
    /// ```
    /// use std::time::Duration;
    /// use collectix_sim::{Fault, Simulation};
    ///
    /// let program = async |group: collectix::Group| group.barrier().await.is_ok();
    /// let noisy = Simulation::new(4)
    ///     .fault(Fault::straggler(0, 2.0))
    ///     .fault(Fault::crash(3))
    ///     .fault(Fault::pause(1).lasting(Duration::from_secs(1)));
    /// let fails = |simulation: &Simulation| simulation.run(program).unwrap().survivors().any(|(_, is_ok)| !is_ok);
    ///
    /// let report = noisy.fewest_faults(fails).unwrap().run(program)?;
    /// assert_eq!(report.faults().len(), 1);
    /// assert!(report.faults()[0].to_string().contains("crash of rank 3"));
    /// # Ok::<(), collectix_sim::Error>(())
    /// ```
    pub fn fewest_faults(&self, mut fails: impl FnMut(&Self) -> bool) -> Option<Self> {
        let log = Arc::new(Mutex::new(Vec::new()));
        fails(&Self { fault_log: Some(Arc::clone(&log)), ..self.clone() }).then_some(())?;
        let mut kept = std::mem::take(&mut *log.lock().expect("nothing panics under this lock"));
        let with_only = |faults: &[FaultId]| Self { only_faults: Some(faults.to_vec()), ..self.clone() };

        let mut index = 0;
        while kept.len() > MAX_EXHAUSTIVE && index < kept.len() {
            let fewer = [&kept[..index], &kept[index + 1..]].concat();
            (kept, index) = if fails(&with_only(&fewer)) { (fewer, 0) } else { (kept, index + 1) };
        }
        if kept.len() <= MAX_EXHAUSTIVE {
            let mut subsets = Vec::from_iter(0..(1_u32 << kept.len()) - 1);
            subsets.sort_by_key(|subset| subset.count_ones());
            let pick = |subset: u32| {
                Vec::from_iter((0..kept.len()).filter(|at| subset >> at & 1 == 1).map(|at| kept[at]))
            };
            kept = subsets.into_iter().map(pick).find(|fewer| fails(&with_only(fewer))).unwrap_or(kept);
        }
        Some(with_only(&kept))
    }
}
