//! What a running rank lists of itself, so that an observer or a newcomer on its host finds it with no argument.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::PREAMBLE;
use crate::codec;
use crate::net::{Endpoint, interfaces};
use crate::platform::listing;
use crate::secret::Mac;

/// No more is read of an entry.
const MAX_BYTES: u64 = 64 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub job: u64,
    pub rank: usize,
    pub endpoint: Endpoint,
    pub observer_key: Mac,
    /// What a newcomer proves itself with, if the job has no token.
    pub invitation: Option<Mac>,
    /// The port at which rank 0 served the job's store, if it did.
    pub master_port: Option<u16>,
    pub tls_folder: Option<PathBuf>,
    /// The launcher's name for its run, if that is `collectix run`.
    pub launch: Option<String>,
    /// Where the rank's flight records go, unless they are off.
    pub dump_dir: Option<PathBuf>,
}

impl Entry {
    /// Lists the rank for as long as the file is open.
    pub fn publish(mut self) -> io::Result<File> {
        // Only a path that is text can be encoded.
        for path in [&mut self.tls_folder, &mut self.dump_dir] {
            path.take_if(|path| path.to_str().is_none());
        }
        listing::publish(&[&PREAMBLE[..], &codec::encode(&self)].concat())
    }

    /// The ranks that share this process's network, in the order of their jobs and ranks. This blocks.
    pub fn list() -> io::Result<Vec<Self>> {
        let read = |file: File| -> Option<Self> {
            let mut bytes = Vec::new();
            file.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
            codec::decode(&mut bytes.strip_prefix(&PREAMBLE)?).ok()
        };
        let machine = interfaces::machine();
        let entries = listing::open_all()?.filter_map(read).filter(|entry| entry.endpoint.machine == machine);
        Ok(BTreeMap::from_iter(entries.map(|entry| ((entry.job, entry.rank), entry))).into_values().collect())
    }
}
