//! `nearside retire`: pinned hooks outlive their pod, so the agents must take them off first.

use std::time::Duration;

use anyhow::{Context, bail};
use http::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::flags::Retire;
use crate::source::api::{self, Client, Fault, call};

const CONTAINER: &str = "nearside";
const SWITCH: &str = "NEARSIDE_DISABLED";
const LOOK_EVERY: Duration = Duration::from_secs(2);

pub async fn run(Retire { daemonset, credentials, timeout_seconds }: Retire) -> anyhow::Result<()> {
    let client = api::client(&credentials.resolve().await?, None)?;
    let deadline = Instant::now() + Duration::from_secs(timeout_seconds.into());
    let (namespace, name) = daemonset.parts();
    let route = format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}");
    let found = match call(&client, Method::GET, &route, None).await {
        Err(Fault::Refused { code: 404, .. }) => bail!("there is no DaemonSet {daemonset}"),
        outcome => outcome.with_context(|| format!("cannot read DaemonSet {daemonset}"))?,
    };
    anyhow::ensure!(
        container(&found["spec"]["template"]).is_some(),
        "DaemonSet {daemonset} has no container named {CONTAINER}"
    );
    let patch = json!({ "spec": {
        "updateStrategy": { "type": "RollingUpdate", "rollingUpdate": { "maxUnavailable": "100%", "maxSurge": 0 } },
        "template": { "spec": { "containers": [{ "name": CONTAINER, "env": [{ "name": SWITCH, "value": "true" }] }] } },
    } });
    let patched = call(&client, Method::PATCH, &route, Some(patch)).await;
    patched.with_context(|| format!("cannot change DaemonSet {daemonset}"))?;
    loop {
        let lacking = match is_rolled_out(&client, &route).await {
            Ok(true) => break,
            Ok(false) if Instant::now() >= deadline => {
                unclean_nodes(&client, namespace, &found).await?
            }
            Err(fault) if Instant::now() >= deadline => return Err(fault.into()),
            _ => {
                sleep(LOOK_EVERY).await;
                continue;
            }
        };
        bail!(
            "not every node is clean after {timeout_seconds} s; waiting for: {lacking}. On a node that cannot be reached, create the file `disabled` in the state folder."
        );
    }
    eprintln!("every node of DaemonSet {daemonset} is clean");
    Ok(())
}

fn container(pod: &Value) -> Option<&Value> {
    pod["spec"]["containers"].as_array()?.iter().find(|container| container["name"] == CONTAINER)
}

async fn is_rolled_out(client: &Client, route: &str) -> Result<bool, Fault> {
    let daemonset = call(client, Method::GET, route, None).await?;
    let count = |field| daemonset["status"][field].as_u64().unwrap_or(0);
    Ok(Some(count("observedGeneration")) >= daemonset["metadata"]["generation"].as_u64()
        && ["updatedNumberScheduled", "numberReady"].map(count)
            == [count("desiredNumberScheduled"); 2])
}

async fn unclean_nodes(
    client: &Client,
    namespace: &str,
    daemonset: &Value,
) -> Result<String, Fault> {
    let pods =
        call(client, Method::GET, &format!("/api/v1/namespaces/{namespace}/pods"), None).await?;
    let any = |list: &Value, key, name: &Value, field, wanted: Value| {
        list.as_array()
            .into_iter()
            .flatten()
            .any(|item| item[key] == *name && item[field] == wanted)
    };
    let unclean = pods["items"].as_array().into_iter().flatten().filter(|pod| {
        let is_disabled = container(pod)
            .is_some_and(|c| any(&c["env"], "name", &SWITCH.into(), "value", "true".into()));
        any(
            &pod["metadata"]["ownerReferences"],
            "uid",
            &daemonset["metadata"]["uid"],
            "controller",
            true.into(),
        ) && !(is_disabled
            && any(&pod["status"]["conditions"], "type", &"Ready".into(), "status", "True".into()))
    });
    let nodes: Vec<_> = unclean.filter_map(|pod| pod["spec"]["nodeName"].as_str()).collect();
    Ok(if nodes.is_empty() { "the DaemonSet's controller".into() } else { nodes.join(", ") })
}
