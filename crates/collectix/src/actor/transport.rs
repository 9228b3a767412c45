//! The transport of a rank among processes: it listens, dials, answers heartbeats, passes the
//! directory on, and reports peers that have gone.
//!
//! Either side may dial. When both do at once, the lower rank's call is the one that counts.

use std::io;
use std::net::TcpListener;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Message, WeakAddr};
use collectix_core::control::ControlMessage;
use collectix_core::fault::DisconnectReason;
use futures::FutureExt;
use futures::future::OptionFuture;
use rustc_hash::FxHashMap;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::task::{AbortHandle, JoinSet};

use super::Dial;
use super::scheduler::Scheduler;
use crate::bootstrap::Directory;
use crate::net::tls::Credentials;
use crate::net::{self, Lobby};
use crate::secret::Secret;
use crate::transport::control::{Control, ControlLine, ControlReader};
use crate::transport::greeting::{Pass, is_hangup, is_refusal};
use crate::transport::handshake::{self, Carrier, Connection, Greeting, Purpose};
use crate::transport::{Conduit, ControlChannel, Metered, TransportEvent};

/// How long to wait for a call that crossed ours before dialling again, in case its dialler has died.
const REDIAL: Duration = Duration::from_millis(100);
/// How long a connection may take to say who it is. A peer that takes longer calls again.
const GREETING_TIME: Duration = Duration::from_secs(10);
/// A line is read at most two stretches of this many bytes ahead of the scheduler.
const STRETCH: u64 = 64 << 10;

/// What a transport starts from.
pub(crate) struct Setup {
    pub me: usize,
    pub size: usize,
    pub key: u64,
    pub listener: TcpListener,
    pub must_share: bool,
    pub secret: Secret,
    pub tls: Option<Credentials>,
    pub scheduler: Addr<Scheduler>,
    pub on_directory: oneshot::Sender<Arc<Directory>>,
}

enum Progress {
    Dialling,
    Accepting(Option<oneshot::Sender<Conduit>>),
    Open(Arc<ControlLine>),
    Ended,
}

/// It stops, closing every socket, when its rank lets go of its address.
pub(crate) struct Transport {
    me: usize,
    size: usize,
    key: u64,
    listener: Option<TcpListener>,
    must_share: bool,
    secret: Secret,
    tls: Option<Credentials>,
    scheduler: Addr<Scheduler>,
    on_directory: Option<oneshot::Sender<Arc<Directory>>>,
    directory: Option<Arc<Directory>>,
    peers: FxHashMap<usize, Progress>,
    tasks: JoinSet<()>,
    lobby: Lobby,
}

/// What a transport's own tasks, and rank 0's rendezvous, tell it.
#[derive(Message)]
#[rtype(result = "()")]
pub(crate) enum News {
    Incoming(TcpStream),
    Greeted(Conduit, Greeting),
    Dialled(usize, io::Result<Option<Connection>>),
    Accepted(usize, io::Result<Connection>),
    Directory(Arc<Directory>),
    Hangup(usize, DisconnectReason),
    Panicked,
}

impl Transport {
    pub fn new(setup: Setup) -> Self {
        let Setup { me, size, key, listener, must_share, secret, tls, scheduler, on_directory } = setup;
        let (listener, on_directory) = (Some(listener), Some(on_directory));
        let (directory, peers, tasks, lobby) = Default::default();
        Self {
            me,
            size,
            key,
            listener,
            must_share,
            secret,
            tls,
            scheduler,
            on_directory,
            directory,
            peers,
            tasks,
            lobby,
        }
    }

    fn spawn(
        &mut self,
        context: &Context<Self>,
        task: impl Future<Output = Option<News>> + 'static,
    ) -> AbortHandle {
        while self.tasks.try_join_next().is_some() {}
        let this = context.address().downgrade();
        self.tasks.spawn_local(async move {
            let news = AssertUnwindSafe(task).catch_unwind().await.unwrap_or(Some(News::Panicked));
            news.into_iter().for_each(|news| report(&this, news));
        })
    }

