//! Who gets an answer from `nearside ui`, and what it says when there is none to give.

use std::io::{Read, Write};

use nearside_lab::{Node, Site, Ui, at};

fn request(node: &Node, ui: &Ui, line: &str, host: &str, token: &str) -> String {
    let (mut stream, mut response) = (node.connect(ui.address()).unwrap().0, String::new());
    stream.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let head = format!("{line} HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {token}\r\n\r\n");
    stream.write_all(head.as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn the_pools_data_takes_the_token_a_literal_host_and_a_get_on_loopback() {
    let site = Site::with_manifests();
    let node = site.node("n1", "shop");
    let ui = Ui::start(&node, &[]);
    assert_eq!(ui.address(), at("127.0.0.1:10358"));
    site.switch.is_refused(at("10.0.0.11:10358"));
    let token = ui.token();
    for (line, host, token, status, text) in [
        ("GET /", "localhost:8000", "", 200, "<!doctype html>"),
        ("GET /api/pool", "localhost:8000", token, 200, r#""peersEnabled":false"#),
        ("GET /api/pool", "localhost", "", 401, "takes the token"),
        ("GET /api/services", "localhost", &token[1..], 401, "takes the token"),
        ("GET /api/explain/default/none", "localhost", "", 401, "takes the token"),
        ("GET /api/explain/default/none", "localhost", token, 503, "does not exist"),
        ("GET /api/pool", "rebound.example", token, 403, "at localhost or at an IP address"),
        ("POST /api/pool", "localhost", token, 405, "read-only"),
        ("GET /api/other", "localhost", token, 404, ""),
        ("GET /../Cargo.toml", "localhost", token, 404, ""),
    ] {
        let response = request(&node, &ui, line, host, token);
        let parts = [&format!("HTTP/1.1 {status}"), "default-src 'none'", "no-store", text];
        assert!(parts.iter().all(|part| response.contains(part)), "{line}: {response}");
    }

    for (address, why) in [("0.0.0.0:0", "on every network"), ("127.0.0.1:10358", "in use")] {
        let output = node.nearside("ui").args(["--ui-bind-address", address]).output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(why));
    }

    node.agent().pause();
    let response = request(&node, &ui, "GET /api/pool", "localhost", token);
    assert!(response.ends_with("the agent does not answer\n"), "{response}");
    assert!(ui.process.terminate().success());
}
