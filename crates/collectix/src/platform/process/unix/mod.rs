//! Unix: a process group for each tree, and a watchdog that outlives us to kill them.

mod interrupts;
mod signal;

use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::process::{self, Stdio};
use std::sync::Arc;

pub(crate) use interrupts::Interrupts;
use rustix::process::{Pid, kill_process_group};
pub(crate) use signal::Signal;
use tokio::process::{Child, Command};

/// Whether a socket may listen on a port that an idle one is bound to, if both set `SO_REUSEADDR`.
pub(crate) const CAN_SHARE_PORT: bool = cfg!(target_os = "linux");

/// Keeps a list of process groups, and kills them when its input ends, as it does however we die.
///
/// `PR_SET_PDEATHSIG` would miss grandchildren, and a fork of ourselves would pin the caller's memory.
const WATCHDOG: &str = r#"
trap '' HUP INT TERM
groups=' '
while read -r verb group; do
    case $verb in
    watch) groups="$groups-$group " ;;
    forget) groups="${groups%% -$group *} ${groups#* -$group }" ;;
    esac
done
kill -s KILL -- $groups
"#;

/// Starts processes that do not outlive this one, even if it is killed.
pub(crate) struct ProcessSpawner(Arc<Watchdog>);

impl ProcessSpawner {
    pub(crate) fn new() -> io::Result<Self> {
        let (reader, input) = io::pipe()?;
        let shell = process::Command::new("/bin/sh")
            .args(["-c", WATCHDOG, "collectix-watchdog"])
            .env_clear()
            .stdin(reader.try_clone()?)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Out of reach of whatever kills our own group.
            .process_group(0)
            .spawn()
            .map_err(|error| io::Error::new(error.kind(), format!("/bin/sh: {error}")))?;
        Ok(Self(Arc::new(Watchdog { shell, input, _reader: reader })))
    }

    #[allow(unsafe_code)]
    pub(crate) fn spawn(&self, mut command: Command) -> io::Result<ProcessTree> {
        // The child registers itself, so that it is never left running if this process dies meanwhile.
        let watchdog = Arc::clone(&self.0);
        // SAFETY: between fork and exec this calls only `getpid` and `write`, which are
        // async-signal-safe. It neither allocates nor locks.
        unsafe { command.pre_exec(move || watchdog.tell("watch", rustix::process::getpid())) };

        let root = command.process_group(0).spawn()?;
        let group = root.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        let group = group.expect("a child has an id until it is waited for");
        Ok(ProcessTree { root, group, watchdog: Arc::clone(&self.0) })
    }
}

/// A process, and those of its descendants that stay in its process group.
pub(crate) struct ProcessTree {
    pub(crate) root: Child,
    group: Pid,
    watchdog: Arc<Watchdog>,
}

impl ProcessTree {
    pub(crate) fn signal(&mut self, signal: Signal) {
        // A stopped process acts on a signal only once it is continued.
        for signal in [signal, Signal::CONTINUE] {
            // The group may well be empty by now.
            let _ = signal.to_rustix().map(|signal| kill_process_group(self.group, signal));
        }
        if signal == Signal::KILL {
            // Waiting for a root that has moved to another group must end too.
            let _ = self.root.start_kill();
        }
    }
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        // The id is free for reuse from here on, so nobody may signal it again.
        let _ = self.watchdog.tell("forget", self.group);
    }
}

struct Watchdog {
    shell: process::Child,
    input: PipeWriter,
    /// Spares writers a `SIGPIPE` if somebody kills the shell.
    _reader: PipeReader,
}

impl Watchdog {
    /// Sends one line in one write, without allocating.
    fn tell(&self, verb: &str, group: Pid) -> io::Result<()> {
        let mut line = io::Cursor::new([0; 32]);
        writeln!(line, "{verb} {}", group.as_raw_nonzero())?;
        (&self.input).write_all(&line.get_ref()[..line.position() as usize])
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // Every tree holds the watchdog, so none is left to watch.
        let _ = self.shell.kill();
        let _ = self.shell.wait();
    }
}
