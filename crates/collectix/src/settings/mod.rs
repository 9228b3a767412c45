//! Every setting, whether it comes from a [`Builder`] or from the environment.

mod environment;
mod launcher;
mod meeting;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use collectix_core::call::{Options, Vendor};
use collectix_core::name::{self, UnknownName};

use self::environment::{Environment, PROCESS, invalid, parse, switch};
use self::meeting::Choice;
pub(crate) use self::meeting::{Meeting, has_rank, master};
use crate::bootstrap::{self, UniqueId, Venue};
use crate::error::Result;
use crate::secret::Secret;
use crate::store::Store;
use crate::{Group, Work};

/// How long a call may make no progress, unless that is set.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
/// The address table must fit a control message.
pub const MAX_RANKS: usize = 1 << 17;

/// How ranks in different processes exchange data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Transport {
    /// RingMemory memory where two ranks can share it, and TCP elsewhere.
    #[default]
    Auto,
    /// RingMemory memory, or else an error.
    Shm,
    /// TCP, even within a host.
    Tcp,
}

impl FromStr for Transport {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        name::parse("transport", &[Self::Auto, Self::Shm, Self::Tcp], text)
    }
}

/// Forms a group. What is not set here is read from the environment.
///
/// | method | variable | default |
/// | --- | --- | --- |
/// | [`rank`](Self::rank) | `RANK`, `WORLD_SIZE` | those of Open MPI, PMI, Slurm or Kubernetes, or a group of one |
/// | [`master`](Self::master) | `MASTER_ADDR`, `MASTER_PORT` | from the launcher |
/// | [`url`](Self::url) | `COLLECTIX_STORE` | `env://`, which is the master |
/// | [`token`](Self::token) | `COLLECTIX_TOKEN` | none |
/// | [`tls`](Self::tls) | `COLLECTIX_TLS` | off |
/// | [`interface`](Self::interface) | `COLLECTIX_INTERFACE` | all |
/// | [`address`](Self::address) | `COLLECTIX_ADDRESS` | the host's own, tried in turn |
/// | [`ports`](Self::ports) | `COLLECTIX_PORTS` | any |
/// | [`transport`](Self::transport) | `COLLECTIX_TRANSPORT` | `auto` |
/// | [`timeout`](Self::timeout) | `COLLECTIX_TIMEOUT`, in seconds | 600 |
/// | [`reproducible`](Self::reproducible) | `COLLECTIX_REPRODUCIBLE` | `0` |
/// | [`vendor`](Self::vendor) | `COLLECTIX_VENDOR` | `auto` |
/// | [`dump_dir`](Self::dump_dir) | `COLLECTIX_DUMP_DIR`, or `off` | a temporary folder |
///
/// ```
/// use std::time::Duration;
///
/// let group = collectix::Builder::new().timeout(Duration::from_secs(30)).init().wait()?;
/// # Ok::<(), collectix::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    rank: Option<(usize, usize)>,
    choice: Option<Choice>,
    token: Option<Secret>,
    tls: Option<PathBuf>,
    interface: Option<String>,
    address: Option<IpAddr>,
    ports: Option<RangeInclusive<u16>>,
    transport: Option<Transport>,
    timeout: Option<Duration>,
    reproducible: Option<bool>,
    vendor: Option<Vendor>,
    dump_dir: Option<DumpDir>,
}

/// Where flight records go when a group fails.
#[derive(Clone, Debug)]
pub(crate) enum DumpDir {
    Temporary,
    At(PathBuf),
    Nowhere,
}

impl Builder {
    /// A builder with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes this process rank `rank` of `size`.
    pub fn rank(self, rank: usize, size: usize) -> Self {
        Self { rank: Some((rank, size)), ..self }
    }

    /// Sets the name or address, and the port, at which rank 0 listens while the ranks meet.
    pub fn master(self, host: impl Into<String>, port: u16) -> Self {
        Self { choice: Some(Choice::Master(host.into(), port)), ..self }
    }

    /// Meets at the store that a [URL](crate::store::open) names, instead of at a master.
    ///
    /// Rank 0 serves an `env://` or `tcp://` store, unless the URL has the option `external` or torchrun's
    /// agent has that port.
    pub fn url(self, url: impl Into<String>) -> Self {
        Self { choice: Some(Choice::Url(url.into())), ..self }
    }

    /// Meets at `store`, instead of at a master. It is let go of before [`init`](Self::init) succeeds.
    ///
    /// The keys lie under `collectix/`. Any number of groups may form there one after another, and those
    /// that form at the same time each need a [`PrefixStore`](crate::store::PrefixStore).
    pub fn store(self, store: Arc<dyn Store>) -> Self {
        Self { choice: Some(Choice::Venue(Venue::Given(store))), ..self }
    }

    /// Meets the other holders of `id`, instead of at a master.
    pub fn id(self, id: UniqueId) -> Self {
        Self { choice: Some(Choice::Venue(Venue::Id(id))), ..self }
    }

