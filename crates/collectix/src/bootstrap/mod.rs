//! Starts ranks, and tells each where the others are. Opening their first group is left to the builder.
//!
//! Ranks in different processes meet at a store. Rank 0 is the root, and every other rank is a client. A client
//! sends three messages: to learn the root's run id, to claim its rank, and to give its addresses. The root then
//! sends the directory down a binary tree of the ranks' own connections.
//!
//! A process that joins later is a [`newcomer`].

mod actors;
mod client;
mod contacts;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod id;
pub(crate) mod launcher_store;
mod long_join;
mod master;
mod messages;
mod newcomer;
mod notice;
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

use std::sync::Arc;
use std::time::Duration;

use collectix_core::frame::GroupId;
use collectix_core::topology::Topology;

use self::actors::{Actors, Identity};
pub use self::id::UniqueId;
pub(crate) use self::long_join::LongJoin;
pub(crate) use self::newcomer::Newcomer;
pub(crate) use self::notice::NOTICE_KEY;
use self::notice::Notice;
use self::registry::JoinError;
pub(crate) use self::rendezvous::Rendezvous;
use self::settings::{JoinConfig, PeerConfig, RankConfig};
pub(crate) use self::store_source::StoreSource;
use crate::actor::local_transport::LocalTransport;
use crate::actor::scheduler::Scheduler;
use crate::deadline::Deadline;
use crate::error::{Error, ErrorKind, Result};
use crate::net::Reach;
use crate::platform::files;
use crate::progress::{Rank, WaitPolicy};
use crate::runtime::threads::{PendingActor, cores, transport_thread};
use crate::telemetry::FlightLog;
use crate::transport::directory::Directory;

/// A rank whose actors are running. They run until a group has been opened on the rank and closed again.
pub(crate) struct StartedRank {
    pub rank: Arc<Rank>,
    pub topology: Arc<Topology>,
}

/// Starts `size` ranks in this process, each when the iterator reaches it.
pub(crate) fn start_local_ranks(
    size: usize,
    RankConfig { dump_dir, record_dir, spins, warn_after, .. }: RankConfig,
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
        record_dir.iter().for_each(|dir| rank.start_recording(dir));
        rank.with_engine(|engine| engine.warn_after(warn_after));
        Ok(StartedRank { rank, topology: Arc::clone(&topology) })
    };
    Ok(schedulers.into_iter().enumerate().map(start))
}

/// Starts this process's rank once all ranks have arrived, and waits for the directory.
pub(crate) async fn start_rank(
    rendezvous: &Rendezvous,
    config: JoinConfig,
    rank_config: RankConfig,
) -> Result<StartedRank> {
    let listener = rendezvous.listener().await?;
    let identity = Identity { me: config.rank, founders: config.size, key: rendezvous.key };
    let (actors, directory) = Actors::start(identity, listener, &config.peer, rendezvous.timeout)?;
    let directory = rendezvous.directory(directory, |directory| actors.give_directory(directory)).await;
    let directory = directory.inspect_err(|_| actors.rank.close(GroupId::WORLD))?;
    let rank = actors.finish(&directory, &config.peer, rank_config, rendezvous.master_port);
    Ok(StartedRank { rank, topology: Arc::new(directory.topology(config.peer.topology.network)) })
}

/// Starts the only rank of a job that newcomers can join. This blocks while it leaves its address in the store.
pub(crate) fn start_alone(
    config: &PeerConfig,
    source: Option<StoreSource>,
    rank_config: RankConfig,
    timeout: Duration,
) -> Result<StartedRank> {
    let master_port = source.as_ref().and_then(StoreSource::master).map(|master| master.port);
    let lasting = source.filter(|_| master_port.is_none());
    let store = lasting.map(|source| source.reach(0, Deadline::after(timeout), timeout)).transpose()?;
    let proven =
        store.as_ref().and_then(|(_, route)| Some(route.as_ref()?.own)).filter(|own| !own.is_loopback());
    let listening = config.listen(Reach::Cluster { proven }, new_key()?);
    let (listener, info) =
        listening.map_err(|why| JoinError::new(format!("rank 0 cannot listen: {why}"), &[0]))?;
    let (actors, _) =
        Actors::start(Identity { me: 0, founders: 1, key: info.key }, listener, config, timeout)?;
    let directory = Arc::new(Directory::new(vec![info]));
    actors.give_directory(Arc::clone(&directory));
    store.into_iter().for_each(|(store, _)| {
        Notice::new(config, 0, &directory).post(Ok(store), &config.credentials.secret)
    });
    let rank = actors.finish(&directory, config, rank_config, master_port);
    Ok(StartedRank { rank, topology: Arc::new(directory.topology(config.topology.network.clone())) })
}

/// A key for the directory.
fn new_key() -> Result<u64> {
    getrandom::u64().map_err(|error| cannot_join(error.into()))
}

/// The error of a rank to which the operating system refuses something that start-up needs.
pub(crate) fn cannot_join(error: std::io::Error) -> Error {
    Error::new(ErrorKind::System, format!("cannot join: {}", files::describe(&error)))
}
