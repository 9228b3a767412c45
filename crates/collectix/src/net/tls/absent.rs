//! A build without the feature `tls`, in which neither type can be made.

use std::io;
use std::path::Path;

#[derive(Clone, Debug)]
pub(crate) enum Credentials {}

pub(crate) enum Session {}

impl Credentials {
    pub fn load(_: &Path) -> Result<Self, String> {
        Err("this program was built without collectix's feature `tls`".to_owned())
    }

    pub fn session(&self, _is_dialler: bool) -> io::Result<Session> {
        match *self {}
    }
}

impl Session {
    pub fn is_handshaking(&self) -> bool {
        match *self {}
    }

    pub fn seal(&self, _: &[u8], _: &mut Vec<u8>) {
        match *self {}
    }

    pub fn open(&self, _: &[u8]) -> io::Result<()> {
        match *self {}
    }

    pub fn read(&self, _: &mut [u8]) -> usize {
        match *self {}
    }
}
