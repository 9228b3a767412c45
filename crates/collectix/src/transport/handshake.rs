//! Opens the control connection and the link between two processes.
//!
//! The dialler's first TCP connection becomes the control connection. Its hello offers every type of link
//! that may work, and the acceptor takes the first that it can set up. No type of link is named here.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;

use collectix_core::connection::{Ending, Rejection};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::Link;
use super::auth::{Authenticator, is_hangup};
use super::connector::{CONNECTORS, LinkContext, LinkLabel};
use super::control::{self, ControlReader, ControlWriter};
use super::directory::Route;
use super::stream::MaybeTlsStream;
use crate::codec;

const REPLY_LIMIT: usize = 4096;
/// How many times a data stream is dialled again when an overloaded acceptor drops it.
const DATA_STREAM_RETRIES: usize = 20;

/// The dialler's first message.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub from: usize,
    pub purpose: Purpose,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Control(Vec<LinkMessage>),
    /// The second connection of a handshake that is under way.
    Data,
}

/// A connector's offer or answer.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LinkMessage {
    pub kind: String,
    pub body: Vec<u8>,
}

/// The acceptor's answer to a [`Hello`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Rejected(Rejection),
    Accepted(LinkMessage),
    /// No offer could be accepted, for these reasons.
    Declined(Vec<String>),
    DataAccepted,
}

/// A dial that has been authenticated, and not yet answered.
pub(crate) struct Incoming {
    pub stream: MaybeTlsStream,
    pub from: usize,
    pub offers: Vec<LinkMessage>,
}

/// What a handshake yields.
pub(crate) struct Established {
    pub link: Box<dyn Link>,
    pub writer: Arc<ControlWriter>,
    pub reader: ControlReader,
}

pub(crate) async fn dial(route: &Route, authenticator: &Authenticator) -> Result<Established, Ending> {
    let (mut offers, mut pending, mut reasons) = (Vec::new(), Vec::new(), Vec::new());
    for connector in CONNECTORS.iter().filter(|connector| route.allows(connector.name())) {
        let kind = connector.name();
        match connector.can_connect(route).then(|| connector.offer(route)) {
            Some(Ok(setup)) => {
                offers.push(LinkMessage { kind: kind.to_owned(), body: setup.message });
                pending.push((kind, setup.link));
            }
            Some(Err(error)) => reasons.push(format!("{kind}: {error}")),
            None => reasons.push(format!("{kind} does not reach it")),
        }
    }
    if offers.is_empty() {
        return Err(no_link(&reasons));
    }

    let hello = Hello { from: route.from, purpose: Purpose::Control(offers) };
    let (stream, reply) = exchange(authenticator, &route.addresses(), &hello).await.map_err(ending)?;
    let unexpected = || Ending::Corrupt("it answered a dial with the wrong message".to_owned());
    let answer = match reply {
        Reply::Accepted(answer) => answer,
        Reply::Rejected(rejection) => return Err(Ending::Rejected(rejection)),
        Reply::Declined(more) => return Err(no_link(&[reasons, more].concat())),
        Reply::DataAccepted => return Err(unexpected()),
    };
    let (kind, link) = pending.into_iter().find(|(kind, _)| *kind == answer.kind).ok_or_else(unexpected)?;

    // A socket that has no peer any more has been reset.
    let address = stream.socket.peer_addr().map_err(|_| Ending::HungUp)?;
    let (writer, reader) = control::split(stream);
    let context = LinkContext {
        label: LinkLabel { kind, rank: route.from, peer: route.to },
        peer_message: answer.body,
        control: Arc::clone(&writer) as _,
        data_stream: Box::pin(dial_data_stream(authenticator, address, route.from)),
    };
    Ok(Established { link: link.connect(context).await.map_err(ending)?, writer, reader })
}

async fn dial_data_stream(
    authenticator: &Authenticator,
    address: SocketAddr,
    from: usize,
) -> io::Result<MaybeTlsStream> {
    let mut retries = 0..DATA_STREAM_RETRIES;
    loop {
        match exchange(authenticator, &[address], &Hello { from, purpose: Purpose::Data }).await {
            Err(error) if is_hangup(&error) && retries.next().is_some() => {}
            outcome => return Ok(outcome?.0),
        }
    }
}

async fn exchange(
    authenticator: &Authenticator,
    addresses: &[SocketAddr],
    hello: &Hello,
) -> io::Result<(MaybeTlsStream, Reply)> {
    let mut stream = authenticator.dial(addresses).await?.send_hello(hello).await?;
    let reply = codec::read(&mut stream, REPLY_LIMIT).await?;
    Ok((stream, reply))
}

impl Incoming {
    pub async fn reject(mut self, rejection: Rejection) {
        // If the write fails, the dialler sees a hang-up and dials again.
        let _ = self.stream.send(&codec::encode(&Reply::Rejected(rejection))).await;
    }

    /// `data_stream` yields the dialler's second connection, if the link needs one.
    pub async fn accept(
        self,
        me: usize,
        data_stream: oneshot::Receiver<MaybeTlsStream>,
    ) -> Result<Established, Ending> {
        let (Self { mut stream, from, offers }, mut reasons) = (self, Vec::new());
        let accepted = offers.into_iter().find_map(|LinkMessage { kind, body }| {
            let connector = CONNECTORS.iter().find(|connector| connector.name() == kind)?;
            let setup =
                connector.accept(&body).map_err(|error| reasons.push(format!("{kind}: {error}"))).ok()?;
            Some((connector.name(), body, setup))
        });
        let Some((kind, offer, setup)) = accepted else {
            stream.send(&codec::encode(&Reply::Declined(reasons))).await.map_err(ending)?;
            // The offers may have failed because the dialler has died, so this end draws no conclusion.
            return Err(Ending::HungUp);
        };
        let answer = LinkMessage { kind: kind.to_owned(), body: setup.message };
        stream.send(&codec::encode(&Reply::Accepted(answer))).await.map_err(ending)?;

        let (writer, mut reader) = control::split(stream);
        let data_stream = Box::pin(async {
            let mut stream = data_stream.await.map_err(|_| ErrorKind::UnexpectedEof)?;
            stream.send(&codec::encode(&Reply::DataAccepted)).await?;
            Ok(stream)
        });
        let label = LinkLabel { kind, rank: me, peer: from };
        let context =
            LinkContext { label, peer_message: offer, control: Arc::clone(&writer) as _, data_stream };
        let link = tokio::select! {
            biased;
            link = setup.link.connect(context) => link.map_err(ending)?,
            true = reader.has_ended() => return Err(Ending::HungUp),
        };
        Ok(Established { link, writer, reader })
    }
}

/// What an error of a socket means for its connection.
pub(crate) fn ending(error: io::Error) -> Ending {
    match error.kind() {
        ErrorKind::ConnectionRefused => Ending::Refused,
        ErrorKind::InvalidData => Ending::Corrupt(error.to_string()),
        _ if is_hangup(&error) => Ending::HungUp,
        _ => Ending::Failed(error.to_string()),
    }
}

fn no_link(reasons: &[String]) -> Ending {
    Ending::Failed(format!("no link that COLLECTIX_TRANSPORT allows can be opened: {}", reasons.join("; ")))
}
