//! Every setting, whether it comes from a [`Builder`] or from the environment.

use std::env::{self, VarError};
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use collectix_core::call::Options;

use crate::error::{Error, ErrorKind, Result};
use crate::{Group, Work, join};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
/// The address table must fit a control message.
const MAX_RANKS: usize = 1 << 17;

/// How ranks in different processes exchange data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory where two ranks can share it, and TCP elsewhere.
    #[default]
    Auto,
    /// Shared memory, or else an error.
    Shm,
    /// TCP, even within a host.
    Tcp,
}

/// Forms a group. What is not set here is read from the environment.
///
/// | method | variable | default |
/// | --- | --- | --- |
/// | [`rank`](Self::rank) | `RANK`, `WORLD_SIZE` | a group of one |
/// | [`master`](Self::master) | `MASTER_ADDR`, `MASTER_PORT` | |
/// | [`transport`](Self::transport) | `COLLECTIX_TRANSPORT` | `auto` |
/// | [`timeout`](Self::timeout) | `COLLECTIX_TIMEOUT`, in seconds | 600 |
/// | [`reproducible`](Self::reproducible) | `COLLECTIX_REPRODUCIBLE` | `0` |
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
    master: Option<(String, u16)>,
    transport: Option<Transport>,
    timeout: Option<Duration>,
    reproducible: Option<bool>,
    dump_dir: Option<DumpDir>,
}

/// Where flight records go when a group fails.
#[derive(Clone, Debug)]
pub(crate) enum DumpDir {
    Temporary,
    At(PathBuf),
    Nowhere,
}

/// What a rank needs to find the others.
#[derive(Debug, PartialEq)]
pub(crate) struct Meeting {
    pub rank: usize,
    pub size: usize,
    pub host: String,
    pub port: u16,
    pub transport: Transport,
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
        Self { master: Some((host.into(), port)), ..self }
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
                Some(meeting) => {
                    join::processes(meeting, self.options(&PROCESS)?, self.dumps(DumpDir::Temporary)?)
                }
                None => Work::ready(Ok(self.clone().local(1)?.remove(0))),
            })
        };
        start().unwrap_or_else(|error| Work::ready(Err(error)))
    }

    /// Starts `ranks` ranks in this process. See [`local`](crate::local).
    pub fn local(self, ranks: usize) -> Result<Vec<Group>> {
        check_size("the number of ranks", ranks)?;
        join::threads(ranks, self.options(&PROCESS)?, self.dumps(DumpDir::Nowhere)?)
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
        })
    }

    /// Nothing, for a group of one.
    fn meeting(&self, environment: &Environment) -> Result<Option<Meeting>> {
        let transport = environment.or(self.transport, "COLLECTIX_TRANSPORT", "auto, shm or tcp", parse)?;
        let (rank, size) = self.rank.unzip();
        let rank = environment.or(rank, "RANK", "a whole number", parse)?;
        let size = environment.or(size, "WORLD_SIZE", "a whole number", parse)?;
        let (rank, size): (usize, usize) = match (rank, size) {
            (None, None | Some(1)) => return Ok(None),
            (Some(rank), None) => return Err(invalid(format!("RANK={rank} is set, but WORLD_SIZE is not"))),
            (None, Some(size)) => return Err(invalid(format!("WORLD_SIZE={size} is set, but RANK is not"))),
            (Some(rank), Some(size)) => (rank, size),
        };
        check_size("WORLD_SIZE", size)?;
        if rank >= size {
            return Err(invalid(format!(
                "RANK={rank} is out of range: with WORLD_SIZE={size} the last rank is {}",
                size - 1
            )));
        }
        if size == 1 {
            return Ok(None);
        }
        let (host, port) = self.master.clone().unzip();
        let missing =
            |name| invalid(format!("WORLD_SIZE={size}, but {name} is not set to say where rank 0 listens"));
        let host: String =
            environment.or(host, "MASTER_ADDR", "a host", parse)?.ok_or_else(|| missing("MASTER_ADDR"))?;
        let port = environment
            .or(port, "MASTER_PORT", "a port from 1 to 65535", parse)?
            .ok_or_else(|| missing("MASTER_PORT"))?;
        if port == 0 {
            return Err(invalid("MASTER_PORT=0 is no port that other ranks could find"));
        }
        let host = host.trim_start_matches('[').trim_end_matches(']').to_owned();
        Ok(Some(Meeting { rank, size, host, port, transport: transport.unwrap_or_default() }))
    }
}

struct Environment<'a>(&'a dyn Fn(&str) -> Result<String, VarError>);

