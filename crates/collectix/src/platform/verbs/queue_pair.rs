//! A reliably connected queue pair that makes RDMA writes, with its completion queue and completion channel.

use std::ffi::{CStr, c_int};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use bytemuck::Zeroable;
use serde::{Deserialize, Serialize};

use super::device::ACCESS;
use super::{Device, Gid, Handle, Port, Region, check, sys};

/// A packet is sent again after 4.096 µs × 2^16, or 0.27 s. So a dead path breaks the queue pair in about two seconds.
const TIMEOUT_EXPONENT: u8 = 16;
/// Seven could be asked for, but Soft-RoCE takes that to mean no limit.
const RETRIES: u8 = 6;
/// Stands for no limit on the retries for a receiver that is not ready.
const NOT_READY_RETRIES: u8 = 7;
/// Stands for a pause of 0.64 ms before a receiver that was not ready is tried again.
const NOT_READY_PAUSE: u8 = 12;
const HOP_LIMIT: u8 = 64;
/// A packet's sequence number has 24 bits.
const SEQUENCE_MASK: u32 = (1 << 24) - 1;

/// All that a peer must know to connect to a queue pair.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Address {
    is_ethernet: bool,
    needs_gid: bool,
    lid: u16,
    gid: [u8; 16],
    mtu: u32,
    number: u32,
    first_packet: u32,
    /// The start of its region.
    pub memory: RemoteMemory,
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RemoteMemory {
    pub address: u64,
    pub key: u32,
}

impl RemoteMemory {
    pub fn at(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }
}

/// An RDMA write. The peer's adapter makes the writes of a queue pair in order.
#[derive(Clone, Debug)]
pub(crate) struct WorkRequest {
    /// Comes back in its [`Completion::Written`].
    pub id: u64,
    /// Bytes of the queue pair's own region.
    pub from: Range<usize>,
    pub to: RemoteMemory,
    /// Gives the peer a [`Completion::Immediate`] once the bytes are there.
    pub immediate: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Completion {
    /// The peer's adapter has acknowledged the write with this id.
    Written(u64),
    /// A write of the peer has arrived with this value.
    Immediate(u32),
}

/// The fields are dropped in this order, which is the one that the library needs.
pub(crate) struct QueuePair {
    handle: Handle<sys::ibv_qp>,
    completions: Handle<sys::ibv_cq>,
    channel: Handle<sys::ibv_comp_channel>,
    region: Region,
    device: Arc<Device>,
    port: u8,
    gid_index: u8,
    pub address: Address,
}

impl QueuePair {
    /// It takes `depth` writes at a time, and as many immediate values before they are polled.
    pub fn new(
        device: &Arc<Device>,
        (port, gid): (&Port, &Gid),
        region: Region,
        depth: u32,
    ) -> io::Result<Self> {
        let Device { functions, domain, context } = &**device;
        // A late packet for an earlier queue pair of the same number is then out of sequence.
        let first_packet = getrandom::u32()? & SEQUENCE_MASK;
        // SAFETY: each object is made from live ones, and is dropped before them, here as in the struct.
        let (channel, completions, handle) = unsafe {
            let channel = (functions.ibv_create_comp_channel)(context.get());
            let channel =
                Handle::new("ibv_create_comp_channel", channel, functions.ibv_destroy_comp_channel)?;
            let queue =
                (functions.ibv_create_cq)(context.get(), 2 * depth as c_int, null_mut(), channel.get(), 0);
            let queue = Handle::new("ibv_create_cq", queue, functions.ibv_destroy_cq)?;
            let mut wanted = sys::ibv_qp_init_attr {
                send_cq: queue.get(),
                recv_cq: queue.get(),
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                qp_type: sys::IBV_QPT_RC,
                sq_sig_all: 1,
                ..Zeroable::zeroed()
            };
            let pair = (functions.ibv_create_qp)(domain.get(), &raw mut wanted);
            let pair = Handle::new("ibv_create_qp", pair, functions.ibv_destroy_qp)?;
            (channel, queue, pair)
        };
        let Port { is_ethernet, needs_gid, lid, mtu, .. } = *port;
        // SAFETY: the queue pair is alive, and its number never changes.
        let (number, memory) = (unsafe { (*handle.get()).qp_num }, region.remote());
        let (device, gid_index, gid) = (Arc::clone(device), gid.index, gid.address);
        let address = Address { is_ethernet, needs_gid, lid, gid, mtu, number, first_packet, memory };
        let this =
            Self { handle, completions, channel, region, device, port: port.number, gid_index, address };
        this.initialise(depth)?;
        Ok(this)
    }

