//! The public API, over every link. It is one binary so that it is linked once.
//!
//! `TEST_SEED=7 cargo test` draws other random cases, and `-- --ignored` runs those that need gigabytes.

#[path = "../cluster/mod.rs"]
mod cluster;
mod reference;

mod buffers;
mod cancel_safety;
mod cancelling;
mod coalesced;
mod collectives;
mod compressed;
mod executors;
mod growing;
mod huge;
mod in_flight;
mod inbox;
mod joining;
mod lanes;
mod mail;
mod mismatches;
#[cfg(target_os = "linux")]
mod no_memory;
mod numerics;
mod pairing;
mod patience;
mod pipelining;
mod refusals;
mod refused_transfers;
mod reproducible;
#[cfg(target_os = "linux")]
mod resources;
#[cfg(any(target_os = "linux", windows))]
mod shared_buffers;
mod sparse;
mod strict;
mod subgroups;
mod symmetric;
mod topology;
mod untyped;
mod values;
mod work;
