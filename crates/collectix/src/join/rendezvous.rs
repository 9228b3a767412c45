//! The meeting at the store that rank 0 embeds.
//!
//! Each rank leaves its card. Rank 0 checks the cards and sends the directory down the ranks' own
//! links. Whoever finds that the meeting has failed says why in the store, so all give one reason.

use std::fmt::Display;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use collectix_core::fault::name_ranks;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::directory::{Card, Directory};
use crate::codec;
use crate::error::{Error, ErrorKind, Result};
use crate::link::handshake::PREAMBLE;
use crate::platform::host;
use crate::settings::{Meeting, Transport};
use crate::store::{Client, Server};

const ARRIVALS: &str = "collectix/arrivals";
const REFUSAL: &str = "collectix/refusal";
const INFORMED: &str = "collectix/informed";

/// How often rank 0 checks the cards while some are missing.
const REVIEW: Duration = Duration::from_millis(100);
/// How long the store is given beyond the deadline, and kept open to pass on a refusal.
const PARTING: Duration = Duration::from_secs(2);
/// A timeout beyond this would overflow the clock.
const FOR_EVER: Duration = Duration::from_secs(1 << 32);

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Arrival {
    pub version: [u8; 8],
    pub rank: usize,
    pub size: usize,
    pub must_share: bool,
    pub card: Card,
}

/// Why the ranks cannot form a group.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Refusal {
    why: String,
    ranks: Vec<usize>,
}

pub(super) struct Rendezvous {
    meeting: Meeting,
    timeout: Duration,
    deadline: Instant,
    server: Option<Server>,
    store: Client,
    master: IpAddr,
    card: Card,
}

impl Rendezvous {
    /// Reaches the store, and opens this rank's own port.
    pub async fn arrive(meeting: Meeting, timeout: Duration) -> Result<(Self, TcpListener)> {
        let deadline = Instant::now() + timeout.min(FOR_EVER);
        let is_local = meeting.host.eq_ignore_ascii_case("localhost")
            || meeting.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let server = match meeting.rank {
            0 => Some(Server::serve(open_master_port(&meeting, is_local)?)),
            _ => None,
        };
        let mut last_failure = None;
        let Ok((store, own, master)) = timeout_at(deadline, connect(&meeting, &mut last_failure)).await
        else {
            let why = last_failure.map_or("no answer".to_owned(), |error| error.to_string());
            let Meeting { host, port, .. } = meeting;
            return Err(failed(
                format!("rank 0 was not found at {host}:{port} within {timeout:?}: {why}"),
                vec![0],
            ));
        };

        // The interface that reaches the master is taken to reach everyone.
        let listener =
            if own.is_loopback() && !is_local { listen_everywhere(0) } else { listen((own, 0).into()) };
        let opened =
            listener.and_then(|listener| Ok((listener.local_addr()?.port(), getrandom::u64()?, listener)));
        let (port, key, listener) = opened
            .map_err(|error| Error::new(ErrorKind::System, format!("cannot listen on {own}: {error}")))?;
        let memory_domain = host::memory_domain().filter(|_| meeting.transport != Transport::Tcp);
        let card = Card { address: (own, port).into(), key, memory_domain, core_domain: host::core_domain() };
        Ok((Self { meeting, timeout, deadline, server, store, master, card }, listener))
    }

    pub fn key(&self) -> u64 {
        self.card.key
    }

    pub fn master(&self) -> IpAddr {
        self.master
    }

    /// Waits for all ranks. Rank 0 calls `spread`, after which every rank's `directory` resolves.
    pub async fn complete(
        &mut self,
        mut directory: oneshot::Receiver<Arc<Directory>>,
        spread: impl FnOnce(Arc<Directory>),
    ) -> Result<Arc<Directory>> {
        let limit = self.deadline + 2 * PARTING;
        let outcome = tokio::select! {
            biased;
            Ok(directory) = &mut directory => return Ok(directory),
            outcome = timeout_at(limit, self.attend(spread)) => outcome,
        };
        Err(match outcome.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(Refusal { why, ranks }) => failed(why, ranks),
            Err(error) => {
                failed(format!("lost rank 0, or its group formed without this process: {error}"), vec![0])
            }
        })
    }

    pub async fn leave(self) {
        if let Some(server) = self.server {
            server.close().await;
        }
    }

    /// Returns only if the meeting fails.
    async fn attend(&mut self, spread: impl FnOnce(Arc<Directory>)) -> io::Result<Refusal> {
        let Meeting { rank, size, transport, .. } = self.meeting;
        let arrival = Arrival {
            version: PREAMBLE,
            rank,
            size,
            must_share: transport == Transport::Shm,
            card: self.card,
        };
        self.store.append(ARRIVALS, &codec::encode(&arrival)).await?;
        self.store.set(&presence(rank), &[]).await?;

        let mut verdict = None;
        if rank == 0 {
            let everyone: Vec<String> = (0..size).map(presence).collect();
            while verdict.is_none() && Instant::now() < self.deadline && !self.store.check(REFUSAL).await? {
                self.store.wait(&everyone, REVIEW).await?;
                verdict = review(&self.arrivals().await?, size);
            }
        }
        match verdict {
            Some(Ok(directory)) => {
                spread(Arc::new(directory));
                return std::future::pending().await;
            }
            Some(Err(refusal)) => self.store.set(REFUSAL, &codec::encode(&refusal)).await?,
            None if self.store.wait(&[REFUSAL.to_owned()], self.deadline - Instant::now()).await? => {}
            None => {
                let refusal = absentees(&self.arrivals().await?, &self.meeting, self.timeout);
                self.store.set(REFUSAL, &codec::encode(&refusal)).await?;
            }
        }
        let refusal = codec::decode(&mut &self.store.get(REFUSAL).await?[..])?;
        self.store.add(INFORMED, 1).await?;
        if rank == 0 {
            let _ = timeout(PARTING, self.see_off()).await;
        }
        Ok(refusal)
    }

    async fn see_off(&mut self) -> io::Result<()> {
        while self.store.add(INFORMED, 0).await? < self.arrivals().await?.len().max(self.meeting.size) as i64
        {
            sleep(REVIEW / 10).await;
        }
        Ok(())
    }

    async fn arrivals(&mut self) -> io::Result<Vec<Arrival>> {
        let bytes = self.store.get(ARRIVALS).await?;
        let mut rest = &bytes[..];
        std::iter::from_fn(|| (!rest.is_empty()).then(|| codec::decode(&mut rest))).collect()
    }
}

