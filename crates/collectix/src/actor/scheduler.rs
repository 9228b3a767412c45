//! The scheduler drives a rank's engine whenever no caller does, and keeps its deadlines.
//!
//! It sleeps on the links that the engine waits for, and on a timer. With nothing pending it has
//! neither, and costs nothing.

use std::sync::Arc;
use std::time::Duration;

use actix::{
    Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, Recipient, SpawnHandle, WrapFuture,
};
use futures::FutureExt;
use futures::future::{BoxFuture, select_all};

use super::Dial;
use super::runtime::ActorRuntime;
use crate::error::Error;
use crate::progress::{NextWake, Rank};
use crate::runtime::threads::{PendingActor, scheduler_thread};
use crate::transport::TransportEvent;

pub(crate) struct Scheduler {
    rank: Arc<Rank>,
    /// The sleep that will end in the next turn.
    alarm: Option<SpawnHandle>,
}

impl Scheduler {
    /// Starts the scheduler of world rank `me`. It stops once the rank's groups have all ended.
    pub fn start(
        vacancy: PendingActor<Self>,
        me: usize,
        transport: Recipient<Dial>,
    ) -> Result<Arc<Rank>, Error> {
        let thread = scheduler_thread()?;
        let rank =
            Arc::new(Rank::new(me, Arc::new(ActorRuntime::new(me, vacancy.address.clone(), transport))));
        let scheduler = Self { rank: Arc::clone(&rank), alarm: None };
        vacancy.fill(&thread, || scheduler);
        Ok(rank)
    }

    fn take_turn(&mut self, context: &mut Context<Self>) {
        if let Some(alarm) = self.alarm.take() {
            context.cancel_future(alarm);
        }
        let alarm = match self.rank.take_turn() {
            NextWake::Ended => return context.stop(),
            NextWake::Idle => return,
            NextWake::Busy => tokio::task::yield_now().boxed_local(),
            NextWake::Sleep { links, at_most } => sleep(links, at_most).boxed_local(),
        };
        self.alarm = Some(context.spawn(alarm.into_actor(self).map(|(), scheduler, context| {
            scheduler.alarm = None;
            scheduler.take_turn(context);
        })));
    }
}

async fn sleep(mut links: Vec<BoxFuture<'static, ()>>, at_most: Duration) {
    links.push(tokio::time::sleep(at_most).boxed());
    select_all(links).await;
}

impl Actor for Scheduler {
    type Context = Context<Self>;
}

impl Handler<TransportEvent> for Scheduler {
    type Result = ();

    fn handle(&mut self, event: TransportEvent, context: &mut Context<Self>) {
        if self.rank.hear(event) {
            self.take_turn(context);
        }
    }
}

impl Drop for Scheduler {
    /// A mailbox that has closed drops messages in silence, so no call may be left to rely on it.
    fn drop(&mut self) {
        self.rank.stop("its scheduler stopped");
    }
}
