//! Generated bindings for the Container Storage Interface and the kubelet's plugin registration.

pub mod v1 {
    tonic::include_proto!("csi.v1");
}

pub mod registration {
    tonic::include_proto!("pluginregistration");
}
