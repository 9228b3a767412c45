//! `collectix verify`.

use std::collections::BTreeSet;
use std::process::{Command, Output};

use collectix::Algorithm;
use collectix_core::algorithm::Collective;

fn verify(counts: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_collectix")).args(["verify", "-n", counts]).output().unwrap()
}

#[test]
fn every_collective_and_algorithm_is_proved_and_counted() {
    let output = verify("1,2,7,12");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    let lines: Vec<Vec<&str>> = text.lines().map(|line| line.split_whitespace().collect()).collect();
    let [_heading, rows @ .., summary] = &lines[..] else { panic!("{text}") };

    let column = |index: usize| rows.iter().map(|row| row[index].to_owned()).collect::<BTreeSet<_>>();
    assert_eq!(column(0), Collective::ALL.iter().map(ToString::to_string).collect());
    let compressed = ["direct+codec", "two_level+codec"].map(String::from);
    assert_eq!(column(1), Algorithm::ALL.iter().map(ToString::to_string).chain(compressed).collect());
    let cases: Vec<u64> = rows.iter().map(|row| row[2].parse().unwrap()).collect();
    assert!(cases.iter().all(|&cases| cases >= 4), "{text}");
    assert_eq!(summary[..3], ["proved", &cases.iter().sum::<u64>().to_string(), "cases"]);
}

#[test]
fn a_count_that_makes_no_sense_is_refused() {
    for count in ["0", "two", "70000"] {
        let output = verify(count);
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(count));
    }
}
