//! The variables that a rank would read. The library's own parser judges them.

use std::env;
use std::io;
use std::time::Duration;

use collectix::{Builder, Transport};

use super::report::Report;
use crate::Outcome;

/// Each with what holds when it is unset.
const VARIABLES: [(&str, Option<&str>); 10] = [
    ("RANK", None),
    ("WORLD_SIZE", Some("a group of one")),
    ("LOCAL_RANK", None),
    ("MASTER_ADDR", None),
    ("MASTER_PORT", None),
    ("COLLECTIX_TRANSPORT", Some("auto")),
    ("COLLECTIX_TIMEOUT", Some("600 seconds")),
    ("COLLECTIX_REPRODUCIBLE", Some("0")),
    ("COLLECTIX_DUMP_DIR", Some("a temporary folder")),
    ("COLLECTIX_HIP_LIBRARY", Some("the system's")),
];

pub fn examine(report: &mut Report) -> io::Result<()> {
    for (name, default) in VARIABLES {
        match (env::var_os(name).unwrap_or_default().to_string_lossy().trim(), default) {
            ("", Some(default)) => report.fact(name, format_args!("unset: {default}"))?,
            ("", None) => report.fact(name, "unset")?,
            (value, _) => report.fact(name, value)?,
        }
    }
    for (name, _) in env::vars_os() {
        let name = name.to_string_lossy();
        if name.starts_with("COLLECTIX_") && VARIABLES.iter().all(|(known, _)| *known != name) {
            report.fact(&name, "ignored: there is no such setting")?;
        }
    }
    report.check("settings", dry_run().map(|()| "valid; no rank was contacted"))
}

/// Has `init` read every variable, and join nobody.
fn dry_run() -> Outcome {
    // A group of one reads all but the launcher's, and opens no socket.
    Builder::new().rank(0, 1).init().wait()?;

    // A zero timeout is refused after those are read, and before anything is opened.
    let refusal =
        |builder: Builder| builder.timeout(Duration::ZERO).init().wait().err().map(|why| why.to_string());
    let of_the_timeout_alone = refusal(Builder::new().rank(0, 1).transport(Transport::Auto));
    match refusal(Builder::new()) {
        Some(why) if Some(&why) != of_the_timeout_alone.as_ref() => Err(why.into()),
        _ => Ok(()),
    }
}
