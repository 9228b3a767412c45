//! The Scheduler drives a rank's engine whenever no caller does, and keeps its deadlines.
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

use super::TransportRequest;
use super::runtime::ActorRuntime;
use crate::error::Error;
use crate::progress::{NextWake, Rank};
use crate::runtime::threads::{PendingActor, scheduler_thread};
use crate::transport::TransportEvent;

pub(crate) struct Scheduler {
    rank: Arc<Rank>,
    /// The sleep that will end in the next turn.
    next_turn: Option<SpawnHandle>,
}

impl Scheduler {
    /// Starts the scheduler of world rank `me`. It stops once the rank's groups have all ended.
    pub fn start(
        pending: PendingActor<Self>,
        me: usize,
        transport: Recipient<TransportRequest>,
    ) -> Result<Arc<Rank>, Error> {
        let thread = scheduler_thread()?;
        let rank =
            Arc::new(Rank::new(me, Arc::new(ActorRuntime::new(me, pending.address.clone(), transport))));
        let scheduler = Self { rank: Arc::clone(&rank), next_turn: None };
        pending.fill(&thread, || scheduler);
        Ok(rank)
    }

    fn take_turn(&mut self, context: &mut Context<Self>) {
        if let Some(next_turn) = self.next_turn.take() {
            context.cancel_future(next_turn);
        }
        let next_turn = match self.rank.take_turn() {
            NextWake::Ended => return context.stop(),
            NextWake::Idle => return,
            NextWake::Busy => tokio::task::yield_now().boxed_local(),
            NextWake::Sleep { links, at_most } => sleep(links, at_most).boxed_local(),
        };
        self.next_turn = Some(context.spawn(next_turn.into_actor(self).map(|(), scheduler, context| {
            scheduler.next_turn = None;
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
        if self.rank.handle_event(event) {
            self.take_turn(context);
        }
    }
}

impl Drop for Scheduler {
    /// Fails the pending calls. A closed mailbox drops messages without an error, so they would otherwise hang.
    fn drop(&mut self) {
        self.rank.stop("its scheduler stopped");
    }
}
