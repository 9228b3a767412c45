//! The TCP store that one of the ranks serves while they meet: who serves it, and how the others find it.
//!
//! Two jobs may have the same master port. The store holds the name of its job, so the ranks of the other job
//! stay away from it, and take the port once it is free again.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::OnceLock;
use std::time::Duration;

use super::registry::JoinError;
use super::scontrol;
use crate::deadline::Deadline;
use crate::net::{self, EVERYWHERE, LOOPBACK, PendingHandshakes, interfaces};
use crate::platform::files;
use crate::store::tcp::Server;
use crate::store::url::Location;
use crate::store::{Store, TcpStore};

/// The key under which the store holds the name of its job, if the launcher gave one.
const JOB_KEY: &str = "collectix/job";
/// Room at the store for processes that are there by mistake, so that they can be told so.
const SPARE_CLIENTS: usize = 64;
/// Descriptors for the links and for the program's own files.
const OTHER_DESCRIPTORS: usize = 128;
/// How long whatever holds the port has to show that it is another job's store.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Master {
    pub host: String,
    pub port: u16,
    pub prefix: Option<String>,
    pub job: Option<String>,
    /// The launcher started all ranks on this machine, so loopback is tried before `host`.
    pub may_be_local: bool,
    /// Set if `host` is Slurm's name for the first node of the step.
    pub slurm_node: Option<SlurmNode>,
    /// Where Slurm's controller says that node is. It is asked only once.
    pub node_addresses: OnceLock<Vec<SocketAddr>>,
}

/// Where a task of a Slurm step runs.
#[derive(Clone)]
pub(crate) struct SlurmNode {
    /// Slurm's name for this node, which need not be the name of the host.
    pub name: Option<String>,
    /// Whether this is the first task on this node.
    pub is_first_task: bool,
    /// The address of the host on which `srun` runs.
    pub srun_address: Option<IpAddr>,
}

impl Master {
    /// Whether the store is served by the first task on the step's first node, instead of by rank 0.
    ///
    /// No variable says where rank 0 runs, and under `srun -m arbitrary` it may run on any node.
    pub(super) fn is_served_by_first_task(&self) -> bool {
        self.slurm_node.as_ref().is_some_and(|node| node.name.is_some())
    }

    fn is_on_first_node(&self) -> bool {
        self.slurm_node.as_ref().is_some_and(|node| node.name.as_ref() == Some(&self.host))
    }

    fn is_served_by(&self, rank: usize) -> bool {
        match &self.slurm_node {
            Some(node) if self.is_served_by_first_task() => node.is_first_task && self.is_on_first_node(),
            _ => rank == 0,
        }
    }

    fn bound(&self) -> SocketAddr {
        let ip = match self.host.parse::<IpAddr>() {
            Ok(ip) if ip.is_loopback() => ip,
            _ if self.host.eq_ignore_ascii_case("localhost") => LOOPBACK,
            _ => EVERYWHERE,
        };
        (ip, self.port).into()
    }

    /// Starts the store if that falls to `rank`. It waits while another job's store has the port.
    pub(super) fn serve(
        &self,
        rank: usize,
        size: usize,
        deadline: Deadline,
    ) -> Result<Option<Server>, JoinError> {
        if !self.is_served_by(rank) {
            return Ok(None);
        }
        let (port, max_clients, refuse) =
            (self.port, size + SPARE_CLIENTS, |why| JoinError::new(why, &[rank]));
        if let Err(limit) =
            files::allow_descriptors((max_clients + PendingHandshakes::CAPACITY + OTHER_DESCRIPTORS) as u64)
            && limit <= size as u64
        {
            return Err(refuse(format!(
                "rank {rank} may open {limit} descriptors, too few for {size} ranks: raise `ulimit -n`"
            )));
        }
        let name = self.job.as_ref().map(|job| (JOB_KEY, job.as_bytes()));
        let (mut pauses, mut probing) = (deadline.pauses(), Deadline::after(PROBE_TIMEOUT));
        loop {
            match net::listen(self.bound())
                .and_then(|listener| TcpStore::serve(listener, max_clients, name.as_slice()))
            {
                Ok((server, _)) => return Ok(Some(server)),
                Err(error) if error.kind() == ErrorKind::AddrInUse && self.job.is_some() => {}
                Err(error) if error.kind() == ErrorKind::AddrInUse => {
                    return Err(refuse(port_is_taken(port)));
                }
                Err(error) => {
                    return Err(refuse(format!(
                        "rank {rank} cannot listen on port {port}: {}",
                        files::describe(&error)
                    )));
                }
            }
            let holder = TcpStore::connect(net::from_within(self.bound()), PROBE_TIMEOUT);
            let why = match holder.and_then(|store| job_of(&store)) {
                Ok(job) if job != self.job && job.is_some() => {
                    probing = Deadline::after(PROBE_TIMEOUT);
                    format!(
                        "port {port} stayed taken by {}: set MASTER_PORT to a free one",
                        job.unwrap_or_default()
                    )
                }
                // Each component of a heterogeneous step has a first task, and two may share the node.
                Ok(Some(_)) if self.is_served_by_first_task() => return Ok(None),
                // That may have been a store that is closing.
                Err(_) if !probing.has_passed() => port_is_taken(port),
                _ => return Err(refuse(port_is_taken(port))),
            };
            std::thread::sleep(pauses.next().ok_or_else(|| refuse(why))?);
        }
    }

