//! What all of a process's connections through one device share: registered memory and posted receives.
#![allow(unsafe_code)]

use std::{
    mem::zeroed,
    ptr::null_mut,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
};

use millrace_core::{buffer::Buffer, sizes::Sizes, slab::Registration};
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use rdma_mummy_sys::*;

use super::{
    alarms,
    verbs::{Owned, check},
};
use crate::Error;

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

static IS_ORDERING_RELAXED: AtomicBool = AtomicBool::new(true);

/// Says whether memory that is registered from now on lets PCIe reorder the device's writes to it. That more than doubles
/// the rate on some processors. It is safe here, since a completion still follows all the bytes before it.
pub fn set_relaxed_ordering(is_relaxed: bool) {
    IS_ORDERING_RELAXED.store(is_relaxed, Ordering::Relaxed);
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Client,
    /// A server exposes no memory, and takes its receives from the device's shared queue.
    Server,
}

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

/// The receives that all of a server's clients share, so that its memory does not grow with their number. The fields
/// drop in order, so the queue goes first.
pub struct SharedReceives {
    pub queue: Owned<ibv_srq>,
    pub receives: Receives,
    pub count: u32,
}

/// An RDMA device, as one role uses it. It is never freed. One that is removed and comes back is another `Device`.
pub struct Device {
    context: usize,
    role: Role,
    pub domain: Owned<ibv_pd>,
    /// How many READs one connection may have outstanding.
    pub read_depth: u8,
    /// Zero if it has no shared queues.
    max_shared_receives: u32,
    shared: OnceLock<Option<SharedReceives>>,
    /// How many interrupts it has for completions.
    vectors: u32,
}

/// Keeps an identifier's device open for good. `rdma_cm` would close a removed device with its last identifier, though
/// slabs are still registered with it.
///
/// # Safety
/// `id` must be alive, and bound to a device.
unsafe fn pin(id: *mut rdma_cm_id) -> Result<(), Error> {
    // SAFETY: the route begins with the identifier's own address, whose second field is the port. The new identifier
    // is destroyed only if it is of no use.
    unsafe {
        let mut address = (&raw const (*id).route).cast::<[u16; 64]>().read();
        address[1] = 0;
        let mut keeper = null_mut();
        check("make an identifier", rdma_create_id(null_mut(), &mut keeper, null_mut(), (*id).ps))?;
        check("bind", rdma_bind_addr(keeper, address.as_mut_ptr().cast()))
            .inspect_err(|_| _ = rdma_destroy_id(keeper))
    }
}

impl Device {
    /// # Safety
    /// `id` must be alive.
    pub unsafe fn of(id: *mut rdma_cm_id, role: Role) -> Result<&'static Self, Error> {
        static KNOWN: Mutex<Vec<&Device>> = Mutex::new(Vec::new());
        // SAFETY: the caller's promise.
        let context = unsafe { (*id).verbs };
        if context.is_null() {
            return Err(Error::Connection("no RDMA device leads there".into()));
        }
        let mut known = KNOWN.lock();
        let mut same = known.iter().filter(|device| device.context == context as usize);
        let is_new = same.clone().next().is_none();
        if let Some(device) = same.find(|device| device.role == role) {
            return Ok(device);
        }

        // SAFETY: the context is open, and stays so once it is pinned. The limits are plain numbers.
        let device = unsafe {
            if (*(*context).device).transport_type == ibv_transport_type::IBV_TRANSPORT_IWARP {
                return Err(Error::Connection(
                    "the device is iWARP, which Millrace uses only for TCP".into(),
                ));
            }
            let mut limits: ibv_device_attr = zeroed();
            check("query the device", ibv_query_device(context, &mut limits))?;
            let made = ibv_alloc_pd(context);
            let domain = Owned::new("make a protection domain", made, |domain| _ = ibv_dealloc_pd(domain))?;
            if is_new {
                pin(id)?;
                alarms::watch(context)?;
            }
            let read_depth = limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom);
            Self {
                context: context as usize,
                role,
                domain,
                read_depth: read_depth.clamp(1, MAX_READ_DEPTH.into()) as u8,
                max_shared_receives: if limits.max_srq > 0 { limits.max_srq_wr as u32 } else { 0 },
                shared: OnceLock::new(),
                vectors: (*context).num_comp_vectors.max(1) as u32,
            }
        };
        let device = Box::leak(Box::new(device));
        known.push(device);
        Ok(device)
    }

    /// The interrupt for a new completion queue. Queues take turns, so that no one core gets all the interrupts.
    pub fn next_vector(&self) -> i32 {
        static TURN: AtomicU32 = AtomicU32::new(0);
        (TURN.fetch_add(1, Ordering::Relaxed) % self.vectors) as i32
    }

    /// Registers the whole slab that a buffer is cut from.
    fn register(&self, buffer: &Buffer, access: Access) -> Result<Registration, Error> {
        let mut flags = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        if access == Access::Remote {
            flags |= ibv_access_flags::IBV_ACCESS_REMOTE_READ | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        }
        CALLS.with(["register"]).inc();
        let start = buffer.slab().start();
        let len = buffer.slab().bytes();
        // SAFETY: a slab drops its registrations before it is unmapped, and the domain is never freed.
        let region = unsafe {
            // Only this call takes optional flags. It leaves them out for a kernel that does not know them.
            let made = if IS_ORDERING_RELAXED.load(Ordering::Relaxed) {
                let flags = flags | ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING;
                ibv_reg_mr_iova2(self.domain.raw(), start.cast(), len, start as u64, flags.0 as _)
            } else {
                ibv_reg_mr(self.domain.raw(), start.cast(), len, flags.0 as _)
            };
            let what = "register memory, for which the limit on locked memory may be too low";
            Owned::new(what, made, |region| _ = ibv_dereg_mr(region))?
        };
        Ok(Arc::new(region))
    }

    /// The buffer's local and remote keys. Its slab is registered once, for all peers.
    pub fn keys(&'static self, buffer: &Buffer, access: Access) -> Result<MemoryKeys, Error> {
        let key = self as *const Self as usize | usize::from(access == Access::Remote);
        let registration = buffer.slab().registration(key, || self.register(buffer, access))?;
        let region: &Owned<ibv_mr> =
            registration.downcast_ref().expect("only regions are stored under a device's key");
        // SAFETY: the region is alive.
        Ok(unsafe { MemoryKeys { local: (*region.raw()).lkey, remote: (*region.raw()).rkey } })
    }

    /// The shared receive queue, if the device can make one.
    pub fn shared(&'static self) -> Option<&'static SharedReceives> {
        let make = || {
            let count = (Sizes::current().shared_receives as u32).min(self.max_shared_receives);
            let receives = Receives::new(self, count)?;
            let attr = ibv_srq_attr { max_wr: count, max_sge: 1, srq_limit: 0 };
            // SAFETY: the domain is never freed, and the queue is dropped before its slots.
            unsafe {
                let made = ibv_create_srq(
                    self.domain.raw(),
                    &mut ibv_srq_init_attr { srq_context: null_mut(), attr },
                );
                let queue =
                    Owned::new("make a shared receive queue", made, |queue| _ = ibv_destroy_srq(queue))?;
                for slot in 0..count {
                    receives.post(slot, |work, bad| ibv_post_srq_recv(queue.raw(), work, bad))?;
                }
                Ok::<_, Error>(SharedReceives { queue, receives, count })
            }
        };
        let warn = |error: &Error| tracing::warn!(%error, "each client gets receive buffers of its own");
        self.shared.get_or_init(|| (self.max_shared_receives > 0).then(make)?.inspect_err(warn).ok()).as_ref()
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
