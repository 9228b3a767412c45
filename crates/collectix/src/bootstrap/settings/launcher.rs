//! What Open MPI, MPICH, Slurm and Kubernetes tell the processes that they start.

use std::path::PathBuf;

use collectix_core::signature::stable_hash;

use crate::error::Result;
use crate::platform::environment::Environment;

/// Slurm's batch, extern and interactive steps have numbers from here on. Each is a lone shell.
const SLURM_SHELL_STEPS: usize = 0xffff_fff0;

/// A number, with the variable that gave it.
pub(super) type Named = (&'static str, usize);

#[derive(Default)]
pub(super) struct Launcher {
    pub rank: Option<Named>,
    pub size: Option<Named>,
    /// How many of the ranks are on this machine.
    pub local_size: Option<usize>,
    /// The host of rank 0.
    pub first_host: Option<String>,
    /// Differs between jobs that run at the same time.
    pub job: Option<usize>,
    /// A folder on this machine that the launcher removes after the job.
    pub scratch: Option<PathBuf>,
}

impl Launcher {
    /// The innermost launcher. An `mpirun` may run under Slurm, and either in a pod.
    pub fn detect(environment: &Environment) -> Result<Self> {
        for detect in [open_mpi, pmi, slurm, kubernetes] {
            let launcher = detect(environment)?;
            if launcher.rank.is_some() {
                return Ok(launcher);
            }
        }
        Ok(Self::default())
    }
}

pub(super) fn named(environment: &Environment, name: &'static str) -> Result<Option<Named>> {
    Ok(environment.number(name)?.map(|number| (name, number)))
}

fn open_mpi(environment: &Environment) -> Result<Launcher> {
    let job = environment.text("PMIX_NAMESPACE");
    Ok(Launcher {
        rank: named(environment, "OMPI_COMM_WORLD_RANK")?,
        size: named(environment, "OMPI_COMM_WORLD_SIZE")?,
        local_size: environment.number("OMPI_COMM_WORLD_LOCAL_SIZE")?,
        // Not the step's list, which leaves out the node of `mpirun` itself.
        first_host: slurm_host(environment, &["SLURM_JOB_NODELIST", "SLURM_NODELIST"])?,
        job: job.map(|job| stable_hash(job.bytes().map(u64::from)) as usize),
        scratch: environment.text("PMIX_SERVER_TMPDIR").map(PathBuf::from),
    })
}

/// The launchers of MPICH and Intel MPI, and `srun --mpi=pmi2`.
fn pmi(environment: &Environment) -> Result<Launcher> {
    let Some(rank) = named(environment, "PMI_RANK")? else { return Ok(Launcher::default()) };
    let (size, slurm) = (named(environment, "PMI_SIZE")?, slurm(environment)?);
    let local_size = environment.number("MPI_LOCALNRANKS")?.or(slurm.local_size);
    Ok(Launcher { rank: Some(rank), size, local_size, ..slurm })
}

fn slurm(environment: &Environment) -> Result<Launcher> {
    let step = environment.number("SLURM_STEP_ID")?;
    // A batch script has a rank and a size too, though nobody else runs it.
    let is_batch = step.is_none() && environment.text("ENVIRONMENT").is_some_and(|value| value == "BATCH");
    if is_batch || step >= Some(SLURM_SHELL_STEPS) {
        return Ok(Launcher::default());
    }
    let size = named(environment, "SLURM_STEP_NUM_TASKS")?.or(named(environment, "SLURM_NTASKS")?);
    let is_one_node = environment.number("SLURM_STEP_NUM_NODES")? == Some(1);
    // Jobs that are close in number, and their steps, come out far apart.
    let number = |job: usize| job.wrapping_mul(97).wrapping_add(step.unwrap_or(0));
    Ok(Launcher {
        rank: named(environment, "SLURM_PROCID")?,
        size,
        local_size: size.filter(|_| is_one_node).map(|(_, size)| size),
        first_host: slurm_host(
            environment,
            &["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"],
        )?,
        job: environment.number("SLURM_JOB_ID")?.map(number),
        scratch: None,
    })
}

/// An Indexed Job gives only the index. Its manifest sets the rest.
fn kubernetes(environment: &Environment) -> Result<Launcher> {
    Ok(Launcher { rank: named(environment, "JOB_COMPLETION_INDEX")?, ..Launcher::default() })
}

fn slurm_host(environment: &Environment, lists: &[&str]) -> Result<Option<String>> {
    lists.iter().try_fold(None, |found, name| environment.or(found, name, "a list of nodes", first_node))
}

/// The first name in a list such as `rack[1-2]n[07-12,15],login`.
fn first_node(mut list: &str) -> Option<String> {
    let mut name = String::new();
    loop {
        let (text, rest) = list.split_at(list.find(['[', ']', ',', ' ']).unwrap_or(list.len()));
        name += text;
        let Some(rest) = rest.strip_prefix('[') else {
            return (!name.is_empty() && !rest.starts_with(']')).then_some(name);
        };
        let (ranges, rest) = rest.split_once(']')?;
        let first = ranges.split([',', '-']).next()?;
        first.parse::<u64>().ok()?;
        name += first;
        list = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_node_of_a_list_is_found() {
        for (list, first) in [
            ("node7", "node7"),
            ("a,b[1-3]", "a"),
            ("gpu[007-012,015],login", "gpu007"),
            ("gpu-[3,1]", "gpu-3"),
            ("rack[1-2]n[08-11]-ib.site,x", "rack1n08-ib.site"),
        ] {
            assert_eq!(first_node(list).as_deref(), Some(first));
        }
        for list in [",a", "gpu[", "gpu[]", "gpu[1-3", "gpu1-3]", "gpu[a-c]"] {
            assert_eq!(first_node(list), None, "{list}");
        }
    }
}
