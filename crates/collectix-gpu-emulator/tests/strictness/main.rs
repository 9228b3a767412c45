//! The emulator's own promises. Most end the process or need variables, so they run in a child.
#![cfg(not(feature = "stand-in"))]
#![allow(unsafe_code)]

/// Declares tests that each run in a child, on a kit of device 0, and must break the rule whose text is given.
macro_rules! aborts {
    ($($test:ident $([$($variable:literal = $value:literal),*])?: $rule:literal => $misuse:expr;)*) => {$(
        #[test]
        fn $test() {
            $crate::assert_aborts(&[$($(($variable, $value)),*)?], $rule, $misuse);
        }
    )*};
}

#[macro_use]
mod raw;

mod capture;
mod nccl;
mod races;
mod rules;
mod streams;
mod timing;

use std::process::{Command, Output};

use self::raw::Kit;

const CHILD: &str = "STRICTNESS_TEST_CHILD";

/// Runs the current test again with these variables. There it does `body`, and gives `None`.
fn in_child(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<Output> {
    if std::env::var_os(CHILD).is_some() {
        body();
        return None;
    }
    Some(rerun(variables).output().unwrap())
}

fn rerun(variables: &[(&str, &str)]) -> Command {
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    // The tests say which machine they need, so only the seed is inherited.
    child.env_remove("HIP_EMULATOR_NCCL").env_remove("HIP_EMULATOR_HW_QUEUES").env_remove("NCCL_HOSTID");
    child.env(CHILD, "1").envs(variables.iter().copied());
    // Any core dump stays out of the checkout.
    child.current_dir(env!("CARGO_TARGET_TMPDIR"));
    child
}

/// Runs `body` in a child, where it has a machine to itself, on a kit of device 0.
fn alone(variables: &[(&str, &str)], body: impl FnOnce(Kit)) {
    let Some(output) = in_child(variables, || body(Kit::on(0))) else { return };
    let has_passed = output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed");
    assert!(has_passed, "{}", String::from_utf8_lossy(&output.stderr));
}

fn assert_aborts(variables: &[(&str, &str)], rule: &str, misuse: fn(Kit)) {
    let Some(output) = in_child(variables, || misuse(Kit::on(0))) else { return };
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(said.lines().any(|line| line.starts_with("HIP emulator: ") && line.contains(rule)), "{said}");
    assert!(ended_abruptly(&output));
}

fn ended_abruptly(output: &Output) -> bool {
    !output.status.success() && !String::from_utf8_lossy(&output.stdout).contains("test result")
}
