//! A rank's end of an observer's connection.

use std::io;
use std::sync::Arc;

use actix::Recipient;
use tokio::sync::oneshot;

use super::{Answer, PREAMBLE, Question, secret_of_key};
use crate::secret::Secret;
use crate::transport::TransportEvent;
use crate::transport::directory::Directory;
use crate::transport::inquiry::Inquiry;
use crate::transport::stream::MaybeTlsStream;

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
        let secrets = token.into_iter().chain([secret_of_key(&directory.observer_key(job_secret))]).collect();
        Self { directory, secrets, scheduler }
    }

    /// Answers one question. The preamble has been read.
    pub async fn respond(&self, stream: MaybeTlsStream) -> io::Result<()> {
        let (inquiry, question) = Inquiry::read(stream, PREAMBLE, &self.secrets).await?;
        let answer = match question {
            Question::Members => {
                let endpoints =
                    self.directory.members().map(|(peer, info)| (peer, info.endpoint.clone())).collect();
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
        inquiry.answer(&answer).await
    }
}
