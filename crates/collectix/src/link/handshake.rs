//! Opens the link and the line between two processes.
//!
//! The dialler's first connection becomes the line, and offers shared memory if the two are on one
//! host. If the acceptor cannot map that, a second connection carries the frames.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use super::control::{self, ControlLine, ControlReader};
use super::ring::{Region, RingLink, Shape, Side};
use super::tcp::TcpLink;
use crate::codec;
use crate::platform::fork;
use crate::platform::host::{self, MemoryName};

/// Opens every connection. The last byte is the version of everything that follows.
pub(crate) const PREAMBLE: [u8; 8] = *b"cllctx\0\x01";
const GREETING_LIMIT: usize = 256;
/// How long the second connection may trail the first one's traffic.
const STRAGGLE: Duration = Duration::from_secs(5);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub from: usize,
    /// The acceptor's own secret, which shows that the dialler is of this job and has the right rank.
    pub key: u64,
    pub purpose: Purpose,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Line(Option<Invitation>),
    Frames,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Invitation {
    memory: MemoryName,
    /// How many ranks share the host, which sets the ring's size.
    neighbours: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// The two dialled each other at once, and the other call is the one that counts.
    Crossed,
    Shared,
    /// With the reason, if there was an invitation.
    NotShared(Option<String>),
}

/// What carries a connection's frames.
pub(crate) enum Carrier {
    Memory(RingLink),
    Socket(TcpLink),
}

pub(crate) struct Connection {
    pub carrier: Box<Carrier>,
    pub line: Arc<ControlLine>,
    pub reader: ControlReader,
}

/// All that a dialler knows of the call it is to make.
#[derive(Clone)]
pub(crate) struct Route {
    pub from: usize,
    pub address: SocketAddr,
    pub key: u64,
    /// How many ranks are on the host, if the peer is one of them.
    pub neighbours: Option<usize>,
    /// Whether to fail rather than fall back to TCP.
    pub must_share: bool,
}

/// Returns nothing if the calls crossed.
pub(crate) async fn dial(route: &Route) -> io::Result<Option<Connection>> {
    let offer = match route.neighbours.map(|ranks| (ranks, host::create_memory(Shape::among(ranks).bytes())))
    {
        Some((ranks, Ok(memory))) => Some((ranks, memory)),
        Some((_, Err(error))) if route.must_share => return Err(cannot_share(&error.to_string())),
        _ => None,
    };
    let invitation =
        offer.as_ref().map(|(ranks, memory)| Invitation { memory: memory.name(), neighbours: *ranks as u32 });
    let mut socket = greet(route, Purpose::Line(invitation)).await?;
    Ok(Some(match (codec::read(&mut socket, 4096).await?, offer) {
        (Reply::Crossed, _) => return Ok(None),
        (Reply::Shared, Some((ranks, memory))) => {
            over_memory(socket, Region::mapped(memory.into_map()), Shape::among(ranks), Side::Dialler)
        }
        (Reply::NotShared(why), _) if route.must_share => return Err(cannot_share(&why.unwrap_or_default())),
        _ => over_tcp(socket, greet(route, Purpose::Frames).await?)?,
    }))
}

pub(crate) async fn read_greeting(socket: &mut TcpStream) -> io::Result<Greeting> {
    socket.set_nodelay(true)?;
    let mut preamble = [0; PREAMBLE.len()];
    socket.read_exact(&mut preamble).await?;
    if preamble != PREAMBLE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    codec::read(socket, GREETING_LIMIT).await
}

pub(crate) async fn turn_away(mut socket: TcpStream) {
    // If this is lost, so is the dialler.
    let _ = socket.write_all(&codec::encode(&Reply::Crossed)).await;
}

/// Answers a greeting. `frames` yields the dialler's second connection, should there be one.
pub(crate) async fn accept(
    mut socket: TcpStream,
    invitation: Option<Invitation>,
    mut frames: oneshot::Receiver<TcpStream>,
) -> io::Result<Connection> {
    let shared = invitation.map(|Invitation { memory, neighbours }| {
        let shape = Shape::among(neighbours.clamp(1, 1 << 30) as usize);
        host::open_memory(&memory, shape.bytes()).map(|map| (Region::mapped(map), shape))
    });
    if let Some(Ok((region, shape))) = shared {
        socket.write_all(&codec::encode(&Reply::Shared)).await?;
        return Ok(over_memory(socket, region, shape, Side::Acceptor));
    }
    let why = shared.and_then(Result::err).map(|error| error.to_string());
    socket.write_all(&codec::encode(&Reply::NotShared(why))).await?;
    let mut byte = [0];
    let frames = tokio::select! {
        frames = &mut frames => frames.ok(),
        // The dialler has either died, or already made the connection.
        peeked = socket.peek(&mut byte) => {
            let patience = if matches!(peeked, Ok(1)) { STRAGGLE } else { STRAGGLE / 20 };
            tokio::time::timeout(patience, frames).await.ok().and_then(Result::ok)
        }
    };
    over_tcp(socket, frames.ok_or_else(|| io::Error::other("it broke off the handshake"))?)
}

async fn greet(route: &Route, purpose: Purpose) -> io::Result<TcpStream> {
    let mut socket = TcpStream::connect(route.address).await?;
    fork::withhold(&socket);
    socket.set_nodelay(true)?;
    let greeting = codec::encode(&Greeting { from: route.from, key: route.key, purpose });
    socket.write_all(&[&PREAMBLE[..], &greeting].concat()).await?;
    Ok(socket)
}

fn over_memory(socket: TcpStream, region: Region, shape: Shape, side: Side) -> Connection {
    let (line, reader) = control::split(socket);
    Connection {
        carrier: Box::new(Carrier::Memory(RingLink::new(region, shape, side, Arc::clone(&line) as _))),
        line,
        reader,
    }
}

fn over_tcp(socket: TcpStream, frames: TcpStream) -> io::Result<Connection> {
    let (line, reader) = control::split(socket);
    Ok(Connection { carrier: Box::new(Carrier::Socket(TcpLink::new(frames)?)), line, reader })
}

fn cannot_share(why: &str) -> io::Error {
    io::Error::other(format!("the transport is set to shm, but memory cannot be shared: {why}"))
}
