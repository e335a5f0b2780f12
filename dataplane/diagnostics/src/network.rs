//! Whether a node reaches the storage nodes, and how fast, over the transport that its mounts would use.

use std::{
    net::{SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use futures::{StreamExt, future::try_join_all, stream};
use millrace_client::pool::PoolClient;
use millrace_core::{
    endpoint::{Endpoint, TransportKind},
    size,
};

use crate::Finding;

const TIMEOUT: Duration = Duration::from_secs(5);
const CHUNK_BYTES: u32 = 1 << 20;
const MEASURED_FOR: Duration = Duration::from_millis(250);
/// Every address is tried, and this many are measured.
const MEASURED: usize = 8;
const STREAMS: usize = 4;

/// Connecting a UDP socket only looks the route up.
fn route_mtu(address: SocketAddr) -> Option<u32> {
    let socket = UdpSocket::bind("0.0.0.0:0").ok()?;
    socket.connect(address).ok()?;
    rustix::net::sockopt::ip_mtu(&socket).ok()
}

async fn reach(
    pool: &PoolClient,
    node: &str,
    endpoint: Endpoint,
    wants_rdma: bool,
) -> Result<String, Finding> {
    let peer = format!("{node} at {}", endpoint.address);
    let mtu = route_mtu(endpoint.address).map_or("unknown".into(), |mtu| mtu.to_string());
    let fix = "check that its storage pod runs, and the routes and firewalls on the way to that port";
    let kind = pool
        .echo(endpoint, 0, 0, TIMEOUT)
        .await
        .map_err(|reason| Finding::error("network", format!("{peer} is out of reach: {reason}"), fix))?;
    pool.echo(endpoint, CHUNK_BYTES, CHUNK_BYTES, TIMEOUT).await.map_err(|reason| {
        Finding::error(
            "mtu",
            format!("{peer} answers small requests and not large ones ({reason}); the MTU here is {mtu}"),
            "give both nodes, and every switch between them, the same MTU",
        )
    })?;
    if wants_rdma && endpoint.rdma && kind == TransportKind::Tcp {
        return Err(Finding::warning(
            "network",
            format!("{peer} offers RDMA, and only TCP reaches it"),
            "give an RDMA interface of this node an address on that network, and allow UDP port 4791",
        ));
    }
    Ok(format!(
        "{peer} over {kind}{}, MTU {mtu}",
        if endpoint.tls && kind == TransportKind::Tcp { " with TLS" } else { "" }
    ))
}

async fn bytes_per_second(
    pool: &PoolClient,
    endpoint: Endpoint,
    sent: u32,
    received: u32,
) -> Result<u64, String> {
    let began = Instant::now();
    let stream = async |_| {
        let mut bytes = 0;
        while began.elapsed() < MEASURED_FOR {
            bytes +=
                pool.echo(endpoint, sent, received, TIMEOUT).await.map(|_| u64::from(sent + received))?;
        }
        Ok::<_, String>(bytes)
    };
    Ok((try_join_all((0..STREAMS).map(stream)).await?.iter().sum::<u64>() as f64
        / began.elapsed().as_secs_f64()) as u64)
}

/// `wants_rdma` is whether this node has a device and may use it.
pub async fn examine(pool: &PoolClient, wants_rdma: bool) -> Vec<Finding> {
    let view = pool.view();
    let mut findings = Vec::new();
    let mut reached = Vec::new();
    let addresses = view.nodes.iter().flat_map(|member| {
        member
            .rails
            .iter()
            .chain(member.rails.is_empty().then_some(&member.data))
            .map(|endpoint| (&member.node, *endpoint))
    });
    let tries = stream::iter(addresses)
        .map(async |(node, endpoint)| (endpoint, reach(pool, node, endpoint, wants_rdma).await));
    for (endpoint, outcome) in tries.buffered(32).collect::<Vec<_>>().await {
        match outcome {
            Ok(way) => reached.push((way, endpoint)),
            Err(finding) => findings.push(finding),
        }
    }
    if !reached.is_empty() {
        findings.push(Finding::ok(
            "network",
            format!("{} of {} storage addresses answer", reached.len(), reached.len() + findings.len()),
        ));
    }
    let mut rates = Vec::new();
    for (way, endpoint) in reached.iter().step_by(reached.len().div_ceil(MEASURED).max(1)) {
        let both = async {
            Ok::<_, String>([
                bytes_per_second(pool, *endpoint, CHUNK_BYTES, 0).await?,
                bytes_per_second(pool, *endpoint, 0, CHUNK_BYTES).await?,
            ])
        };
        match both.await {
            Ok(both) => rates.push((way, both)),
            Err(reason) => findings.push(Finding::error(
                "bandwidth",
                format!("{way} failed under load: {reason}"),
                "check the link's error counters, and flow control",
            )),
        }
    }
    // By the median, since a node's own address is far faster than any link.
    let mut slower: Vec<u64> = rates.iter().map(|(_, [up, down])| *up.min(down)).collect();
    slower.sort_unstable();
    findings.extend(rates.iter().map(|(way, [up, down])| {
        let message = format!("{way}: sends {}/s, receives {}/s", size::display(*up), size::display(*down));
        match slower.len() > 2 && 4 * up.min(down) < slower[slower.len() / 2] {
            true => Finding::warning(
                "bandwidth",
                message,
                "this is under a quarter of the median: check that link's speed, errors and load",
            ),
            false => Finding::ok("bandwidth", message),
        }
    }));
    findings.extend(view.trouble().map(|trouble| {
        Finding::warning(
            "pool",
            trouble,
            "`millrace drives` names them, and the manual's runbooks say what to do",
        )
    }));
    findings.extend(view.archive().and_then(Result::err).map(|reason| {
        Finding::warning("archive", reason, "check the URL, the endpoint and the Secret in spec.archive")
    }));
    findings
}
