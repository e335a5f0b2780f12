//! Reading a device's asynchronous events, which the kernel would otherwise queue without end.
//!
//! They are logged and counted. A connection learns of its own failure from its completions, and a listener learns that
//! its device has gone from `rdma_cm`.
#![allow(unsafe_code)]
#![cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no RDMA device"))]

use std::{ffi::CStr, io, mem::MaybeUninit};

use millrace_telemetry::metrics::Counter;
use rdma_mummy_sys::{ibv_event_type::*, *};

static EVENTS: Counter<1> = Counter::new(
    "rdma_events",
    "Events of RDMA devices: port_down, port_up, device_failed, queue_failed or other",
    ["kind"],
);

/// What an event is counted as. Its number may be one that these bindings do not know.
fn kind(number: u32) -> &'static str {
    let is_any = |kinds: &[ibv_event_type]| kinds.iter().any(|kind| *kind as u32 == number);
    if is_any(&[IBV_EVENT_PORT_ERR]) {
        "port_down"
    } else if is_any(&[IBV_EVENT_PORT_ACTIVE]) {
        "port_up"
    } else if is_any(&[IBV_EVENT_DEVICE_FATAL, IBV_EVENT_SRQ_ERR]) {
        "device_failed"
    } else if is_any(&[IBV_EVENT_CQ_ERR, IBV_EVENT_QP_FATAL, IBV_EVENT_QP_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR]) {
        "queue_failed"
    } else {
        "other"
    }
}

/// Waits for an event, and returns its number. It is acknowledged at once, since its queue cannot be destroyed before.
///
/// # Safety
/// `context` must be open.
unsafe fn next(context: *mut ibv_context) -> io::Result<u32> {
    let mut event = MaybeUninit::<ibv_async_event>::zeroed();
    // SAFETY: the event is filled before it is read, and its kind is read as a plain number.
    unsafe {
        if ibv_get_async_event(context, event.as_mut_ptr()) != 0 {
            return Err(io::Error::last_os_error());
        }
        let number = (&raw const (*event.as_ptr()).event_type).cast::<u32>().read();
        ibv_ack_async_event(event.as_mut_ptr());
        Ok(number)
    }
}

/// Starts a thread that reads the device's events until the device has gone.
///
/// # Safety
/// `context` must stay open for good.
pub unsafe fn watch(context: *mut ibv_context) -> io::Result<()> {
    // SAFETY: a device's name ends in a zero.
    let device = unsafe { CStr::from_ptr((*(*context).device).name.as_ptr()) }.to_string_lossy().into_owned();
    let context = context as usize;
    let read_all = move || {
        loop {
            // SAFETY: the caller's promise.
            match unsafe { next(context as *mut _) }.map(kind) {
                Ok(kind) => {
                    EVENTS.with([kind]).inc();
                    if kind != "other" {
                        tracing::warn!(device, kind, "an RDMA device reports an event");
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return tracing::warn!(device, %error, "an RDMA device has gone"),
            }
        }
    };
    std::thread::Builder::new().name("rdma-events".into()).spawn(read_all)?;
    Ok(())
}
