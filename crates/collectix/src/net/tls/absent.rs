//! The TLS types of a build without the feature `tls`. Neither can be constructed.

use std::io;
use std::path::Path;

#[derive(Clone, Debug)]
pub(crate) enum TlsConfig {}

pub(crate) enum TlsSession {}

impl TlsConfig {
    pub fn load(_: &Path) -> Result<Self, String> {
        Err("this program was built without collectix's feature `tls`".to_owned())
    }

    pub fn session(&self, _is_dialler: bool) -> io::Result<TlsSession> {
        match *self {}
    }
}

impl TlsSession {
    pub fn is_handshaking(&self) -> bool {
        match *self {}
    }

    pub fn encrypt(&self, _: &[u8], _: &mut Vec<u8>) {
        match *self {}
    }

    pub fn decrypt(&self, _: &[u8]) -> io::Result<()> {
        match *self {}
    }

    pub fn read(&self, _: &mut [u8]) -> usize {
        match *self {}
    }
}
