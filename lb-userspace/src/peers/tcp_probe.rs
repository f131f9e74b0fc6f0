//! Finds out whether a peer's node is still up while its agent does not answer.

use std::{net::IpAddr, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use lb_common::{Address, Protocol};
use tokio::time::sleep;

use crate::{
    health::{Reply, dial},
    plan::Target,
};

/// Hardly anything listens on this port (RFC 863), so a probe of it disturbs no application.
const DISCARD_PORT: u16 = 9;
/// How long the peers' port gets to answer before the other addresses are tried as well.
const FALLBACK_DELAY: Duration = Duration::from_millis(100);
/// More than one pod is tried, because a network policy may hide some of them.
pub const MAX_PROBED_PODS: usize = 8;

/// Whether the node's kernel answers a TCP connection attempt, even with a refusal.
///
/// A firewall may drop the attempts on the peers' port, or all that are meant for the node itself.
/// Its pods then still answer, and an answer from any of them shows just as well that it is up.
pub async fn is_node_up(node: IpAddr, peer_port: u16, pods: Vec<IpAddr>) -> bool {
    let answers = |(ip, port, delay)| async move {
        sleep(delay).await;
        let target = Target { address: Address::new(ip, port, Protocol::Tcp), ..Target::default() };
        matches!(dial(target).await, Reply::Refuses | Reply::Answers)
    };
    let fallbacks = pods.into_iter().chain([node]).map(|ip| (ip, DISCARD_PORT, FALLBACK_DELAY));
    let attempts = fallbacks.chain([(node, peer_port, Duration::ZERO)]).map(answers);
    FuturesUnordered::from_iter(attempts).any(std::future::ready).await
}
