//! Traffic to addresses in the Service CIDRs that belong to no Service.

use std::{io::ErrorKind, net::SocketAddr, time::Duration};

use nearside_lab::{Host, Server, Service, Site, Wiretap, at, eventually, eventually_eq, output};
use serde_json::{Value, json};

use crate::{Stage, TARGET_PORT, VIP, VIP6};

const FREE: [&str; 2] = ["10.96.7.7:80", "[fd00:96::777]:80"];
const UNLISTED: [&str; 2] = ["10.96.0.80:81", "[fd00:96::80]:81"];
const TO_THE_RANGES: [&str; 2] = ["ip daddr 10.96.0.0/15", "ip6 daddr fd00:96::/31"];
const POLL_TIMEOUT: Duration = Duration::from_millis(300);

/// Runs `check` for the host, a pod and an unhooked pod, at each address.
fn from_every_client(stage: &Stage, addresses: &[&str], check: impl Fn(&Host, SocketAddr)) {
    for client in [&*stage.node, &stage.client, &stage.site.unhooked(&stage.client)] {
        for address in addresses {
            println!("{} to {address}", client.name);
            check(client, at(address));
        }
    }
}

fn is_refused(client: &Host, address: SocketAddr) {
    client.is_refused(address);
    let by_udp = || {
        let socket = client.transient_udp(address, POLL_TIMEOUT);
        socket.connect(address)?;
        // A datagram that the sender's own netfilter rejects fails at once, ahead of the ICMP
        // error.
        match socket.ask() {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => socket.answer(),
            outcome => outcome,
        }
    };
    eventually_eq(|| by_udp().map_err(|error| error.kind()), Err(ErrorKind::ConnectionRefused));
}

fn is_answered_by_b(client: &Host, address: SocketAddr) {
    client.reaches(address, &["b"]);
    let by_udp = || client.transient_udp(address, POLL_TIMEOUT).ask_at(address).ok();
    eventually_eq(by_udp, Some(("b".into(), address)));
}

/// Waits until the node refuses `addresses`, and then checks that no packet for them leaves the
/// node.
fn are_refused_on_the_node(stage: &Stage, addresses: &[&str]) {
    from_every_client(stage, addresses, is_refused);
    let leaks = Wiretap::on(&stage.site, &[&stage.node], "leaks", &TO_THE_RANGES);
    let before = leaks.packets();
    from_every_client(stage, addresses, is_refused);
    assert_eq!(leaks.packets(), before, "packets have left for the gateway");
}

/// Makes the gateway answer at `addresses`, so that a client can tell that its packets got there.
fn answer_at_the_gateway(site: &Site, addresses: &[&str]) -> [Server; 2] {
    for address in addresses {
        site.switch.ip(&format!("address add {} dev lo", at(address).ip()));
    }
    [80, 81].map(|port| site.switch.serve_as(port, "gateway"))
}

fn reaches_the_gateway(client: &Host, address: SocketAddr) {
    client.reaches(address, &["gateway"]);
    let by_udp = || client.transient_udp(address, POLL_TIMEOUT).ask_at(address).ok();
    eventually_eq(|| by_udp().map(|(name, _)| name), Some("gateway".into()));
}

/// Returns a Service whose ClusterIPs are the addresses in `FREE`.
fn other_service() -> Service {
    Service::new("other", "10.96.7.7,fd00:96::777").tcp(80, TARGET_PORT).udp(80, TARGET_PORT)
}

fn give_b_to_the_other_service(stage: &Stage) {
    stage.site.apply(other_service().slice(&[&stage.b]));
    stage.site.apply(other_service().slice6(&[&stage.b]));
}

fn labelled_for(proxy: &str, service: &Service) -> Value {
    let mut service = Value::from(service);
    service["metadata"]["labels"]["service.kubernetes.io/service-proxy-name"] = proxy.into();
    service
}

/// Returns a stage whose agent has learnt the Service CIDRs from the API server.
fn refusing_stage() -> Stage {
    let stage = Stage::on(Site::with_api_server());
    stage.set_backends(&[&stage.a]);
    FREE.into_iter().for_each(|address| stage.client.is_refused(at(address)));
    stage
}

#[test]
fn unlisted_ports_and_free_addresses_are_refused_on_the_node_after_an_offline_start_too() {
    let mut stage = refusing_stage();
    are_refused_on_the_node(&stage, &[FREE, UNLISTED].concat());

    assert!(stage.node.take_agent().terminate().success());
    stage.site.api_server().stop();
    stage.node.wipe_datapath();
    stage.node.start_agent(&[]);
    are_refused_on_the_node(&stage, &[FREE, UNLISTED].concat());
    from_every_client(&stage, &[VIP, VIP6], |client, address| client.reaches(address, &["a"]));
}

#[test]
fn a_range_is_refused_for_as_long_as_its_service_cidr_exists() {
    let stage = refusing_stage();
    let addresses = ["10.97.0.7:80", "[fd00:97::7]:80"];
    let _gateway = answer_at_the_gateway(&stage.site, &addresses);
    from_every_client(&stage, &addresses, reaches_the_gateway);
    let added = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR", "metadata": { "name": "added" },
        "spec": { "cidrs": ["10.97.0.0/24", "fd00:97::/112"] },
    });
    stage.site.apply(added.clone());
    are_refused_on_the_node(&stage, &addresses);
    stage.site.delete(added);
    from_every_client(&stage, &addresses, reaches_the_gateway);
}