    fn initialise(&self, depth: u32) -> io::Result<()> {
        rustix::fs::fcntl_setfl(self, rustix::fs::OFlags::NONBLOCK)?;
        let attributes = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_INIT,
            port_num: self.port,
            qp_access_flags: ACCESS as u32,
            ..Zeroable::zeroed()
        };
        self.modify(attributes, sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS)?;
        (0..depth).try_for_each(|_| self.expect_immediate())
    }

    /// On RoCE this waits for the kernel to find the route and the peer's Ethernet address.
    pub fn connect(&self, peer: &Address) -> io::Result<()> {
        let own = &self.address;
        if own.is_ethernet != peer.is_ethernet {
            return Err(io::Error::other("one port is InfiniBand and the other is RoCE"));
        }
        let is_global = own.is_ethernet || own.needs_gid || peer.needs_gid || own.gid[..8] != peer.gid[..8];
        let path = sys::ibv_ah_attr {
            dgid: peer.gid,
            sgid_index: self.gid_index,
            hop_limit: HOP_LIMIT,
            dlid: peer.lid,
            is_global: is_global.into(),
            port_num: self.port,
            ..Zeroable::zeroed()
        };
        let ready_to_receive = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_RTR,
            ah_attr: path,
            path_mtu: (peer.mtu.clamp(256, own.mtu) / 128).ilog2(),
            dest_qp_num: peer.number,
            rq_psn: peer.first_packet & SEQUENCE_MASK,
            max_dest_rd_atomic: 1,
            min_rnr_timer: NOT_READY_PAUSE,
            ..Zeroable::zeroed()
        };
        let path = sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU | sys::IBV_QP_DEST_QPN | sys::IBV_QP_RQ_PSN;
        self.modify(ready_to_receive, path | sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER)?;
        let ready_to_send = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_RTS,
            sq_psn: own.first_packet,
            timeout: TIMEOUT_EXPONENT,
            retry_cnt: RETRIES,
            rnr_retry: NOT_READY_RETRIES,
            max_rd_atomic: 1,
            ..Zeroable::zeroed()
        };
        let retries = sys::IBV_QP_TIMEOUT | sys::IBV_QP_RETRY_CNT | sys::IBV_QP_RNR_RETRY;
        self.modify(ready_to_send, retries | sys::IBV_QP_SQ_PSN | sys::IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Moves to the attributes' state, and sets those in `mask`.
    fn modify(&self, mut attributes: sys::ibv_qp_attr, mask: c_int) -> io::Result<()> {
        let modify = self.device.functions.ibv_modify_qp;
        // SAFETY: the attributes hold no pointer.
        check("ibv_modify_qp", unsafe {
            modify(self.handle.get(), &raw mut attributes, sys::IBV_QP_STATE | mask)
        })
    }

    pub fn post(&self, WorkRequest { id, from, to, immediate }: WorkRequest) -> io::Result<()> {
        let mut segment = self.region.segment(&from);
        let mut request = sys::ibv_send_wr {
            wr_id: id,
            sg_list: &raw mut segment,
            // Some adapters take a segment's length of zero to mean 2 GiB.
            num_sge: (!from.is_empty()).into(),
            opcode: if immediate.is_some() {
                sys::IBV_WR_RDMA_WRITE_WITH_IMM
            } else {
                sys::IBV_WR_RDMA_WRITE
            },
            imm_data: immediate.unwrap_or(0).to_be(),
            remote_addr: to.address,
            rkey: to.key,
            ..Zeroable::zeroed()
        };
        let (post, mut refused) = (self.table().post_send.ok_or(ErrorKind::Unsupported)?, null_mut());
        // SAFETY: the provider copies the request. The adapter reads only the region, which outlives the queue pair.
        check("ibv_post_send", unsafe { post(self.handle.get(), &raw mut request, &raw mut refused) })
    }

    /// Each immediate value uses up a receive request, which needs no memory.
    fn expect_immediate(&self) -> io::Result<()> {
        let (mut request, mut refused) = (sys::ibv_recv_wr::zeroed(), null_mut());
        let post = self.table().post_recv.ok_or(ErrorKind::Unsupported)?;
        // SAFETY: the provider copies the request, which names no memory.
        check("ibv_post_recv", unsafe { post(self.handle.get(), &raw mut request, &raw mut refused) })
    }

    /// Takes every completion that there is. An error means that the queue pair is broken. The completions that came
    /// before it have been handled.
    pub fn poll(&self, handle: &mut dyn FnMut(Completion)) -> io::Result<()> {
        let poll = self.table().poll_cq.ok_or(ErrorKind::Unsupported)?;
        let (mut batch, mut outcome) = ([sys::ibv_wc::zeroed(); 16], Ok(()));
        loop {
            // SAFETY: it fills no more entries than the batch has.
            let count = unsafe { poll(self.completions.get(), batch.len() as c_int, batch.as_mut_ptr()) };
            let count = usize::try_from(count).map_err(|_| io::Error::other("ibv_poll_cq has failed"))?;
            for entry in &batch[..count] {
                if entry.status != sys::IBV_WC_SUCCESS {
                    outcome = outcome.and_then(|()| Err(io::Error::other(self.describe(entry.status))));
                } else if entry.opcode & sys::IBV_WC_RECV != 0 {
                    outcome = outcome.and_then(|()| self.expect_immediate());
                    handle(Completion::Immediate(u32::from_be(entry.imm_data)));
                } else {
                    handle(Completion::Written(entry.wr_id));
                }
            }
            if count < batch.len() {
                return outcome;
            }
        }
    }

    /// Has the next completion put an event on the channel, which makes this queue pair's descriptor readable.
    pub fn request_event(&self) -> io::Result<()> {
        let request = self.table().req_notify_cq.ok_or(ErrorKind::Unsupported)?;
        // SAFETY: the completion queue is alive.
        check("ibv_req_notify_cq", unsafe { request(self.completions.get(), 0) })
    }

    /// Takes an event from the channel, or fails with [`ErrorKind::WouldBlock`].
    pub fn take_event(&self) -> io::Result<()> {
        let (functions, mut queue, mut context) = (self.device.functions, null_mut(), null_mut());
        // SAFETY: the channel is alive, and serves only this completion queue. Destroying that would wait for ever
        // for an event that has not been acknowledged.
        unsafe {
            if (functions.ibv_get_cq_event)(self.channel.get(), &raw mut queue, &raw mut context) != 0 {
                return Err(io::Error::last_os_error());
            }
            (functions.ibv_ack_cq_events)(queue, 1);
        }
        Ok(())
    }

    fn table(&self) -> &sys::ibv_context {
        // SAFETY: the context is alive, and the declared part of it is not written once the device is open.
        unsafe { &*self.device.context.get() }
    }

    fn describe(&self, status: u32) -> String {
        // SAFETY: it returns a static string for any number.
        unsafe { CStr::from_ptr((self.device.functions.ibv_wc_status_str)(status)) }
            .to_string_lossy()
            .into_owned()
    }
}

/// The completion channel.
impl AsFd for QueuePair {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel lives.
        unsafe { BorrowedFd::borrow_raw((*self.channel.get()).fd) }
    }
}

impl AsRawFd for QueuePair {
    fn as_raw_fd(&self) -> c_int {
        self.as_fd().as_raw_fd()
    }
}
