//! The Stream actor of a device, which polls that device's [`Copier`] and [`CommManager`].
//!
//! Each has a thread of its own, because a driver call can block. All the ranks of a process share it.

use std::time::{Duration, Instant};

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, SpawnHandle, WrapFuture};
use collectix_device::Device;
use futures::FutureExt;
use rustc_hash::FxHashMap;

use super::runtime::ActorRuntime;
use crate::gpu::{CommManager, CommRequest, Copier, CopyRequest, GpuRuntime};
use crate::runtime::threads::{PendingActor, PerProcess, start_thread};
use crate::runtime::worker;

/// The actor polls without a pause for this long after its last progress, and then with short sleeps.
const SPIN_FOR: Duration = Duration::from_micros(50);
const SHORT_SLEEP: Duration = Duration::from_micros(50);
/// After this long with no progress, the actor sleeps on tokio's timer, whose tick is a millisecond.
const TIMER_AFTER: Duration = Duration::from_millis(5);
/// The pinned pool is trimmed once the actor has been idle for this long.
const TRIM_AFTER: Duration = Duration::from_secs(1);

impl GpuRuntime for ActorRuntime {
    fn send_copy(&self, request: CopyRequest) {
        stream_actor(request.device()).do_send(request);
    }

    fn send_comm(&self, request: CommRequest) {
        stream_actor(request.device()).do_send(request);
    }
}

/// The address of a device's actor, which is started if it is not running.
///
/// The worker starts the thread, and requests wait in the mailbox meanwhile. If it cannot, they are dropped with the
/// mailbox, which fails their calls.
fn stream_actor(device: &Device) -> Addr<StreamActor> {
    static ACTORS: PerProcess<FxHashMap<Device, Addr<StreamActor>>> = PerProcess::new();
    let mut actors = ACTORS.lock();
    if let Some(actor) = actors.get(device).filter(|actor| actor.connected()) {
        return actor.clone();
    }
    let (pending, device) = (PendingActor::new(), device.clone());
    let actor = pending.address.clone();
    actors.insert(device.clone(), actor.clone());
    worker::spawn(|| match start_thread("collectix-stream") {
        Ok(thread) => pending.fill(&thread, || StreamActor::new(device)),
        Err(error) => tracing::error!(target: "collectix", %device, %error, "a device has no stream actor"),
    });
    actor
}

struct StreamActor {
    copier: Copier,
    comms: CommManager,
    last_progress: Instant,
    next_poll: Option<SpawnHandle>,
}

impl StreamActor {
    fn new(device: Device) -> Self {
        Self {
            copier: Copier::new(device),
            comms: CommManager::default(),
            last_progress: Instant::now(),
            next_poll: None,
        }
    }

    fn poll(&mut self, context: &mut Context<Self>) {
        if self.copier.poll() | self.comms.poll() {
            self.last_progress = Instant::now();
        }
        if let Some(next_poll) = self.next_poll.take() {
            context.cancel_future(next_poll);
        }
        if self.copier.is_idle() && self.comms.is_idle() {
            self.next_poll = Some(context.run_later(TRIM_AFTER, |actor, _| actor.copier.trim()));
            return;
        }
        let stalled_for = self.last_progress.elapsed();
        let pause = async move {
            if stalled_for >= TIMER_AFTER {
                return tokio::time::sleep(SHORT_SLEEP).await;
            }
            if stalled_for >= SPIN_FOR {
                std::thread::sleep(SHORT_SLEEP);
            }
            tokio::task::yield_now().await;
        };
        self.next_poll =
            Some(context.spawn(pause.boxed_local().into_actor(self).map(|(), actor, context| {
                actor.next_poll = None;
                actor.poll(context);
            })));
    }
}

impl Actor for StreamActor {
    type Context = Context<Self>;
}

impl Handler<CopyRequest> for StreamActor {
    type Result = ();

    fn handle(&mut self, request: CopyRequest, context: &mut Context<Self>) {
        self.copier.accept(request);
        self.last_progress = Instant::now();
        self.poll(context);
    }
}

impl Handler<CommRequest> for StreamActor {
    type Result = ();

    fn handle(&mut self, request: CommRequest, context: &mut Context<Self>) {
        self.comms.accept(request);
        self.last_progress = Instant::now();
        self.poll(context);
    }
}
