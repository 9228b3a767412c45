//! Declarations from `<infiniband/verbs.h>`. `header_check` has a C compiler compare them with that header.
//!
//! A `prefix` struct has only the first fields of the C struct, and a `whole` one has its size too. A field whose name
//! starts with `_` stands for fields that are not used. A member of a C union is a plain field, with its C path after `as`.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};

#[cfg(test)]
use super::header_check::{self as check, CType};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub fn constant_checks() -> Vec<String> {
            vec![$(format!("{} == {}", stringify!($name), $name)),*]
        }
    };
}

macro_rules! structs {
    ($($extent:ident $name:ident { $($field:ident $(as $path:literal)?: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            // SAFETY: its fields are integers, raw pointers and optional functions.
            unsafe impl bytemuck::Zeroable for $name {}

            #[cfg(test)]
            impl CType for $name {
                fn spelling() -> String {
                    concat!("struct ", stringify!($name)).to_owned()
                }
            }
        )*

        #[cfg(test)]
        pub fn struct_checks() -> Vec<String> {
            let mut checks = Vec::new();
            $(
                checks.push(check::size::<$name>(stringify!($extent)));
                $(checks.extend(check::field::<$name, $type>(
                    [$($path,)? stringify!($field)][0],
                    std::mem::offset_of!($name, $field),
                ));)*
            )*
            checks
        }
    };
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Functions { $(pub $name: unsafe extern "C" fn($($argument),*) -> $result),* }

        impl Functions {
            /// # Safety
            /// Whatever has one of these names in the library must be that function of libibverbs.
            pub unsafe fn find(library: &'static libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the caller vouches for the types, and the library stays loaded.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?),* }) }
            }
        }

        #[cfg(test)]
        pub fn function_checks() -> Vec<String> {
            vec![$(check::has_type::<unsafe extern "C" fn($($argument),*) -> $result>(
                concat!("&", stringify!($name)),
            )),*]
        }
    };
}

constants! {
    IBV_FORK_DISABLED: c_uint = 0;
    IBV_TRANSPORT_IB: c_int = 0;
    IBV_PORT_ACTIVE: c_uint = 4;
    IBV_LINK_LAYER_ETHERNET: u8 = 2;
    IBV_QPF_GRH_REQUIRED: u8 = 1;
    IBV_GID_TYPE_ROCE_V1: u32 = 1;
    IBV_GID_TYPE_ROCE_V2: u32 = 2;
    IBV_MTU_256: c_uint = 1;
    IBV_MTU_4096: c_uint = 5;
    IBV_ACCESS_LOCAL_WRITE: c_int = 1;
    IBV_ACCESS_REMOTE_WRITE: c_int = 1 << 1;
    IBV_QPT_RC: c_uint = 2;
    IBV_QPS_INIT: c_uint = 1;
    IBV_QPS_RTR: c_uint = 2;
    IBV_QPS_RTS: c_uint = 3;
    IBV_QP_STATE: c_int = 1;
    IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    IBV_QP_PORT: c_int = 1 << 5;
    IBV_QP_AV: c_int = 1 << 7;
    IBV_QP_PATH_MTU: c_int = 1 << 8;
    IBV_QP_TIMEOUT: c_int = 1 << 9;
    IBV_QP_RETRY_CNT: c_int = 1 << 10;
    IBV_QP_RNR_RETRY: c_int = 1 << 11;
    IBV_QP_RQ_PSN: c_int = 1 << 12;
    IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    IBV_QP_SQ_PSN: c_int = 1 << 16;
    IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    IBV_QP_DEST_QPN: c_int = 1 << 20;
    IBV_WR_RDMA_WRITE: c_uint = 0;
    IBV_WR_RDMA_WRITE_WITH_IMM: c_uint = 1;
    IBV_WC_SUCCESS: c_uint = 0;
    IBV_WC_RECV: c_uint = 1 << 7;
}

structs! {
    prefix ibv_device {
        _ops: [*mut c_void; 2],
        _node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
    }
    // The header's `ibv_poll_cq`, `ibv_req_notify_cq`, `ibv_post_send` and `ibv_post_recv` are inline calls of these.
    prefix ibv_context {
        _device: *mut ibv_device,
        _before_poll_cq: [*mut c_void; 11],
        poll_cq as "ops.poll_cq": Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq as "ops.req_notify_cq": Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _before_post_send: [*mut c_void; 12],
        post_send as "ops.post_send":
            Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int>,
        post_recv as "ops.post_recv":
            Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int>,
    }
    whole ibv_device_attr {
        _limits: [u64; 28],
        _max_pkeys: u16,
        _local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }
    // The struct has grown over the years. The exported `ibv_query_port` fills only these, its original fields.
    prefix ibv_port_attr {
        state: c_uint,
        _max_mtu: c_uint,
        active_mtu: c_uint,
        gid_tbl_len: c_int,
        _counters: [u32; 4],
        _pkey_tbl_len: u16,
        lid: u16,
        _subnet: [u8; 7],
        active_width: u8,
        active_speed: u8,
        _phys_state: u8,
        link_layer: u8,
        flags: u8,
    }
    whole ibv_gid_entry {
        gid as "gid.raw": [u8; 16],
        _index_and_port: u64,
        gid_type: u32,
        _ndev_ifindex: u32,
    }
    prefix ibv_pd {
        _context: *mut ibv_context,
    }
    prefix ibv_mr {
        _context_pd_addr_and_length: [usize; 4],
        _handle: u32,
        lkey: u32,
        rkey: u32,
    }
    prefix ibv_comp_channel {
        _context: *mut ibv_context,
        fd: c_int,
    }
    prefix ibv_cq {
        _context: *mut ibv_context,
    }
    prefix ibv_qp {
        _owners: [*mut c_void; 6],
        _handle: u32,
        qp_num: u32,
    }
    whole ibv_qp_init_attr {
        _qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        _srq: *mut c_void,
        max_send_wr as "cap.max_send_wr": u32,
        max_recv_wr as "cap.max_recv_wr": u32,
        max_send_sge as "cap.max_send_sge": u32,
        max_recv_sge as "cap.max_recv_sge": u32,
        _max_inline_data: u32,
        qp_type: c_uint,
        sq_sig_all: c_int,
    }
    whole ibv_ah_attr {
        dgid as "grh.dgid.raw": [u8; 16],
        _flow_label: u32,
        sgid_index as "grh.sgid_index": u8,
        hop_limit as "grh.hop_limit": u8,
        _traffic_class: u16,
        dlid: u16,
        _service_level_path_bits_and_rate: [u8; 3],
        is_global: u8,
        port_num: u8,
        _alignment: [u64; 0],
    }
    whole ibv_qp_attr {
        qp_state: c_uint,
        _cur_qp_state: c_uint,
        path_mtu: c_uint,
        _path_mig_state_and_qkey: [u32; 2],
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: c_uint,
        _cap: [u32; 5],
        ah_attr: ibv_ah_attr,
        _alt_ah_attr: ibv_ah_attr,
        _pkey_indices_and_draining: [u16; 3],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _alt_port_and_timeout: [u8; 2],
        _rate_limit: u32,
    }
    whole ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    whole ibv_send_wr {
        wr_id: u64,
        _next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: c_uint,
        _send_flags: c_uint,
        imm_data: u32,
        remote_addr as "wr.rdma.remote_addr": u64,
        rkey as "wr.rdma.rkey": u32,
        _other_operations: [u64; 9],
    }
    whole ibv_recv_wr {
        _wr_id: u64,
        _next_and_sg_list: [*mut c_void; 2],
        _num_sge: c_int,
    }
    whole ibv_wc {
        wr_id: u64,
        status: c_uint,
        opcode: c_uint,
        _vendor_err_and_byte_len: [u32; 2],
        imm_data: u32,
        _source: [u32; 5],
    }
}

/// The header's name for the original [`ibv_port_attr`], which it leaves incomplete.
pub enum _compat_ibv_port_attr {}

functions! {
    ibv_is_fork_initialized() -> c_uint;
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device) -> ();
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
    _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, c_uint) -> ();
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_wc_status_str(c_uint) -> *const c_char;
}
