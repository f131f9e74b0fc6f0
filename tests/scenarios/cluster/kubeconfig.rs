//! A kubeconfig's proxy, and credentials that are unavailable for a while.

use std::{fs, path::Path};

use nearside_lab::{ApiServer, Service, Site, TunnelProxy, at, eventually_eq};
use serde_json::{Value, json};

use crate::{Stage, VIP};

fn launch(stage: &mut Stage, kubeconfig: &Path) {
    stage.node.launch_agent(stage.node.nearside("run").arg("--kubeconfig").arg(kubeconfig));
}

#[test]
fn the_agent_reaches_the_api_server_through_the_proxy_url_and_no_service_can_cut_it_off() {
    let mut stage = Stage::on(Site::with_api_server());
    let _proxy = TunnelProxy::start();
    let launch_through = |stage: &mut Stage, scheme: &str, login: &str| {
        let kubeconfig = stage.site.api_server().kubeconfig_with("proxied", |cluster, _| {
            cluster["server"] = format!("https://{}:6443", ApiServer::NAMES[0]).into();
            cluster["proxy-url"] = format!("{scheme}://{login}@{}", TunnelProxy::ADDRESS).into();
        });
        launch(stage, &kubeconfig);
    };
    for (scheme, refusal) in [("http", "authorization required"), ("socks5", "not accepted")] {
        let trap = Value::from(&Service::new("trap", "10.0.0.1").tcp(3128, 1));
        fs::write(stage.site.manifests().join("trap.json"), trap.to_string()).unwrap();
        let mut trapping = stage.node.nearside("run");
        stage.node.launch_agent(trapping.arg("--manifests").arg(stage.site.manifests()));
        stage.node.is_refused(at(TunnelProxy::ADDRESS));
        drop(stage.node.take_agent());
        let _ = fs::remove_file(stage.node.state_dir().join("snapshot"));

        launch_through(&mut stage, scheme, "shop:a-secret");
        stage.node.wait_for_log(&["cannot watch Services", "proxy 10.0.0.1:3128", refusal]);
        assert!(!stage.node.agent().log().contains("a-secret"));
        stage.node.is_refused(at(TunnelProxy::ADDRESS));

        launch_through(&mut stage, scheme, TunnelProxy::LOGIN);
        stage.set_backends(&[&stage.a]);
        stage.set_backends(&[&stage.b]);
    }

    launch_through(&mut stage, "ftp", "shop:a-secret");
    assert!(!stage.node.wait_until_serving());
    stage.node.wait_for_log(&["proxy-url", "the scheme ftp is not supported"]);
    assert!(!stage.node.agent().log().contains("a-secret"));

    // The agent ignores `HTTPS_PROXY`. If it did not, this value would make it exit.
    stage.node.launch_agent(stage.node.agent_command().env("HTTPS_PROXY", "ftp://10.0.0.1"));
    stage.set_backends(&[&stage.a]);
}

#[test]
fn the_agent_serves_its_snapshot_until_its_credentials_work() {
    let mut stage = Stage::on(Site::with_api_server());
    let [mode, token_file, certificate] =
        ["mode", "token", "client.crt"].map(|f| stage.site.file(f));
    let script = r#"while [ "$(cat "$MODE")" = hang ]; do touch "$MODE.hangs"; sleep 0.1; done
        [ -e "$MODE" ] || { echo the identity provider is away >&2; exit 1; }
        echo "{\"status\": {\"token\": \"$(cat "$MODE")\"}}""#;
    let plugin = json!({ "exec": {
        "apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "Never",
        "command": "sh", "args": ["-c", script], "env": [{ "name": "MODE", "value": mode }],
    }});
    // The API server ignores this certificate, but the agent needs it to connect at all.
    let key = stage.site.file("server.key");
    let with_certificate = json!({
        "client-certificate": certificate, "client-key": key, "token": ApiServer::AGENT_TOKEN,
    });
    let pem = fs::read_to_string(stage.site.api_server().certificate()).unwrap();
    let token = format!("{}\n", ApiServer::AGENT_TOKEN);

    for (user, file, broken, complaint, mended) in [
        (&plugin, &mode, None, Some("the identity provider is away"), &token),
        (&plugin, &mode, Some("revoked"), Some("401"), &token),
        (&plugin, &mode, Some("hang"), None, &token),
        (&json!({ "tokenFile": token_file }), &token_file, None, Some("no credentials"), &token),
        (&with_certificate, &certificate, None, Some("no credentials"), &pem),
    ] {
        stage.set_backends(&[&stage.a]);
        assert!(stage.node.take_agent().terminate().success());
        stage.node.wipe_datapath();
        stage.site.apply(stage.service.slice(&[&stage.b]));
        broken.into_iter().for_each(|content| fs::write(file, content).unwrap());

        let kubeconfig =
            stage.site.api_server().kubeconfig_with("late", |_, old| *old = user.clone());
        launch(&mut stage, &kubeconfig);
        match complaint {
            Some(complaint) => stage.node.wait_for_log(&["cannot watch Services", complaint]),
            None => eventually_eq(|| mode.with_extension("hangs").exists(), true),
        }
        stage.client.reaches(at(VIP), &["a"]);
        assert_eq!(stage.node.get(at("127.0.0.1:10256"), "/livez").unwrap().0, 200);

        fs::write(file, mended).unwrap();
        stage.client.reaches(at(VIP), &["b"]);
    }
}
