//! Slurm. It gives a rank and a size to batch scripts and interactive shells too, though nobody else runs them.

use super::{Launcher, first_set, hint};
use crate::bootstrap::master::SlurmNode;
use crate::platform::ancestry::Process;
use crate::platform::environment::{Environment, parse};

/// The batch, extern and interactive steps have numbers from here on. Slurm 26.05 prints them as negative.
const SHELL_STEPS: i64 = 0xffff_fff0;
const SHELLS: [&str; 9] = ["sh", "ash", "bash", "dash", "ksh", "zsh", "csh", "tcsh", "fish"];

/// Returns nothing unless this process belongs to a task that `srun` started beside the others.
pub(super) fn task(environment: &Environment) -> Option<Launcher> {
    let rank = first_set(environment, &["SLURM_PROCID"])?;
    if is_batch_script(environment) || is_interactive(environment) {
        return None;
    }
    let size = first_set(environment, &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"]);
    let is_one_node = hint(environment, "SLURM_STEP_NUM_NODES") == Some(1);
    let node_list = first_set(environment, &["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"]);
    let (job, step) = (hint(environment, "SLURM_JOB_ID"), hint(environment, "SLURM_STEP_ID").unwrap_or(0));
    Some(Launcher {
        rank: Some(rank),
        size,
        local_size: size.filter(|_| is_one_node).and_then(|name| hint(environment, name)),
        node_list,
        slurm_node: Some(SlurmNode {
            name: environment.text("SLURMD_NODENAME"),
            is_first_task: hint(environment, "SLURM_LOCALID") == Some(0),
            srun_address: environment.text("SLURM_LAUNCH_NODE_IPADDR").as_deref().and_then(parse),
        }),
        job: job.map(|job| format!("Slurm step {job}.{step}")),
        // Jobs that are close in number, and their steps, come out far apart.
        job_number: job.map(|job| job.wrapping_mul(97).wrapping_add(step)),
        ..Launcher::default()
    })
}

/// Whether `text` is like `81` or `81.0`.
pub(super) fn is_step_name(text: &str) -> bool {
    text.split('.').all(|number| number.parse::<u32>().is_ok())
}

fn is_batch_script(environment: &Environment) -> bool {
    // A step inherits this from the script that ran `srun`, so alone it proves nothing.
    let is_in_batch_job = environment.text("ENVIRONMENT").is_some_and(|value| value == "BATCH");
    match environment.text("SLURM_STEP_ID").as_deref().and_then(parse::<i64>) {
        None => is_in_batch_job,
        Some(..0 | SHELL_STEPS..) => true,
        Some(_) => is_in_batch_job && has_inherited_step(environment),
    }
}

/// Before Slurm 26.05, a script that was submitted from inside a step keeps all of that step's variables.
fn has_inherited_step(environment: &Environment) -> bool {
    let own = format!("[{}.", environment.text("SLURM_JOB_ID").unwrap_or_default());
    let daemon = environment.ancestry().iter().find(|process| process.program().starts_with("slurmstepd"));
    // The daemon's title is like `slurmstepd: [81.batch]`.
    if let Some(step) = daemon.and_then(|daemon| daemon.arguments().first()?.strip_prefix(&own)) {
        return step.starts_with("batch");
    }
    // In a container the daemon may be hidden. A script is the only task on its node, which a step may contradict.
    let tasks_on_first_node = environment
        .text("SLURM_STEP_TASKS_PER_NODE")
        .and_then(|counts| parse::<usize>(counts.split(['(', ',']).next()?));
    environment.text("SLURM_GTIDS").is_some_and(|ranks| ranks == "0")
        && hint(environment, "SLURM_NODEID") == Some(0)
        && tasks_on_first_node > Some(1)
}

/// Under `srun --pty bash` only task 0 has a terminal, and the other shells exit at once for lack of input.
/// Under `srun --pty ./train` all tasks run the program.
fn is_interactive(environment: &Environment) -> bool {
    if environment.text("SLURM_PTY_PORT").is_none() || hint(environment, "SLURM_PROCID") != Some(0) {
        return false;
    }
    let Some(task) = hint(environment, "SLURM_TASK_PID") else { return true };
    let chain = environment.ancestry();
    let within_task = chain.split_inclusive(|process| process.id == task).next();
    within_task.unwrap_or_default().iter().any(is_interactive_shell)
}

/// A shell that was given neither a script nor a command. A login shell's name starts with a dash.
fn is_interactive_shell(process: &Process) -> bool {
    let arguments = process.arguments();
    SHELLS.contains(&process.program().trim_start_matches('-'))
        && (arguments.iter().all(|word| word.starts_with('-'))
            || arguments.first().is_some_and(|word| ["-i", "--rcfile", "--init-file"].contains(&&word[..])))
}

/// The first name in a list such as `rack[1-2]n[07-12,15],login`.
pub(super) fn first_node(mut list: &str) -> Option<String> {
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
