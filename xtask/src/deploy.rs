//! Checks the chart, the manifest and the CI workflow, without a cluster.

use std::{env, fs, process::Command};

use anyhow::ensure;

use crate::{
    build::VERSION,
    dist::chart,
    shell::{Run, command, step, workspace},
    tools,
};

pub const CHART: &str = "deploy/chart";
pub const CLEANUP_SCRIPT: &str = "deploy/nearside-cleanup.sh";
pub const MANIFEST: &str = "deploy/nearside.yaml";
pub const UNIT: &str = "deploy/nearside.service";
const WORKFLOW: &str = ".github/workflows/ci.yaml";
const PLACEHOLDER: &str = "--set=apiServer=https://api-server.invalid";
const HEADER: &str = "\
# Rendered from deploy/chart by `UPDATE_GOLDEN=1 cargo xtask test --deploy`.
# Replace the API server's address everywhere before you apply it. To remove it, follow
# docs/install.md: deleting it leaves the programs on every node.
";
const EXAMPLE_VALUES: [&str; 4] =
    ["openyurt/values", "kubeedge/values", "kubeedge/values-authorized", "site-address/values"];
/// Pairs of chart values and a text that the chart must render for them.
const RENDERED: &[(&str, &str)] = &[
    (r#"peers.enabled="auto""#, "value: nearby"),
    (r#"peers.enabled=true"#, "- create-peer-key"),
    (r#"peers.enabled=true"#, "value: /run/peers/keys"),
    (r#"peers.enabled=true,peers.existingSecret="ours""#, r#"secretName: "ours""#),
    (r#"preset="openyurt",apiServer="""#, "http://127.0.0.1:10261"),
    (r#"preset="openyurt""#, "type: OnDelete"),
    (r#"preset="openyurt",maxUnavailable=3"#, r#"apps.openyurt.io/max-unavailable: "3""#),
    (r#"preset="openyurt""#, r#"openyurt.io/is-edge-worker: "true""#),
    (r#"preset="kubeedge",apiServer="""#, "http://127.0.0.1:10550"),
    (r#"preset="kubeedge""#, r#"node-role.kubernetes.io/edge: """#),
    (r#"preset="kubeedge""#, "operator: NotIn"),
    (r#"preset="kubeedge",edgeOnly=false"#, "--api-server=https://192.0.2.1"),
    (r#"preset="k3s",apiServer="""#, "https://127.0.0.1:6444"),
    (r#"preset="k3s""#, r#"path: "/run/k3s/containerd""#),
    (r#"runtimeSocket="unix:///run/crio/crio.sock""#, "/run/runtime/crio.sock"),
    (r#"flags={"max-flows":2000000}"#, "--max-flows=2000000"),
    (r#"flags={"follow-udp":false}"#, "--follow-udp=false"),
    (r#"flags={"default-locality":["node","any"]}"#, "--default-locality=node,any"),
    (r#"flags={"healthz-bind-address":"0.0.0.0:9"}"#, "0.0.0.0:9,127.0.0.1:10356"),
    (r#"controller.nodeSelector={"site":"cloud"}"#, "site: cloud"),
    (r#"flags={"pool-address-hosts":"240-243"}"#, "=240-243\"\n          resources:"),
    (r#"podLabels={"team":"edge"}"#, "team: edge"),
    (r#"flags={"packet-path":"off","max-flow":null}"#, "--packet-path=off"),
    (r#"flags={"log-format":"$(FORMAT)"}"#, "--log-format=$(FORMAT)"),
    (
        r#"image.digest="sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef""#,
        r#""localhost/nearside@sha256:0123"#,
    ),
    (r#"image.architectures=["riscv64"]"#, "- riscv64"),
    (r#"image.architectures=null,podMonitor=null,extraEnv=null"#, "- arm64"),
    (r#"podMonitor.enabled=true"#, r#"value: "[::]:10249""#),
    (r#"podMonitor.enabled=true"#, "value: pool"),
    (r#"podMonitor={"enabled":true,"labels":{"release":"ours"}}"#, "release: ours"),
    (r#"podMonitor={"enabled":true,"interval":"1m30s"}"#, "interval: 1m30s"),
    (r#"podMonitor.enabled=true,flags={"metrics-bind-address":"$(IP):9"}"#, "containerPort: 9\n"),
];
/// Pairs of chart values and a text that the chart must not render for them.
const LEFT_OUT: &[(&str, &str)] = &[
    (r#"peers.enabled="auto""#, "kind: Secret"),
    (r#"peers.enabled=true"#, "kind: Secret"),
    (r#"peers.enabled=true"#, "value: nearby"),
    (r#"peers.enabled=false"#, "peer"),
    (r#"controller.enabled=false"#, "services/status"),
    (r#"peers.existingSecret="ours""#, "nearside-peer-key"),
    (r#"preset="kubeedge""#, "--api-server"),
    (r#"podMonitor.enabled=false"#, "metrics"),
];
/// Pairs of invalid chart values and a text that the chart's error must contain.
const REFUSED: &[(&str, &str)] = &[
    (r#"peers.enabled=false,flags={"announce-ranges":"192.0.2.0/28"}"#, "peers.enabled"),
    (r#"peers.enabled="false""#, "enabled"),
    (r#"preset="kubeedge",edgeOnly=false,apiServer="""#, "only edge nodes"),
    (r#"apiServer="""#, "--set apiServer="),
    (r#"apiServer="192.0.2.1:6443""#, "apiServer"),
    (r#"apiserver="https://192.0.2.1""#, "apiserver"),
    (r#"preset="k4s""#, "preset"),
    (r#"flags={"--max-flows":1}"#, "--max-flows"),
    (r#"flags={"api-server":"https://192.0.2.1"}"#, "use the value apiServer"),
    (r#"flags={"pin-dir":"/elsewhere"}"#, "the chart decides this"),
    (r#"flags={"max-flow":1}"#, "flags.max-flow: there is no such flag"),
    // YAML reads an unquoted `off` as false.
    (r#"flags={"packet-path":false}"#, r#"false is not one of ["all","uplinks","off"]"#),
    (r#"flags={"disabled":"ture"}"#, "ture is not one of"),
    (r#"resources.limit.memory="1Gi""#, "limit"),
    (r#"affinity.nodeaffinity={}"#, "nodeaffinity"),
    (r#"podMonitor.enable=true"#, "enable"),
    (r#"image.digest="0123""#, "digest"),
    (r#"extraEnv=[{"name":"NEARSIDE_DISABLED","value":"false"}]"#, "use the value flags"),
    (r#"podMonitor.enabled=true,flags={"metrics-bind-address":"[::1]:9"}"#, "cannot reach"),
    (r#"podMonitor.enabled=true,flags={"metrics-bind-address":"[::]:0"}"#, "cannot reach"),
];

pub fn check() -> anyhow::Result<()> {
    tools::ensure(&[tools::HELM, tools::ACTIONLINT])?;
    step("The chart, the manifest and the workflow");
    command("actionlint").arg(WORKFLOW).run()?;
    let chart = workspace().join(CHART);
    for preset in fs::read_dir(chart.join("presets"))? {
        let name = preset?.path().file_stem().unwrap_or_default().display().to_string();
        let preset = format!("--set=preset={name}");
        command("helm").args(["lint", "--strict", "--quiet", CHART, PLACEHOLDER, &preset]).run()?;
    }
    let description = fs::read_to_string(chart.join("Chart.yaml"))?;
    for line in ["version", "appVersion"].map(|field| format!("{field}: {VERSION}")) {
        ensure!(description.lines().any(|seen| seen == line), "Chart.yaml needs `{line}`");
    }
    for values in EXAMPLE_VALUES {
        template().arg(PLACEHOLDER).arg(format!("--values=examples/{values}.yaml")).read()?;
    }
    check_values()?;
    check_controller_placement()?;
    check_k3s_manifest()?;
    check_manifest()
}

fn template() -> Command {
    let mut helm = command("helm");
    helm.args(["template", "nearside", CHART, "--namespace=kube-system"]);
    helm
}

fn check_values() -> anyhow::Result<()> {
    let with = |values: &str| {
        let mut helm = template();
        helm.args(["--set-json", &format!(r#"apiServer="https://192.0.2.1",{values}"#)]);
        helm
    };
    for (values, wanted) in RENDERED {
        ensure!(with(values).read()?.contains(wanted), "{values} does not render {wanted}");
    }
    for (values, unwanted) in LEFT_OUT {
        ensure!(!with(values).read()?.contains(unwanted), "{values} renders {unwanted}");
    }
    for (values, wanted) in REFUSED {
        let output = with(values).output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(!output.status.success(), "the chart takes {values}");
        ensure!(said.contains(wanted), "the refusal of {values} lacks {wanted:?}: {said}");
    }
    Ok(())
}

/// The controller must not follow the agents to the nodes that they are confined to.
fn check_controller_placement() -> anyhow::Result<()> {
    let term = r#"{"matchExpressions":[{"key":"board","operator":"Exists"}]}"#;
    let required = "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution";
    let values = format!(r#"nodeSelector.board="yes",{required}.nodeSelectorTerms=[{term}]"#);
    for (preset, wanted) in [("k3s", "kubernetes.io/os: linux"), ("kubeedge", "operator: NotIn")] {
        let mut helm = template();
        helm.args(["--show-only=templates/controller.yaml", "--set-json", &values]);
        let rendered = helm.arg(format!("--set=preset={preset}")).read()?;
        ensure!(!rendered.contains("board"), "the controller is placed like the agents");
        ensure!(rendered.contains(wanted), "the controller lacks {wanted} with {preset}");
    }
    Ok(())
}

/// Unpacks the chart from the release's manifest as k3s's Helm job does, and renders it.
fn check_k3s_manifest() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    chart::write(folder.path())?;
    let script = "sed -n 's/^  chartContent: //p' \"$0\" | base64 -d >unpacked.tgz && \
        helm template nearside unpacked.tgz --set=preset=k3s";
    let mut render = command("sh");
    let rendered = render.args(["-c", script, chart::K3S_MANIFEST]).current_dir(&folder).read()?;
    ensure!(rendered.contains("kind: DaemonSet"), "the chart for k3s renders no agents");
    Ok(())
}

fn check_manifest() -> anyhow::Result<()> {
    let rendered = template().args(["--no-hooks", PLACEHOLDER]).read()?;
    // Blank lines are dropped, because Helm's versions differ in where they put them.
    let lines = rendered.lines().filter(|line| !line.is_empty() && !line.starts_with("# Source:"));
    let wanted = lines.fold(HEADER.to_string(), |text, line| text + line + "\n");
    let file = workspace().join(MANIFEST);
    if env::var_os("UPDATE_GOLDEN").is_some() {
        fs::write(&file, &wanted)?;
    }
    ensure!(
        fs::read_to_string(file)? == wanted,
        "{MANIFEST} differs from the chart; run `UPDATE_GOLDEN=1 cargo xtask test --deploy`"
    );
    Ok(())
}
