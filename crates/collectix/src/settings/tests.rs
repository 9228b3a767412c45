use std::env::VarError;

use super::*;
use crate::ErrorKind;

const JOB: [(&str, &str); 4] =
    [("RANK", "1"), ("WORLD_SIZE", "4"), ("MASTER_ADDR", "node0"), ("MASTER_PORT", "29500")];

fn read(builder: &Builder, variables: &[(&str, &str)]) -> Result<(Options, Option<(Meeting, Venue)>)> {
    let lookup = |name: &str| {
        let found = variables.iter().rfind(|(key, _)| *key == name);
        found.map(|(_, value)| (*value).to_owned()).ok_or(VarError::NotPresent)
    };
    Ok((builder.options(&Environment(&lookup))?, builder.meeting(&Environment(&lookup))?))
}

#[test]
fn no_variables_make_a_group_of_one() {
    assert!(read(&Builder::new(), &[]).unwrap().1.is_none());
    assert!(read(&Builder::new(), &[("RANK", "0"), ("WORLD_SIZE", "1")]).unwrap().1.is_none());
}

#[test]
fn untidy_values_are_read_as_meant() {
    let variables = [
        ("RANK", " 1"),
        ("WORLD_SIZE", "4\r"),
        ("MASTER_ADDR", "[::1]"),
        ("MASTER_PORT", "29500\r\n"),
        ("COLLECTIX_TRANSPORT", "TCP"),
        ("COLLECTIX_TIMEOUT", " 2.5"),
        ("COLLECTIX_REPRODUCIBLE", "True"),
    ];
    let (options, meeting) = read(&Builder::new(), &variables).unwrap();
    let (meeting, venue) = meeting.unwrap();
    assert_eq!((meeting.rank, meeting.size, meeting.transport), (1, 4, Transport::Tcp));
    assert_eq!(format!("{venue:#}"), "[::1]:29500");
    assert_eq!((options.timeout, options.reproducible), (Duration::from_millis(2500), true));
}

#[test]
fn the_builder_overrides_even_a_broken_variable() {
    let variables = [&JOB[..], &[("WORLD_SIZE", "two")]].concat();
    assert_eq!(
        read(&Builder::new().rank(2, 3), &variables).unwrap().1.map(|(meeting, _)| meeting.size),
        Some(3)
    );
}

#[test]
fn each_launcher_is_detected_and_rank_wins() {
    let master = [("MASTER_ADDR", "node0"), ("MASTER_PORT", "29500")];
    let slurm = [
        ("SLURM_PROCID", "1"),
        ("SLURM_STEP_NUM_TASKS", "4"),
        ("SLURM_STEP_ID", "0"),
        ("SLURM_JOB_ID", "7"),
        ("SLURM_STEP_NODELIST", "gpu[007-008],login"),
    ];
    let open_mpi = [&master[..], &[("OMPI_COMM_WORLD_RANK", "1"), ("OMPI_COMM_WORLD_SIZE", "4")]].concat();
    let pmi = [&master[..], &[("PMI_RANK", "1"), ("PMI_SIZE", "4")]].concat();
    let kubernetes = [&master[..], &[("JOB_COMPLETION_INDEX", "1"), ("WORLD_SIZE", "4")]].concat();
    for (variables, host) in
        [(&slurm[..], "gpu007:"), (&open_mpi, "node0:"), (&pmi, "node0:"), (&kubernetes, "node0:")]
    {
        for (own, rank) in [(&[][..], 1), (&[("RANK", "3")], 3)] {
            let (meeting, venue) = read(&Builder::new(), &[variables, own].concat()).unwrap().1.unwrap();
            assert_eq!((meeting.rank, meeting.size), (rank, 4));
            assert!(format!("{venue:#}").starts_with(host), "{venue}");
        }
    }
}

#[test]
fn a_slurm_batch_script_is_not_a_rank() {
    let variables = [("SLURM_PROCID", "0"), ("SLURM_NTASKS", "4"), ("ENVIRONMENT", "BATCH")];
    assert!(read(&Builder::new(), &variables).unwrap().1.is_none());
}

#[test]
fn secrets_stay_out_of_debug_output() {
    let builder = Builder::new().token("hunter2").url("redis://:hunter2@cache");
    assert!(!format!("{builder:?}").contains("hunter2"));
}

#[test]
fn a_bad_value_is_named_with_its_variable() {
    for (name, value, expected) in [
        ("RANK", "4", "RANK=4 is out of range: with WORLD_SIZE=4"),
        ("RANK", "-1", "RANK=-1 is not a whole number"),
        ("RANK", "", "WORLD_SIZE=4 is set, but RANK is not"),
        ("WORLD_SIZE", "", "RANK=1 is set, but WORLD_SIZE is not"),
        ("WORLD_SIZE", "two", "WORLD_SIZE=two is not a whole number"),
        ("WORLD_SIZE", "0", "WORLD_SIZE is 0"),
        ("MASTER_ADDR", "", "MASTER_ADDR is not set"),
        ("MASTER_PORT", "70000", "MASTER_PORT=70000 is not a port"),
        ("MASTER_PORT", "0", "MASTER_PORT=0"),
        ("COLLECTIX_TRANSPORT", "rdma", "COLLECTIX_TRANSPORT=rdma is not auto, shm or tcp"),
        ("COLLECTIX_PORTS", "9-1", "COLLECTIX_PORTS=9-1 is not a rising range"),
        ("COLLECTIX_ADDRESS", "node0", "COLLECTIX_ADDRESS=node0 is not an IP address"),
        ("COLLECTIX_INTERFACE", "nic9", "COLLECTIX_INTERFACE=nic9: no interface"),
        ("COLLECTIX_TLS", "no/such", "COLLECTIX_TLS=no/such: "),
        ("COLLECTIX_STORE", "etcd://a", "COLLECTIX_STORE="),
        ("COLLECTIX_TIMEOUT", "-3", "COLLECTIX_TIMEOUT=-3 is not a positive number"),
    ] {
        let error = read(&Builder::new(), &[&JOB[..], &[(name, value)]].concat()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Settings);
        assert!(error.to_string().contains(expected), "{error}");
    }
}
