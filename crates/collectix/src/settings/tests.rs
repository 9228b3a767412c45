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
        ("COLLECTIX_TIMEOUT", "-3", "COLLECTIX_TIMEOUT=-3 is not a positive number"),
    ] {
        let error = read(&Builder::new(), &[&JOB[..], &[(name, value)]].concat()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Settings);
        assert!(error.to_string().contains(expected), "{error}");
    }
}
