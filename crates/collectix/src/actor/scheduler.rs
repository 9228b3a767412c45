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

/// A burst of control messages gets one turn for this many.
const MESSAGES_PER_TURN: usize = 64;

pub(crate) struct Scheduler {
    rank: Arc<Rank>,
    /// The sleep that will end in the next turn.
    next_turn: Option<SpawnHandle>,
    /// How many control messages have come since the last turn.
    messages: usize,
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
        let scheduler = Self { rank: Arc::clone(&rank), next_turn: None, messages: 0 };
        pending.fill(&thread, || scheduler);
        Ok(rank)
    }

    fn take_turn(&mut self, context: &mut Context<Self>) {
        self.messages = 0;
        self.plan_turn(self.rank.take_turn(), context);
    }

    fn plan_turn(&mut self, next: NextWake, context: &mut Context<Self>) {
        if let Some(next_turn) = self.next_turn.take() {
            context.cancel_future(next_turn);
        }
        let next_turn = match next {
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
        let is_message = matches!(event, TransportEvent::Received { .. });
        if !self.rank.handle_event(event) {
            return;
        }
        self.messages += usize::from(is_message);
        if !is_message || self.messages == MESSAGES_PER_TURN {
            self.take_turn(context);
        } else if self.messages == 1 {
            // The rest of the mailbox is read first.
            self.plan_turn(NextWake::Busy, context);
        }
    }
}

impl Drop for Scheduler {
    /// Fails the pending calls. A closed mailbox drops messages without an error, so they would otherwise hang.
    fn drop(&mut self) {
        self.rank.stop("its scheduler stopped");
    }
}
