//! What the operator tells each etcd member about the others.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};

/// Which nodes should be etcd members. The operator writes it as JSON, which each member reads as it starts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EtcdMembers {
    pub members: BTreeMap<String, IpAddr>,
    /// Later for each new choice of members.
    pub chosen_unix_s: i64,
    pub client_port: u16,
    pub peer_port: u16,
    /// Permission to start an empty cluster.
    pub founding: Option<Founding>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Founding {
    /// New each time, so that the cluster and its members get new ids.
    pub token: String,
    /// Whether even a member that has data is to start empty.
    pub is_reset: bool,
}
