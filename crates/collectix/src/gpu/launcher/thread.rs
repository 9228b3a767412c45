//! The thread of a launcher. It runs one job at a time, and watches the earlier ones on the stream whenever it waits.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use collectix_device::ccl::Communicator;
use collectix_device::{Device, DeviceBuffer, DeviceError, Event, Purpose, Stream, Unavailable};
use flume::RecvTimeoutError;

use super::{Command, Launch};
use crate::gpu::staging::PinnedPool;
use crate::gpu::{TRIM_AFTER, poll_pause};

/// A communicator that takes longer than this to flush is aborted.
const FINALIZE_TIMEOUT: Duration = Duration::from_secs(5);
/// The library gives these errors when a peer dies. They are reported only after `REMOTE_ERROR_DELAY`, so that the
/// engine can name that peer first.
const REMOTE_ERRORS: [&str; 2] = ["ncclRemoteError", "ncclSystemError"];
const REMOTE_ERROR_DELAY: Duration = Duration::from_millis(600);

/// Why a launcher runs no more jobs.
#[derive(Debug, thiserror::Error)]
pub(in crate::gpu) enum Stop {
    #[error("its communicator was aborted")]
    Aborted,
    #[error(transparent)]
    Failed(#[from] DeviceError),
    #[error(transparent)]
    NoLibrary(#[from] Unavailable),
}

pub(in crate::gpu) struct LauncherThread {
    pub device: Device,
    pub communicator: Option<Communicator>,
    pub pool: PinnedPool,
    /// Device memory for calls whose buffers are not contiguous. The stream's order keeps their uses of it apart.
    pub scratch: Option<Arc<DeviceBuffer<u8>>>,
    /// Created on first use.
    stream: Option<Stream>,
    commands: flume::Receiver<Option<Command>>,
    is_aborted: Arc<AtomicBool>,
    /// The jobs that have work on the stream, each with the event that follows it.
    running: VecDeque<(Command, Arc<Event>)>,
    last_progress: Instant,
}

impl LauncherThread {
    pub(super) fn new(
        device: Device,
        commands: flume::Receiver<Option<Command>>,
        is_aborted: Arc<AtomicBool>,
    ) -> Self {
        let (communicator, pool, scratch, stream, running) = Default::default();
        let last_progress = Instant::now();
        Self { device, communicator, pool, scratch, stream, commands, is_aborted, running, last_progress }
    }

    pub fn stream(&mut self) -> Result<Stream, DeviceError> {
        let stream =
            self.stream.take().map_or_else(|| Stream::for_purpose(&self.device, Purpose::Collectives), Ok)?;
        Ok(self.stream.insert(stream).clone())
    }

    /// Waits until the communicator has finished its last operation on the host.
    pub fn await_communicator(&mut self) -> Result<(), Stop> {
        self.wait_until(|thread| Ok(thread.communicator.as_mut().map_or(Ok(true), Communicator::poll)?))
    }

    pub(super) fn run(mut self) {
        let (stop, current) = loop {
            let mut command = match self.next_command() {
                Ok(Some(command)) => command,
                Ok(None) => match self.close() {
                    Ok(()) => return,
                    Err(stop) => break (stop, None),
                },
                Err(stop) => break (stop, None),
            };
            match self.execute(&mut command) {
                Ok(Some(end)) => self.running.push_back((command, end)),
                Ok(None) => command.end(),
                Err(stop) => break (stop, Some(command)),
            }
            self.last_progress = Instant::now();
        };
        self.abort(&stop, current);
        self.commands.iter().flatten().for_each(|command| command.guard.fail(&stop));
    }

    /// Returns `None` once the launcher has been dropped.
    fn next_command(&mut self) -> Result<Option<Command>, Stop> {
        loop {
            self.check()?;
            let pause = if self.running.is_empty() { TRIM_AFTER } else { self.pause() };
            match self.commands.recv_timeout(pause) {
                Ok(Some(command)) => return Ok(Some(command)),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) if pause == TRIM_AFTER => self.pool.trim(),
                Ok(None) | Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }

    /// Returns the event that follows the job, unless that has been skipped.
    fn execute(
        &mut self,
        Command { job, launch, guard, start }: &mut Command,
    ) -> Result<Option<Arc<Event>>, Stop> {
        self.last_progress = Instant::now();
        while launch.as_ref().is_some_and(|launch| !launch.turn.has_come(self.pause())) {
            self.check()?;
        }
        if guard.tracker.has_failed() {
            return Ok(None);
        }
        let stream = self.stream()?;
        launch.iter().flat_map(|launch| &launch.after).try_for_each(|event| stream.wait(event))?;
        *start = launch.is_some().then(|| Event::after(&stream)).transpose()?;
        job.run(self)?;
        let end = Arc::new(Event::after(&stream)?);
        if let Some(Launch { turn, ends_call, .. }) = launch.take() {
            turn.pass();
            if ends_call {
                guard.tracker.note_end(&end);
            }
        }
        Ok(Some(end))
    }

    fn wait_until(&mut self, mut is_over: impl FnMut(&mut Self) -> Result<bool, Stop>) -> Result<(), Stop> {
        while !is_over(self)? {
            self.check()?;
            std::thread::sleep(self.pause());
        }
        Ok(())
    }

    /// How long to wait before looking again. While that is no time at all, other threads get the core first.
    fn pause(&self) -> Duration {
        let pause = poll_pause(self.last_progress.elapsed());
        if pause.is_zero() {
            std::thread::yield_now();
        }
        pause
    }

    /// Ends the jobs that the stream has run, and finds out whether the launcher must stop.
    fn check(&mut self) -> Result<(), Stop> {
        while !self.is_aborted.load(SeqCst) {
            let Some((command, end)) = self.running.front_mut() else { return Ok(()) };
            // The event is queried first. Otherwise a kernel that an error has just cut short would look finished.
            let is_done = end.is_done()?;
            self.communicator.as_mut().map(Communicator::poll).transpose()?;
            if command.job.poll()? | is_done {
                self.last_progress = Instant::now();
            }
            if command.start.as_ref().map_or(Ok(false), Event::is_done)? {
                command.start = None;
                command.guard.tracker.note_start();
            }
            if !is_done {
                return Ok(());
            }
            self.running.pop_front().into_iter().for_each(|(command, _)| command.end());
        }
        Err(Stop::Aborted)
    }

    /// Flushes the communicator, so that dropping it destroys it.
    fn close(&mut self) -> Result<(), Stop> {
        self.wait_until(|thread| Ok(thread.running.is_empty()))?;
        self.check()?;
        self.communicator.as_mut().map(Communicator::finalize).transpose()?;
        let deadline = Instant::now() + FINALIZE_TIMEOUT;
        self.wait_until(|thread| {
            Ok(thread.communicator.as_mut().map_or(Ok(true), Communicator::poll)?
                || Instant::now() > deadline)
        })
    }

    fn abort(&mut self, stop: &Stop, current: Option<Command>) {
        if matches!(stop, Stop::Failed(error) if REMOTE_ERRORS.contains(&error.name())) {
            std::thread::sleep(REMOTE_ERROR_DELAY);
        }
        // The calls and their peers are told first, in case the abort hangs.
        let mut started = Vec::from_iter(self.running.drain(..).map(|(command, _)| command).chain(current));
        for command in &mut started {
            command.guard.tracker.fail(stop);
            command.job.abort();
            command.launch = None;
        }
        self.commands.try_iter().flatten().for_each(|command| command.guard.fail(stop));
        self.communicator = None;
        if self.stream.as_ref().is_none_or(Stream::drain) {
            started.into_iter().for_each(Command::end);
        } else {
            // The work may still be running, so its buffers are leaked.
            std::mem::forget(started);
        }
    }
}

impl Command {
    fn end(mut self) {
        self.guard.end(self.job.take_buffer().map(|buffer| (0, buffer)));
    }
}
