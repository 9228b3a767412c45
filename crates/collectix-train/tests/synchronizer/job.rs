//! A job in this process that newcomers can join, over loopback.

use std::cell::RefCell;
use std::sync::Arc;

use collectix::store::MemoryStore;
use collectix::{Builder, Group};
use collectix_train::block_on;
use futures::channel::oneshot;
use futures::future::{FutureExt, Shared, join_all};

/// One process of a job. The founders come first.
pub struct Arrival<'a> {
    pub index: usize,
    founders: usize,
    builder: Builder,
    invitation: &'a RefCell<Option<oneshot::Sender<()>>>,
    invited: Shared<oneshot::Receiver<()>>,
}

impl Arrival<'_> {
    /// A newcomer applies only once some rank has [invited](Self::invite) it.
    pub async fn join(&self) -> Group {
        if self.index < self.founders {
            return self.builder.clone().rank(self.index, self.founders).init().await.unwrap();
        }
        self.invited.clone().await.unwrap();
        self.builder.clone().join_running().await.unwrap()
    }

    pub fn invite(&self) {
        self.invitation.take().map(|invitation| invitation.send(()));
    }
}

pub fn with_newcomers<T>(
    builder: &Builder,
    [founders, newcomers]: [usize; 2],
    run: impl AsyncFn(Arrival<'_>) -> T,
) -> Vec<T> {
    let builder = builder.clone().store(Arc::new(MemoryStore::new())).dump_dir(None);
    let (invitation, invited) = oneshot::channel();
    let (invitation, invited) = (&RefCell::new(Some(invitation)), invited.shared());
    let arrive =
        |index| Arrival { index, founders, builder: builder.clone(), invitation, invited: invited.clone() };
    block_on(join_all((0..founders + newcomers).map(|index| run(arrive(index)))))
}
