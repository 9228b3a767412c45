//! What the fuzz targets run. Each function takes any bytes, and panics only on a bug.
//!
//! A harness lies beside the private code that it tries. Its sockets are its own, on loopback.

use std::net::{Ipv4Addr, TcpListener, TcpStream};

use tokio::runtime::{Builder, Runtime};

pub use crate::api::fuzz::values;
pub use crate::bootstrap::fuzz::control;
pub use crate::store::tcp::fuzz::store;
pub use crate::transport::resumable::fuzz::resumption;
pub use crate::transport::shm::fuzz::ring;
pub use crate::transport::tcp::fuzz::tcp;

thread_local! {
    pub(crate) static RUNTIME: Runtime = Builder::new_current_thread().enable_all().build().unwrap();
    static LISTENER: TcpListener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
}

/// Two connected sockets, of which the second belongs to the current runtime.
pub(crate) fn socket_pair() -> (TcpStream, tokio::net::TcpStream) {
    LISTENER.with(|listener| {
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let far = listener.accept().unwrap().0;
        near.set_nodelay(true).unwrap();
        // Closing by a reset, since lingering connections would soon use up the ports.
        for socket in [&near, &far] {
            socket2::SockRef::from(socket).set_linger(Some(std::time::Duration::ZERO)).unwrap();
        }
        far.set_nonblocking(true).unwrap();
        (near, tokio::net::TcpStream::from_std(far).unwrap())
    })
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

    fn seeded(target: fn(&[u8]), cases: u32, longest: usize) {
        // Tags and lengths are small numbers, so those get further.
        let input = vec(prop_oneof![0..4_u8, any::<u8>()], 0..longest);
        let config = Config { cases, failure_persistence: None, ..Config::default() };
        let mut runner =
            TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::default()));
        let run = |input: Vec<u8>| {
            target(&input);
            Ok(())
        };
        runner.run(&input, run).unwrap();
    }

    #[test]
    fn any_control_message_is_read_or_refused() {
        seeded(super::control, 1500, 40);
    }

    #[test]
    fn a_ring_withstands_scribbles() {
        seeded(super::ring, 300, 600);
    }

    #[test]
    fn the_store_withstands_any_queries() {
        seeded(super::store, 300, 200);
    }

    #[test]
    fn frames_survive_any_cuts_in_a_stream() {
        seeded(super::tcp, 200, 200);
    }

    #[test]
    fn a_stream_survives_any_breaks_and_flipped_bits() {
        seeded(super::resumption, 300, 400);
    }

    #[test]
    fn any_rows_and_values_are_read_or_refused() {
        seeded(super::values, 500, 100);
    }
}
