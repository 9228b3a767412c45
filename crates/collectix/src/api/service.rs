//! What a long-lived service needs of a group: patience, isolation from its clients, and news of a failure.

use collectix_core::call::Options;
use collectix_core::engine::Request;
use futures::FutureExt;

use super::Group;
use super::memory::{NOTHING, Pair};
use crate::error::{Error, ErrorKind};

/// # Services
impl Group {
    /// A clone whose calls wait for a peer for as long as that peer is alive, however late its call comes.
    ///
    /// The [timeout](Self::with_timeout) then bounds only a peer's silence: one that is stopped or cut off is named within
    /// it. A death, a mismatch and a departure fail a call as usual. [`agree`](Self::agree) and [`shrink`](Self::shrink)
    /// keep their timeout.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let groups = collectix::Builder::new().timeout(Duration::from_secs(1)).local(2)?;
    /// let request = groups[0].patient().recv([0], 1, 7);
    /// std::thread::sleep(Duration::from_millis(1500));
    /// groups[1].send([42], 0, 7).wait()?;
    /// assert_eq!(request.wait()?, [42]);
    /// # Ok::<(), collectix::Error>(())
    /// ```
    #[must_use]
    pub fn patient(&self) -> Self {
        self.with(Options { is_patient: true, ..self.options })
    }

    /// A clone whose sends and receives fail alone. A peer that dies, leaves or times out fails only the messages to and
    /// from it, with [`PeerLost`](ErrorKind::PeerLost) or [`Timeout`](ErrorKind::Timeout), and the group stays healthy. An
    /// inbox, a receive from any rank and [`failed`](Self::failed) go on with the other members, and do not report the loss.
    ///
    /// A call that is not made on such a clone still fails the group on all its members. So a server and its clients should
    /// all use one, and a client should await its answers with a receive from the server. Collectives need every member, and
    /// are not affected.
    ///
    /// ```
    /// let [server, client, gone] = collectix::local(3)?.try_into().unwrap();
    /// let server = server.isolated();
    /// drop(gone);
    /// assert_eq!(server.send([1], 2, 0).wait().unwrap_err().ranks(), [2]);
    ///
    /// let sent = server.send([1], 1, 0);
    /// assert_eq!(client.recv([0], 0, 0).wait()?, [1]);
    /// # sent.wait()?;
    /// # Ok::<(), collectix::Error>(())
    /// ```
    #[must_use]
    pub fn isolated(&self) -> Self {
        self.with(Options { is_isolated: true, ..self.options })
    }

    /// Ends with the group's error once the group has failed, so that a service can race it against its own work.
    ///
    /// While the future exists, this rank also looks out for the other members. The group fails if one of them dies, or if
    /// one that this rank has a link to is silent for the timeout, though no call may need it. A member that drops its
    /// groups has left, which is no failure.
    ///
    /// The future does not keep the group open. If this rank drops the group, it ends with [`ErrorKind::Cancelled`].
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> collectix::Result<()> {
    /// let groups = collectix::local(2)?;
    /// groups[1].abort();
    /// tokio::select! {
    ///     error = groups[0].failed() => assert_eq!(error.ranks(), [1]),
    ///     () = std::future::pending() => unreachable!("the service's own work"),
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// This is cancel safe. Dropping the future only ends the lookout, and a later one gets the same error.
    #[track_caller]
    pub fn failed(&self) -> impl Future<Output = Error> + Send + Unpin + use<> {
        let watch =
            self.patient().start(Ok(Request::Watch), Pair(NOTHING, NOTHING), |_, result| result.map(drop));
        let dropped = || {
            Error::new(ErrorKind::Cancelled, "failed: this rank has dropped the group, which had not failed")
        };
        watch.map(move |result| result.err().unwrap_or_else(dropped))
    }
}