/// The directory or the reason against it, as soon as either is certain.
pub(super) fn review(arrivals: &[Arrival], size: usize) -> Option<Result<Directory, Refusal>> {
    let refuse = |why: String, rank| Some(Err(Refusal { why, ranks: vec![rank] }));
    let mut cards: Vec<Option<Card>> = vec![None; size];
    for &Arrival { version, rank, size: claimed, card, .. } in arrivals {
        if version != PREAMBLE {
            return refuse(format!("rank {rank} runs another version of collectix than rank 0"), rank);
        }
        let Some(place) = cards.get_mut(rank).filter(|_| claimed == size) else {
            return refuse(
                format!(
                    "the ranks disagree on the size: rank {rank} has WORLD_SIZE={claimed} and rank 0 has {size}"
                ),
                rank,
            );
        };
        if let Some(first) = place.replace(card) {
            let (first, second) = (first.address, card.address);
            return refuse(
                format!("two processes claim rank {rank}, listening at {first} and {second}"),
                rank,
            );
        }
    }
    let cards: Vec<Card> = cards.into_iter().collect::<Option<_>>()?;
    if let Some(strict) = arrivals.iter().find(|arrival| arrival.must_share) {
        let (rank, domain) = (strict.rank, strict.card.memory_domain);
        if let Some(apart) = (0..size)
            .find(|&other| other != rank && (domain.is_none() || cards[other].memory_domain != domain))
        {
            return refuse(
                format!("rank {rank} has its transport set to shm, but shares no memory with rank {apart}"),
                rank,
            );
        }
    }
    Some(Ok(Directory(cards)))
}

fn absentees(arrivals: &[Arrival], meeting: &Meeting, timeout: Duration) -> Refusal {
    let mut is_missing = vec![true; meeting.size];
    arrivals
        .iter()
        .filter(|arrival| arrival.rank < meeting.size)
        .for_each(|arrival| is_missing[arrival.rank] = false);
    let ranks: Vec<usize> = (0..meeting.size).filter(|&rank| is_missing[rank]).collect();
    if ranks.is_empty() {
        let (rank, parent) = (meeting.rank, meeting.rank.saturating_sub(1) / 2);
        let why = format!(
            "all ranks arrived, but rank {parent} did not reach rank {rank} within {timeout:?}: is a firewall between them?"
        );
        return Refusal { why, ranks: vec![parent, rank] };
    }
    Refusal {
        why: format!("{} of {} did not arrive within {timeout:?}", name_ranks(&ranks), meeting.size),
        ranks,
    }
}

/// Tries until the store answers. Returns it with this end's address and the store's.
async fn connect(meeting: &Meeting, last_failure: &mut Option<io::Error>) -> (Client, IpAddr, IpAddr) {
    let mut pause = Duration::from_millis(2);
    loop {
        let attempt = async {
            let socket = TcpStream::connect((meeting.host.as_str(), meeting.port)).await?;
            let (own, master) = (socket.local_addr()?, socket.peer_addr()?);
            // Dialling a closed local port often enough ends in a socket connected to itself.
            if own == master {
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            Ok((Client::handshake(socket).await?, own.ip().to_canonical(), master.ip().to_canonical()))
        };
        match attempt.await {
            Ok(connected) => return connected,
            Err(error) => *last_failure = Some(error),
        }
        sleep(pause).await;
        pause = (2 * pause).min(REVIEW);
    }
}

fn open_master_port(Meeting { host, port, .. }: &Meeting, is_local: bool) -> Result<TcpListener> {
    let listener = match is_local {
        true => listen((host.parse().unwrap_or(IpAddr::from(Ipv4Addr::LOCALHOST)), *port).into()),
        false => listen_everywhere(*port),
    };
    listener.map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => failed(
            format!("port {port} is taken, by another program or by a second rank 0: set MASTER_PORT to a free one"),
            vec![0],
        ),
        _ => failed(format!("rank 0 cannot listen on port {port}: {error}"), vec![0]),
    })
}

fn listen_everywhere(port: u16) -> io::Result<TcpListener> {
    listen((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|error| match error.kind() {
        io::ErrorKind::AddrInUse => Err(error),
        _ => listen((Ipv4Addr::UNSPECIFIED, port).into()),
    })
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // On Windows the option would mean something else: taking the port from whoever has it.
    socket.set_reuse_address(cfg!(unix) && address.port() != 0)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    TcpListener::from_std(socket.into())
}

fn presence(rank: usize) -> String {
    format!("collectix/present/{rank}")
}

fn failed(why: impl Display, ranks: Vec<usize>) -> Error {
    Error::new(ErrorKind::Join, format!("cannot join: {why}")).blaming(ranks)
}
