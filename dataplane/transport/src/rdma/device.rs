//! What all of a process's connections through one device share: registered memory and posted receives.
#![allow(unsafe_code)]

use std::{
    mem::zeroed,
    ptr::null_mut,
    sync::{Arc, OnceLock},
};

use millrace_core::buffer::{Buffer, Registration};
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use rdma_mummy_sys::*;

use super::verbs::{Owned, check};
use crate::Error;

/// How many receives all of a server's clients share, so that its memory does not grow with their number.
pub const SHARED_RECEIVES: u32 = 256;
const RECEIVE_BYTES: usize = 16 << 10;
const MAX_READ_DEPTH: u8 = 16;
/// Set in the id of a receive, whose other bits number its slot.
pub const RECEIVE: u64 = 1 << 63;

pub static WORK: Counter<1> =
    Counter::new("rdma_work_requests", "Work requests posted to RDMA devices", ["kind"]);
pub static CALLS: Counter<1> = Counter::new(
    "rdma_system_calls",
    "Calls into the kernel to register memory, or to read completion events",
    ["kind"],
);

/// Who may use registered memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Local,
    /// Any peer that is given the remote key may also read and write it.
    Remote,
}

/// The keys by which work requests name registered memory.
pub struct MemoryKeys {
    pub local: u32,
    pub remote: u32,
}

/// A shared receive queue and its slots. The fields drop in order, so the queue goes first.
pub struct SharedReceives {
    pub queue: Owned<ibv_srq>,
    pub receives: Receives,
}

/// An RDMA device. It is never freed, as `rdma_cm` never closes one.
pub struct Device {
    pub domain: Owned<ibv_pd>,
    /// How many READs one connection may have outstanding.
    pub read_depth: u8,
    has_shared_queues: bool,
    shared: OnceLock<Option<SharedReceives>>,
}

impl Device {
    /// # Safety
    /// `context` must be an identifier's device, or null.
    pub unsafe fn of(context: *mut ibv_context) -> Result<&'static Self, Error> {
        static KNOWN: Mutex<Vec<(usize, &Device)>> = Mutex::new(Vec::new());
        if context.is_null() {
            return Err(Error::Connection("no RDMA device leads there".into()));
        }
        let mut known = KNOWN.lock();
        if let Some((_, device)) = known.iter().find(|(key, _)| *key == context as usize) {
            return Ok(device);
        }
        // SAFETY: the context stays open, and the limits are plain numbers.
        let limits = unsafe {
            let mut limits: ibv_device_attr = zeroed();
            check("query the device", ibv_query_device(context, &mut limits))?;
            limits
        };
        // SAFETY: the context stays open.
        let domain = unsafe {
            let made = ibv_alloc_pd(context);
            Owned::new("make a protection domain", made, |domain| _ = ibv_dealloc_pd(domain))?
        };
        let device = Box::leak(Box::new(Self {
            domain,
            read_depth: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(1, MAX_READ_DEPTH.into())
                as u8,
            has_shared_queues: limits.max_srq > 0,
            shared: OnceLock::new(),
        }));
        known.push((context as usize, device));
        Ok(device)
    }

    /// The buffer's local and remote keys. A pooled buffer is registered once, for all peers.
    pub fn keys(&'static self, buffer: &Buffer, access: Access) -> Result<MemoryKeys, Error> {
        let is_exposed = access == Access::Remote;
        let registration =
            buffer.registration(self as *const Self as usize | usize::from(is_exposed), || {
                let mut flags = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
                if is_exposed {
                    flags |=
                        ibv_access_flags::IBV_ACCESS_REMOTE_READ | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
                }
                CALLS.with(["register"]).inc();
                // SAFETY: a buffer drops its registrations before it frees its memory, and the domain is never freed.
                let region = unsafe {
                    let made = ibv_reg_mr(
                        self.domain.raw(),
                        buffer.as_raw().cast(),
                        buffer.capacity(),
                        flags.0 as _,
                    );
                    Owned::new(
                        "register memory, for which the limit on locked memory may be too low",
                        made,
                        |region| _ = ibv_dereg_mr(region),
                    )
                };
                region.map(|region| Arc::new(region) as Registration)
            })?;
        let region: &Owned<ibv_mr> =
            registration.downcast_ref().expect("only regions are stored under a device's key");
        // SAFETY: the region is alive.
        Ok(unsafe { MemoryKeys { local: (*region.raw()).lkey, remote: (*region.raw()).rkey } })
    }

    /// The shared receive queue, if the device can make one.
    pub fn shared(&'static self) -> Option<&'static SharedReceives> {
        let make = || {
            let receives = Receives::new(self, SHARED_RECEIVES)?;
            let attr = ibv_srq_attr { max_wr: SHARED_RECEIVES, max_sge: 1, srq_limit: 0 };
            // SAFETY: the domain is never freed, and the queue is dropped before its slots.
            unsafe {
                let made = ibv_create_srq(
                    self.domain.raw(),
                    &mut ibv_srq_init_attr { srq_context: null_mut(), attr },
                );
                let queue =
                    Owned::new("make a shared receive queue", made, |queue| _ = ibv_destroy_srq(queue))?;
                for slot in 0..SHARED_RECEIVES {
                    receives.post(slot, |work, bad| ibv_post_srq_recv(queue.raw(), work, bad))?;
                }
                Ok::<_, Error>(SharedReceives { queue, receives })
            }
        };
        let warn = |error: &Error| tracing::warn!(%error, "each client gets receive buffers of its own");
        self.shared.get_or_init(|| self.has_shared_queues.then(make)?.inspect_err(warn).ok()).as_ref()
    }
}

/// Slots that messages arrive in.
pub struct Receives {
    memory: Buffer,
    key: u32,
}

impl Receives {
    pub fn new(device: &'static Device, count: u32) -> Result<Self, Error> {
        let memory = Buffer::new(count as usize * RECEIVE_BYTES);
        Ok(Self { key: device.keys(&memory, Access::Local)?.local, memory })
    }

    fn start(&self, slot: u32) -> *mut u8 {
        assert!((slot as usize) < self.memory.capacity() / RECEIVE_BYTES);
        self.memory.as_raw().wrapping_add(slot as usize * RECEIVE_BYTES)
    }

    pub fn post(
        &self,
        slot: u32,
        post: impl FnOnce(*mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32,
    ) -> Result<(), Error> {
        let mut range =
            ibv_sge { addr: self.start(slot) as u64, length: RECEIVE_BYTES as u32, lkey: self.key };
        let mut work = ibv_recv_wr {
            wr_id: RECEIVE | u64::from(slot),
            next: null_mut(),
            sg_list: &mut range,
            num_sge: 1,
        };
        WORK.with(["receive"]).inc();
        check("post a receive", post(&mut work, &mut null_mut()))
    }

    /// # Safety
    /// The slot's receive must have completed, and not been posted again.
    pub unsafe fn message(&self, slot: u32, len: u32) -> Vec<u8> {
        // SAFETY: the range is within the slot, which the device has finished with.
        unsafe { std::slice::from_raw_parts(self.start(slot), RECEIVE_BYTES.min(len as usize)) }.to_vec()
    }
}
