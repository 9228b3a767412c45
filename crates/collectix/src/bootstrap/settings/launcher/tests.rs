//! What each launcher's variables come to. They are as the launchers' sources set them.

use crate::bootstrap::settings::Settings;
use crate::platform::ancestry::Process;
use crate::platform::environment::Environment;

const ALONE: &str = "a group of one";
/// Task 0 of `srun -n 4`, in a batch job.
const STEP: &str = "ENVIRONMENT=BATCH SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=4 \
    SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=gpu[007-008],login SLURM_TASK_PID=100";
const IN_STEP: &str = "0 of 4 in Slurm step 7.0 at gpu007:20679";
const RUN: &str = "RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=4000";
const HYDRA: &str = "PMI_RANK=1 PMI_SIZE=2 PMI_FD=6 MPI_LOCALNRANKS=2";

/// Describes the group that this process would join. Of two equal variables the later counts. The processes
/// are numbered so that the last but one, which is the launcher's task, has 100.
fn group(variables: &[&str], ancestry: &[&str]) -> String {
    let pairs = variables.iter().flat_map(|line| line.split(' ')).filter_map(|pair| pair.split_once('='));
    let process = |(index, line): (usize, &&str)| Process::new(102 + index - ancestry.len(), line);
    let environment = Environment::new(pairs.map(|(name, value)| (name.into(), value.into())))
        .with_ancestry(ancestry.iter().enumerate().map(process).collect());
    match Settings::default().start(&environment).map(crate::bootstrap::settings::Start::meeting) {
        Ok(None) => ALONE.into(),
        Ok(Some((config, source))) => {
            let job = config.job.map(|job| format!(" in {job}")).unwrap_or_default();
            format!("{} of {}{job}{}", config.rank, config.size, source.to_string().replace("the store", ""))
        }
        Err(error) => error.to_string(),
    }
}

#[test]
fn each_launcher_is_detected_and_rank_wins() {
    let master = "MASTER_ADDR=node0 MASTER_PORT=4000";
    for variables in [
        "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4",
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4",
        "PMI_RANK=1 PMI_SIZE=4",
        "MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=4",
        "PMI_ID=1 PMI_PORT=node0:1 MPI_LOCALNRANKS=2 WORLD_SIZE=4",
        "PMIX_RANK=1 WORLD_SIZE=4",
        "PALS_RANKID=1 WORLD_SIZE=4",
        "JOB_COMPLETION_INDEX=1 WORLD_SIZE=4",
    ] {
        assert_eq!(group(&[master, variables], &[]), "1 of 4 at node0:4000", "{variables}");
        assert_eq!(group(&[master, variables, "RANK=3"], &[]), "3 of 4 at node0:4000", "{variables}");
    }
}

#[test]
fn a_slurm_script_is_not_a_rank_in_any_version() {
    let script = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4";
    for step in ["ENVIRONMENT=BATCH", "SLURM_STEP_ID=-5", "SLURM_STEP_ID=-6", "SLURM_STEP_ID=4294967290"] {
        assert_eq!(group(&[script, step], &[]), ALONE, "{step}");
        assert_eq!(group(&[script, step, RUN], &[]), "1 of 2 at 127.0.0.1:4000", "{step}");
    }
}

#[test]
fn a_script_that_was_submitted_from_a_step_is_not_a_rank() {
    assert_eq!(group(&[STEP], &["train", "slurmstepd: [7.0]"]), IN_STEP);
    for plugin in ["", "PMI_RANK=3 PMI_SIZE=4 PMI_JOBID=6.0", "PMIX_RANK=3 PMIX_NAMESPACE=slurm.pmix.6.0"] {
        assert_eq!(group(&[STEP, plugin], &["train", "sh script", "slurmstepd: [7.batch]"]), ALONE);
    }
    let hidden = "SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=2(x2)";
    assert_eq!(group(&[STEP, hidden, "SLURM_GTIDS=0"], &[]), ALONE);
    assert_eq!(group(&[STEP, hidden, "SLURM_GTIDS=0,1"], &[]), IN_STEP);
}

#[test]
fn a_terminal_makes_a_group_of_one_only_with_a_shell_in_it() {
    let in_terminal =
        |chain: &[&str]| group(&[STEP, "SLURM_PTY_PORT=4000"], &[chain, &["slurmstepd: [7.0]"]].concat());
    for chain in [&["train", "/bin/bash"][..], &["train", "cargo run", "zsh -l"], &["train", "-bash", "tmux"]]
    {
        assert_eq!(in_terminal(chain), ALONE, "{chain:?}");
    }
    for chain in [&["train"][..], &["train", "bash -c ./train"], &["train", "/bin/sh ./wrapper -i"]] {
        assert_eq!(in_terminal(chain), IN_STEP, "{chain:?}");
    }
    // The shell that started Slurm's daemon is outside the task.
    assert_eq!(group(&[STEP, "SLURM_PTY_PORT=4000"], &["train", "bash"]), IN_STEP);
}

