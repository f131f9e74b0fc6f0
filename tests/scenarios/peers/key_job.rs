//! The Job that makes the peers' key, with the chart's own RBAC. The scenarios run its command in
//! place of a kubelet.

use std::{fs, process::Stdio};

use nearside_lab::{ApiServer, Chart, Site, eventually, eventually_eq, output};
use serde_json::{Value, json};

const SECRET: &str = "/api/v1/namespaces/kube-system/secrets/nearside-peers";
const JOBS: &str = "/apis/batch/v1/namespaces/kube-system/jobs";

fn keys(site: &Site) -> String {
    site.api_server().get(SECRET).unwrap()["data"]["keys"].as_str().unwrap().into()
}

/// Runs a Job's command until it succeeds, as new RBAC rules take a moment to apply.
fn run(site: &Site, job: &Value) {
    eventually("the Job succeed", || {
        let outcome = site.job_command(job).output().unwrap();
        outcome.status.success().then_some(()).ok_or(outcome)
    });
}

fn is_allowed(site: &Site, account: &str, verb: &str, secret: &str) -> bool {
    let review = json!({
        "apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview",
        "spec": {
            "user": format!("system:serviceaccount:kube-system:{account}"),
            "resourceAttributes": {
                "namespace": "kube-system", "resource": "secrets", "name": secret, "verb": verb,
            },
        },
    });
    let route = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
    let verdict = site.api_server().request("POST", route, review.to_string()).unwrap();
    serde_json::from_str::<Value>(&verdict).unwrap()["status"]["allowed"] == true
}

#[test]
fn the_manifests_job_makes_one_random_key_and_may_touch_no_other_secret() {
    let (site, manifest) = (Site::with_api_server(), Chart::manifest());
    let of_kind = |kind: &str| manifest.iter().find(|object| object["kind"] == kind);
    let (job, daemonset) = (of_kind("Job").unwrap(), of_kind("DaemonSet").unwrap());
    let volume = &daemonset["spec"]["template"]["spec"]["volumes"][0]["secret"];
    assert_eq!(
        [&volume["secretName"], &volume["optional"]],
        [&json!("nearside-peers"), &json!(true)]
    );
    assert_eq!(of_kind("Secret"), None);
    let apply_and_run = || {
        manifest.iter().for_each(|object| site.apply(object.clone()));
        run(&site, job);
        keys(&site)
    };
    let first = apply_and_run();
    assert_eq!(apply_and_run(), first);

    // Kubernetes may start several pods for one Job. Only one of them writes a key.
    site.api_server().request("DELETE", SECRET, String::new()).unwrap();
    let mut command = site.job_command(job);
    let pods = [(); 4].map(|()| command.stderr(Stdio::piped()).spawn().unwrap());
    let said = pods.map(|pod| String::from_utf8(pod.wait_with_output().unwrap().stderr).unwrap());
    let count = |text| said.iter().filter(|line| line.contains(text)).count();
    assert_eq!([count("now has a new key"), count("keeps its keys")], [1, 3], "{said:?}");
    assert!(keys(&site) != first && first.len() == 60, "{first}");

    for verb in ["get", "list", "watch", "create", "update", "patch", "delete"] {
        assert!(!is_allowed(&site, "nearside", verb, "nearside-peers"), "{verb}");
        for secret in ["", "another"] {
            assert!(!is_allowed(&site, "nearside-peer-key", verb, secret), "{verb} {secret:?}");
        }
    }
}

#[test]
fn the_key_of_release_0_1_0_survives_helm_upgrades() {
    let site = Site::with_api_server();
    // This stands in for the chart of 0.1.0, which had the Secret among its objects.
    let (old_chart, old_keys) = (site.file("chart"), "dGhlLWtleS1vZi1yZWxlYXNlLTAuMS4wCg==");
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": { "name": "nearside-peers" },
        "data": { "keys": old_keys },
    });
    fs::create_dir_all(old_chart.join("templates")).unwrap();
    fs::write(old_chart.join("Chart.yaml"), "apiVersion: v2\nname: nearside\nversion: 0.1.0")
        .unwrap();
    fs::write(old_chart.join("templates/peer-key.yaml"), secret.to_string()).unwrap();
    output(site.helm("install").arg(old_chart));

    let mut upgrade = site.helm("upgrade");
    upgrade.args([Chart::FOLDER, "--timeout=60s", &format!("--set=apiServer={}", ApiServer::URL)]);
    let mut upgrading = site.switch.spawn("helm", &mut upgrade);
    let hook =
        eventually("the hook", || site.api_server().get(&format!("{JOBS}/nearside-keep-peer-key")));
    run(&site, &hook);
    site.complete_job("nearside-keep-peer-key");
    eventually_eq(|| upgrading.has_exited(), true);
    assert!(upgrading.log().contains("STATUS: deployed"));

    // A later upgrade needs no hook, and replaces the Job instead of changing it.
    let run_the_only_job = || {
        let jobs = site.api_server().get(JOBS).unwrap();
        let [job] = &jobs["items"].as_array().unwrap()[..] else { panic!("{jobs}") };
        run(&site, job);
        assert_eq!(keys(&site), old_keys);
    };
    run_the_only_job();
    output(upgrade.arg("--set=image.tag=next"));
    run_the_only_job();
}
