//! Only root can read the agent's state, the metrics hold only the names that the operator allows,
//! and text from objects cannot control a terminal.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use nearside_lab::{Host, Node, Site, at};
use serde_json::{Value, json};

use super::{json, metrics::page, run};
use crate::{Stage, VIP, packet::Edge};

pub fn as_nobody(site: &Site, node: &Node, words: &[&str]) -> Command {
    let mut command = node.with_agent_settings("setpriv");
    command.args(site.nearside_as_nobody()).args(words);
    command
}

#[test]
fn only_root_can_ask_the_agent_or_read_what_it_saves() {
    let mut edge = Edge::on(Site::with_api_server(), Node::pod);
    edge.set_backend(&edge.local);
    edge.site.apply(edge.service.slice(&[]));
    edge.n1.is_refused(at(VIP));
    edge.n1.take_agent().terminate();
    edge.n1.start_agent(&[]);
    // The kubelet creates a hostPath folder with this mode.
    let open = |path: &std::path::Path, mode| {
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap()
    };
    [edge.site.file("state"), edge.n1.state_dir()].iter().for_each(|folder| open(folder, 0o755));
    for name in ["control.sock", "history", "snapshot"] {
        assert_eq!(
            fs::metadata(edge.n1.state_dir().join(name)).unwrap().permissions().mode() & 0o777,
            0o600
        );
    }
    let refusal = |words: &[&str]| {
        let outcome = as_nobody(&edge.site, &edge.n1, words).output().unwrap();
        let stderr = String::from_utf8(outcome.stderr).unwrap();
        assert_eq!((outcome.status.code(), &outcome.stdout[..]), (Some(1), &[][..]), "{stderr}");
        stderr
    };
    for words in [&["status"][..], &["explain", "s"], &["trace"], &["services"], &["flows"]] {
        assert!(refusal(words).contains("root"), "{words:?}");
    }
    open(&edge.n1.state_dir().join("control.sock"), 0o666);
    refusal(&["explain", "s"]);
}

#[test]
fn the_metrics_hold_only_the_names_that_the_operator_has_asked_for() {
    let mut stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let names = ["shop", "default/s", "n1", "10.96.0.80", "10.244."];
    for (flags, wanted) in [
        (&[][..], &names[..0]),
        (&["--metrics-names=pool"], &names[..1]),
        (&["--metrics-names=services"], &names[..2]),
    ] {
        stage.node.start_agent(flags);
        page(&stage.node);
        stage.client.ask(at(VIP)).unwrap();
        let page = page(&stage.node);
        assert_eq!(Vec::from_iter(names.into_iter().filter(|name| page.contains(name))), wanted);
        let mut series = page.lines().filter(|line| !line.starts_with('#'));
        assert!(wanted.is_empty() || series.all(|line| line.contains("pool=\"shop\"")), "{page}");
    }
}

#[test]
fn control_characters_from_objects_are_escaped_in_all_output() {
    const HOSTILE: &str = "x\n\t\x1b[2J\u{9b}\u{202e}y";
    let stage = Stage::new();
    let nobody: &[&Host] = &[];
    let slice = stage
        .service
        .slice(nobody)
        .and(&stage.a, json!({ "zone": HOSTILE, "hints": { "forZones": [{ "name": HOSTILE }] } }));
    stage.site.apply(slice.and(&stage.b, json!({ "nodeName": HOSTILE })));
    let service = stage.service.clone().annotated("nearside/locality", &format!("{HOSTILE},any"));
    stage.site.apply(&service.annotated(&format!("nearside/{HOSTILE}"), "x"));
    stage.node.wait_for_log(&["unknown tier"]);
    stage.node.ip("link add odd\u{202e} type veth peer name odd-peer");
    stage.client.reaches(at(VIP), &["a"]);
    let commands = ["services", "status", "explain s", "flows"].into_iter();
    let outputs = commands.flat_map(|words| {
        ["table", "json"].map(|form| run(&stage.node, &format!("{words} -o {form}")).1)
    });
    for text in outputs.chain([stage.node.agent().log()]) {
        assert!(
            !text.is_empty()
                && !text.contains(['\t', '\x1b', '\u{9b}', '\u{202e}'])
                && !text.contains("x\n"),
            "{text:?}"
        );
    }
    let tiers: Value = json(&stage.node, "explain s")["services"][0]["routes"][0]["tiers"].clone();
    assert!(tiers[0].as_str().unwrap().contains("[2J"), "{tiers}");
}
