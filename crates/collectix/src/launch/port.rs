//! A free port for rank 0 to listen on.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use socket2::{Domain, Socket, Type};

use crate::platform::process::CAN_SHARE_PORT;

/// A loopback port. Where the system allows, it is given to nobody else while this lives.
pub(super) struct Port {
    pub(super) address: SocketAddr,
    /// Bound but never listening, so rank 0 can listen beside it.
    _reservation: Option<Socket>,
}

impl Port {
    pub(super) fn reserve() -> io::Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
        // Only after the bind, so that the port picked is not itself a shared one.
        socket.set_reuse_address(CAN_SHARE_PORT)?;
        let address = socket.local_addr()?.as_socket().expect("an IPv4 socket has an IP address");
        Ok(Self { address, _reservation: CAN_SHARE_PORT.then_some(socket) })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn rank_0_can_listen_on_the_port() {
        let port = Port::reserve().unwrap();
        let listener = TcpListener::bind(port.address).unwrap();
        let client = TcpStream::connect(port.address).unwrap();
        assert_eq!(listener.accept().unwrap().1, client.local_addr().unwrap());
    }

    #[test]
    #[cfg_attr(not(target_os = "linux"), ignore = "only Linux reserves the port")]
    fn a_reserved_port_is_given_to_nobody_else() {
        let reserved: Vec<_> = (0..100).map(|_| Port::reserve().unwrap()).collect();
        let addresses: HashSet<_> = reserved.iter().map(|port| port.address).collect();
        assert_eq!(addresses.len(), reserved.len());
        for _ in 0..5000 {
            let other = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            assert!(!addresses.contains(&other.local_addr().unwrap()));
        }
    }
}
