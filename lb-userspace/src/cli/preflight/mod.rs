//! `nearside check`, which tests whether this machine can run the agent. It changes nothing that
//! could affect the node's traffic.
//!
//! `node` checks privileges, mounts and settings, `kernel` tries the kernel's features, and
//! `kube_proxy` looks for kube-proxy. Each of them returns the result type that `check` defines.

mod check;
mod kernel;
mod kube_proxy;
mod node;

use check::Verdict;
use serde_json::json;

use super::{
    flags::{self, Output},
    output::{self, Table},
};

/// Runs and prints every check. Returns false if one of them has failed.
pub async fn print(flags::Check { machine, inspection }: flags::Check) -> anyhow::Result<bool> {
    let privileges = node::privileges();
    let is_privileged = privileges.result == Verdict::Ok;
    let (cgroup_check, cgroup) = node::cgroup(machine.cgroup);
    let mut checks = vec![privileges, cgroup_check];
    checks.extend(kernel::features(is_privileged, cgroup.as_deref()));
    checks.extend(node::setup(machine.runtime_socket, inspection.folders).await);
    checks.extend(kube_proxy::checks());

    let is_ok = checks.iter().all(|check| check.result != Verdict::Fail);
    match inspection.output {
        Output::Json => output::json(&json!({ "ok": is_ok, "checks": checks }))?,
        Output::Table => {
            let mut table = Table::new(["CHECK", "RESULT", "DETAIL"]);
            for check in &checks {
                let result = format!("{:?}", check.result).to_lowercase();
                table.add([&check.name, &result, &check.detail]);
            }
            output::text(&table.to_string())?;
        }
    }
    Ok(is_ok)
}
