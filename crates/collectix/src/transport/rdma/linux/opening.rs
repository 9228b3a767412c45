//! The link that the engine gets from the handshake. It has no room and no frames until its [set-up](super::setup) has
//! ended, and from then on it stands for the link that came of that.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use collectix_core::frame::{Corrupt, Header};
use collectix_core::link::{Arrival, Placement};
use futures::FutureExt;
use tokio::task::AbortHandle;

use super::link::{Fallback, RdmaLink};
use super::setup::{Exchange, Failure, Setup, Signals, report_fallback};
use crate::telemetry::LinkMeters;
use crate::transport::connector::{Connector, LinkContext};
use crate::transport::tcp::TcpConnector;
use crate::transport::{Link, Wake};

pub(super) struct OpeningLink {
    state: State,
    outcome: flume::Receiver<State>,
    /// Carries nothing. It is closed once the outcome has been sent, which wakes every sleeper.
    has_ended: flume::Receiver<()>,
    signals: Arc<Signals>,
    /// It runs the set-up, and then looks after the link.
    task: AbortHandle,
}

enum State {
    Opening,
    Open(Box<dyn Link>),
    Failed(String),
    /// The peer has gone during the set-up.
    Abandoned,
}

impl OpeningLink {
    /// Only the transport thread may call this.
    pub fn start(Setup { adapter, layout, is_required, tcp }: Setup, mut context: LinkContext) -> Self {
        let (ranks, stream) =
            (context.ranks, context.data_stream.clone().expect("the connector has asked for one"));
        let tcp_meters = LinkMeters::open(TcpConnector.name(), ranks.own, ranks.peer);
        let meters = std::mem::replace(&mut context.meters, tcp_meters);
        let (tcp, signals) = (tcp(context), Arc::<Signals>::default());
        let ((report, outcome), (is_running, has_ended)) = (flume::bounded(1), flume::bounded(0));

        let shared_signals = Arc::clone(&signals);
        let task = tokio::spawn(async move {
            let exchange = Exchange { stream: &stream, signals: &shared_signals, ranks, is_required };
            let (state, outbound) = match exchange.connect(adapter, layout).await {
                Ok(connected) => {
                    let link = RdmaLink::new(connected, Fallback { link: tcp, stream, ranks }, meters);
                    let outbound = Arc::clone(&link.outbound);
                    (State::Open(Box::new(link)), Some(outbound))
                }
                Err(Failure::Lacking(why)) => {
                    report_fallback(ranks, why);
                    (State::Open(tcp), None)
                }
                Err(Failure::Fatal(why)) => (State::Failed(why), None),
                Err(Failure::PeerHasGone) => (State::Abandoned, None),
            };
            _ = report.send(state);
            drop::<flume::Sender<()>>(is_running);
            if let Some(outbound) = outbound {
                outbound.attend().await;
            }
        });
        Self { state: State::Opening, outcome, has_ended, signals, task: task.abort_handle() }
    }

    #[inline]
    fn link(&mut self) -> Option<&mut dyn Link> {
        if matches!(self.state, State::Opening) {
            self.take_outcome();
        }
        if let State::Open(link) = &mut self.state { Some(&mut **link) } else { None }
    }

    #[cold]
    fn take_outcome(&mut self) {
        match self.outcome.try_recv() {
            Ok(state) => self.state = state,
            Err(flume::TryRecvError::Empty) => {}
            Err(flume::TryRecvError::Disconnected) => {
                self.state = State::Failed("the set-up of RDMA has stopped".into())
            }
        }
    }
}

impl Drop for OpeningLink {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl collectix_core::link::Link for OpeningLink {
    fn room(&mut self, wanted: usize) -> Option<usize> {
        self.link()?.room(wanted)
    }

    fn send(&mut self, header: &Header, payload: &[u8]) {
        self.link().expect("only an open link has room").send(header, payload);
    }

    fn flush(&mut self) -> usize {
        self.link().map_or(0, |link| link.flush())
    }

    fn kind(&self) -> Option<&'static str> {
        if let State::Open(link) = &self.state { link.kind() } else { None }
    }

    fn peek(&mut self) -> Result<Option<Arrival>, Corrupt> {
        if let Some(link) = self.link() {
            return link.peek();
        }
        self.setup_failure().map_or(Ok(None), |_| Err(Corrupt("no link")))
    }

    fn payload(&mut self) -> &[u8] {
        self.link().map_or(&[], |link| link.payload())
    }

    fn consume(&mut self, bytes: usize) {
        self.link().into_iter().for_each(|link| link.consume(bytes));
    }

    fn offer_target(&mut self, target: &mut [u8]) -> Option<Placement> {
        self.link()?.offer_target(target)
    }

    fn land(&mut self, target: &mut [u8], unit: usize) -> usize {
        self.link().map_or(0, |link| link.land(target, unit))
    }

    fn is_settled(&mut self) -> bool {
        match &mut self.state {
            State::Open(link) => link.is_settled(),
            State::Failed(_) | State::Abandoned => true,
            // A step may take seconds, and the peer cannot have sent a frame before it has heard the outcome.
            State::Opening => {
                self.signals.peer_has_gone.store(true, SeqCst);
                !self.signals.has_reported.load(SeqCst)
            }
        }
    }

    fn setup_failure(&self) -> Option<&str> {
        if let State::Failed(why) = &self.state { Some(why) } else { None }
    }
}

impl Link for OpeningLink {
    fn watch(&mut self, for_room: bool) -> Wake {
        match &mut self.state {
            State::Open(link) => link.watch(for_room),
            State::Failed(_) | State::Abandoned => Wake::Doorbell,
            State::Opening => Wake::Ready(self.has_ended.clone().into_recv_async().map(drop).boxed()),
        }
    }
}
