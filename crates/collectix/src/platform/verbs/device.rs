//! Devices, their ports, and registered memory.

use std::ffi::CStr;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;
use memmap2::MmapRaw;

use super::sys::{self, Functions};
use super::{Handle, RemoteMemory, check, library};

pub(super) const ACCESS: i32 = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_REMOTE_WRITE;

/// An open device, with a protection domain of its own.
pub(crate) struct Device {
    pub(super) functions: &'static Functions,
    pub(super) domain: Handle<sys::ibv_pd>,
    pub(super) context: Handle<sys::ibv_context>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Port {
    pub number: u8,
    pub is_active: bool,
    /// RoCE, rather than InfiniBand.
    pub is_ethernet: bool,
    /// Packets must be addressed by GID, even within a subnet of InfiniBand.
    pub needs_gid: bool,
    pub megabits_per_second: u32,
    pub mtu: u32,
    pub lid: u16,
    pub gid_count: u32,
}

/// An entry of a port's table of addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gid {
    pub index: u8,
    pub address: [u8; 16],
    pub kind: GidKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

/// Returns each device's name, and opens those that are wanted.
pub(crate) fn devices(
    is_wanted: impl Fn(&str) -> bool,
) -> io::Result<Vec<(String, Option<io::Result<Device>>)>> {
    let (functions, mut count) = (library()?, 0);
    // SAFETY: it only writes the count.
    let list = unsafe { (functions.ibv_get_device_list)(&raw mut count) };
    if list.is_null() {
        // The kernel has no support for RDMA, or its modules are not loaded.
        let error = io::Error::last_os_error();
        return if error.raw_os_error() == Some(libc::ENOSYS) { Ok(Vec::new()) } else { Err(error) };
    }
    let open = |index| {
        // SAFETY: the list has this many devices until it is freed, and each name ends with a zero.
        unsafe {
            let device = *list.add(index);
            let name = CStr::from_ptr((&raw const (*device).name).cast()).to_string_lossy().into_owned();
            let opened = is_wanted(&name).then(|| Device::open(functions, device));
            (name, opened)
        }
    };
    let devices = (0..count as usize).map(open).collect();
    // SAFETY: a device that has been opened outlives the list.
    unsafe { (functions.ibv_free_device_list)(list) };
    Ok(devices)
}

impl Device {
    /// # Safety
    /// `device` must be in a list that has not been freed.
    unsafe fn open(functions: &'static Functions, device: *mut sys::ibv_device) -> io::Result<Self> {
        // SAFETY: the caller vouches for the device, and the domain is dropped before the context.
        unsafe {
            if (*device).transport_type != sys::IBV_TRANSPORT_IB {
                return Err(io::Error::other("it is neither InfiniBand nor RoCE"));
            }
            let context = Handle::new(
                "ibv_open_device",
                (functions.ibv_open_device)(device),
                functions.ibv_close_device,
            )?;
            let domain = Handle::new(
                "ibv_alloc_pd",
                (functions.ibv_alloc_pd)(context.get()),
                functions.ibv_dealloc_pd,
            )?;
            Ok(Self { functions, domain, context })
        }
    }

    pub fn ports(&self) -> io::Result<Vec<Port>> {
        let mut about = sys::ibv_device_attr::zeroed();
        // SAFETY: it only fills `about`.
        let status = unsafe { (self.functions.ibv_query_device)(self.context.get(), &raw mut about) };
        check("ibv_query_device", status)?;
        (1..=about.phys_port_cnt).map(|number| self.port(number)).collect()
    }

    fn port(&self, number: u8) -> io::Result<Port> {
        let mut about = sys::ibv_port_attr::zeroed();
        // SAFETY: it only fills `about`.
        let status =
            unsafe { (self.functions.ibv_query_port)(self.context.get(), number, (&raw mut about).cast()) };
        check("ibv_query_port", status)?;
        // Each of the two is one bit, which stands for an entry of its list.
        let entry = |list: &[u32], bit: u8| list.get(bit.trailing_zeros() as usize).copied().unwrap_or(0);
        let lanes = entry(&[1, 4, 8, 12, 2], about.active_width);
        let lane_rate =
            entry(&[2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000], about.active_speed);
        Ok(Port {
            number,
            is_active: about.state == sys::IBV_PORT_ACTIVE,
            is_ethernet: about.link_layer == sys::IBV_LINK_LAYER_ETHERNET,
            needs_gid: about.flags & sys::IBV_QPF_GRH_REQUIRED != 0,
            megabits_per_second: lanes * lane_rate,
            mtu: 128 << about.active_mtu.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096),
            lid: about.lid,
            gid_count: about.gid_tbl_len as u32,
        })
    }

    /// The entries that are in use, among the first 256. A queue pair cannot name a later one.
    pub fn gids(&self, port: &Port) -> Vec<Gid> {
        let read = |index: u8| {
            let (mut entry, size) = (sys::ibv_gid_entry::zeroed(), size_of::<sys::ibv_gid_entry>());
            let (context, query) = (self.context.get(), self.functions._ibv_query_gid_ex);
            // SAFETY: it fills at most `size` bytes.
            let status = unsafe { query(context, port.number.into(), index.into(), &raw mut entry, 0, size) };
            let kind = match entry.gid_type {
                sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
                sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
                _ => GidKind::InfiniBand,
            };
            (status == 0 && entry.gid != [0; 16]).then_some(Gid { index, address: entry.gid, kind })
        };
        (0..=u8::MAX).take(port.gid_count as usize).filter_map(read).collect()
    }
}

/// A mapping whose pages are pinned. Until this is dropped, a connected peer that knows the key can write them.
pub(crate) struct Region {
    handle: Handle<sys::ibv_mr>,
    mapping: Arc<MmapRaw>,
    _device: Arc<Device>,
}

impl Region {
    pub fn register(device: &Arc<Device>, mapping: Arc<MmapRaw>) -> io::Result<Self> {
        let Device { functions, domain, .. } = &**device;
        // SAFETY: the region keeps its mapping and its device. A raw mapping hands out no references that a peer's write
        // could invalidate.
        let handle = unsafe {
            let pointer =
                (functions.ibv_reg_mr)(domain.get(), mapping.as_mut_ptr().cast(), mapping.len(), ACCESS);
            Handle::new("ibv_reg_mr", pointer, functions.ibv_dereg_mr)?
        };
        Ok(Self { handle, mapping, _device: Arc::clone(device) })
    }

    /// What a peer must know to write the first byte.
    pub fn remote(&self) -> RemoteMemory {
        // SAFETY: the region is alive, and its keys never change.
        let key = unsafe { (*self.handle.get()).rkey };
        RemoteMemory { address: self.mapping.as_ptr().addr() as u64, key }
    }

    pub(super) fn segment(&self, bytes: &Range<usize>) -> sys::ibv_sge {
        assert!(bytes.end <= self.mapping.len(), "{bytes:?} lies outside the region");
        // SAFETY: the region is alive, and its keys never change.
        let lkey = unsafe { (*self.handle.get()).lkey };
        sys::ibv_sge {
            addr: (self.mapping.as_ptr().addr() + bytes.start) as u64,
            length: bytes.len() as u32,
            lkey,
        }
    }
}
