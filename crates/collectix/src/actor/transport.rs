//! The Transport of a rank whose peers are other processes.
//!
//! It does the I/O for the rank's [`Connections`], which makes every decision. Each socket has a task, which
//! reports to the actor. The Transport also passes the directory down the tree of ranks at start-up.

use std::net::TcpListener;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ActorContext, AsyncContext, Context, Handler, Message, Recipient, WeakAddr};
use collectix_core::connection::{Action, Attempt, Connections, Ending};
use collectix_core::control::ControlMessage;
use futures::FutureExt;
use futures::future::OptionFuture;
use rustc_hash::FxHashMap;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::task::{AbortHandle, JoinSet};

use super::Dial;
use crate::net::{self, PendingHandshakes};
use crate::transport::auth::JobCredentials;
use crate::transport::control::{ControlReader, ControlWriter, Packet};
use crate::transport::directory::{Directory, Route};
use crate::transport::handshake::{self, Established, Hello, Incoming, Purpose};
use crate::transport::stream::MaybeTlsStream;
use crate::transport::{ControlChannel, TransportEvent};

/// How long a new connection may take to say who it is. A peer that takes longer dials again.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// A control connection is read at most two windows of this many bytes ahead of the Scheduler.
const READ_WINDOW: u64 = 64 << 10;

pub(crate) struct TransportConfig {
    pub me: usize,
    pub size: usize,
    /// This process's key in the directory.
    pub key: u64,
    pub credentials: JobCredentials,
    /// The only type of link that may be dialled, if the user has chosen one.
    pub required_link: Option<&'static str>,
    pub scheduler: Recipient<TransportEvent>,
}

/// It stops, and closes every socket, when its rank drops its address.
pub(crate) struct Transport {
    config: TransportConfig,
    listener: Option<TcpListener>,
    directory: Option<Arc<Directory>>,
    on_directory: Option<oneshot::Sender<Arc<Directory>>>,
    connections: Connections<Incoming, Established>,
    /// The control connections that are open.
    writers: FxHashMap<usize, Arc<ControlWriter>>,
    /// Where a peer's second connection goes while its first is being accepted.
    data_streams: FxHashMap<usize, oneshot::Sender<MaybeTlsStream>>,
    unauthenticated: PendingHandshakes,
    tasks: JoinSet<()>,
}

/// What a Transport's tasks tell it. Rank 0's start-up sends the directory too.
#[derive(Message)]
#[rtype(result = "()")]
pub(crate) enum TransportInput {
    Incoming(TcpStream),
    Hello(MaybeTlsStream, Hello),
    Handshake(usize, Attempt, Result<Established, Ending>),
    Timeout(usize, Attempt),
    Message(usize, ControlMessage),
    Ended(usize, Ending),
    Directory(Arc<Directory>),
    Panicked,
}

impl Transport {
    pub fn new(
        config: TransportConfig,
        listener: TcpListener,
        on_directory: oneshot::Sender<Arc<Directory>>,
    ) -> Self {
        Self {
            connections: Connections::new(config.me),
            config,
            listener: Some(listener),
            directory: None,
            on_directory: Some(on_directory),
            writers: FxHashMap::default(),
            data_streams: FxHashMap::default(),
            unauthenticated: PendingHandshakes::default(),
            tasks: JoinSet::new(),
        }
    }

    /// Runs a task until it ends or the Transport stops, and hands its output to the Transport.
    fn spawn(
        &mut self,
        context: &Context<Self>,
        task: impl Future<Output = Option<TransportInput>> + 'static,
    ) -> AbortHandle {
        while self.tasks.try_join_next().is_some() {}
        let this = context.address().downgrade();
        self.tasks.spawn_local(async move {
            let output =
                AssertUnwindSafe(task).catch_unwind().await.unwrap_or(Some(TransportInput::Panicked));
            output.into_iter().for_each(|output| report(&this, output));
        })
    }

    fn run_actions(&mut self, context: &Context<Self>) {
        let me = self.config.me;
        while let Some(action) = self.connections.poll_action() {
            match action {
                Action::Dial { peer, attempt } => self.dial(peer, attempt, context),
                Action::Accept { peer, attempt, incoming } => {
                    let (sender, data_stream) = oneshot::channel();
                    self.data_streams.insert(peer, sender);
                    let report = move |outcome| Some(TransportInput::Handshake(peer, attempt, outcome));
                    self.spawn(context, incoming.accept(me, data_stream).map(report));
                }
                Action::Reject { rejection, incoming, .. } => {
                    self.spawn(context, incoming.reject(rejection).map(|()| None));
                }
                Action::SetTimer { peer, attempt, delay } => {
                    let timer = tokio::time::sleep(delay);
                    self.spawn(context, timer.map(move |()| Some(TransportInput::Timeout(peer, attempt))));
                }
                Action::Open { peer, link } => self.open(peer, link, context),
                Action::Send { peer, message } => self.writers[&peer].send(message),
                Action::Deliver { peer, message } => {
                    self.config.scheduler.do_send(TransportEvent::Received { peer, message });
                }
                Action::Disconnect { peer, reason } => {
                    tracing::debug!(target: "collectix", rank = me, peer, how = ?reason, "link ended");
                    self.writers.remove(&peer);
                    self.config.scheduler.do_send(TransportEvent::Disconnected { peer, reason });
                }
            }
        }
    }

    fn dial(&mut self, peer: usize, attempt: Attempt, context: &Context<Self>) {
        let directory = self.directory.clone().expect("a rank has the directory before it has a group");
        let route =
            Route { directory, from: self.config.me, to: peer, required_link: self.config.required_link };
        let authenticator = self.config.credentials.for_acceptor(route.peer().key);
        self.spawn(context, async move {
            Some(TransportInput::Handshake(peer, attempt, handshake::dial(&route, &authenticator).await))
        });
    }

