//! Records a rank's calls and its waits for them, when `COLLECTIX_RECORD` names a folder.
//!
//! The caller only appends a line in memory. The worker writes the lines, and an exit waits a moment for that.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use collectix_core::call::Origin;
use collectix_core::engine::Request;
use collectix_core::frame::GroupId;
use collectix_core::recording::{Action, EXTENSION, Event, Header, write_line};
use collectix_core::roster::Roster;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::{announce, flight};
use crate::platform::exit::ExitDelay;
use crate::runtime::worker;

const EXIT_DELAY: Duration = Duration::from_secs(2);
/// The recording ends when so many bytes wait for the disk.
const MAX_UNWRITTEN: usize = 64 << 20;

pub(crate) struct Recording {
    rank: usize,
    path: PathBuf,
    started: Instant,
    log: Mutex<Log>,
    /// Opened by the first write. Only the worker locks it.
    file: Mutex<Option<File>>,
}

#[derive(Default)]
struct Log {
    unwritten: Vec<u8>,
    is_writing: bool,
    has_ended: bool,
    calls: usize,
    groups: FxHashSet<GroupId>,
}

/// A call in a recording. Only the first wait and the first end count.
pub struct RecordedCall {
    recording: Arc<Recording>,
    number: usize,
    is_awaited: AtomicBool,
    has_ended: AtomicBool,
}

impl Recording {
    pub fn start(dir: &Path, rank: usize, (job, world_size): (&str, usize)) -> Arc<Self> {
        let path = dir.join(format!("{job}-rank-{rank}.{EXTENSION}"));
        let this = Arc::new(Self {
            rank,
            path,
            started: Instant::now(),
            log: Mutex::default(),
            file: Mutex::default(),
        });
        this.append(&mut this.log.lock(), &Header::new(job, rank, world_size, flight::unix_ns()));
        this
    }

    /// Returns nothing for the calls of start-up.
    #[cold]
    pub fn note_call(
        self: &Arc<Self>,
        roster: &Roster,
        request: &Request,
        origin: Origin,
    ) -> Option<Box<RecordedCall>> {
        (roster.id != GroupId::JOINING).then_some(())?;
        let (log, group) = (&mut *self.log.lock(), roster.id.to_string());
        if log.groups.insert(roster.id) {
            let members = || (0..roster.size()).map(|rank| roster.peer(rank));
            let members = members().ne(0..roster.world_size).then(|| members().collect());
            self.append(log, &Event::Group { id: group.clone(), members });
        }
        let (call, origin, action) =
            (request.signature().to_string(), origin.to_string(), Action::of(request, roster));
        self.append(log, &Event::Call { at_ns: self.now_ns(), group, call, origin, action });
        log.calls += 1;
        let (is_awaited, has_ended) = Default::default();
        Some(Box::new(RecordedCall {
            recording: Arc::clone(self),
            number: log.calls - 1,
            is_awaited,
            has_ended,
        }))
    }

    fn now_ns(&self) -> u64 {
        self.started.elapsed().as_nanos() as u64
    }

    fn append(self: &Arc<Self>, log: &mut Log, line: &impl serde::Serialize) {
        if log.has_ended {
            return;
        }
        write_line(&mut log.unwritten, line);
        if log.unwritten.len() > MAX_UNWRITTEN {
            let this = Arc::clone(self);
            log.has_ended = true;
            worker::spawn(move || this.announce_end("the disk does not keep up"));
        }
        if !std::mem::replace(&mut log.is_writing, true) {
            let (this, exit_delay) = (Arc::clone(self), ExitDelay::new(EXIT_DELAY));
            worker::spawn(move || {
                if let Err(error) = this.write_all() {
                    this.log.lock().has_ended = true;
                    this.announce_end(&error.to_string());
                }
                drop(exit_delay);
            });
        }
    }

    /// Writes until no line is left.
    fn write_all(&self) -> io::Result<()> {
        let file = &mut *self.file.lock();
        let file = match file {
            Some(file) => file,
            None => {
                self.path.parent().map(fs::create_dir_all).transpose()?;
                file.insert(File::create(&self.path)?)
            }
        };
        loop {
            let mut log = self.log.lock();
            let lines = std::mem::take(&mut log.unwritten);
            log.is_writing = !lines.is_empty();
            drop(log);
            if lines.is_empty() {
                return Ok(());
            }
            file.write_all(&lines)?;
        }
    }

    fn announce_end(&self, why: &str) {
        announce(
            self.rank,
            &format!("COLLECTIX_RECORD: nothing more is recorded in {}: {why}", self.path.display()),
        );
    }
}

impl RecordedCall {
    /// Notes that the program has begun to wait for the call.
    #[cold]
    pub fn note_wait(&self) {
        self.note_once(&self.is_awaited, |at_ns, number| Event::Wait { at_ns, number });
    }

    /// Notes that the call has ended.
    #[cold]
    pub fn note_end(&self) {
        self.note_once(&self.has_ended, |at_ns, number| Event::End { at_ns, number });
    }

    fn note_once(&self, is_noted: &AtomicBool, event: fn(u64, usize) -> Event) {
        if !is_noted.swap(true, Relaxed) {
            let log = &mut *self.recording.log.lock();
            self.recording.append(log, &event(self.recording.now_ns(), self.number));
        }
    }
}
