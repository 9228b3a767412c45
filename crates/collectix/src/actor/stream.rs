//! The stream actor of a device polls its [`Copier`] and its [`Operator`], on a thread of its own because a driver
//! call can block.

use std::time::{Duration, Instant};

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, SpawnHandle, WrapFuture};
use collectix_device::Device;
use futures::FutureExt;
use rustc_hash::FxHashMap;

use crate::error::Error;
use crate::gpu::ccl::{Operator, Order};
use crate::gpu::staging::{Copier, Transfer};
use crate::runtime::threads::{PendingActor, PerProcess, start_thread};

/// Events are queried without a pause for this long after the last news, and then between naps.
const EAGER: Duration = Duration::from_micros(50);
const NAP: Duration = Duration::from_micros(50);
/// After this long with no news, the pauses are the timer's, of a millisecond.
const DROWSY: Duration = Duration::from_millis(5);
/// The pool is trimmed after this long at rest.
const REST: Duration = Duration::from_secs(1);

/// A device's actor, which is started anew if it has died.
pub(crate) fn stream_actor(device: &Device) -> Result<Addr<StreamActor>, Error> {
    static ACTORS: PerProcess<FxHashMap<Device, Addr<StreamActor>>> = PerProcess::new();
    let mut actors = ACTORS.lock();
    if let Some(actor) = actors.get(device).filter(|actor| actor.connected()) {
        return Ok(actor.clone());
    }
    let (pending, owned) = (PendingActor::new(), device.clone());
    let actor = pending.address.clone();
    pending.fill(&start_thread("collectix-stream")?, || StreamActor::new(owned));
    actors.insert(device.clone(), actor.clone());
    Ok(actor)
}

/// Sends a transfer to the actor of its next leg.
pub(super) fn submit(transfer: Transfer) {
    match stream_actor(transfer.device()) {
        Ok(actor) => actor.do_send(transfer),
        Err(error) => transfer.fail(&error),
    }
}

pub(crate) struct StreamActor {
    copier: Copier,
    operator: Operator,
    last_news: Instant,
    alarm: Option<SpawnHandle>,
}

impl StreamActor {
    pub fn new(device: Device) -> Self {
        Self {
            copier: Copier::new(device),
            operator: Operator::default(),
            last_news: Instant::now(),
            alarm: None,
        }
    }

    fn poll(&mut self, context: &mut Context<Self>) {
        if self.copier.poll() | self.operator.poll() {
            self.last_news = Instant::now();
        }
        if let Some(alarm) = self.alarm.take() {
            context.cancel_future(alarm);
        }
        if self.copier.is_idle() && self.operator.is_idle() {
            self.alarm = Some(context.run_later(REST, |actor, _| actor.copier.trim()));
            return;
        }
        let quiet = self.last_news.elapsed();
        let pause = async move {
            if quiet >= DROWSY {
                return tokio::time::sleep(NAP).await;
            }
            if quiet >= EAGER {
                std::thread::sleep(NAP);
            }
            tokio::task::yield_now().await;
        };
        self.alarm = Some(context.spawn(pause.boxed_local().into_actor(self).map(|(), actor, context| {
            actor.alarm = None;
            actor.poll(context);
        })));
    }
}

impl Actor for StreamActor {
    type Context = Context<Self>;
}

impl Handler<Transfer> for StreamActor {
    type Result = ();

    fn handle(&mut self, transfer: Transfer, context: &mut Context<Self>) {
        self.copier.accept(transfer);
        self.last_news = Instant::now();
        self.poll(context);
    }
}

impl Handler<Order> for StreamActor {
    type Result = ();

    fn handle(&mut self, order: Order, context: &mut Context<Self>) {
        self.operator.accept(order);
        self.last_news = Instant::now();
        self.poll(context);
    }
}
