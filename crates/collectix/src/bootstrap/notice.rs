//! The note that a job leaves in its store, by which a newcomer finds its members.
//!
//! Rank 0 writes it when the job starts, and each newcomer when it has been admitted. So no member needs the store
//! afterwards, and the note names every process that may still be running.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::settings::PeerConfig;
use super::version::Terms;
use crate::codec;
use crate::secret::{Mac, Secret};
use crate::store::Store;
use crate::transport::application::MemberList;
use crate::transport::directory::Directory;

pub(crate) const NOTICE_KEY: &str = "collectix/members";

#[derive(Serialize, Deserialize)]
pub(super) struct Notice {
    pub list: MemberList,
    /// Present if the job has no token.
    pub invitation: Option<Mac>,
}

impl Notice {
    pub fn new(config: &PeerConfig, epoch: u32, directory: &Directory) -> Self {
        let list = MemberList::new(Terms::own(config.topology.digest).0, epoch, directory);
        Self { list, invitation: Self::invitation(config, directory) }
    }

    /// The invitation of a job that has no token.
    pub fn invitation(config: &PeerConfig, directory: &Directory) -> Option<Mac> {
        config.token.is_none().then(|| directory.invitation(&config.credentials.secret))
    }

    pub fn seal(&self, secret: &Secret) -> Vec<u8> {
        codec::encode(&(self, secret.sign("members", self)))
    }

    /// A job runs as well without its note, so a failure is only logged.
    pub fn post(&self, store: io::Result<Arc<dyn Store>>, secret: &Secret) {
        if let Err(error) = store.and_then(|store| store.set(NOTICE_KEY, &self.seal(secret))) {
            tracing::warn!(target: "collectix", %error, "cannot list the members in the store, for newcomers to find");
        }
    }

    /// A note under another token gives [`io::ErrorKind::PermissionDenied`].
    pub fn read(store: &dyn Store, secret: &Secret) -> io::Result<Option<Self>> {
        let Some(bytes) = store.get(NOTICE_KEY)? else { return Ok(None) };
        match codec::decode::<(Self, Mac)>(&mut &bytes[..]) {
            Ok((notice, mac)) if secret.verify(&mac, "members", &notice) => Ok(Some(notice)),
            _ => Err(io::Error::new(io::ErrorKind::PermissionDenied, "its job has another COLLECTIX_TOKEN")),
        }
    }
}
