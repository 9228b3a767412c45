//! Runs copies of the current test under `collectix run`, and reads their output as it comes.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};

pub const COLLECTIX: &str = env!("CARGO_BIN_EXE_collectix");
pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Launcher {
    pub child: Child,
    /// The lines of both its outputs.
    lines: flume::Receiver<String>,
    pub seen: String,
    _folder: tempfile::TempDir,
}

impl Launcher {
    pub fn start(options: &str, variables: &[(&str, &str)]) -> Self {
        let ((reader, writer), folder) = (std::io::pipe().unwrap(), tempfile::tempdir().unwrap());
        let mut command = Command::new(COLLECTIX);
        command.arg("run").args(options.split(' ')).arg(env::current_exe().unwrap());
        command.args([thread::current().name().unwrap(), "--exact", "--nocapture", "--quiet"]);
        command.env("TMPDIR", folder.path()).env("COLLECTIX_TIMEOUT", "100").envs(variables.iter().copied());
        let child =
            command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        let (sender, lines) = flume::unbounded();
        thread::spawn(move || {
            BufReader::new(reader).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { child, lines, seen: String::new(), _folder: folder }
    }

    /// Waits for a line with these words, and returns the rest of it.
    #[track_caller]
    pub fn after(&mut self, words: &str) -> String {
        while !self.seen.contains(words) {
            let Ok(line) = self.lines.recv_timeout(PATIENCE) else {
                panic!("no {words:?} in:\n{}", self.seen)
            };
            self.seen += &(line + "\n");
        }
        self.seen.split_once(words).unwrap().1.lines().next().unwrap().to_owned()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// The exit code, and all the output.
    pub fn finish(&mut self) -> (Option<i32>, &str) {
        while let Ok(line) = self.lines.recv_timeout(PATIENCE) {
            self.seen += &(line + "\n");
        }
        println!("{}", self.seen);
        assert!(self.lines.is_disconnected(), "the launcher has not exited");
        (self.child.wait().unwrap().code(), &self.seen)
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
