//! Finds a running job, applies to its members, and starts a rank once they have admitted it.
//!
//! Any member may die meanwhile. So a newcomer applies to several at a time, and follows the job from one list of members
//! to the next.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use collectix_core::roster::Roster;
use futures::{FutureExt, StreamExt, stream};
use tokio::time::{sleep, timeout, timeout_at};

use super::actors::{Actors, Identity};
use super::contacts::Contacts;
use super::long_join::LongJoin;
use super::new_key;
use super::notice::Notice;
use super::registry::JoinError;
use super::settings::NewcomerConfig;
use super::store_source::StoreSource;
use super::version::Terms;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::net::{self, Endpoint, Reach};
use crate::platform::files;
use crate::progress::Rank;
use crate::secret::Secret;
use crate::transport::application::{self, Admission, Answer, LEASE, MemberList, Question};
use crate::transport::auth::{Authenticator, is_hangup};
use crate::transport::directory::PeerInfo;
use crate::transport::handshake::Hello;
use crate::transport::inquiry::Asker;

/// To how many members a newcomer applies at a time.
const SPONSORS: usize = 4;
/// How many addresses are asked for the members at a time.
const ASKED_AT_ONCE: usize = 64;
/// How long a member has to answer, beyond any lease.
const PATIENCE: Duration = Duration::from_secs(4);
/// The wait before the next look for the members, or the next attempt.
const PAUSE: Duration = Duration::from_millis(100);
/// When every member has refused or hung up for this long, the job has ended or does not want this process.
const GIVE_UP_AFTER: Duration = Duration::from_secs(2);

pub(crate) struct Newcomer {
    config: NewcomerConfig,
    timeout: Duration,
    deadline: Deadline,
    /// The latest members that are known.
    list: Option<MemberList>,
    /// The members at the latest admission.
    notice: Option<Notice>,
    /// Why the last attempt failed after its admission, if it did.
    setback: Option<Error>,
    long_join: LongJoin,
}

/// A member that has answered.
struct Found {
    asker: Asker,
    /// This host's address on the way to it.
    own: IpAddr,
}

/// Why no member has answered. The later variants say more.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Miss {
    Refused,
    HungUp,
    /// Another look will not help.
    Lasting(String),
    Passing(String),
}

impl Newcomer {
    pub fn new(config: NewcomerConfig, timeout: Duration) -> Self {
        let long_join =
            LongJoin::of_newcomer(format!("{} has not answered", config.source), config.rank.warn_after);
        let deadline = Deadline::after(timeout);
        Self { config, timeout, deadline, list: None, notice: None, setback: None, long_join }
    }

    pub fn long_join(&self) -> LongJoin {
        self.long_join.clone()
    }

    /// Returns a new rank, and the transitional group in which it must yet vote.
    pub async fn admission(&mut self) -> Result<(Arc<Rank>, Roster)> {
        let Ok(admitted) = timeout_at(self.deadline.instant().into(), self.apply_until_admitted()).await
        else {
            let earlier =
                self.setback.as_ref().map(|error| format!("\n  an earlier admission failed: {error}"));
            let why = format!(
                "no job admitted this process within {:?}: {}",
                self.timeout,
                self.long_join.awaited()
            );
            return Err(JoinError::new(why + &earlier.unwrap_or_default(), &[]).into());
        };
        let (listener, key, Admission { group, directory }) = admitted?;
        let network = self.config.peer.topology.network.clone();
        let roster = directory.member_with(key).and_then(|me| group.roster_of(me, network));
        let roster = roster.ok_or_else(|| JoinError::new("a member has sent a malformed admission", &[]))?;
        let identity = Identity { me: roster.peer(roster.rank), founders: 0, key };
        let NewcomerConfig { peer, rank, store, .. } = &self.config;
        let (actors, _) = Actors::start(identity, listener, peer, self.timeout)?;
        actors.give_directory(Arc::clone(&directory));
        self.notice = Some(Notice::new(peer, roster.public_id().epoch, &directory));
        let master_port = store.as_ref().and_then(StoreSource::master).map(|master| master.port);
        Ok((actors.finish(&directory, peer, rank.clone(), master_port), roster))
    }

    /// Leaves the members in the job's store for the next newcomer, now that this process is one of them.
    pub async fn finish(self) {
        let Some((notice, store)) =
            self.notice.zip(self.config.store.filter(|store| store.master().is_none()))
        else {
            return;
        };
        let post = move || notice.post(store.open_once(PATIENCE), &self.config.peer.credentials.secret);
        _ = timeout(PATIENCE / 4, blocking(post)).await;
    }

