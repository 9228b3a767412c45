//! Opens the link and the line between two processes.
//!
//! The dialler's first connection becomes the line, and offers shared memory if the two are on one
//! host. If the acceptor cannot map that, a second connection carries the frames.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::Conduit;
use super::control::{self, ControlLine, ControlReader};
use super::greeting::{Pass, is_hangup};
use super::ring::{Region, RingLink, Shape, Side};
use super::tcp::TcpLink;
use crate::codec;
use crate::platform::host::{self, MemoryName};

const REPLY_LIMIT: usize = 4096;
/// How often a second connection is made again, if a crowded acceptor drops it.
const RETRIES: usize = 20;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub from: usize,
    pub purpose: Purpose,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Purpose {
    ControlChannel(Option<Invitation>),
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
    /// The second connection is accepted.
    Taken,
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
    pub addresses: Vec<SocketAddr>,
    pub key: u64,
    /// How many ranks are on the host, if the peer is one of them.
    pub neighbours: Option<usize>,
    /// Whether to fail rather than fall back to TCP.
    pub must_share: bool,
}

/// Returns nothing if the calls crossed.
pub(crate) async fn dial(route: &Route, pass: &Pass) -> io::Result<Option<Connection>> {
    let offer = match route.neighbours.map(|ranks| (ranks, host::create_memory(Shape::among(ranks).bytes())))
    {
        Some((ranks, Ok(memory))) => Some((ranks, memory)),
        Some((_, Err(error))) if route.must_share => return Err(cannot_share(&error.to_string())),
        _ => None,
    };
    let invitation =
        offer.as_ref().map(|(ranks, memory)| Invitation { memory: memory.name(), neighbours: *ranks as u32 });
    let (socket, reply) =
        ask(pass, &route.addresses, route.from, Purpose::ControlChannel(invitation)).await?;
    Ok(Some(match (reply, offer) {
        (Reply::Crossed, _) => return Ok(None),
        (Reply::Shared, Some((ranks, memory))) => {
            over_memory(socket, Region::mapped(memory.into_map()), Shape::among(ranks), Side::Dialler)
        }
        (Reply::NotShared(why), _) if route.must_share => return Err(cannot_share(&why.unwrap_or_default())),
        _ => {
            let frames = dial_frames(pass, socket.socket.peer_addr()?, route.from).await?;
            over_tcp(socket, frames)?
        }
    }))
}

async fn dial_frames(pass: &Pass, address: SocketAddr, from: usize) -> io::Result<Conduit> {
    let mut retries = 0..RETRIES;
    loop {
        match ask(pass, &[address], from, Purpose::Frames).await {
            Err(error) if is_hangup(&error) && retries.next().is_some() => {}
            outcome => return Ok(outcome?.0),
        }
    }
}

async fn ask(
    pass: &Pass,
    addresses: &[SocketAddr],
    from: usize,
    purpose: Purpose,
) -> io::Result<(Conduit, Reply)> {
    let mut socket = pass.call(addresses).await?.greet(&Greeting { from, purpose }).await?;
    let reply = codec::read(&mut socket, REPLY_LIMIT).await?;
    Ok((socket, reply))
}

pub(crate) async fn turn_away(mut socket: Conduit) {
    // If this is lost, so is the dialler.
    let _ = socket.send(&codec::encode(&Reply::Crossed)).await;
}

/// Answers a greeting. `frames` yields the dialler's second connection, should there be one.
pub(crate) async fn accept(
    mut socket: Conduit,
    invitation: Option<Invitation>,
    frames: oneshot::Receiver<Conduit>,
) -> io::Result<Connection> {
    let shared = invitation.map(|Invitation { memory, neighbours }| {
        let shape = Shape::among(neighbours.clamp(1, 1 << 30) as usize);
        host::open_memory(&memory, shape.bytes()).map(|map| (Region::mapped(map), shape))
    });
    if let Some(Ok((region, shape))) = shared {
        socket.send(&codec::encode(&Reply::Shared)).await?;
        return Ok(over_memory(socket, region, shape, Side::Acceptor));
    }
    let why = shared.and_then(Result::err).map(|error| error.to_string());
    socket.send(&codec::encode(&Reply::NotShared(why))).await?;
    let mut byte = [0];
    let frames = tokio::select! {
        frames = frames => frames.ok(),
        // A dialler says nothing until both are open, so it has gone.
        _ = socket.socket.peek(&mut byte) => None,
    };
    let mut frames = frames.ok_or_else(|| io::Error::from(io::ErrorKind::UnexpectedEof))?;
    frames.send(&codec::encode(&Reply::Taken)).await?;
    over_tcp(socket, frames)
}

fn over_memory(socket: Conduit, region: Region, shape: Shape, side: Side) -> Connection {
    let (line, reader) = control::split(socket);
    Connection {
        carrier: Box::new(Carrier::Memory(RingLink::new(region, shape, side, Arc::clone(&line) as _))),
        line,
        reader,
    }
}

fn over_tcp(socket: Conduit, frames: Conduit) -> io::Result<Connection> {
    let (line, reader) = control::split(socket);
    Ok(Connection { carrier: Box::new(Carrier::Socket(TcpLink::new(frames)?)), line, reader })
}

fn cannot_share(why: &str) -> io::Error {
    io::Error::other(format!("the transport is set to shm, but memory cannot be shared: {why}"))
}
