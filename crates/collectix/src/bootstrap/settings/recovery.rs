//! The settings for what a rank does about a faulty network.

use std::time::Duration;

use super::Settings;
use crate::error::Result;
use crate::platform::environment::{Environment, switch};

#[derive(Debug)]
pub(crate) struct Recovery {
    /// The timeout of the rank's calls. A silent connection is replaced well within it.
    pub timeout: Duration,
    /// Whether frames over TCP have checksums, if the user has said.
    pub checksums: Option<bool>,
    /// Whether survivors need a majority even if all the others seem to be dead.
    pub requires_majority: bool,
}

impl Settings {
    pub(super) fn recovery(&self, environment: &Environment) -> Result<Recovery> {
        let is_majority = |text: &str| match &*text.to_ascii_lowercase() {
            "survivors" => Some(false),
            "majority" => Some(true),
            _ => None,
        };
        Ok(Recovery {
            timeout: self.options(environment)?.timeout,
            checksums: environment.or(None, "COLLECTIX_CHECKSUM", "0 or 1", switch)?,
            requires_majority: environment.or(
                None,
                "COLLECTIX_QUORUM",
                "survivors or majority",
                is_majority,
            )? == Some(true),
        })
    }
}
