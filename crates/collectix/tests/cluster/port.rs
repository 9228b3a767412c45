//! A loopback port for rank 0.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use collectix::Builder;
use socket2::{Domain, Socket, Type};

use super::TIMEOUT;

/// On Linux a socket that is bound but not listening keeps the port from others and yet lets rank 0
/// listen on it. Elsewhere the port is merely one that was free.
pub struct Port {
    pub address: SocketAddr,
    _reservation: Option<Socket>,
}

impl Port {
    pub fn reserve() -> Self {
        Self::reserve_on(Ipv4Addr::LOCALHOST.into()).unwrap()
    }

    pub fn reserve_on(ip: IpAddr) -> std::io::Result<Self> {
        let (any, can_share) = (SocketAddr::new(ip, 0), cfg!(target_os = "linux"));
        let socket = Socket::new(Domain::for_address(any), Type::STREAM, None)?;
        socket.bind(&any.into())?;
        socket.set_reuse_address(can_share)?;
        let address = socket.local_addr()?.as_socket().unwrap();
        Ok(Self { address, _reservation: can_share.then_some(socket) })
    }

    /// The settings of a rank that meets the others here.
    pub fn builder(&self, rank: usize, size: usize) -> Builder {
        Builder::new()
            .rank(rank, size)
            .master(self.address.ip().to_string(), self.address.port())
            .timeout(TIMEOUT)
            .dump_dir(None)
    }
}