    /// Notes that the members have gone on without this process after all.
    pub async fn note_setback(&mut self, error: Error) {
        self.setback = Some(error);
        sleep(PAUSE).await;
    }

    async fn apply_until_admitted(&mut self) -> Result<(TcpListener, u64, Admission)> {
        let mut found = self.find().await?;
        loop {
            let (listener, info) = self.listen(found.own)?;
            let listener = tokio::net::TcpListener::from_std(listener).map_err(cannot_listen)?;
            let (may_be_dialled, Endpoint { machine, .. }) =
                (self.may_have_member_s_port(&info), &info.endpoint);
            let authenticator = self.config.peer.credentials.for_acceptor(info.key, *machine);
            let admission = tokio::select! {
                admission = self.apply(&mut found, &info) => admission?,
                never = turn_dials_away(&listener, &authenticator), if may_be_dialled => never,
            };
            if let Some(admission) = admission {
                return Ok((listener.into_std().map_err(cannot_listen)?, info.key, admission));
            }
        }
    }

    /// Returns nothing if this key has been admitted and left out again.
    async fn apply(&mut self, found: &mut Found, info: &PeerInfo) -> Result<Option<Admission>> {
        let mut first_sponsor = info.key;
        loop {
            self.long_join.note("the job is running, but has not called `grow` with room for it".to_owned());
            let list = self.list.clone().expect("a member has been found");
            let question = Question::Apply { job: list.job, epoch: list.epoch, info: info.clone() };
            let mut members = list.endpoints;
            let first = first_sponsor % members.len().max(1) as u64;
            members.rotate_left(first as usize);
            first_sponsor = first_sponsor.wrapping_add(SPONSORS as u64);
            let apply = |member: &Endpoint| {
                first_answer(&found.asker, member.routes_from_outside(), &question, LEASE + PATIENCE)
            };
            let answers = stream::iter(&members).map(apply).buffer_unordered(SPONSORS);
            let answer = answers.filter_map(|answer| std::future::ready(answer.ok())).next().await;
            match answer.map(|(answer, _)| answer) {
                Some(Answer::Admitted(admission)) => return Ok(Some(admission)),
                Some(Answer::TooLate) => return Ok(None),
                Some(Answer::Members(later)) if later.job == list.job => self.note_list(later),
                _ => {
                    sleep(PAUSE).await;
                    *found = self.find().await?;
                }
            }
        }
    }

    /// Whether the port may be that of a member that has died. The list of a large job does not have every member.
    fn may_have_member_s_port(&self, own: &PeerInfo) -> bool {
        let mut members = self.list.iter().flat_map(|list| &list.endpoints);
        self.config.peer.network.ports.is_some() || members.any(|member| member.port == own.endpoint.port)
    }

    /// Opens this rank's port, under a new key. It faces other machines only if the members' ports do.
    fn listen(&self, own: IpAddr) -> Result<(TcpListener, PeerInfo)> {
        let mut addresses = self.list.iter().flat_map(|list| &list.endpoints).flat_map(|it| &it.addresses);
        let reach = match addresses.all(IpAddr::is_loopback) {
            true => Reach::Machine,
            false => Reach::Cluster { proven: Some(own).filter(|own| !own.is_loopback()) },
        };
        Ok(self.config.peer.listen(reach, new_key()?).map_err(cannot_listen)?)
    }

    /// Looks until a member answers.
    async fn find(&mut self) -> Result<Found> {
        let mut hopeless_since = None;
        loop {
            let miss = match self.look().await {
                Ok(found) => return Ok(found),
                Err(miss) => miss,
            };
            let source = &self.config.source;
            let why = match &miss {
                Miss::Refused => {
                    format!(
                        "nothing listens at the addresses from {source}: the job has ended, or needs COLLECTIX_EXPECT_NEWCOMERS=1"
                    )
                }
                Miss::HungUp => format!(
                    "the members from {source} do not accept it: are COLLECTIX_TOKEN and COLLECTIX_TLS as the job has them?"
                ),
                Miss::Lasting(why) | Miss::Passing(why) => why.clone(),
            };
            if matches!(miss, Miss::Passing(_)) {
                hopeless_since = None;
            } else if hopeless_since.get_or_insert_with(Instant::now).elapsed() >= GIVE_UP_AFTER {
                return Err(JoinError::new(why, &[]).into());
            }
            self.long_join.note(why);
            sleep(PAUSE).await;
        }
    }

