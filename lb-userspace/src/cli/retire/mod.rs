//! `nearside retire`, which disables a DaemonSet's agents and waits until their nodes are clean.
//!
//! The pinned programs keep running after an agent's pod is deleted, so the agents must remove
//! them before the DaemonSet goes.

mod objects;

use std::time::Duration;

use anyhow::{Context, bail};
use objects::{CONTAINER, DaemonSet, DaemonSetPatch, PodList};
use tokio::time::{Instant, sleep};

use super::flags::Retire;
use crate::source::api::{self, ApiError, Client};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

pub async fn run(flags: Retire) -> anyhow::Result<()> {
    let Retire { daemonset: name, credentials, timeout_seconds } = flags;
    let client = api::client(&credentials.resolve().await?, None)?;
    let deadline = Instant::now() + Duration::from_secs(timeout_seconds.into());
    let (namespace, short_name) = name.parts();
    let route = format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/{short_name}");
    let daemonset: DaemonSet = match api::get(&client, &route).await {
        Err(ApiError::Refused { code: 404, .. }) => bail!("there is no DaemonSet {name}"),
        outcome => outcome.with_context(|| format!("cannot read DaemonSet {name}"))?,
    };
    anyhow::ensure!(daemonset.runs_agent(), "DaemonSet {name} has no container named {CONTAINER}");
    let patched = api::patch(&client, &route, &DaemonSetPatch::disabling()).await;
    patched.with_context(|| format!("cannot change DaemonSet {name}"))?;
    loop {
        match api::get::<DaemonSet>(&client, &route).await {
            Ok(current) if current.is_rolled_out() => break,
            _ if Instant::now() < deadline => sleep(POLL_INTERVAL).await,
            Err(error) => return Err(error.into()),
            Ok(_) => {
                let pending = unclean_nodes(&client, namespace, &daemonset).await?;
                bail!(
                    "not every node is clean after {timeout_seconds} s; waiting for: {pending}. On a node that cannot be reached, create the file `disabled` in the state folder."
                );
            }
        }
    }
    eprintln!("every node of DaemonSet {name} is clean");
    Ok(())
}

/// Names the nodes whose pod is not yet both disabled and ready, for an error message.
async fn unclean_nodes(
    client: &Client,
    namespace: &str,
    daemonset: &DaemonSet,
) -> Result<String, ApiError> {
    let pods: PodList = api::get(client, &format!("/api/v1/namespaces/{namespace}/pods")).await?;
    let pods = pods.items.iter().flatten().filter(|pod| pod.is_controlled_by(daemonset));
    let unclean = pods.filter(|pod| !(pod.is_disabled() && pod.is_ready()));
    let nodes: Vec<_> = unclean.filter_map(|pod| pod.node_name()).collect();
    Ok(if nodes.is_empty() { "the DaemonSet's controller".into() } else { nodes.join(", ") })
}
