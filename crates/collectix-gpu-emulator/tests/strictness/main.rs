//! The emulator's own promises. Most end the process or need variables, so they run in a child.
#![cfg(not(feature = "stand-in"))]
#![allow(unsafe_code)]

mod rules;
mod timing;

use std::process::{Command, Output};

const CHILD: &str = "STRICTNESS_TEST_CHILD";

/// Runs the test called `name` again with these variables. There it does `body`, and gives `None`.
fn in_child(name: &str, variables: &[(&str, &str)], body: impl FnOnce()) -> Option<Output> {
    if std::env::var_os(CHILD).is_some() {
        body();
        return None;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", name, "--nocapture"]).env(CHILD, "1").envs(variables.iter().copied());
    // Any core dump stays out of the checkout.
    Some(child.current_dir(env!("CARGO_TARGET_TMPDIR")).output().unwrap())
}
