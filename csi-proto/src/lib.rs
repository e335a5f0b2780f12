//! Generated bindings for the Container Storage Interface and the kubelet's plugin registration.
//!
//! The files in `proto/` have only the parts of those interfaces that Millrace uses, with their names and field numbers.
//! A field that they leave out is dropped on arrival. Secrets are left out on purpose, so they can never be logged. The
//! cost is that a call or a field must be copied from the specification before it can be used.

/// The CSI's Identity, Controller and Node services.
pub mod v1 {
    tonic::include_proto!("csi.v1");
}

/// The service through which the kubelet learns of a plugin.
pub mod registration {
    tonic::include_proto!("pluginregistration");
}
