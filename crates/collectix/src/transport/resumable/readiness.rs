//! A non-blocking socket that tokio watches only while its rank sleeps.
//!
//! If the socket stayed registered, every packet would wake a reactor thread beside the caller that is
//! already reading it. So a sleeper registers a duplicate of the descriptor, and closes that when it wakes.
//! Sleepers share the duplicate, so a socket never has more than one.

use std::io;
use std::net::TcpStream;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::Interest;

use crate::platform::fork;

/// How often a socket is looked at when it cannot be registered, as when descriptors have run out.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub(super) struct OnDemandSocket {
    pub stream: TcpStream,
    registered: Mutex<Weak<tokio::net::TcpStream>>,
}

impl OnDemandSocket {
    pub fn new(stream: TcpStream) -> Arc<Self> {
        Arc::new(Self { stream, registered: Mutex::default() })
    }

    /// Waits until the socket may be ready.
    pub async fn ready(self: Arc<Self>, interest: Interest) {
        if async { self.register()?.ready(interest).await }.await.is_err() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn register(&self) -> io::Result<Arc<tokio::net::TcpStream>> {
        let mut registered = self.registered.lock();
        if let Some(duplicate) = registered.upgrade() {
            return Ok(duplicate);
        }
        let duplicate = self.stream.try_clone()?;
        fork::withhold(&duplicate);
        let duplicate = Arc::new(tokio::net::TcpStream::from_std(duplicate)?);
        *registered = Arc::downgrade(&duplicate);
        Ok(duplicate)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::fuzz::socket_pair;

    #[tokio::test]
    async fn sleepers_share_one_descriptor_and_close_it_when_they_wake() {
        let (_peer, socket) = socket_pair();
        let socket = OnDemandSocket::new(socket.into_std().unwrap());
        let holders = || socket.registered.lock().strong_count();
        let mut sleepers: Vec<_> =
            (0..50).map(|_| Arc::clone(&socket).ready(Interest::READABLE).boxed()).collect();
        assert_eq!(holders(), 0);
        assert!(sleepers.iter_mut().all(|sleeper| sleeper.now_or_never().is_none()));
        assert_eq!(holders(), 50);
        sleepers.clear();
        assert_eq!(holders(), 0);
    }
}
