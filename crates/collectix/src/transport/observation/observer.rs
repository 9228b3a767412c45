//! An observer's end of its connections.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use collectix_core::dump::Dump;
use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::{Answer, Entry, PREAMBLE, Question, secret_of_key};
use crate::net::Endpoint;
use crate::net::tls::TlsConfig;
use crate::secret::Secret;
use crate::transport::auth::is_hangup;
use crate::transport::inquiry::Asker;

/// How long a rank has to answer.
const PATIENCE: Duration = Duration::from_millis(1200);

/// Why a rank gave no answer. The later variants say more.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Unanswered {
    /// It could not be asked, for this reason.
    #[error("cannot be asked: {0}")]
    Failed(String),
    /// Its time ran out.
    #[error("does not answer: it may be stopped or cut off")]
    Silent,
    /// Its host refused the connection.
    #[error("has ended: nothing listens at its address")]
    Gone,
    /// It closed the connection instead of answering.
    #[error("did not accept the question")]
    Rejected,
}

/// A job, and where each member listens, by world rank.
pub(crate) struct Members {
    pub job: u64,
    pub endpoints: Vec<(usize, Endpoint)>,
}

pub(crate) struct Observer(Asker);

impl Observer {
    pub fn with_token(token: Secret, tls: Option<TlsConfig>) -> Self {
        Self(Asker { preamble: PREAMBLE, secret: token, tls })
    }

    /// The observer of a listed rank's job. This reads the job's TLS files, if it has any.
    pub fn of(entry: &Entry) -> Result<Self, String> {
        let tls = entry.tls_folder.as_deref().map(TlsConfig::load).transpose()?;
        Ok(Self::with_token(secret_of_key(&entry.observer_key), tls))
    }

    /// Asks at all the addresses, and takes the first answer.
    pub async fn members(&self, addresses: &[SocketAddr]) -> Result<Members, Unanswered> {
        let members = |answer| match answer {
            Answer::Members { job, endpoints } => Some(Members { job, endpoints }),
            Answer::Record(_) => None,
        };
        self.ask(addresses, &Question::Members, members).await
    }

    /// The flight record of one rank of a job, with at most so many calls that have ended.
    pub async fn record(
        &self,
        (job, rank): (u64, usize),
        endpoint: &Endpoint,
        recent: usize,
    ) -> Result<Dump, Unanswered> {
        let record = |answer| {
            let Answer::Record(json) = answer else { return None };
            // Another job with the same token may have taken the port. A rank that is still starting has no job yet.
            let is_awaited = |dump: &Dump| dump.rank == rank && dump.job == format!("{job:016x}");
            Dump::from_json(json.as_bytes()).ok().filter(is_awaited)
        };
        self.ask(&endpoint.routes_from_outside(), &Question::Record { recent }, record).await
    }

    async fn ask<T>(
        &self,
        addresses: &[SocketAddr],
        question: &Question,
        understand: impl Fn(Answer) -> Option<T>,
    ) -> Result<T, Unanswered> {
        let attempt = |&address| tokio::time::timeout(PATIENCE, self.0.ask(address, question));
        let mut attempts: FuturesUnordered<_> = addresses.iter().map(attempt).collect();
        let mut failures = Vec::new();
        while let Some(outcome) = attempts.next().await {
            failures.push(match outcome.map(|answer| answer.map(|(answer, _)| understand(answer))) {
                Ok(Ok(Some(answer))) => return Ok(answer),
                Ok(Ok(None)) => Unanswered::Failed("another rank answers at its address".to_owned()),
                Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => Unanswered::Gone,
                Ok(Err(error)) if is_hangup(&error) => Unanswered::Rejected,
                Ok(Err(error)) => Unanswered::Failed(error.to_string()),
                Err(_) => Unanswered::Silent,
            });
        }
        // Some addresses of a host may lead elsewhere, so a refusal counts only if no address is silent.
        failures.retain({
            let has_silent = failures.contains(&Unanswered::Silent);
            move |failure| !has_silent || *failure != Unanswered::Gone
        });
        Err(failures.into_iter().max().unwrap_or_else(|| Unanswered::Failed("it has no address".to_owned())))
    }
}