fn a_deleted_service_is_refused_despite_the_old_rules_of(mode: &str) {
    let mut stage = Stage::on(Site::with_api_server());
    stage.node.wipe_datapath();
    stage.site.apply(&other_service());
    give_b_to_the_other_service(&stage);
    let kube_proxy =
        stage.node.spawn("kube-proxy", &mut stage.node.kube_proxy_command(&stage.site, mode));
    from_every_client(&stage, &FREE, is_answered_by_b);
    drop(kube_proxy);
    stage.site.delete(&other_service());
    from_every_client(&stage, &FREE, is_answered_by_b);

    stage.node.start_agent(&[]);
    stage.set_backends(&[&stage.a]);
    are_refused_on_the_node(&stage, &FREE);
}

#[test]
fn a_deleted_service_is_refused_despite_kube_proxys_old_nftables_rules() {
    a_deleted_service_is_refused_despite_the_old_rules_of("nftables");
}

#[test]
fn a_deleted_service_is_refused_despite_kube_proxys_old_iptables_rules() {
    a_deleted_service_is_refused_despite_the_old_rules_of("iptables");
}

/// Adds DNAT rules at the usual priority, as an operator or another service proxy would.
fn translate_free_addresses_to_b(stage: &Stage) {
    let mut script = String::from("add table inet theirs\n");
    for hook in ["prerouting", "output"] {
        script +=
            &format!("add chain inet theirs {hook} {{ type nat hook {hook} priority -100; }}\n");
        for (family, (free, b)) in
            ["ip", "ip6"].into_iter().zip(FREE.into_iter().zip(stage.b.addresses()))
        {
            let (free, b) = (at(free).ip(), SocketAddr::new(b, TARGET_PORT));
            script += &format!(
                "add rule inet theirs {hook} {family} daddr {free} meta l4proto {{ tcp, udp }} dnat {family} to {b}\n"
            );
        }
    }
    output(stage.node.command("nft").arg(script));
}

#[test]
fn an_operators_own_dnat_rule_for_a_free_address_works() {
    let stage = refusing_stage();
    translate_free_addresses_to_b(&stage);
    from_every_client(&stage, &FREE, is_answered_by_b);
    are_refused_on_the_node(&stage, &UNLISTED);
}

#[test]
fn a_service_that_is_labelled_for_another_proxy_is_not_refused() {
    let stage = refusing_stage();
    let _gateway = answer_at_the_gateway(&stage.site, &FREE);
    let service = labelled_for("another", &other_service());
    stage.site.apply(service.clone());
    give_b_to_the_other_service(&stage);
    from_every_client(&stage, &FREE, reaches_the_gateway);
    stage.site.delete(service);
    are_refused_on_the_node(&stage, &FREE);
}

#[test]
fn under_a_service_proxy_name_nothing_is_refused_and_kube_proxys_services_work() {
    let mut stage = refusing_stage();
    stage.site.apply(labelled_for("nearside", &stage.service));
    stage.node.start_agent(&["--service-proxy-name=nearside"]);
    let unserved = [FREE, UNLISTED].concat();
    let _gateway = answer_at_the_gateway(&stage.site, &unserved);
    from_every_client(&stage, &unserved, reaches_the_gateway);

    stage.site.apply(&other_service());
    give_b_to_the_other_service(&stage);
    // This uses iptables mode, because in nftables mode kube-proxy itself drops every address in
    // the Service CIDRs that it does not serve.
    let _kube_proxy =
        stage.node.spawn("kube-proxy", &mut stage.node.kube_proxy_command(&stage.site, "iptables"));
    from_every_client(&stage, &FREE, is_answered_by_b);
    from_every_client(&stage, &[VIP, VIP6], |client, address| client.reaches(address, &["a"]));
}

mod from_0_1_0 {
    use std::{env, fs::File, process::Command};

    use super::*;

    #[test]
    fn snapshots_with_service_cidrs_are_compatible_with_the_old_release_both_ways() {
        let released = env::var_os("LAB_RELEASED_NEARSIDE").expect("`cargo xtask test` builds it");
        let mut stage = Stage::on(Site::with_api_server());
        let snapshot = stage.node.state_dir().join("snapshot");
        let has_ranges = || {
            let text = output(Command::new("zcat").stdin(File::open(&snapshot)?));
            std::io::Result::Ok(text.contains("10.96.0.0/16"))
        };
        // The first plan does not wait for the ranges, and an agent saves what it has as it stops.
        eventually("the ranges in the snapshot", || {
            stage.node.start_agent(&[]);
            stage.set_backends(&[&stage.a]);
            assert!(stage.node.take_agent().terminate().success());
            has_ranges().unwrap().then_some(()).ok_or(())
        });
        let serves_from_the_snapshot = |stage: &Stage| {
            stage.node.wait_for_log(&["serving 2 Services", "from the snapshot"]);
            [VIP, VIP6].into_iter().for_each(|address| stage.client.reaches(at(address), &["a"]));
        };

        stage.node.wipe_datapath();
        let mut release = stage.node.with_agent_settings(&released);
        stage.node.launch_agent(release.arg("run").arg("--kubeconfig").arg(&stage.node.source.1));
        serves_from_the_snapshot(&stage);
        eventually_eq(|| has_ranges().ok(), Some(false));

        drop(stage.node.take_agent());
        let mut cleanup = stage.node.with_agent_settings(&released);
        output(cleanup.args(["cleanup", "--state-dir"]).arg(stage.site.file("nowhere")));
        stage.site.api_server().stop();
        stage.node.start_agent(&[]);
        serves_from_the_snapshot(&stage);
    }
}
