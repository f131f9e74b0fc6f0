//! The fields of DaemonSets and pods that `nearside retire` reads and writes.
//!
//! k8s-openapi has complete types for these objects, but the code that decodes a whole pod
//! template would make the binary much larger.

use serde::{Deserialize, Serialize};

/// The name of the agent's container.
pub const CONTAINER: &str = "nearside";
/// The environment variable of the flag `--disabled`.
const DISABLED_VARIABLE: &str = "NEARSIDE_DISABLED";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DaemonSet {
    metadata: ObjectMeta,
    spec: DaemonSetSpec,
    status: DaemonSetStatus,
}

impl DaemonSet {
    pub fn runs_agent(&self) -> bool {
        self.spec.template.spec.agent_container().is_some()
    }

    /// Whether the controller has seen the latest spec, and every node has a ready pod of that
    /// spec.
    pub fn is_rolled_out(&self) -> bool {
        let status = &self.status;
        status.observed_generation >= self.metadata.generation
            && status.updated_number_scheduled == status.desired_number_scheduled
            && status.number_ready == status.desired_number_scheduled
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ObjectMeta {
    uid: String,
    generation: u64,
    owner_references: Vec<OwnerReference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OwnerReference {
    uid: String,
    controller: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DaemonSetSpec {
    template: PodTemplateSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DaemonSetStatus {
    observed_generation: u64,
    desired_number_scheduled: u64,
    updated_number_scheduled: u64,
    number_ready: u64,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct PodTemplateSpec {
    spec: PodSpec,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    containers: Vec<Container>,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_name: Option<String>,
}

impl PodSpec {
    fn agent_container(&self) -> Option<&Container> {
        self.containers.iter().find(|container| container.name == CONTAINER)
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Container {
    name: String,
    env: Vec<EnvVar>,
}

#[derive(Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
struct EnvVar {
    name: String,
    value: String,
}

impl EnvVar {
    fn disabled() -> Self {
        Self { name: DISABLED_VARIABLE.into(), value: "true".into() }
    }
}

#[derive(Deserialize)]
pub struct PodList {
    pub items: Option<Vec<Pod>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    metadata: ObjectMeta,
    spec: PodSpec,
    status: PodStatus,
}

impl Pod {
    pub fn is_controlled_by(&self, daemonset: &DaemonSet) -> bool {
        let mut owners = self.metadata.owner_references.iter();
        owners.any(|owner| owner.controller && owner.uid == daemonset.metadata.uid)
    }

    pub fn is_disabled(&self) -> bool {
        self.spec.agent_container().is_some_and(|agent| agent.env.contains(&EnvVar::disabled()))
    }

    pub fn is_ready(&self) -> bool {
        let mut conditions = self.status.conditions.iter();
        conditions.any(|condition| condition.r#type == "Ready" && condition.status == "True")
    }

    pub fn node_name(&self) -> Option<&str> {
        self.spec.node_name.as_deref()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    conditions: Vec<PodCondition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodCondition {
    r#type: String,
    status: String,
}

/// A strategic merge patch of a DaemonSet.
#[derive(Serialize)]
pub struct DaemonSetPatch {
    spec: DaemonSetSpecPatch,
}

impl DaemonSetPatch {
    /// Builds the patch that disables the agents. It replaces all pods at once, so that an
    /// unreachable node cannot hold up the others.
    pub fn disabling() -> Self {
        let rolling_update = RollingUpdate { max_unavailable: "100%", max_surge: 0 };
        let update_strategy = UpdateStrategy { r#type: "RollingUpdate", rolling_update };
        let containers = vec![Container { name: CONTAINER.into(), env: vec![EnvVar::disabled()] }];
        let template = PodTemplateSpec { spec: PodSpec { containers, node_name: None } };
        Self { spec: DaemonSetSpecPatch { update_strategy, template } }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct DaemonSetSpecPatch {
    update_strategy: UpdateStrategy,
    template: PodTemplateSpec,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct UpdateStrategy {
    r#type: &'static str,
    rolling_update: RollingUpdate,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RollingUpdate {
    max_unavailable: &'static str,
    max_surge: u32,
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json, to_value};

    use super::*;

    #[test]
    fn the_patch_sets_only_the_update_strategy_and_the_disabled_variable() {
        let expected = json!({ "spec": {
            "updateStrategy": { "type": "RollingUpdate", "rollingUpdate": { "maxUnavailable": "100%", "maxSurge": 0 } },
            "template": { "spec": { "containers": [{ "name": "nearside", "env": [{ "name": "NEARSIDE_DISABLED", "value": "true" }] }] } },
        } });
        assert_eq!(to_value(DaemonSetPatch::disabling()).unwrap(), expected);
    }

    #[test]
    fn a_daemonset_and_its_pod_are_read_with_unknown_and_absent_fields() {
        let env = json!([{ "name": "NODE", "valueFrom": {} }, { "name": "NEARSIDE_DISABLED", "value": "true" }]);
        let spec = json!({ "containers": [{ "name": "other" }, { "name": "nearside", "env": env }], "nodeName": "n1" });
        let daemonset = |ready: u64| -> DaemonSet {
            from_value(json!({
                "metadata": { "uid": "u", "generation": 2, "creationTimestamp": null },
                "spec": { "template": { "spec": spec } },
                "status": { "observedGeneration": 2, "desiredNumberScheduled": 1, "updatedNumberScheduled": 1, "numberReady": ready },
            }))
            .unwrap()
        };
        assert!(daemonset(0).runs_agent());
        assert_eq!([0, 1].map(|ready| daemonset(ready).is_rolled_out()), [false, true]);

        let pod: Pod = from_value(json!({
            "metadata": { "ownerReferences": [{ "uid": "u", "controller": true }] },
            "spec": spec,
            "status": { "conditions": [{ "type": "Ready", "status": "True", "lastProbeTime": null }] },
        }))
        .unwrap();
        assert!(pod.is_controlled_by(&daemonset(0)) && pod.is_disabled() && pod.is_ready());
        assert_eq!(pod.node_name(), Some("n1"));
    }
}
