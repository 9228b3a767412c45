//! The Stream actor of a device, which polls that device's [`Copier`].
//!
//! Each has a thread of its own, because a driver call can block. All the ranks of a process share it.

use std::time::Instant;

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, SpawnHandle, WrapFuture};
use collectix_device::Device;
use futures::FutureExt;
use rustc_hash::FxHashMap;

use super::runtime::ActorRuntime;
use crate::gpu::{Copier, CopyRequest, GpuRuntime, LONG_PAUSE, TRIM_AFTER, poll_pause};
use crate::runtime::threads::{PendingActor, PerProcess, start_thread};
use crate::runtime::worker;

impl GpuRuntime for ActorRuntime {
    fn send_copy(&self, request: CopyRequest) {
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
    last_progress: Instant,
    next_poll: Option<SpawnHandle>,
}

impl StreamActor {
    fn new(device: Device) -> Self {
        Self { copier: Copier::new(device), last_progress: Instant::now(), next_poll: None }
    }

    fn poll(&mut self, context: &mut Context<Self>) {
        if self.copier.poll() {
            self.last_progress = Instant::now();
        }
        if let Some(next_poll) = self.next_poll.take() {
            context.cancel_future(next_poll);
        }
        if self.copier.is_idle() {
            self.next_poll = Some(context.run_later(TRIM_AFTER, |actor, _| actor.copier.trim()));
            return;
        }
        let pause = poll_pause(self.last_progress.elapsed());
        let pause = async move {
            if pause == LONG_PAUSE {
                // The timer rounds up to its next tick, and a request can cut this sleep short.
                return tokio::time::sleep(LONG_PAUSE / 10).await;
            }
            std::thread::sleep(pause);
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
