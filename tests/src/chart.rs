//! The chart and the plain manifest, for scenarios that have an API server but no kubelet.

use std::{path::Path, process::Command};

use serde_json::{Value, json};

use crate::{ApiServer, Site, nearside, objects_in};

pub struct Chart;

impl Chart {
    pub const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/chart");

    /// The objects of the plain manifest, with the lab's API server filled in.
    pub fn manifest() -> Vec<Value> {
        let objects = json!(objects_in(&Path::new(Self::FOLDER).with_file_name("nearside.yaml")));
        let text = objects.to_string().replace("https://api-server.invalid", ApiServer::URL);
        serde_json::from_str(&text).unwrap()
    }
}

/// Gives `command` the arguments and the literal variables of a workload's container.
pub fn container_command(workload: &Value, mut command: Command) -> Command {
    let container = &workload["spec"]["template"]["spec"]["containers"][0];
    let list = |field| container[field].as_array().into_iter().flatten();
    let variables =
        list("env").filter_map(|entry| entry["name"].as_str().zip(entry["value"].as_str()));
    command.args(list("args").map(|word| word.as_str().unwrap())).envs(variables);
    command
}

impl Site {
    /// Returns `helm VERB` for the release `nearside` on this site's API server.
    pub fn helm(&self, verb: &str) -> Command {
        let mut helm = self.switch.command("helm");
        helm.args([verb, "nearside", "--namespace=kube-system"]);
        helm.env("KUBECONFIG", self.api_server().admin_kubeconfig()).env("HOME", self.file("home"));
        helm
    }

    /// Reports that a Job has succeeded, as the Job controller does.
    pub fn complete_job(&self, name: &str) {
        let (time, met) =
            ("2030-01-01T00:00:00Z", |kind| json!({ "type": kind, "status": "True" }));
        let status = json!({
            "apiVersion": "batch/v1", "kind": "Job",
            "metadata": { "name": name, "namespace": "kube-system" },
            "status": {
                "startTime": time, "completionTime": time, "succeeded": 1,
                "conditions": [met("SuccessCriteriaMet"), met("Complete")],
            },
        });
        self.api_server().report("job-controller", &status);
    }

    /// Returns a token of the service account that a workload's pods run under.
    fn token_of(&self, workload: &Value) -> String {
        let account = workload["spec"]["template"]["spec"]["serviceAccountName"].as_str().unwrap();
        self.api_server().token_of("kube-system", account)
    }

    /// Returns the command of a Job's pod, with the rights of the pod's service account.
    pub fn job_command(&self, job: &Value) -> Command {
        let token = self.token_of(job);
        let kubeconfig =
            self.api_server().kubeconfig_with("job", |_, user| user["token"] = token.into());
        let mut command = container_command(job, self.switch.command(nearside()));
        command.env("NEARSIDE_KUBECONFIG", kubeconfig);
        command
    }
}