    /// Makes a [`UniqueId`], which listens as [`interface`](Self::interface), [`address`](Self::address)
    /// and [`ports`](Self::ports) say.
    pub fn unique_id(&self) -> Result<UniqueId> {
        UniqueId::open(&self.network(&PROCESS)?)
    }

    /// Admits only processes that have the same token. It is never sent, and should be long and random.
    pub fn token(self, token: impl AsRef<[u8]>) -> Self {
        Self { token: Some(Secret::default().and(token.as_ref())), ..self }
    }

    /// Puts every connection between ranks under mutual TLS. This needs the feature `tls`.
    ///
    /// The folder holds `ca.crt`, `tls.crt` and `tls.key` in PEM. Any certificate that the authority has
    /// signed is admitted, whatever its names.
    pub fn tls(self, folder: impl Into<PathBuf>) -> Self {
        Self { tls: Some(folder.into()), ..self }
    }

    /// Has a job of several machines listen on this network interface alone.
    pub fn interface(self, name: impl Into<String>) -> Self {
        Self { interface: Some(name.into()), ..self }
    }

    /// Sets the address at which other machines call this one. Behind NAT it need not be its own.
    pub fn address(self, address: IpAddr) -> Self {
        Self { address: Some(address), ..self }
    }

    /// Listens only on these ports, of which each rank on a machine needs one.
    pub fn ports(self, ports: RangeInclusive<u16>) -> Self {
        Self { ports: Some(ports), ..self }
    }

    /// Restricts how data travels between processes.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// Sets how long the ranks may take to meet, and how long a call may make no progress.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Turns on [reproducible](Group::reproducible) reductions for the whole group.
    pub fn reproducible(self, reproducible: bool) -> Self {
        Self { reproducible: Some(reproducible), ..self }
    }

    /// Sets whether RCCL or NCCL may run collectives on device buffers. If one rank requires it, all must.
    pub fn vendor(self, vendor: Vendor) -> Self {
        Self { vendor: Some(vendor), ..self }
    }

    /// Sets where a rank writes its flight record when a group fails, or with `None` that it does not.
    /// By default, ranks in different processes use a new folder among the system's temporary files, and
    /// ranks in one process write nothing.
    pub fn dump_dir(self, dir: Option<PathBuf>) -> Self {
        Self { dump_dir: Some(dir.map_or(DumpDir::Nowhere, DumpDir::At)), ..self }
    }

    /// Joins the other ranks. See [`init`](crate::init).
    pub fn init(self) -> Work<Group> {
        let start = || {
            Ok(match self.meeting(&PROCESS)? {
                Some((meeting, venue)) => bootstrap::processes(
                    meeting,
                    venue,
                    self.options(&PROCESS)?,
                    self.dumps(DumpDir::Temporary)?,
                ),
                None => Work::ready(Ok(self.clone().local(1)?.remove(0))),
            })
        };
        start().unwrap_or_else(|error| Work::ready(Err(error)))
    }

    /// Starts `ranks` ranks in this process. See [`local`](crate::local).
    pub fn local(self, ranks: usize) -> Result<Vec<Group>> {
        check_size("the number of ranks", ranks)?;
        bootstrap::threads(ranks, self.options(&PROCESS)?, self.dumps(DumpDir::Nowhere)?)
    }

    /// Reads every setting as `init` would, and joins nobody. For `collectix doctor` only.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        self.meeting(&PROCESS)?;
        self.options(&PROCESS)?;
        self.dumps(DumpDir::Nowhere).map(drop)
    }

    fn dumps(&self, default: DumpDir) -> Result<DumpDir> {
        let read = |text: &str| {
            Some(if switch(text) == Some(false) { DumpDir::Nowhere } else { DumpDir::At(text.into()) })
        };
        Ok(PROCESS.or(self.dump_dir.clone(), "COLLECTIX_DUMP_DIR", "a folder", read)?.unwrap_or(default))
    }

    fn options(&self, environment: &Environment) -> Result<Options> {
        let seconds =
            |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok().filter(|time| !time.is_zero());
        let timeout =
            environment.or(self.timeout, "COLLECTIX_TIMEOUT", "a positive number of seconds", seconds)?;
        if timeout == Some(Duration::ZERO) {
            return Err(invalid("the timeout is zero, in which no call could finish"));
        }
        let reproducible = environment.or(self.reproducible, "COLLECTIX_REPRODUCIBLE", "0 or 1", switch)?;
        Ok(Options {
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
            algorithm: None,
            reproducible: reproducible == Some(true),
            vendor: environment
                .or(self.vendor, "COLLECTIX_VENDOR", "auto, off or required", parse)?
                .unwrap_or_default(),
        })
    }
}

fn check_size(name: &str, size: usize) -> Result<()> {
    match size {
        1..=MAX_RANKS => Ok(()),
        _ => Err(invalid(format!("{name} is {size}, but a group has from 1 to {MAX_RANKS} ranks"))),
    }
}