const PROCESS: Environment = Environment(&|name| env::var(name));

impl Environment<'_> {
    /// The builder's value, or else the variable's. Space around a value is ignored, and an empty one is unset.
    fn or<T>(
        &self,
        set: Option<T>,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let text = match (set, self.0(name)) {
            (Some(value), _) => return Ok(Some(value)),
            (None, Err(VarError::NotPresent)) => return Ok(None),
            (None, Err(VarError::NotUnicode(text))) => text.to_string_lossy().into_owned(),
            (None, Ok(text)) => text,
        };
        match text.trim() {
            "" => Ok(None),
            value => {
                parse(value).map(Some).ok_or_else(|| invalid(format!("{name}={value} is not {expected}")))
            }
        }
    }
}

fn parse<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

fn switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

fn check_size(name: &str, size: usize) -> Result<()> {
    match size {
        1..=MAX_RANKS => Ok(()),
        _ => Err(invalid(format!("{name} is {size}, but a group has from 1 to {MAX_RANKS} ranks"))),
    }
}

fn invalid(why: impl Display) -> Error {
    Error::new(ErrorKind::Settings, why.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOB: [(&str, &str); 4] =
        [("RANK", "1"), ("WORLD_SIZE", "4"), ("MASTER_ADDR", "node0"), ("MASTER_PORT", "29500")];

    fn read(builder: &Builder, variables: &[(&str, &str)]) -> Result<(Options, Option<Meeting>)> {
        let lookup = |name: &str| {
            let found = variables.iter().rfind(|(key, _)| *key == name);
            found.map(|(_, value)| (*value).to_owned()).ok_or(VarError::NotPresent)
        };
        Ok((builder.options(&Environment(&lookup))?, builder.meeting(&Environment(&lookup))?))
    }

    #[test]
    fn no_variables_make_a_group_of_one() {
        assert_eq!(read(&Builder::new(), &[]).unwrap().1, None);
        assert_eq!(read(&Builder::new(), &[("RANK", "0"), ("WORLD_SIZE", "1")]).unwrap().1, None);
    }

    #[test]
    fn untidy_values_are_read_as_meant() {
        let variables = [
            ("RANK", " 1"),
            ("WORLD_SIZE", "4\r"),
            ("MASTER_ADDR", "[::1]"),
            ("MASTER_PORT", "29500\r\n"),
            ("COLLECTIX_TRANSPORT", "TCP"),
            ("COLLECTIX_TIMEOUT", " 2.5"),
            ("COLLECTIX_REPRODUCIBLE", "True"),
        ];
        let (options, meeting) = read(&Builder::new(), &variables).unwrap();
        assert_eq!(
            meeting,
            Some(Meeting { rank: 1, size: 4, host: "::1".into(), port: 29500, transport: Transport::Tcp })
        );
        assert_eq!((options.timeout, options.reproducible), (Duration::from_millis(2500), true));
    }

    #[test]
    fn the_builder_overrides_even_a_broken_variable() {
        let variables = [&JOB[..], &[("WORLD_SIZE", "two")]].concat();
        assert_eq!(
            read(&Builder::new().rank(2, 3), &variables).unwrap().1.map(|meeting| meeting.size),
            Some(3)
        );
    }

    #[test]
    fn a_bad_value_is_named_with_its_variable() {
        for (name, value, expected) in [
            ("RANK", "4", "RANK=4 is out of range: with WORLD_SIZE=4"),
            ("RANK", "-1", "RANK=-1 is not a whole number"),
            ("RANK", "", "WORLD_SIZE=4 is set, but RANK is not"),
            ("WORLD_SIZE", "", "RANK=1 is set, but WORLD_SIZE is not"),
            ("WORLD_SIZE", "two", "WORLD_SIZE=two is not a whole number"),
            ("WORLD_SIZE", "0", "WORLD_SIZE is 0"),
            ("MASTER_ADDR", "", "MASTER_ADDR is not set"),
            ("MASTER_PORT", "70000", "MASTER_PORT=70000 is not a port"),
            ("MASTER_PORT", "0", "MASTER_PORT=0"),
            ("COLLECTIX_TRANSPORT", "rdma", "COLLECTIX_TRANSPORT=rdma is not auto, shm or tcp"),
            ("COLLECTIX_TIMEOUT", "-3", "COLLECTIX_TIMEOUT=-3 is not a positive number"),
        ] {
            let error = read(&Builder::new(), &[&JOB[..], &[(name, value)]].concat()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Settings);
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
