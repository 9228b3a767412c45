//! Brings ranks together into their first group.

mod attendee;
mod chair;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod guest;
mod id;
mod post;
mod rendezvous;
mod roll;
mod venue;

use std::sync::Arc;

use collectix_core::call::Options;
use collectix_core::frame::GroupId;
use collectix_core::roster::Roster;
use collectix_core::topology::Topology;
use tokio::sync::oneshot;

pub use self::id::UniqueId;
use self::rendezvous::Rendezvous;
pub(crate) use self::venue::Venue;
use crate::actor::local_transport::LocalTransport;
use crate::actor::scheduler::Scheduler;
use crate::actor::transport::{self, TransportConfig, TransportInput};
use crate::api::work::Promise;
use crate::error::Result;
use crate::progress::WaitPolicy;
use crate::runtime::threads::{PendingActor, cores, transport_thread};
use crate::settings::{DumpDir, Meeting, Transport};
use crate::telemetry::FlightLog;
use crate::transport::auth::JobCredentials;
use crate::{Group, Work};

/// Carries the barriers of joining, so that the user's first call is the world's first.
const JOINING: GroupId = GroupId { key: 1, epoch: 0 };

/// Starts `size` ranks in this process.
pub(crate) fn threads(size: usize, options: Options, dumps: DumpDir) -> Result<Vec<Group>> {
    let schedulers: Vec<PendingActor<Scheduler>> = (0..size).map(|_| PendingActor::new()).collect();
    let addresses = schedulers.iter().map(|scheduler| scheduler.address.downgrade().recipient()).collect();
    let switchboard = PendingActor::new();
    let address = switchboard.address.clone();
    switchboard.fill(&transport_thread()?, || LocalTransport::new(addresses));

    let topology = Arc::new(Topology::one_host(size).crowded(size > cores()));
    let patience = WaitPolicy { crowded: topology.is_crowded(), in_process: true, is_simulated: false };
    let flight = FlightLog::new(getrandom::u64().unwrap_or_default(), size, dumps);
    let start = |(me, vacancy)| {
        let rank = Scheduler::start(vacancy, me, address.clone().recipient())?;
        rank.settle_in(patience, flight.clone());
        Ok(Group::open(rank, Roster::world(me, Arc::clone(&topology)), options))
    };
    schedulers.into_iter().enumerate().map(start).collect()
}

/// Joins ranks that live in other processes.
pub(crate) fn processes(meeting: Meeting, venue: Venue, options: Options, dumps: DumpDir) -> Work<Group> {
    let (mut promise, work) = Promise::new();
    let start = |thread| Ok((thread, Rendezvous::start(&meeting, venue, options.timeout)?));
    match transport_thread().and_then(start) {
        Ok((thread, mut rendezvous)) => {
            thread.spawn_fn(move || {
                actix::spawn(async move {
                    let joined = join(meeting, &mut rendezvous, options, dumps).await;
                    rendezvous.leave().await;
                    promise.keep(joined);
                });
            });
        }
        Err(error) => promise.keep(Err(error)),
    }
    work
}

async fn join(
    meeting: Meeting,
    rendezvous: &mut Rendezvous,
    options: Options,
    dumps: DumpDir,
) -> Result<Group> {
    let Meeting { rank: me, size, transport: choice, secret, tls, .. } = meeting;
    let thread = transport_thread()?;
    let listener = rendezvous.listener().await?;

    let (scheduler, transport) = (PendingActor::new(), PendingActor::new());
    let (on_directory, directory) = oneshot::channel();
    let config = TransportConfig {
        me,
        size,
        key: rendezvous.key,
        credentials: JobCredentials { secret, tls },
        required_link: (choice == Transport::Shm).then_some("shm"),
        scheduler: scheduler.address.clone().recipient(),
    };
    let address = transport.address.clone();
    let rank = Scheduler::start(scheduler, me, address.clone().recipient())?;
    transport.fill(&thread, || transport::Transport::new(config, listener, on_directory));

    let directory = rendezvous
        .directory(directory, |directory| address.do_send(TransportInput::Directory(directory)))
        .await;
    let directory = directory.inspect_err(|_| rank.close(GroupId::WORLD))?;
    let patience =
        WaitPolicy { crowded: directory.is_oversubscribed(me), in_process: false, is_simulated: false };
    rank.settle_in(patience, FlightLog::new(directory.job(), size, dumps));
    let topology = Arc::new(directory.topology());
    let world = Group::open(Arc::clone(&rank), Roster::world(me, Arc::clone(&topology)), options);
    let joining = Group::open(
        rank,
        Roster::all(JOINING, "joining".into(), me, topology),
        Options::new(options.timeout),
    );

    rendezvous.conclude(joining.barrier().await).await?;
    // After the first, nobody needs the store. After the second, nobody can reach it by joining again.
    joining.barrier().await?;
    rendezvous.leave().await;
    joining.barrier().await?;
    Ok(world)
}