    /// Connects to this job's store. A store of another job gives [`ErrorKind::ResourceBusy`].
    pub(super) fn connect(&self, rank: usize, timeout: Duration) -> io::Result<TcpStore> {
        let (bound, here) = (self.bound(), [net::from_within(self.bound())]);
        // No name is looked up for this machine, where that may be slow or fail.
        if self.is_served_by(rank)
            || self.is_on_first_node()
            || bound.ip() != EVERYWHERE
            || interfaces::is_own_name(&self.host)
        {
            return self.connect_at(&here, timeout);
        }
        if self.may_be_local
            && let Some(store) = self.guess(&here, timeout)
        {
            return Ok(store);
        }
        match ((self.host.as_str(), self.port).to_socket_addrs(), &self.slurm_node) {
            (Err(error), Some(node)) => {
                let addresses = self.node_addresses.get_or_init(|| self.ask_slurm(node));
                let why = format!("{error}: if Slurm's node names do not resolve, set MASTER_ADDR");
                self.guess(addresses, timeout).ok_or_else(|| io::Error::other(why))
            }
            (addresses, _) => self.connect_at(&Vec::from_iter(addresses?), timeout),
        }
    }

    /// A store or a rank whose job has no name may belong to any job.
    fn connect_at(&self, addresses: &[SocketAddr], timeout: Duration) -> io::Result<TcpStore> {
        let store = TcpStore::connect(addresses, timeout)?;
        let Some(own) = &self.job else { return Ok(store) };
        match job_of(&store)? {
            Some(job) if job != *own => {
                Err(io::Error::new(ErrorKind::ResourceBusy, format!("the store there belongs to {job}")))
            }
            _ => Ok(store),
        }
    }

    /// Tries addresses that the user did not give, so the store there must name its job exactly as this rank does.
    fn guess(&self, addresses: &[SocketAddr], timeout: Duration) -> Option<TcpStore> {
        let store = TcpStore::connect(addresses, timeout).ok()?;
        (job_of(&store).ok()? == self.job).then_some(store)
    }

    /// The address of a node whose name does not resolve. Failing that, a batch script runs `srun` on the first node.
    fn ask_slurm(&self, node: &SlurmNode) -> Vec<SocketAddr> {
        match scontrol::node_address(&self.host).and_then(|host| (host, self.port).to_socket_addrs().ok()) {
            Some(addresses) => addresses.collect(),
            None => Vec::from_iter(node.srun_address.map(|ip| (ip, self.port).into())),
        }
    }
}

fn job_of(store: &TcpStore) -> io::Result<Option<String>> {
    Ok(store.get(JOB_KEY)?.map(|job| String::from_utf8_lossy(&job).replace(char::is_control, "?")))
}

pub(super) fn port_is_taken(port: u16) -> String {
    format!("port {port} is taken, by another program or by a second rank 0: set MASTER_PORT to a free one")
}

impl fmt::Display for Master {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Location::Tcp { host: self.host.clone(), port: self.port }.fmt(f)
    }
}
