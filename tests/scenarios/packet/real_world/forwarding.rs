//! Nodes with IP forwarding off, which is common outside clusters and breaks remote backends.

use nearside_lab::{Host, Site, eventually};

use super::{POLL_TIMEOUT, is_served, numbered_service};
use crate::{TARGET_PORT, packet::NODE_PORT, tools};

/// `key` is the sysctl's path below `/proc/sys/net`, and `family` 0 for IPv4 or 1 for IPv6.
fn failover_works_or_the_sysctl_is_named(key: &str, family: usize) {
    let site = Site::with_manifests();
    let [mut first, second, client] = ["first", "second", "client"].map(|n| site.bare_node(n));
    let _servers = [first.serve(TARGET_PORT), second.serve(TARGET_PORT)];
    let service = numbered_service(0);
    let set_backend = |backend: &Host| {
        site.apply(service.slice(&[backend]));
        site.apply(service.slice6(&[backend]));
    };
    site.apply(&service);
    set_backend(&first);
    first.sysctl(key, "0");
    first.start_agent(&[]);
    let frontend = (first.addresses()[family], NODE_PORT).into();
    is_served(&client, frontend, &[&first]);

    set_backend(&second);
    let sysctl = format!("net.{}", key.replace('/', "."));
    let in_the_status = || tools::json(&first, "status")["agent"]["warnings"].to_string();
    eventually(&format!("the failover work, or everything name {sysctl}"), || {
        let answer = client.connect_within(frontend, POLL_TIMEOUT).and_then(|c| c.ask());
        let reports = [
            ("the log", first.agent().log()),
            ("check", tools::json(&first, "check").to_string()),
            ("status", tools::table(&first, "status").concat()),
            ("status -o json", in_the_status()),
        ];
        let silent = reports.iter().filter(|(_, text)| !text.contains(&sysctl));
        let silent = Vec::from_iter(silent.map(|&(name, _)| name));
        (answer.is_ok_and(|name| name == "second") || silent.is_empty()).then_some(()).ok_or(silent)
    });

    first.sysctl(key, "1");
    is_served(&client, frontend, &[&second]);
    eventually("the warning go", || {
        let warnings = in_the_status();
        if warnings.contains(&sysctl) { Err(warnings) } else { Ok(()) }
    });
}

#[test]
fn without_ipv4_forwarding_a_failover_works_or_the_sysctl_is_named() {
    failover_works_or_the_sysctl_is_named("ipv4/ip_forward", 0);
}

#[test]
fn without_ipv6_forwarding_a_failover_works_or_the_sysctl_is_named() {
    failover_works_or_the_sysctl_is_named("ipv6/conf/all/forwarding", 1);
}
