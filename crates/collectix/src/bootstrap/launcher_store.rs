//! How the ranks keep a launcher that replaces them informed, through a store that it serves on loopback.
//!
//! The launcher's replacements find the members there. The launcher itself learns whether the job went on without a rank.

use std::io;
use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::notice::{NOTICE_KEY, Notice};
use crate::actor::transport::{MembersReport, OnMembers};
use crate::codec;
use crate::platform::exit::ExitDelay;
use crate::runtime::worker;
use crate::secret::{Mac, Secret};
use crate::store::{Store, TcpStore};

/// How long the store has to answer. An exit waits as long for a report that is on its way.
const TIMEOUT: Duration = Duration::from_secs(5);

/// What the launcher tells a process, as text such as `5,true,127.0.0.1:40000`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LauncherStore {
    /// Counts the processes that the launcher has started.
    pub serial: usize,
    /// Whether the process joins the running job.
    pub is_replacement: bool,
    pub address: SocketAddr,
}

/// The latest group of a process, in world ranks.
#[derive(Serialize, Deserialize)]
pub(crate) struct Membership {
    pub own: usize,
    pub epoch: u32,
    pub members: Vec<usize>,
    /// The newcomers that the group has admitted since. They may or may not have become members.
    pub admitted: Vec<usize>,
}

impl LauncherStore {
    pub(super) fn connect(self) -> io::Result<TcpStore> {
        TcpStore::connect(self.address, TIMEOUT)
    }

    /// Reports each list of members, on the worker. A report that another has overtaken is not written.
    pub(super) fn reporter(self, own: usize, secret: Secret, invitation: Option<Mac>) -> OnMembers {
        let (unwritten, writing) = (Arc::new(Mutex::new(None)), Arc::new(Mutex::new(())));
        Box::new(move |MembersReport { list, epoch, members, admitted }| {
            let membership =
                Membership { own, epoch, members: members.to_vec(), admitted: admitted.to_vec() };
            let notice = Notice { list: list.clone(), invitation };
            *unwritten.lock() = Some((codec::encode(&membership), notice.seal(&secret)));
            let (unwritten, writing, delay) =
                (Arc::clone(&unwritten), Arc::clone(&writing), ExitDelay::new(TIMEOUT));
            let (on_drop, written) = oneshot::channel();
            worker::spawn(move || {
                let _held = (writing.lock(), delay, on_drop);
                let Some((membership, notice)) = unwritten.lock().take() else { return };
                let entries = [(&*Membership::key(self.serial), &*membership), (NOTICE_KEY, &*notice)];
                if let Err(error) = self.connect().and_then(|store| store.multi_set(&entries)) {
                    tracing::warn!(target: "collectix", rank = own, %error, "cannot tell the launcher who the members are");
                }
            });
            written
        })
    }
}

impl Membership {
    /// Returns nothing for a process that has never been in a group.
    pub fn read(store: &dyn Store, serial: usize) -> Option<Self> {
        codec::decode(&mut &store.get(&Self::key(serial)).ok()??[..]).ok()
    }

    fn key(serial: usize) -> String {
        format!("collectix/process/{serial}")
    }
}

impl std::fmt::Display for LauncherStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{},{},{}", self.serial, self.is_replacement, self.address)
    }
}

impl FromStr for LauncherStore {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let [serial, is_replacement, address] = Vec::from_iter(text.split(',')).try_into().map_err(drop)?;
        let (serial, is_replacement) = (serial.parse().map_err(drop)?, is_replacement.parse().map_err(drop)?);
        Ok(Self { serial, is_replacement, address: address.parse().map_err(drop)? })
    }
}
