//! Relays the ranks' output.
//!
//! One thread does all the writing. So lines never mix, even when both streams lead to one pipe, and a slow
//! reader holds up the ranks but not their supervision.

use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

use super::lines::Lines;

const READ_SIZE: usize = 16 << 10;
/// A daemon can hold a dead rank's pipe open forever. We wait for it this long in all...
const DRAIN_TIME: Duration = Duration::from_millis(250);
/// ...and take no more than the largest pipe can have held when the rank died.
const DRAIN_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(super) enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    fn write(self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            Self::Stderr => io::stderr().write_all(bytes),
        }
    }
}

struct Batch {
    stream: Stream,
    lines: Vec<u8>,
    /// Dropped unanswered if the write fails.
    written: oneshot::Sender<()>,
}

/// A handle to the writing thread. Each relay has one batch in its queue at most.
#[derive(Clone)]
pub(super) struct Output(mpsc::UnboundedSender<Batch>);

impl Output {
    /// Also returns where to look for the first error that lost output.
    pub(super) fn start() -> io::Result<(Self, mpsc::Receiver<io::Error>)> {
        let (output, mut batches) = mpsc::unbounded_channel();
        let (report, errors) = mpsc::channel(1);
        thread::Builder::new().name("collectix-output".into()).spawn(move || {
            while let Some(Batch { stream, lines, written }) = batches.blocking_recv() {
                match stream.write(&lines) {
                    Ok(()) => _ = written.send(()),
                    // A reader such as `head` has all that it wants.
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
                    Err(error) => _ = report.try_send(error),
                }
            }
        })?;
        Ok((Self(output), errors))
    }

    /// Copies `pipe` to `stream` until it ends, or runs dry after `writer_died` turns true.
    ///
    /// If `stream` is closed then so is `pipe`, and the rank finds out as it would in a shell's pipeline.
    pub(super) async fn relay(
        &self,
        mut pipe: impl AsyncRead + Unpin,
        stream: Stream,
        prefix: String,
        mut writer_died: watch::Receiver<bool>,
    ) {
        let mut lines = Lines::new(prefix);
        let mut buffer = vec![0; READ_SIZE];
        let mut drain = Drain { time: DRAIN_TIME, bytes: DRAIN_BYTES };
        loop {
            let read = tokio::select! {
                biased;
                () = async { _ = writer_died.wait_for(|&died| died).await } => None,
                read = pipe.read(&mut buffer) => Some(read),
            };
            let read = match read {
                Some(read) => read,
                None => drain.read(&mut pipe, &mut buffer).await,
            };
            let Ok(len @ 1..) = read else { break };
            if !self.write(stream, lines.push(&buffer[..len])).await {
                return;
            }
        }
        self.write(stream, lines.finish()).await;
    }

    /// Writes a line of the launcher's own.
    pub(super) async fn tell(self, text: String) {
        self.write(Stream::Stderr, format!("collectix: {text}\n").into_bytes()).await;
    }

    /// Returns whether the lines were written.
    async fn write(&self, stream: Stream, lines: Vec<u8>) -> bool {
        let (written, confirmed) = oneshot::channel();
        lines.is_empty() || self.0.send(Batch { stream, lines, written }).is_ok() && confirmed.await.is_ok()
    }
}

/// The time and bytes left for reading a dead rank's pipe. Writing is not counted, so a slow reader loses nothing.
struct Drain {
    time: Duration,
    bytes: usize,
}

impl Drain {
    async fn read(&mut self, pipe: impl AsyncRead + Unpin, buffer: &mut [u8]) -> io::Result<usize> {
        let start = Instant::now();
        let len = timeout(self.time, pipe.take(self.bytes as u64).read(buffer)).await??;
        self.time = self.time.saturating_sub(start.elapsed());
        self.bytes -= len;
        Ok(len)
    }
}
