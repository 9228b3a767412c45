//! What a process holds, and whether that grows.

use std::{fmt, fs};

use collectix::Group;

use crate::Outcome;

/// The figures' names, and by how much each may grow. The worker's threads come and go with demand.
const LIMITS: [(&str, u64); 3] = [("resident KiB", 4 << 10), ("descriptors", 0), ("threads", 4)];

/// The figures of [`LIMITS`].
#[derive(Clone, Copy)]
pub struct Usage([u64; 3]);

impl Usage {
    pub fn of_all_ranks(world: &Group) -> Outcome<Vec<Self>> {
        let status = fs::read_to_string("/proc/self/status")?;
        let field = |name: &str| {
            let value = status
                .lines()
                .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
            value.ok_or_else(|| format!("/proc/self/status has no {name}"))
        };
        let own = [field("VmRSS:")?, fs::read_dir("/proc/self/fd")?.count() as u64, field("Threads:")?];
        Ok(world.all_gather(own).wait()?.as_chunks().0.iter().copied().map(Self).collect())
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [resident, descriptors, threads] = self.0;
        write!(f, "{:5.1} MiB {descriptors:2} fds {threads:2} threads", resident as f64 / 1024.0)
    }
}

/// Compares the median of the last quarter with that of the second. The first quarter fills the caches.
pub fn check_flat(samples: &[Usage]) -> Result<(), String> {
    let quarters: Vec<&[Usage]> = samples.chunks(samples.len() / 4).collect();
    for (figure, (name, limit)) in LIMITS.into_iter().enumerate() {
        let [early, late] = [quarters[1], quarters[3]].map(|quarter| {
            let mut values: Vec<u64> = quarter.iter().map(|usage| usage.0[figure]).collect();
            *values.select_nth_unstable(quarter.len() / 2).1
        });
        if late > early + limit {
            return Err(format!("its {name} grew from {early} to {late}"));
        }
    }
    Ok(())
}
