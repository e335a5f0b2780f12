//! Testing the storage network, for diagnosis. The errors are only ever shown, so they are text.

use std::{collections::BTreeSet, time::Duration};

use futures::future::join_all;
use millrace_core::{
    buffer::Buffer,
    endpoint::{Endpoint, TransportKind},
    ids::DriveId,
    record,
};
use millrace_protocol::target::{Operation, Reply, Request};

use super::PoolClient;

/// An idle client keeps connections to no more nodes than this.
const NODES_REACHED: usize = 16;

impl PoolClient {
    /// Connects to storage nodes all over the pool, and returns the transports chosen, or the first failure if there
    /// are nodes and none can be reached.
    pub async fn reach_nodes(&self) -> Result<BTreeSet<TransportKind>, String> {
        let view = self.view();
        let spread = view.nodes.iter().step_by(view.nodes.len().div_ceil(NODES_REACHED).max(1));
        let endpoints: Vec<Endpoint> = spread.map(|node| node.data).collect();
        let outcomes =
            join_all(endpoints.iter().map(|endpoint| self.common.peers.connection(*endpoint))).await;
        match outcomes.first() {
            Some(Err(error)) if outcomes.iter().all(Result::is_err) => Err(error.to_string()),
            _ => Ok(outcomes.iter().flatten().map(|connection| connection.kind()).collect()),
        }
    }

    /// Sends a storage node `sent` bytes and has it send back `len`, with no drive involved. Returns the transport.
    pub async fn echo(
        &self,
        endpoint: Endpoint,
        sent: u32,
        len: u32,
        limit: Duration,
    ) -> Result<TransportKind, String> {
        let mut payload = Buffer::new(sent as usize);
        payload.fill(0);
        let head = record::message(&Request {
            drive: DriveId(Default::default()),
            operation: Operation::Echo { len },
            sender: None,
        });
        let request = millrace_transport::Request {
            head,
            payload: Some(payload.into()),
            reply_capacity: len as usize,
            landing: None,
        };

        let reply =
            self.common.peers.call(endpoint, request, limit).await.map_err(|error| error.to_string())?;
        if let Reply::Err(error) = record::decode(&reply.head).map_err(|error| error.to_string())? {
            return Err(error.to_string());
        }
        Ok(self.common.peers.connection(endpoint).await.map_err(|error| error.to_string())?.kind())
    }
}
