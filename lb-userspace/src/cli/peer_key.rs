//! `nearside create-peer-key`, which puts a random key for the peers in a Secret that has none.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow};
use base64::{Engine, engine::general_purpose::STANDARD};
use clap::Args;
use ring::rand::{SystemRandom, generate};
use serde_json::{Value, json};

use super::{input::Credentials, values::namespaced_name};
use crate::{
    cluster::Name,
    source::api::{self, ApiError},
};

/// A new key would cut every offline node off from its pool. These annotations stop Helm and Argo
/// CD from deleting a Secret that the chart of release 0.1.0 rendered, and that later charts do not
/// render.
const KEEP: [(&str, &str); 2] =
    [("helm.sh/resource-policy", "keep"), ("argocd.argoproj.io/sync-options", "Prune=false")];

#[derive(Args)]
pub struct Flags {
    /// The Secret that holds the peers' keys
    #[arg(long, env = "NEARSIDE_SECRET", value_name = "NAMESPACE/NAME", value_parser = namespaced_name)]
    secret: Name,
    #[command(flatten)]
    credentials: Credentials,
}

pub async fn run(Flags { secret: name, credentials }: Flags) -> anyhow::Result<()> {
    let client = api::client(&credentials.resolve().await?, None)?;
    let (namespace, short_name) = name.parts();
    let route = format!("/api/v1/namespaces/{namespace}/secrets/{short_name}");
    let existing: Value = match api::get(&client, &route).await {
        Err(ApiError::Refused { code: 404, .. }) => Value::Null,
        outcome => outcome.with_context(|| format!("cannot read Secret {name}"))?,
    };
    let has_keys = existing["data"]["keys"].is_string();
    let is_missing = |(key, _): &(&str, &str)| existing["metadata"]["annotations"][key].is_null();
    let annotations = BTreeMap::from_iter(KEEP.into_iter().filter(is_missing));
    if !has_keys || !annotations.is_empty() {
        let mut secret = json!({
            "apiVersion": "v1", "kind": "Secret",
            "metadata": { "name": short_name, "annotations": annotations },
        });
        if !has_keys {
            secret["data"] = json!({ "keys": STANDARD.encode(new_key()? + "\n") });
        }
        // RBAC can confine an apply to one name, which it cannot do for a POST. Each run has a
        // field manager of its own, so it gets a conflict if another run has just written a key.
        let manager = format!("nearside-{:016x}", fastrand::u64(..));
        match api::apply(&client, &route, &manager, &secret).await {
            Ok(()) if !has_keys => {
                eprintln!("Secret {name} now has a new key");
                return Ok(());
            }
            Err(ApiError::Refused { code: 409, .. }) if !has_keys => {}
            outcome => outcome.with_context(|| format!("cannot write Secret {name}"))?,
        }
    }
    eprintln!("Secret {name} keeps its keys");
    Ok(())
}

fn new_key() -> anyhow::Result<String> {
    let random = generate::<[u8; 32]>(&SystemRandom::new());
    Ok(STANDARD.encode(random.map_err(|_| anyhow!("the kernel gives no random bytes"))?.expose()))
}
