//! The tasks of a Transport. They all end when it stops.

use std::panic::AssertUnwindSafe;

use actix::Addr;
use futures::FutureExt;
use tokio::task::{AbortHandle, JoinSet};

use super::{Transport, TransportInput};

pub(super) struct Tasks {
    running: JoinSet<()>,
    transport: Addr<Transport>,
}

/// Dropping this ends its task.
pub(super) struct OwnedTask(AbortHandle);

impl Tasks {
    pub fn new(transport: Addr<Transport>) -> Self {
        Self { running: JoinSet::new(), transport }
    }

    pub fn address(&self) -> &Addr<Transport> {
        &self.transport
    }

    /// Runs a task, and hands its output to the Transport.
    pub fn spawn(&mut self, task: impl Future<Output = Option<TransportInput>> + 'static) -> AbortHandle {
        while self.running.try_join_next().is_some() {}
        let transport = self.transport.clone();
        self.running.spawn_local(async move {
            let output =
                AssertUnwindSafe(task).catch_unwind().await.unwrap_or(Some(TransportInput::Panicked));
            output.into_iter().for_each(|output| transport.do_send(output));
        })
    }

    pub fn spawn_owned(&mut self, task: impl Future<Output = Option<TransportInput>> + 'static) -> OwnedTask {
        OwnedTask(self.spawn(task))
    }
}

impl Drop for OwnedTask {
    fn drop(&mut self) {
        self.0.abort();
    }
}