    fn dial(&mut self, peer: usize, delay: Duration, context: &Context<Self>) {
        let directory = self.directory.as_ref().expect("a rank has the directory before it has a group");
        let route = directory.route(self.me, peer, self.must_share);
        let pass = self.pass(route.key);
        self.peers.insert(peer, Progress::Dialling);
        self.spawn(context, async move {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            Some(News::Dialled(peer, handshake::dial(&route, &pass).await))
        });
    }

    fn pass(&self, key: u64) -> Pass {
        Pass::new(&self.secret, key, self.tls.clone())
    }

    fn await_greeting(&mut self, socket: TcpStream, context: &Context<Self>) {
        let pass = self.pass(self.key);
        let task = self.spawn(context, async move {
            let (socket, greeting) =
                tokio::time::timeout(GREETING_TIME, pass.answer(socket)).await.ok()?.ok()?;
            Some(News::Greeted(socket, greeting))
        });
        self.lobby.admit(task);
    }

    fn greeted(&mut self, socket: Conduit, Greeting { from, purpose }: Greeting, context: &Context<Self>) {
        if from >= self.size || from == self.me {
            return;
        }
        match (purpose, self.peers.get_mut(&from)) {
            (Purpose::Frames, Some(Progress::Accepting(frames))) => {
                drop(frames.take().map(|frames| frames.send(socket)))
            }
            (Purpose::Frames, _) => {}
            (Purpose::ControlChannel(invitation), progress)
                if progress
                    .as_ref()
                    .is_none_or(|progress| matches!(progress, Progress::Dialling) && from < self.me) =>
            {
                let (sender, frames) = oneshot::channel();
                self.peers.insert(from, Progress::Accepting(Some(sender)));
                self.spawn(context, async move {
                    Some(News::Accepted(from, handshake::accept(socket, invitation, frames).await))
                });
            }
            (Purpose::ControlChannel(_), _) => {
                self.spawn(context, async move {
                    handshake::turn_away(socket).await;
                    None
                });
            }
        }
    }

    fn open(
        &mut self,
        peer: usize,
        Connection { carrier, line, reader }: Connection,
        context: &Context<Self>,
    ) {
        let link = match *carrier {
            Carrier::Memory(link) => Metered::boxed(link, "shm", self.me, peer),
            Carrier::Socket(link) => Metered::boxed(link, "tcp", self.me, peer),
        };
        self.peers.insert(peer, Progress::Open(Arc::clone(&line)));
        self.scheduler.do_send(TransportEvent::Connected { peer, link, control: Arc::clone(&line) as _ });
        self.pass_directory_on(peer, context);
        let (scheduler, this) = (self.scheduler.clone(), context.address().downgrade());
        self.spawn(context, async move {
            tokio::select! {
                how = listen(peer, reader, &line, &scheduler, &this) => Some(News::Hangup(peer, how)),
                never = line.drain_backlog() => never,
            }
        });
    }

    fn end(&mut self, peer: usize, how: DisconnectReason) {
        tracing::debug!(target: "collectix", rank = self.me, peer, ?how, "link ended");
        self.peers.insert(peer, Progress::Ended);
        self.scheduler.do_send(TransportEvent::Disconnected { peer, reason: how });
    }

    /// The directory spreads down a binary tree, whose links then stay to carry news of faults.
    fn pass_directory_on(&mut self, peer: usize, context: &Context<Self>) {
        let Some(directory) = &self.directory else { return };
        if peer > 0 && peer < self.size && (peer - 1) / 2 == self.me {
            match self.peers.get(&peer) {
                None => self.dial(peer, Duration::ZERO, context),
                Some(Progress::Open(line)) => line.send_packet(&Control::Directory(Arc::clone(directory))),
                Some(_) => {}
            }
        }
    }
}

