//! `collectix probe` on one machine. Its unit tests run it on simulated clusters, and `benches/racks.py` on namespaces.

use std::fs;
use std::process::{Command, Output};

use tempfile::TempDir;

/// Runs the command with `COLLECTIX_TOPOLOGY` naming a file in the folder.
fn collectix(arguments: &str, folder: &TempDir) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collectix"));
    command
        .args(arguments.split(' '))
        .env("COLLECTIX_TOPOLOGY", "lab.toml")
        .current_dir(folder)
        .output()
        .unwrap()
}

#[test]
fn the_file_that_it_writes_serves_a_job_and_the_simulator() {
    let folder = tempfile::tempdir().unwrap();
    for (arguments, expected) in [
        (
            "probe -n 3 --time 1 --out lab.toml --plot lab.svg",
            "ranks: 3, and every pair connects\nhosts: 1\nwithin a host: ",
        ),
        ("bench barrier -n 2", "barrier"),
        ("sim all_reduce -n 3 --network lab.toml", "all_reduce on lab.toml"),
    ] {
        let output = collectix(arguments, &folder);
        assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        assert!(String::from_utf8_lossy(&output.stdout).contains(expected), "{output:?}");
    }
    assert!(fs::read_to_string(folder.path().join("lab.svg")).unwrap().contains("within a host"));
}

#[test]
fn mistakes_are_named_and_leave_the_files_as_they_were() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("lab.toml"), "kept").unwrap();
    for (arguments, complaint) in [
        ("probe --out lab.toml", "under a launcher"),
        ("probe -n 2 --plot lab.png", "its name should end in .svg"),
        ("probe -n 2 --out lab.toml --plot no/such/lab.svg", "no/such/lab.svg: "),
        ("probe -n 2 --out new.toml --plot no/such/lab.svg", "no/such/lab.svg: "),
    ] {
        let output = collectix(arguments, &folder);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(complaint), "{arguments}: {message}");
    }
    assert_eq!(fs::read_to_string(folder.path().join("lab.toml")).unwrap(), "kept");
    assert!(!folder.path().join("new.toml").exists());
}

#[test]
#[cfg(target_os = "linux")]
fn a_write_that_fails_leaves_the_earlier_file() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("lab.toml"), "kept").unwrap();
    let script = r#"trap '' XFSZ; ulimit -f 0; exec "$0" probe -n 1 --out lab.toml"#;
    let mut command = Command::new("sh");
    command.args(["-c", script, env!("CARGO_BIN_EXE_collectix")]).current_dir(&folder);
    let message = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert!(message.contains("lab.toml: File too large"), "{message}");
    assert_eq!(fs::read_to_string(folder.path().join("lab.toml")).unwrap(), "kept");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
