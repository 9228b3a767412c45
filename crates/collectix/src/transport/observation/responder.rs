//! A rank's end of an observer's connection.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use actix::Recipient;
use tokio::sync::oneshot;

use super::{Answer, Question, observer_key, secret_of_key};
use crate::codec;
use crate::secret::{self, Mac, Nonce, Secret};
use crate::transport::TransportEvent;
use crate::transport::directory::Directory;
use crate::transport::stream::MaybeTlsStream;

/// The longest message from an observer.
const MESSAGE_LIMIT: usize = 256;

pub(crate) struct Responder {
    directory: Arc<Directory>,
    /// An observer may prove itself with any of these.
    secrets: Vec<Secret>,
    scheduler: Recipient<TransportEvent>,
}

impl Responder {
    pub fn new(
        directory: Arc<Directory>,
        job_secret: &Secret,
        token: Option<Secret>,
        scheduler: Recipient<TransportEvent>,
    ) -> Self {
        let secrets =
            token.into_iter().chain([secret_of_key(&observer_key(job_secret, &directory))]).collect();
        Self { directory, secrets, scheduler }
    }

    /// Answers one question. The preamble has been read.
    pub async fn respond(&self, mut stream: MaybeTlsStream) -> io::Result<()> {
        let challenges: [Nonce; 2] = [codec::read(&mut stream, MESSAGE_LIMIT).await?, secret::nonce()?];
        stream.send(&codec::encode(&challenges[1])).await?;
        let (question, mac): (Question, Mac) = codec::read(&mut stream, MESSAGE_LIMIT).await?;
        let is_proof = |secret: &&Secret| secret.verify(&mac, "question", &(challenges, &question));
        let secret = self.secrets.iter().find(is_proof).ok_or(ErrorKind::PermissionDenied)?;
        let answer = match question {
            Question::Members => {
                let endpoints = self.directory.0.iter().map(|peer| peer.endpoint.clone()).collect();
                Answer::Members { job: self.directory.job(), endpoints }
            }
            Question::Record { recent } => {
                // The Scheduler takes the rank's lock, for which the Transport must never wait.
                let (reply, record) = oneshot::channel();
                self.scheduler.do_send(TransportEvent::Observed { recent, reply });
                let json = record.await.map_err(io::Error::other)?.to_json();
                Answer::Record(String::from_utf8(json).map_err(io::Error::other)?)
            }
        };
        stream.send(&codec::encode(&(&answer, secret.sign("answer", &(challenges, &answer))))).await
    }
}
