//! Whether a rank uses RDMA, and on which port.

use std::io;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::NAME;
use super::system::Adapter;
use crate::error::Result;
use crate::platform::environment::{Environment, invalid, parse, switch};
use crate::telemetry::announce;

static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// Whether a rank of this process has opened an adapter, so that a buffer which can be registered is worth making.
pub(crate) fn is_in_use() -> bool {
    IS_IN_USE.load(Relaxed)
}

/// What the user has chosen. The rest is chosen for them.
#[derive(Debug, Default)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "there is nothing to choose from"))]
pub(super) struct Wish {
    pub device: Option<String>,
    pub port: Option<NonZero<u8>>,
    pub gid: Option<u8>,
}

impl Wish {
    fn read(environment: &Environment) -> Result<Self> {
        Ok(Self {
            device: environment.text("COLLECTIX_RDMA_DEVICE"),
            port: environment.or(None, "COLLECTIX_RDMA_PORT", "a port's number, from 1 to 255", parse)?,
            gid: environment.or(None, "COLLECTIX_RDMA_GID", "a GID's index, from 0 to 255", parse)?,
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct RdmaSettings {
    /// Or else why this rank does not use RDMA.
    adapter: Result<Arc<Adapter>, String>,
    /// A link that cannot be set up is an error, rather than a reason for TCP.
    pub is_required: bool,
}

impl Default for RdmaSettings {
    fn default() -> Self {
        Self { adapter: Err("its settings do not ask for it".to_owned()), is_required: false }
    }
}

impl RdmaSettings {
    /// Opens the adapter if RDMA is wanted. `required` names the only type of link that may be used, if there is one.
    pub fn read(required: Option<&str>, has_tls: bool, environment: &Environment) -> Result<Self> {
        let is_required = required == Some(NAME);
        let is_preferred =
            required.is_none() && environment.or(None, "COLLECTIX_RDMA", "0 or 1", switch)? == Some(true);
        if !(is_required || is_preferred) {
            return Ok(Self::default());
        }
        let wish = Wish::read(environment)?;
        let adapter = match has_tls {
            true => Err("TLS is on, and RDMA would bypass it".to_owned()),
            false => Adapter::open(&wish),
        };
        match &adapter {
            Ok(adapter) => tracing::debug!(target: "collectix", %adapter, "RDMA is on"),
            Err(why) if is_required => {
                return Err(invalid(format!("the transport is rdma, which cannot be used: {why}")));
            }
            Err(why) => announce(None, &format!("using TCP in place of RDMA: {why}")),
        }
        IS_IN_USE.fetch_or(adapter.is_ok(), Relaxed);
        Ok(Self { adapter, is_required })
    }

    pub fn is_on(&self) -> bool {
        self.adapter.is_ok()
    }

    pub(super) fn adapter(&self) -> io::Result<&Arc<Adapter>> {
        self.adapter.as_ref().map_err(|why| io::Error::other(why.clone()))
    }
}

/// The port that a rank would use, or why there is none.
pub(crate) fn describe_port(environment: &Environment) -> Result<String, String> {
    let wish = Wish::read(environment).map_err(|error| error.to_string())?;
    Adapter::open(&wish).map(|adapter| adapter.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    const ABSENT: (&str, &str) = ("COLLECTIX_RDMA_DEVICE", "no-such-device");
    const PREFERRED: (&str, &str) = ("COLLECTIX_RDMA", "1");

    fn read(required: Option<&str>, has_tls: bool, variables: &[(&str, &str)]) -> Result<RdmaSettings> {
        let variables = variables.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
        RdmaSettings::read(required, has_tls, &Environment::new(variables))
    }

    fn reason(settings: Result<RdmaSettings>) -> String {
        settings.unwrap().adapter.unwrap_err()
    }

    #[test]
    fn it_is_off_unless_asked_for_and_yields_to_another_transport() {
        for settings in [read(None, false, &[]), read(Some("tcp"), false, &[PREFERRED])] {
            assert_eq!(reason(settings), "its settings do not ask for it");
        }
    }

    #[test]
    fn tls_turns_it_off_and_fails_a_rank_that_insists() {
        assert!(reason(read(None, true, &[PREFERRED])).contains("TLS"));
        let error = read(Some(NAME), true, &[]).unwrap_err();
        assert!(error.kind() == ErrorKind::Settings && error.to_string().contains("TLS"), "{error}");
    }

    #[test]
    fn a_missing_device_fails_only_a_rank_that_insists() {
        let why = reason(read(None, false, &[PREFERRED, ABSENT]));
        let error = read(Some(NAME), false, &[ABSENT]).unwrap_err();
        assert!(error.kind() == ErrorKind::Settings && error.to_string().contains(&why), "{error}");
    }

    #[test]
    fn a_bad_value_is_named_with_its_variable() {
        for (name, value) in
            [("COLLECTIX_RDMA", "2"), ("COLLECTIX_RDMA_PORT", "0"), ("COLLECTIX_RDMA_GID", "256")]
        {
            let error = read(None, false, &[PREFERRED, (name, value)]).unwrap_err().to_string();
            assert!(error.contains(&format!("{name}={value} is not")), "{error}");
        }
    }
}
