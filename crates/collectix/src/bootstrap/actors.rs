//! Starts the Scheduler and the Transport of a rank whose peers are other processes.

use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use actix::Addr;
use tokio::sync::oneshot;

use super::notice::Notice;
use super::settings::{PeerConfig, RankConfig};
use super::version::Terms;
use crate::actor::scheduler::Scheduler;
use crate::actor::transport::{Transport, TransportConfig, TransportInput};
use crate::error::Result;
use crate::net::interfaces;
use crate::progress::{Rank, WaitPolicy};
use crate::runtime::threads::{PendingActor, transport_thread};
use crate::telemetry::FlightLog;
use crate::transport::directory::Directory;
use crate::transport::observation::Entry;

/// These are as in [`TransportConfig`].
#[derive(Clone, Copy)]
pub(super) struct Identity {
    pub me: usize,
    pub founders: usize,
    pub key: u64,
}

/// They run until a group has been opened on the rank and closed again.
pub(super) struct Actors {
    pub rank: Arc<Rank>,
    transport: Addr<Transport>,
}

impl Actors {
    /// Also returns where the directory arrives, once the Transport has it.
    pub fn start(
        Identity { me, founders, key }: Identity,
        listener: TcpListener,
        peer: &PeerConfig,
        timeout: Duration,
    ) -> Result<(Self, oneshot::Receiver<Arc<Directory>>)> {
        let thread = transport_thread()?;
        let (scheduler, transport) = (PendingActor::new(), PendingActor::new());
        let config = TransportConfig {
            me,
            founders,
            key,
            machine: interfaces::machine(),
            credentials: peer.credentials.clone(),
            version: Terms::own(peer.topology.digest).0,
            token: peer.token.clone(),
            links: peer.links.clone(),
            checksums: peer.checksums,
            timeout,
            scheduler: scheduler.address.clone().recipient(),
        };
        let address = transport.address.clone();
        let rank = Scheduler::start(scheduler, me, address.clone().recipient())?;
        if peer.requires_majority {
            rank.with_engine(|engine| engine.require_majority());
        }
        let (own_address, (on_directory, directory)) = (address.clone(), oneshot::channel());
        transport.fill(&thread, || Transport::new(config, listener, on_directory, own_address));
        Ok((Self { rank, transport: address }, directory))
    }

    pub fn give_directory(&self, directory: Arc<Directory>) {
        self.transport.do_send(TransportInput::Directory(directory));
    }

    /// Sets what depends on the directory, which the Transport must have been given, and lists the rank.
    pub fn finish(
        self,
        directory: &Directory,
        peer: &PeerConfig,
        RankConfig { dump_dir, record_dir, spins, warn_after, launch }: RankConfig,
        master_port: Option<u16>,
    ) -> Arc<Rank> {
        let Self { rank, transport } = self;
        let (me, secret, invitation) =
            (rank.id(), &peer.credentials.secret, Notice::invitation(peer, directory));
        let policy = if spins {
            WaitPolicy::among_processes(directory.is_oversubscribed(me))
        } else {
            WaitPolicy::never_spin()
        };
        let flight = FlightLog::new(directory.job(), directory.founders, dump_dir);
        let absolute = |path: Option<&Path>| std::path::absolute(path?).ok();
        let entry = Entry {
            job: directory.job(),
            rank: me,
            endpoint: directory.get(me).expect("a rank is in its own directory").endpoint.clone(),
            observer_key: directory.observer_key(secret),
            invitation,
            master_port,
            tls_folder: absolute(peer.tls_folder.as_deref()),
            launch,
            dump_dir: absolute(flight.dir()),
        };
        rank.configure(policy, flight);
        record_dir.iter().for_each(|dir| rank.start_recording(dir));
        rank.with_engine(|engine| engine.warn_after(warn_after));
        // A rank that cannot be listed still works, and can still be asked at its address.
        entry.publish().into_iter().for_each(|listing| transport.do_send(TransportInput::Listed(listing)));
        if let Some(launcher) = peer.launcher_store {
            transport.do_send(TransportInput::Subscribe(launcher.reporter(me, secret.clone(), invitation)));
        }
        rank
    }
}
