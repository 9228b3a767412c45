//! The chain of processes that led to this one. It tells what a launcher's variables leave open.

use std::fs;

/// Bounds the walk, because a process number may be reused while it is read.
const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug)]
pub(crate) struct Process {
    pub id: usize,
    /// The command line, split at spaces too, because some daemons rewrite theirs as one string.
    pub words: Vec<String>,
}

impl Process {
    pub fn new(id: usize, command_line: &str) -> Self {
        let words = command_line.split(['\0', ' ']).filter(|word| !word.is_empty());
        Self { id, words: words.map(String::from).collect() }
    }

    /// The program's name, without its folder.
    pub fn program(&self) -> &str {
        self.words.first().and_then(|path| path.rsplit('/').next()).unwrap_or_default()
    }

    pub fn arguments(&self) -> &[String] {
        self.words.get(1..).unwrap_or_default()
    }
}

/// This process, its parent, and so on for as far as `/proc` shows them. It is empty on a system without `/proc`.
pub(crate) fn ancestry() -> Vec<Process> {
    let chain = std::iter::successors(read("self"), |(_, parent)| read(&parent.to_string()));
    chain.take(MAX_DEPTH).map(|(process, _)| process).collect()
}

/// Also returns the number of the parent.
fn read(entry: &str) -> Option<(Process, usize)> {
    let text =
        |file| Some(String::from_utf8_lossy(&fs::read(format!("/proc/{entry}/{file}")).ok()?).into_owned());
    let status = text("status")?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
    Some((Process::new(field("Pid:")?, &text("cmdline")?), field("PPid:")?))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_chain_starts_with_this_process_and_its_parent() {
        let chain = ancestry();
        let ids = [std::process::id(), std::os::unix::process::parent_id()];
        assert_eq!([chain[0].id, chain[1].id], ids.map(|id| id as usize));
        assert!(std::env::current_exe().unwrap().ends_with(chain[0].program()));
    }
}
