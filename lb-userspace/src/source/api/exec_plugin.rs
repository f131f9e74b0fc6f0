//! Runs a kubeconfig's credential plugin.
//!
//! kube can run one too, but it never stops a plugin that hangs, as plugins do when their identity
//! provider is unreachable. The format is specified in
//! <https://kubernetes.io/docs/reference/config-api/client-authentication.v1/>.

use std::{
    fs::File,
    io::{self, IsTerminal, Read, Seek},
    os::unix::process::CommandExt,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::{Pid, Signal, kill_process_group},
};
use serde::Deserialize;
use serde_json::json;

const PLUGIN_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
const MAX_MESSAGE_CHARS: usize = 200;

#[derive(Deserialize)]
struct ExecCredential {
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
}

/// Replaces the user's plugin, if there is one, with the credentials that it prints. Returns the
/// time at which those expire. This function blocks.
pub fn resolve(user: &mut AuthInfo) -> anyhow::Result<Option<Timestamp>> {
    // A plugin that may ask a person at a terminal is left to kube, which hands the terminal over.
    let is_unattended = |plugin: &mut ExecConfig| {
        plugin.interactive_mode == Some(ExecInteractiveMode::Never) || !io::stdin().is_terminal()
    };
    let has_token = user.token.is_some() || user.token_file.is_some();
    let Some(plugin) = user.exec.take_if(is_unattended).filter(|_| !has_token) else {
        return Ok(None);
    };
    let program = plugin.command.as_deref().context("the exec plugin has no command")?;
    let status = run(program, &plugin, PLUGIN_TIMEOUT);
    let status = status.with_context(|| format!("the exec plugin {program}"))?;
    if let Some((certificate, key)) = status.client_certificate_data.zip(status.client_key_data) {
        user.client_certificate_data = Some(STANDARD.encode(certificate));
        user.client_key_data = Some(STANDARD.encode(key).into());
    }
    user.token = status.token.map(Into::into);
    Ok(status.expiration_timestamp)
}

fn run(program: &str, plugin: &ExecConfig, timeout: Duration) -> anyhow::Result<Status> {
    let mut request = json!({
        "apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": { "interactive": false },
    });
    if let Some(cluster) = &plugin.cluster {
        request["spec"]["cluster"] = serde_json::to_value(cluster)?;
    }
    let variables = plugin.env.iter().flatten();
    // Unlike a pipe, a file needs no reader while the plugin runs, and the plugin's children cannot
    // delay the read by keeping it open.
    let output_file = || memfd_create("exec-plugin", MemfdFlags::CLOEXEC).map(File::from);
    let (stdout, stderr) = (output_file()?, output_file()?);
    let mut child = Command::new(program)
        .args(plugin.args.iter().flatten())
        .envs(variables.filter_map(|variable| variable.get("name").zip(variable.get("value"))))
        .env("KUBERNETES_EXEC_INFO", request.to_string())
        .stdin(Stdio::null())
        .stdout(stdout.try_clone()?)
        .stderr(stderr.try_clone()?)
        .process_group(0)
        .spawn()?;
    let exit = wait(&mut child, [&stdout, &stderr], timeout).inspect_err(|_| {
        let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        let _ = child.wait();
    })?;
    if !exit.success() {
        let said = read(stderr)?;
        let last_line = said.trim().lines().next_back().unwrap_or("it printed no error");
        bail!("{exit}: {}", String::from_iter(last_line.chars().take(MAX_MESSAGE_CHARS)));
    }
    // The parser's error is dropped, because it could quote a secret.
    let printed = serde_saphyr::from_str::<ExecCredential>(&read(stdout)?).ok();
    let has_credentials = |status: &Status| {
        status.token.is_some()
            || status.client_certificate_data.is_some() && status.client_key_data.is_some()
    };
    let status = printed.map(|printed| printed.status).filter(has_credentials);
    status.context("it printed no ExecCredential with a token or a certificate")
}

fn wait(child: &mut Child, outputs: [&File; 2], timeout: Duration) -> anyhow::Result<ExitStatus> {
    let deadline = Instant::now() + timeout;
    loop {
        if let Some(exit) = child.try_wait()? {
            return Ok(exit);
        }
        ensure!(Instant::now() < deadline, "it was killed after {} s", timeout.as_secs());
        for output in outputs {
            let is_small = output.metadata()?.len() <= MAX_OUTPUT_BYTES;
            ensure!(is_small, "it was killed for printing over {} MiB", MAX_OUTPUT_BYTES >> 20);
        }
        thread::sleep(POLL_INTERVAL);
    }
}

fn read(mut output: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    output.rewind()?;
    output.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> serde_json::Value {
        json!({ "command": "sh", "args": ["-c", script], "interactiveMode": "Never" })
    }

    #[test]
    fn a_plugin_that_hangs_fails_or_prints_nonsense_gives_an_error() {
        for (script, seconds, wanted) in [
            ("sleep 600", 0, "killed after"),
            ("head -c 2000000 /dev/zero; sleep 600", 60, "printing over 1 MiB"),
            ("echo one >&2; echo no route >&2; exit 3", 60, "exit status: 3: no route"),
            ("echo a-secret", 60, "no ExecCredential"),
            (r#"echo '{"status": {}}'"#, 60, "no ExecCredential"),
        ] {
            let plugin = serde_json::from_value(shell(script)).unwrap();
            let error = run("sh", &plugin, Duration::from_secs(seconds)).err().unwrap().to_string();
            assert!(error.contains(wanted) && !error.contains("a-secret"), "{script}: {error}");
        }
    }

    #[test]
    fn a_plugins_certificate_replaces_the_plugin_until_it_expires() {
        let expiry = "2030-01-02T03:04:05Z";
        let status = json!({
            "clientCertificateData": "abc", "clientKeyData": "key", "expirationTimestamp": expiry,
        });
        let plugin = shell(&format!("echo '{}'", json!({ "status": status })));
        let mut user: AuthInfo = serde_json::from_value(json!({ "exec": plugin })).unwrap();
        assert_eq!(resolve(&mut user).unwrap(), Some(expiry.parse().unwrap()));
        assert_eq!(user.client_certificate_data.as_deref(), Some("YWJj"));
        assert!(user.client_key_data.is_some() && user.exec.is_none());
    }
}