    /// Asks the members that are known, and those that the source names.
    async fn look(&mut self) -> Result<Found, Miss> {
        let (source, secret) = (self.config.source.clone(), self.config.peer.credentials.secret.clone());
        let contacts = blocking(move || source.read(&secret)).await.and_then(|contacts| contacts);
        let Contacts { mut addresses, job, invitation } = match contacts {
            Ok(Some(contacts)) => contacts,
            _ if self.list.is_some() && self.config.peer.token.is_some() => Contacts::default(),
            Ok(None) => return Err(Miss::Passing(format!("no job has started at {}", self.config.source))),
            Err(error) => {
                use ErrorKind::{InvalidData, InvalidInput, NotFound, PermissionDenied};
                let why =
                    format!("no job is found through {}: {}", self.config.source, files::describe(&error));
                let is_lasting =
                    [InvalidData, InvalidInput, NotFound, PermissionDenied].contains(&error.kind());
                return Err(if is_lasting { Miss::Lasting(why) } else { Miss::Passing(why) });
            }
        };
        addresses.extend(
            self.list.iter().flat_map(|list| &list.endpoints).flat_map(Endpoint::routes_from_outside),
        );
        let secret = match (invitation, &self.config.peer.token) {
            (_, Some(_)) => self.config.peer.credentials.secret.clone(),
            (Some(invitation), None) => Secret::default().derive(&invitation),
            (None, None) => return Err(Miss::Lasting("set COLLECTIX_TOKEN to the job's token".to_owned())),
        };
        let asker =
            Asker { preamble: application::PREAMBLE, secret, tls: self.config.peer.credentials.tls.clone() };
        let (answer, own) = first_answer(&asker, addresses, &Question::Members, PATIENCE).await?;
        if let Answer::Members(list) = &answer
            && let Some(why) =
                Terms::own(self.config.peer.topology.digest).mismatch(&Terms(list.version.clone()))
        {
            return Err(Miss::Lasting(why));
        }
        match answer {
            Answer::Members(list) if job.is_none_or(|job| job == list.job) => {
                self.note_list(list);
                Ok(Found { asker, own })
            }
            _ => Err(Miss::Lasting(format!("another job has taken an address from {}", self.config.source))),
        }
    }

    /// A member that has been left out still gives the list that it knew last.
    fn note_list(&mut self, list: MemberList) {
        if self.list.as_ref().is_none_or(|known| known.job != list.job || known.epoch <= list.epoch) {
            self.list = Some(list);
        }
    }
}

fn cannot_listen(why: impl Display) -> JoinError {
    JoinError::new(format!("this process cannot listen: {why}"), &[])
}

/// Begins each dial's handshake, and hangs up. That shows the members that whoever had this port before is gone, which
/// they must know before they can admit anybody. A dial that is meant for this process is made again.
async fn turn_dials_away(listener: &tokio::net::TcpListener, authenticator: &Authenticator) -> ! {
    let dials = stream::repeat(()).then(|()| net::accept(listener, || ()));
    let greet = |socket| timeout(PATIENCE, authenticator.accept::<Hello>(socket)).map(drop);
    dials.for_each_concurrent(ASKED_AT_ONCE, greet).await;
    unreachable!("the dials never end")
}

/// Asks at all the addresses, and takes the first answer.
async fn first_answer(
    asker: &Asker,
    addresses: Vec<SocketAddr>,
    question: &Question,
    limit: Duration,
) -> Result<(Answer, IpAddr), Miss> {
    let ask = async |address| match timeout(limit, asker.ask(address, question)).await {
        Ok(Ok(answered)) => Ok(answered),
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => Err(Miss::Refused),
        Ok(Err(error)) if is_hangup(&error) => Err(Miss::HungUp),
        Ok(Err(error)) if error.kind() == ErrorKind::InvalidData => {
            Err(Miss::Lasting(format!("{address}: {error}")))
        }
        Ok(Err(error)) => Err(Miss::Passing(format!("{address}: {}", files::describe(&error)))),
        Err(_) => Err(Miss::Passing(format!("{address} does not answer"))),
    };
    let (mut answers, mut worst) =
        (stream::iter(addresses).map(ask).buffer_unordered(ASKED_AT_ONCE), Miss::Refused);
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(answered) => return Ok(answered),
            Err(miss) => worst = worst.max(miss),
        }
    }
    Err(worst)
}

/// A store may be the user's own, and may hang or panic.
async fn blocking<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(job).await.map_err(io::Error::other)
}