#[test]
fn variables_that_are_not_used_are_not_judged() {
    for junk in [
        "SLURM_PROCID=x SLURM_NTASKS=y SLURM_STEP_ID=z SLURM_JOB_ID=w SLURM_NODELIST=gpu[",
        "OMPI_COMM_WORLD_RANK=x OMPI_COMM_WORLD_SIZE=y OMPI_COMM_WORLD_LOCAL_SIZE=z",
        "PMI_RANK=x PMI_SIZE=y MPI_LOCALNRANKS=z",
        "JOB_COMPLETION_INDEX=x",
    ] {
        assert_eq!(group(&[junk, RUN], &[]), "1 of 2 at 127.0.0.1:4000", "{junk}");
    }
    assert_eq!(group(&[STEP, "SLURM_NTASKS=y SLURM_NODELIST=gpu["], &[]), IN_STEP);
    assert_eq!(group(&[STEP, "SLURM_PROCID=x"], &[]), "SLURM_PROCID=x is not a whole number");
    assert_eq!(
        group(&[STEP, "SLURM_STEP_NODELIST=gpu["], &[]),
        "SLURM_STEP_NODELIST=gpu[ is not a list of nodes"
    );
}

#[test]
fn one_of_many_is_never_a_group_of_one() {
    for (variables, why) in [
        (
            "PMI_ID=0 PMI_PORT=node0:1 MPI_LOCALNRANKS=2",
            "PMI_ID=0 is set, but WORLD_SIZE is not: mpiexec does not",
        ),
        ("PMIX_RANK=0 PRTE_LAUNCHED=1", "PMIX_RANK=0 is set, but WORLD_SIZE is not"),
        ("PMIX_RANK=1", "PMIX_RANK=1 is set, but WORLD_SIZE is not"),
        ("PALS_RANKID=0", "PALS_RANKID=0 is set, but WORLD_SIZE is not"),
        ("JOB_COMPLETION_INDEX=3 MASTER_ADDR=node0", "JOB_COMPLETION_INDEX=3 is set, but WORLD_SIZE is not"),
        ("LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", "LOCAL_WORLD_SIZE=2 is set, but RANK and WORLD_SIZE are not"),
    ] {
        let outcome = group(&[variables], &[]);
        assert!(outcome.starts_with(why), "{outcome}");
    }
}

#[test]
fn an_index_or_a_singleton_alone_is_a_group_of_one() {
    for variables in ["JOB_COMPLETION_INDEX=3", "PMIX_RANK=0 PMIX_NAMESPACE=singleton.node0.5"] {
        assert_eq!(group(&[variables], &[]), ALONE);
    }
}

#[test]
fn jobs_of_mpiexec_differ_in_name_and_port() {
    let [first, second] = ["node0:4001", "node0:4002"].map(|mpiexec| {
        let proxy = format!("/opt/bin/hydra_pmi_proxy --control-port {mpiexec} --proxy-id 0");
        let outcome = group(&[HYDRA], &["train", "sh wrapper", &proxy]);
        outcome
            .strip_prefix(&format!("1 of 2 in mpiexec job {mpiexec} at 127.0.0.1:"))
            .expect(&outcome)
            .to_owned()
    });
    assert_ne!(first, second);
}

#[test]
fn a_job_has_no_name_if_its_tasks_are_not_the_ranks() {
    assert_eq!(group(&[STEP, "RANK=0 WORLD_SIZE=4"], &[]), IN_STEP);
    assert_eq!(group(&[STEP, "RANK=0 WORLD_SIZE=8"], &[]), "0 of 8 at gpu007:20679");
    assert_eq!(group(&[STEP, "RANK=1 WORLD_SIZE=4"], &[]), "1 of 4 at gpu007:20679");
}

#[test]
fn only_local_world_size_overrides_the_master_address() {
    assert_eq!(group(&[HYDRA, "MASTER_ADDR=node0"], &[]), "1 of 2 at node0:29500");
    assert_eq!(group(&[RUN, "MASTER_ADDR=node0"], &[]), "1 of 2 at 127.0.0.1:4000");
}

#[test]
fn open_mpi_s_folder_is_used_only_if_it_can_be_seen() {
    let job = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=a@1";
    assert!(group(&[job, "PMIX_SERVER_TMPDIR=."], &[]).starts_with("1 of 2 in Open MPI job a@1 at ."));
    assert!(group(&[job, "PMIX_SERVER_TMPDIR=no/such"], &[]).contains(" at 127.0.0.1:2"));
}