    fn authenticate(&mut self, socket: TcpStream, context: &Context<Self>) {
        let authenticator = self.config.credentials.for_acceptor(self.config.key);
        let task = self.spawn(context, async move {
            let (stream, hello) =
                tokio::time::timeout(HELLO_TIMEOUT, authenticator.accept(socket)).await.ok()?.ok()?;
            Some(TransportInput::Hello(stream, hello))
        });
        self.unauthenticated.admit(task);
    }

    fn take_hello(&mut self, stream: MaybeTlsStream, Hello { from, purpose }: Hello) {
        match purpose {
            _ if from >= self.config.size || from == self.config.me => {}
            Purpose::Control(offers) => {
                self.connections.handle_hello(from, Incoming { stream, from, offers })
            }
            Purpose::Data => _ = self.data_streams.remove(&from).map(|handshake| handshake.send(stream)),
        }
    }

    fn open(
        &mut self,
        peer: usize,
        Established { link, writer, reader }: Established,
        context: &Context<Self>,
    ) {
        let (scheduler, this) = (self.config.scheduler.clone(), context.address().downgrade());
        scheduler.do_send(TransportEvent::Connected { peer, link, control: Arc::clone(&writer) as _ });
        self.data_streams.remove(&peer);
        self.writers.insert(peer, Arc::clone(&writer));
        self.forward_directory(peer);
        self.spawn(context, async move {
            tokio::select! {
                ending = read_packets(peer, reader, &scheduler, &this) => Some(TransportInput::Ended(peer, ending)),
                never = writer.drain_backlog() => never,
            }
        });
    }

    fn take_directory(&mut self, directory: Arc<Directory>) {
        if let Some(waiter) = self.on_directory.take_if(|_| directory.size() == self.config.size) {
            self.directory = Some(Arc::clone(&directory));
            [1, 2].into_iter().for_each(|child| self.forward_directory(2 * self.config.me + child));
            let _ = waiter.send(directory);
        }
    }

    /// Sends the directory to a peer if it is this rank's child in the binary tree, and connects to it first if
    /// need be. The tree's connections then stay open, and carry the news of faults.
    fn forward_directory(&mut self, peer: usize) {
        let is_child = (1..self.config.size).contains(&peer) && (peer - 1) / 2 == self.config.me;
        let Some(directory) = self.directory.as_ref().filter(|_| is_child) else { return };
        match self.writers.get(&peer) {
            Some(writer) => writer.send_packet(&Packet::Directory(Arc::clone(directory))),
            None => self.connections.connect(peer),
        }
    }
}

/// Reads a peer's control connection until it ends.
async fn read_packets(
    peer: usize,
    mut reader: ControlReader,
    scheduler: &Recipient<TransportEvent>,
    transport: &WeakAddr<Transport>,
) -> Ending {
    let (mut window_start, mut acknowledgement) = (0, None);
    loop {
        // Mailboxes are unbounded, so each window ends with an event that the Scheduler must acknowledge. Only
        // the previous window's is awaited, so that probes are still answered while the Scheduler is busy.
        if reader.bytes_read() - window_start >= READ_WINDOW {
            window_start = reader.bytes_read();
            OptionFuture::from(acknowledgement.replace(scheduler.send(TransportEvent::Wake))).await;
        }
        match reader.next().await {
            Ok(Packet::Doorbell) => scheduler.do_send(TransportEvent::Wake),
            Ok(Packet::Message(message)) => report(transport, TransportInput::Message(peer, message)),
            Ok(Packet::Directory(directory)) => report(transport, TransportInput::Directory(directory)),
            Ok(Packet::Goodbye) => return Ending::Goodbye,
            Err(error) => return handshake::ending(error),
        }
    }
}

fn report(transport: &WeakAddr<Transport>, input: TransportInput) {
    if let Some(transport) = transport.upgrade() {
        transport.do_send(input);
    }
}

impl Actor for Transport {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        let (Some(listener), this) = (self.listener.take(), context.address().downgrade()) else { return };
        let Ok(listener) = net::adopt(listener) else { return context.stop() };
        self.spawn(context, async move {
            loop {
                report(&this, TransportInput::Incoming(net::accept(&listener).await));
                // Otherwise a flood would be accepted faster than `PendingHandshakes` can bound it.
                tokio::task::yield_now().await;
            }
        });
    }
}

impl Handler<Dial> for Transport {
    type Result = ();

    fn handle(&mut self, Dial { to, .. }: Dial, context: &mut Context<Self>) {
        self.connections.connect(to);
        self.run_actions(context);
    }
}

impl Handler<TransportInput> for Transport {
    type Result = ();

    fn handle(&mut self, input: TransportInput, context: &mut Context<Self>) {
        match input {
            TransportInput::Incoming(socket) => self.authenticate(socket, context),
            TransportInput::Hello(stream, hello) => self.take_hello(stream, hello),
            TransportInput::Handshake(peer, attempt, outcome) => {
                self.connections.handle_handshake(peer, attempt, outcome);
            }
            TransportInput::Timeout(peer, attempt) => self.connections.handle_timeout(peer, attempt),
            TransportInput::Message(peer, message) => self.connections.handle_message(peer, message),
            TransportInput::Ended(peer, ending) => self.connections.handle_ending(peer, ending),
            TransportInput::Directory(directory) => self.take_directory(directory),
            TransportInput::Panicked => context.stop(),
        }
        self.run_actions(context);
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        self.config.scheduler.do_send(TransportEvent::Stopped);
    }
}
