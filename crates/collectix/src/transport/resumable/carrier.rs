//! What carries a resumable stream for the time being: one TCP connection, or several that are striped.

use std::io::{self, IoSliceMut, Read};

use futures::future::BoxFuture;

use super::Connection;
use super::sender::Sender;
use super::socket::{Reader, Socket};
use super::striping::Striped;

/// Linux hands a write of up to this many bytes to the network interface as one packet.
const ONE_PACKET_BYTES: usize = 63 << 10;

pub(super) struct Carrier {
    sockets: Sockets,
    /// Each direction stops at its first error.
    pub cannot_send: bool,
    pub cannot_receive: bool,
}

enum Sockets {
    One(Socket),
    Striped(Box<Striped>),
}

impl Carrier {
    pub fn new(
        Connection { stream, greeting, striping, .. }: Connection,
        reader: Reader,
    ) -> io::Result<Self> {
        let socket = Socket::new(stream, &greeting, reader)?;
        let sockets = match striping {
            Some(id) => Sockets::Striped(Box::new(Striped::new(id, socket))),
            None => Sockets::One(socket),
        };
        Ok(Self { sockets, cannot_send: false, cannot_receive: false })
    }

    /// Gives the kernel all that the sender has. It is an error of kind `WouldBlock` if some is left.
    pub fn transmit(&mut self, sender: &mut Sender) -> io::Result<()> {
        let socket = match &mut self.sockets {
            Sockets::One(socket) => socket,
            Sockets::Striped(striped) => return striped.transmit(sender),
        };
        socket.flush()?;
        let is_long = sender.untransmitted() > ONE_PACKET_BYTES;
        while sender.untransmitted() > 0 {
            sender.advance(socket.write(sender.pending())?);
            socket.flush()?;
        }
        // The receiver can use a record only once all of it has arrived.
        if is_long {
            socket.push();
        }
        Ok(())
    }

    /// A future that ends when there may be room, or when `missing` more bytes may have arrived.
    pub fn ready(&mut self, for_room: bool, missing: usize) -> BoxFuture<'static, ()> {
        match &mut self.sockets {
            Sockets::One(socket) => socket.ready(for_room, missing),
            Sockets::Striped(striped) => striped.ready(for_room, missing),
        }
    }

    /// Counts the bytes that have been read without being part of the stream.
    pub fn overhead_read(&self) -> u64 {
        match &self.sockets {
            Sockets::One(_) => 0,
            Sockets::Striped(striped) => striped.ordering_bytes_read(),
        }
    }

    pub fn striped(&mut self, id: u64) -> Option<&mut Striped> {
        match &mut self.sockets {
            Sockets::Striped(striped) if striped.id == id => Some(striped),
            _ => None,
        }
    }
}

impl Read for Carrier {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        match &mut self.sockets {
            Sockets::One(socket) => socket.read(target),
            Sockets::Striped(striped) => striped.read(target),
        }
    }

    fn read_vectored(&mut self, targets: &mut [IoSliceMut]) -> io::Result<usize> {
        match &mut self.sockets {
            Sockets::One(socket) => socket.read_vectored(targets),
            Sockets::Striped(striped) => striped.read(&mut targets[0]),
        }
    }
}