/// Reads a peer's line until it ends.
async fn listen(
    peer: usize,
    mut reader: ControlReader,
    line: &ControlLine,
    scheduler: &Addr<Scheduler>,
    transport: &WeakAddr<Transport>,
) -> DisconnectReason {
    let (mut marked_at, mut mark) = (0, None);
    loop {
        // A mailbox takes any number of events. Waiting only for the stretch before the last leaves
        // probes answered while the scheduler is merely busy.
        if reader.bytes_read() - marked_at >= STRETCH {
            marked_at = reader.bytes_read();
            OptionFuture::from(mark.replace(scheduler.send(TransportEvent::Wake))).await;
        }
        match reader.next().await {
            Ok(Control::Bell) => scheduler.do_send(TransportEvent::Wake),
            Ok(Control::ControlMessage(notice)) => {
                if matches!(notice, ControlMessage::Probe { .. }) {
                    line.send(ControlMessage::Heartbeat);
                }
                scheduler.do_send(TransportEvent::Received { peer, message: notice });
            }
            Ok(Control::Directory(directory)) => report(transport, News::Directory(directory)),
            Ok(Control::Farewell) => return DisconnectReason::Left,
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                return DisconnectReason::Corrupt(error.to_string());
            }
            Err(error) if is_hangup(&error) => return DisconnectReason::Died,
            Err(error) => return DisconnectReason::Unreachable(error.to_string()),
        }
    }
}

fn report(transport: &WeakAddr<Transport>, news: News) {
    if let Some(transport) = transport.upgrade() {
        transport.do_send(news);
    }
}

impl Actor for Transport {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        let (Some(listener), this) = (self.listener.take(), context.address().downgrade()) else { return };
        let Ok(listener) = net::adopt(listener) else { return context.stop() };
        self.spawn(context, async move {
            loop {
                report(&this, News::Incoming(net::accept(&listener).await));
                // Or a flood would be accepted faster than the lobby can bound it.
                tokio::task::yield_now().await;
            }
        });
    }
}

impl Handler<Dial> for Transport {
    type Result = ();

    fn handle(&mut self, Dial { to, .. }: Dial, context: &mut Context<Self>) {
        if !self.peers.contains_key(&to) {
            self.dial(to, Duration::ZERO, context);
        }
    }
}

impl Handler<News> for Transport {
    type Result = ();

    fn handle(&mut self, news: News, context: &mut Context<Self>) {
        match news {
            News::Incoming(socket) => self.await_greeting(socket, context),
            News::Greeted(socket, greeting) => self.greeted(socket, greeting, context),
            // The peer's own call has come through meanwhile.
            News::Dialled(peer, _) if !matches!(self.peers.get(&peer), Some(Progress::Dialling)) => {}
            News::Dialled(peer, Ok(None)) => self.dial(peer, REDIAL, context),
            News::Dialled(peer, Ok(Some(connection))) | News::Accepted(peer, Ok(connection)) => {
                self.open(peer, connection, context);
            }
            News::Dialled(peer, Err(error)) if is_refusal(&error) => {
                self.end(peer, DisconnectReason::Vanished);
            }
            // It took the call and hung up, so it may be exiting. The next call will tell.
            News::Dialled(peer, Err(error)) if is_hangup(&error) => self.dial(peer, REDIAL, context),
            News::Accepted(peer, Err(error)) if is_hangup(&error) && self.directory.is_some() => {
                self.dial(peer, REDIAL, context);
            }
            News::Dialled(peer, Err(error)) | News::Accepted(peer, Err(error)) => {
                self.end(peer, DisconnectReason::Unreachable(error.to_string()));
            }
            News::Directory(directory) => {
                if let Some(waiter) = self.on_directory.take_if(|_| directory.size() == self.size) {
                    self.directory = Some(Arc::clone(&directory));
                    [1, 2].into_iter().for_each(|child| self.pass_directory_on(2 * self.me + child, context));
                    let _ = waiter.send(directory);
                }
            }
            News::Hangup(peer, how) => self.end(peer, how),
            News::Panicked => context.stop(),
        }
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        self.scheduler.do_send(TransportEvent::Stopped);
    }
}
