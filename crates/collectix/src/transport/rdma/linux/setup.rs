//! Sets a queue pair up, after the handshake has chosen RDMA.
//!
//! Both ends take the same three steps on the worker: make a queue pair, connect it, and write through it. After each
//! step they tell each other the outcome over the data stream. So both stop at the same step, for the same reason, and
//! the stream then has nothing of the set-up left in it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use metrics::counter;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Adapter;
use super::link::Connected;
use super::ring::Layout;
use crate::codec;
use crate::platform::verbs::{QueuePair, RemoteMemory, WorkRequest};
use crate::runtime::worker;
use crate::telemetry::announce;
use crate::transport::connector::{PendingLink, Ranks};
use crate::transport::resumable::ResumableStream;

/// The trial write fills packets of any size, so it also finds a path that passes only short ones.
const TRIAL_BYTES: usize = 8 << 10;
/// An adapter gives up on a write long before this.
const TRIAL_LIMIT: Duration = Duration::from_secs(10);
const MESSAGE_LIMIT: usize = 4 << 10;
/// The Transport may read the stream ahead, so the set-up does not rely on the socket to wake it.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(super) struct Setup {
    pub adapter: Arc<Adapter>,
    pub layout: Layout,
    pub is_required: bool,
    pub tcp: PendingLink,
}

/// Why there is no queue pair.
pub(super) enum Failure {
    /// The link goes over TCP.
    Lacking(String),
    /// There can be no link, because one end insists on RDMA or the stream is unusable.
    Fatal(String),
    PeerHasGone,
}

#[derive(Serialize, Deserialize)]
struct StepReport<T> {
    outcome: Result<T, String>,
    is_required: bool,
}

/// What the set-up and the engine tell each other while it runs.
#[derive(Default)]
pub(super) struct Signals {
    pub peer_has_gone: AtomicBool,
    /// The peer has this end's latest report, so it may have finished and sent frames.
    pub has_reported: AtomicBool,
}

pub(super) struct Exchange<'a> {
    pub stream: &'a ResumableStream,
    pub signals: &'a Signals,
    pub ranks: Ranks,
    pub is_required: bool,
}

impl Exchange<'_> {
    pub async fn connect(&self, adapter: Arc<Adapter>, layout: Layout) -> Result<Connected, Failure> {
        let cache = Arc::clone(&adapter.cache);
        let make = move || adapter.wire(layout).map(|(rings, wire)| (wire.pair.address, (rings, wire)));
        let (peer, (rings, wire)) = self.step("cannot make a queue pair", make).await?;
        let connect = move || wire.pair.connect(&peer).map(|()| ((), wire));
        let ((), wire) = self.step("has no route", connect).await?;
        let target = peer.memory.at(layout.receiving(0..0).start);
        let try_out = move || write_through(&wire.pair, target).map(|()| ((), wire));
        let ((), wire) = self.step("has no working route", try_out).await?;
        Ok(Connected { wire, rings, peer: peer.memory, cache })
    }

    /// Runs `work`, which returns something for the peer and something to keep. Returns the peer's part and the kept one.
    pub async fn step<Told, Kept>(
        &self,
        complaint: &str,
        work: impl FnOnce() -> io::Result<(Told, Kept)> + Send + 'static,
    ) -> Result<(Told, Kept), Failure>
    where
        Told: Serialize + DeserializeOwned + Send + 'static,
        Kept: Send + 'static,
    {
        self.signals.has_reported.store(false, SeqCst);
        let done = tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(error.into()));
        let done = done.map_err(|error| format!("rank {} {complaint}: {error}", self.ranks.own));
        self.signals.has_reported.store(true, SeqCst);
        self.write(&codec::encode(&StepReport {
            outcome: done.as_ref().map(|(told, _)| told).map_err(String::clone),
            is_required: self.is_required,
        }));

        let StepReport { outcome, is_required } = self.read_report().await?;
        let outcome = done.and_then(|(_, kept)| Ok((outcome?, kept)));
        outcome.map_err(|why| match is_required || self.is_required {
            true => Failure::Fatal(format!("the transport is rdma, and {why}")),
            false => Failure::Lacking(why),
        })
    }

    fn write(&self, bytes: &[u8]) {
        let mut stream = self.stream.lock();
        stream.write([bytes, &[]]);
        stream.flush_to_the_end();
    }

    async fn read_report<T: DeserializeOwned>(&self) -> Result<StepReport<T>, Failure> {
        let corrupt = || Failure::Fatal("it has sent a corrupt message while setting up RDMA".to_owned());
        let mut len = [0; 4];
        self.read_exact(&mut len).await?;
        let body =
            Some(u32::from_le_bytes(len) as usize).filter(|&len| len <= MESSAGE_LIMIT).ok_or_else(corrupt)?;
        let mut message = [&len[..], &vec![0; body]].concat();
        self.read_exact(&mut message[len.len()..]).await?;
        codec::decode(&mut &message[..]).map_err(|_| corrupt())
    }

    async fn read_exact(&self, mut target: &mut [u8]) -> Result<(), Failure> {
        loop {
            let (has_gone, wanted) = (self.signals.peer_has_gone.load(SeqCst), target.len());
            let len = self.stream.lock().read(target, wanted);
            target = &mut target[len..];
            if target.is_empty() {
                return Ok(());
            } else if has_gone {
                return Err(Failure::PeerHasGone);
            }
            _ = tokio::time::timeout(POLL_INTERVAL, self.stream.ready(false)).await;
        }
    }
}

/// Writes into the peer's empty ring, and waits for its adapter's acknowledgement.
fn write_through(pair: &QueuePair, to: RemoteMemory) -> io::Result<()> {
    pair.post(WorkRequest { id: 0, from: 0..TRIAL_BYTES, to, immediate: None })?;
    let (started, mut has_arrived) = (Instant::now(), false);
    loop {
        let waited = started.elapsed();
        pair.poll(&mut |_| has_arrived = true)?;
        if has_arrived {
            return Ok(());
        } else if waited > TRIAL_LIMIT {
            return Err(io::ErrorKind::TimedOut.into());
        }
        std::thread::sleep(waited.clamp(Duration::from_micros(50), POLL_INTERVAL));
    }
}

/// Logs and counts a link that goes over TCP in place of RDMA. It does not block.
pub(super) fn report_fallback(Ranks { own, peer }: Ranks, why: String) {
    worker::spawn(move || {
        announce(own, &format!("using TCP in place of RDMA to rank {peer}: {why}"));
        counter!("collectix_rdma_fallbacks_total", "rank" => own.to_string(), "peer" => peer.to_string())
            .increment(1);
    });
}
