//! KubeEdge: a CloudCore on the site's switch, and an EdgeCore with its MetaServer on each node.
//!
//! `cloud`, `edge` and `meta_server` are stand-ins that imitate KubeEdge 1.23. If the variables
//! `LAB_CLOUDCORE`, `LAB_EDGECORE` and `LAB_KUBEEDGE_SOURCE` are set, `real` runs KubeEdge's own
//! programs in their place. Either way, a scenario fails if an agent has crashed CloudCore.

mod cloud;
mod edge;
mod meta_server;
mod real;

use std::{process::Command, sync::Arc};

use serde_json::{Value, json};

use super::PlatformProxy;
use crate::{ApiServer, Chart, Host, Site, output};

const RBAC: &str = "rbac.authorization.k8s.io/v1";
const NAMESPACE: &str = "kubeedge";

/// How KubeEdge is set up. The default is what the manual asks for.
#[derive(Clone, Copy, Default)]
pub struct KubeEdge {
    /// The chart is not installed yet, so CloudCore has only KubeEdge's own rights.
    pub lacks_the_chart: bool,
    pub lacks_dynamic_controller: bool,
    /// CloudCore's `cloudHub.authorization`, with which it makes requests as the node.
    pub impersonates_nodes: bool,
    /// EdgeCore's feature gate `requireAuthorization`. It always gets the stand-in, because the
    /// real MetaServer accepts only tokens that edged has fetched for a pod.
    pub requires_authorization: bool,
}

/// What a scenario can do to one node's EdgeCore.
pub trait EdgeCore: PlatformProxy {
    /// Ends every watch. The store stays.
    fn restart(&self);
    /// Limits the rate from the cloud to this node.
    fn throttle(&self, bits_per_second: u32);
    /// Returns the IP bytes to and from the cloud since the last call. The stand-in estimates them.
    fn take_bytes(&self) -> u64;
    /// The path of every watch that MetaServer has been asked for.
    fn watches(&self) -> Vec<String>;
}

pub struct CloudCore(Implementation);

enum Implementation {
    StandIn(Arc<cloud::Cloud>),
    Real(real::Cloud),
}

impl CloudCore {
    pub(crate) fn start(site: &Site, settings: KubeEdge) -> Self {
        let api_server = site.api_server();
        site.apply(
            json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": NAMESPACE } }),
        );
        let account = json!({ "name": "cloudcore", "namespace": NAMESPACE });
        site.apply(json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": account }));
        if settings.impersonates_nodes {
            grant_impersonation(api_server);
        }
        if !settings.lacks_the_chart {
            Self::install_the_chart(site);
        }
        let token = api_server.token_of(NAMESPACE, "cloudcore");
        Self(match real::Programs::of_this_run().filter(|_| !settings.requires_authorization) {
            Some(programs) => {
                Implementation::Real(real::Cloud::start(site, programs, settings, token))
            }
            None => Implementation::StandIn(cloud::Cloud::start(api_server, settings, token)),
        })
    }

    /// Applies the service account and the roles of the chart's preset for KubeEdge.
    pub fn install_the_chart(site: &Site) {
        let mut helm = Command::new("helm");
        helm.args(["template", "nearside", Chart::FOLDER, "--namespace=kube-system"]);
        helm.args([
            "--set=preset=kubeedge",
            "-s=templates/rbac.yaml",
            "-s=templates/kubeedge.yaml",
        ]);
        let objects: Vec<Value> = serde_saphyr::from_multiple(&output(&mut helm)).unwrap();
        objects.iter().for_each(|object| apply_and_aggregate(site.api_server(), object));
    }

    pub(crate) fn join(&self, site: &Site, node: &Host) -> Box<dyn EdgeCore> {
        match &self.0 {
            Implementation::StandIn(cloud) => Box::new(meta_server::MetaServer::start(cloud, node)),
            Implementation::Real(cloud) => Box::new(cloud.join(site, node)),
        }
    }

    /// Stops CloudCore while `work` runs.
    pub fn stop_during(&self, site: &Site, work: impl FnOnce()) {
        match &self.0 {
            Implementation::StandIn(cloud) => cloud.stop_during(work),
            Implementation::Real(cloud) => cloud.stop_during(site, work),
        }
    }
}

impl Drop for CloudCore {
    fn drop(&mut self) {
        let harm = match &mut self.0 {
            Implementation::StandIn(cloud) => cloud.harm(),
            Implementation::Real(cloud) => cloud.harm(),
        };
        if let Some(harm) = harm.filter(|_| !std::thread::panicking()) {
            panic!("CloudCore has stopped working: {harm}");
        }
    }
}

/// The lab runs no controller that aggregates ClusterRoles, so it binds them to CloudCore itself.
fn apply_and_aggregate(api_server: &ApiServer, object: &Value) {
    api_server.apply(object);
    if object["metadata"]["labels"]["rbac/aggregate-to-cloudcore"] == "true" {
        bind(api_server, object["metadata"]["name"].as_str().unwrap(), cloud_core_account());
    }
}

fn cloud_core_account() -> Value {
    json!({ "kind": "ServiceAccount", "name": "cloudcore", "namespace": NAMESPACE })
}

fn grant(api_server: &ApiServer, name: &str, subject: Value, rules: Value) {
    let metadata = json!({ "name": name });
    api_server.apply(
        &json!({ "apiVersion": RBAC, "kind": "ClusterRole", "metadata": metadata, "rules": rules }),
    );
    bind(api_server, name, subject);
}

fn bind(api_server: &ApiServer, role: &str, subject: Value) {
    api_server.apply(&json!({
        "apiVersion": RBAC, "kind": "ClusterRoleBinding", "metadata": { "name": role },
        "roleRef": { "kind": "ClusterRole", "name": role }, "subjects": [subject],
    }));
}

/// Lets CloudCore impersonate nodes. The lab's API server has no Node authorizer, which would let
/// nodes read Services, so a role grants that instead.
fn grant_impersonation(api_server: &ApiServer) {
    let rules = json!([
        { "apiGroups": [""], "resources": ["users", "groups"], "verbs": ["impersonate"] },
        { "apiGroups": ["authorization.k8s.io"], "resources": ["subjectaccessreviews"], "verbs": ["create"] },
        { "apiGroups": ["storage.k8s.io"], "resources": ["volumeattachments"], "verbs": ["list", "watch"] },
    ]);
    grant(api_server, "lab-impersonation", cloud_core_account(), rules);
    let rules =
        json!([{ "apiGroups": [""], "resources": ["services"], "verbs": ["list", "watch"] }]);
    grant(api_server, "lab-nodes", json!({ "kind": "Group", "name": "system:nodes" }), rules);
}
