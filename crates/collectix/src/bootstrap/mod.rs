//! Starts ranks, and tells each where the others are. Opening their first group is left to the builder.
//!
//! Ranks in different processes meet at a store. Rank 0 is the root, and every other rank is a client. A client
//! sends three messages: to learn the root's run id, to claim its rank, and to give its addresses. The root then
//! sends the directory down a binary tree of the ranks' own connections.

mod client;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod id;
mod long_join;
mod master;
mod messages;
mod participant;
mod registry;
mod rendezvous;
mod root;
mod scontrol;
pub(crate) mod settings;
mod store_source;
#[cfg(test)]
mod tests;
mod version;

use std::path::Path;
use std::sync::Arc;

use collectix_core::frame::GroupId;
use collectix_core::topology::Topology;
use tokio::sync::oneshot;

pub use self::id::UniqueId;
pub(crate) use self::long_join::LongJoin;
pub(crate) use self::rendezvous::Rendezvous;
use self::settings::{JoinConfig, RankConfig};
pub(crate) use self::store_source::StoreSource;
use crate::actor::local_transport::LocalTransport;
use crate::actor::scheduler::Scheduler;
use crate::actor::transport::{Transport, TransportConfig, TransportInput};
use crate::error::{Error, ErrorKind, Result};
use crate::platform::files;
use crate::progress::{Rank, WaitPolicy};
use crate::runtime::threads::{PendingActor, cores, transport_thread};
use crate::telemetry::FlightLog;
use crate::transport::observation::{Entry, observer_key};

/// A rank whose actors are running. They run until a group has been opened on the rank and closed again.
pub(crate) struct StartedRank {
    pub rank: Arc<Rank>,
    pub topology: Arc<Topology>,
}

/// Starts `size` ranks in this process, each when the iterator reaches it.
pub(crate) fn start_local_ranks(
    size: usize,
    RankConfig { dump_dir, spins, warn_after, .. }: RankConfig,
) -> Result<impl Iterator<Item = Result<StartedRank>>> {
    let schedulers: Vec<PendingActor<Scheduler>> = (0..size).map(|_| PendingActor::new()).collect();
    let addresses = schedulers.iter().map(|scheduler| scheduler.address.downgrade().recipient()).collect();
    let transport = PendingActor::new();
    let address = transport.address.clone();
    transport.fill(&transport_thread()?, || LocalTransport::new(addresses));

    let topology = Arc::new(Topology::one_host(size).oversubscribed(size > cores()));
    let policy =
        if spins { WaitPolicy::in_process(topology.is_oversubscribed()) } else { WaitPolicy::never_spin() };
    let flight = FlightLog::new(getrandom::u64().unwrap_or_default(), size, dump_dir);
    let start = move |(me, scheduler)| {
        let rank = Scheduler::start(scheduler, me, address.clone().recipient())?;
        rank.configure(policy, flight.clone());
        rank.with_engine(|engine| engine.warn_after(warn_after));
        Ok(StartedRank { rank, topology: Arc::clone(&topology) })
    };
    Ok(schedulers.into_iter().enumerate().map(start))
}

/// Starts this process's rank once all ranks have arrived, and waits for the directory.
pub(crate) async fn start_rank(
    rendezvous: &Rendezvous,
    config: JoinConfig,
    RankConfig { dump_dir, spins, warn_after, launch }: RankConfig,
) -> Result<StartedRank> {
    let JoinConfig {
        rank: me,
        size,
        transport: link,
        credentials,
        token,
        tls_folder,
        checksums,
        requires_majority,
        ..
    } = config;
    let thread = transport_thread()?;
    let listener = rendezvous.listener().await?;

    let (scheduler, transport) = (PendingActor::new(), PendingActor::new());
    let (on_directory, directory) = oneshot::channel();
    let config = TransportConfig {
        me,
        size,
        key: rendezvous.key,
        credentials: credentials.clone(),
        token,
        required_link: link.required_link(),
        checksums,
        timeout: rendezvous.timeout,
        scheduler: scheduler.address.clone().recipient(),
    };
    let address = transport.address.clone();
    let rank = Scheduler::start(scheduler, me, address.clone().recipient())?;
    if requires_majority {
        rank.with_engine(|engine| engine.require_majority());
    }
    let own_address = address.clone();
    transport.fill(&thread, || Transport::new(config, listener, on_directory, own_address));

    let directory = rendezvous
        .directory(directory, |directory| address.do_send(TransportInput::Directory(directory)))
        .await;
    let directory = directory.inspect_err(|_| rank.close(GroupId::WORLD))?;
    let policy = if spins {
        WaitPolicy::among_processes(directory.is_oversubscribed(me))
    } else {
        WaitPolicy::never_spin()
    };
    let flight = FlightLog::new(directory.job(), size, dump_dir);
    let absolute = |path: Option<&Path>| std::path::absolute(path?).ok();
    let entry = Entry {
        job: directory.job(),
        rank: me,
        endpoint: directory.0[me].endpoint.clone(),
        observer_key: observer_key(&credentials.secret, &directory),
        tls_folder: absolute(tls_folder.as_deref()),
        launch,
        dump_dir: absolute(flight.dir()),
    };
    rank.configure(policy, flight);
    rank.with_engine(|engine| engine.warn_after(warn_after));
    // A rank that cannot be listed still works, and can still be asked at its address.
    entry.publish().into_iter().for_each(|listing| address.do_send(TransportInput::Listed(listing)));
    Ok(StartedRank { rank, topology: Arc::new(directory.topology()) })
}

/// The error of a rank to which the operating system refuses something that start-up needs.
pub(crate) fn cannot_join(error: std::io::Error) -> Error {
    Error::new(ErrorKind::System, format!("cannot join: {}", files::describe(&error)))
}
