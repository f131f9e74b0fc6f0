//! HTTP and DNS probes against real servers: CoreDNS with the resolvers of glibc and musl, and
//! nginx.

use std::{
    fs, io,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

use nearside_lab::{
    Host, Node, Platform, Pool, Process, Service, Site, Uplink, at, eventually, eventually_eq,
    output,
};
use rustix::process::Signal;
use serde_json::json;
use socket2::{Domain, Type};

use super::{assert_explains, assert_never_ejected, explained, probes_sent};
use crate::{VIP, VIP6, packet::Edge};

const DNS: &str = "10.96.0.10";
const WEB_PORT: u16 = 7000;
const LOOK_UP: &str = r#"
#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
int main(void) {
    struct addrinfo *found, wanted = {.ai_family = AF_INET};
    if (getaddrinfo("who.lab.test.", 0, &wanted, &found)) return 1;
    printf("%s", inet_ntoa(((struct sockaddr_in *)found->ai_addr)->sin_addr));
}
"#;

/// Starts a CoreDNS that resolves `who.lab.test` to its own address. As in an offline shop, it
/// forwards other queries to a server that cannot be reached.
fn start_coredns(site: &Site, pod: &Host) -> Process {
    let corefile = site.file(&format!("Corefile-{}", pod.name));
    let hosts = format!("hosts {{\n{} who.lab.test\nfallthrough\n}}", pod.ipv4);
    fs::write(&corefile, format!(".:53 {{\n{hosts}\nforward . 10.244.9.9\nprometheus :9153\n}}\n"))
        .unwrap();
    let coredns = pod.spawn("coredns", pod.command("coredns").arg("-conf").arg(corefile));
    eventually("CoreDNS listen", || pod.connect(at("127.0.0.1:53")));
    coredns
}

/// Builds a program that looks `who.lab.test` up with the C library of `compiler`.
fn build_resolver(site: &Site, compiler: &str) -> PathBuf {
    let (source, program) = (site.file("look-up.c"), site.file(&format!("look-up-{compiler}")));
    fs::write(&source, LOOK_UP).unwrap();
    output(Command::new(compiler).arg(source).arg("-o").arg(&program));
    fs::write(site.file("resolv.conf"), format!("nameserver {DNS}\n")).unwrap();
    program
}

/// Runs the program in a mount namespace of its own, in which the lab's file is `/etc/resolv.conf`.
fn look_up(site: &Site, client: &Host, resolver: &Path) -> String {
    let script = r#"mount --bind "$0" /etc/resolv.conf && exec "$1""#;
    let mut command = client.command("unshare");
    command.args(["--mount", "sh", "-c", script]).arg(site.file("resolv.conf")).arg(resolver);
    let printed = command.output().unwrap();
    String::from_utf8([printed.stdout, printed.stderr].concat()).unwrap()
}

fn kube_dns(edge: &Edge) -> Service {
    let service = Service::new("kube-dns", DNS).udp(53, 53).tcp(53, 53).tcp(9153, 9153);
    let service = service.annotated("nearside/locality", "node,pool,any");
    edge.site.apply(&service);
    edge.site.apply(service.slice(&[&edge.local, &edge.remote]));
    edge.n1.wait_for_backends(&format!("{DNS}:53/17"), 1);
    service
}

#[test]
fn a_hung_local_coredns_is_out_before_a_resolver_asks_again() {
    let edge = Edge::on(Site::with_api_server(), Node::pod);
    let [local, _remote] = [&edge.local, &edge.remote].map(|pod| start_coredns(&edge.site, pod));
    kube_dns(&edge);
    let pod = edge.n1.pod("pod");
    let [near, far] = [&edge.local, &edge.remote].map(|pod| pod.ipv4.to_string());
    let [glibc, musl] = ["cc", "musl-gcc"].map(|compiler| build_resolver(&edge.site, compiler));
    for resolver in [&glibc, &musl].repeat(10) {
        assert_eq!(look_up(&edge.site, &pod, resolver), near);
    }
    assert_eq!(probes_sent(&edge.n1), 0, "a healthy node that is online sends no probes");

    let frontend = format!("{DNS}:53/UDP");
    // glibc asks again after 5 s, so even the one lookup that meets the hung server succeeds.
    local.pause();
    assert_eq!(look_up(&edge.site, &pod, &glibc), far);
    assert_eq!(look_up(&edge.site, &pod, &musl), far);
    let health = &explained(&edge.n1, &frontend, &edge.local)["health"];
    assert_eq!([&health["probe"], &health["result"]], ["DNS query", "silent"]);
    local.signal(Signal::CONT);
    eventually_eq(|| look_up(&edge.site, &pod, &musl), near.clone());

    // musl asks again after 2.5 s and gives up after 5 s, so it may lose that one lookup.
    local.pause();
    look_up(&edge.site, &pod, &musl);
    assert_eq!(look_up(&edge.site, &pod, &musl), far);
}

/// The node must have two local backends that get routine probes.
fn wait_for_two_rounds_of_probes(node: &Node) {
    let before = probes_sent(node);
    eventually("two rounds of probes", || {
        (probes_sent(node) >= before + 4).then_some(()).ok_or(())
    });
}

#[test]
fn coredns_passes_its_probes_with_no_upstream_and_is_out_on_both_ports_when_it_hangs() {
    let edge = Edge::new();
    let [local, _remote] = [&edge.local, &edge.remote].map(|pod| start_coredns(&edge.site, pod));
    let service = kube_dns(&edge);
    for annotation in ["", "dns"] {
        edge.site.apply(&service.clone().annotated("nearside/health-check", annotation));
        wait_for_two_rounds_of_probes(&edge.n1);
    }
    assert_never_ejected(&edge.n1);
    local.pause();
    edge.n1.wait_for_log(&[":53/UDP is out", "(DNS query) got no answer"]);
    edge.n1.wait_for_log(&[":53/TCP is out", "(DNS query) connected, but got no answer"]);
    local.signal(Signal::CONT);
    eventually_eq(|| super::json(&edge.n1, "status")["agent"]["ejected"].take(), json!([]));
}

/// Starts an nginx that answers with the pod's name, or with 500 while the file `broken-NAME`
/// exists.
fn start_nginx(site: &Site, pod: &Host, port: u16) -> Process {
    let (name, switch) = (&pod.name, site.file(&format!("broken-{}", pod.name)));
    pod.nginx(
        port,
        &format!(
            r#"if (-e {}) {{ return 500 "broken\n"; }} return 200 "{name}\n";"#,
            switch.display()
        ),
    )
}

fn set_broken(site: &Site, pod: &Host, is_broken: bool) {
    let switch = site.file(&format!("broken-{}", pod.name));
    if is_broken { fs::write(switch, "") } else { fs::remove_file(switch) }.unwrap();
}

fn web() -> Service {
    Service::new("s", "10.96.0.80,fd00:96::80")
        .tcp(80, WEB_PORT)
        .annotated("nearside/locality", "node,pool,any")
}

/// Serves `service` from an nginx in each of the two pods, and returns the two processes.
fn serve(edge: &Edge, service: &Service) -> [Process; 2] {
    let servers = [&edge.local, &edge.remote].map(|pod| start_nginx(&edge.site, pod, WEB_PORT));
    edge.site.apply(service);
    edge.site.apply(service.slice(&[&edge.local, &edge.remote]));
    edge.site.apply(service.slice6(&[&edge.local, &edge.remote]));
    edge.n1.reaches(at(VIP), &["local"]);
    servers
}

/// Sends requests with a short timeout, until one is answered by `name`.
fn wait_for_answer(client: &Host, frontend: SocketAddr, name: &str) {
    let ask = || -> io::Result<String> {
        let connection = client.connect_within(frontend, Duration::from_millis(300))?;
        connection.0.set_read_timeout(Some(Duration::from_millis(300)))?;
        connection.ask()
    };
    eventually_eq(|| ask().ok(), Some(name.to_string()));
}

#[test]
fn offline_a_local_nginx_that_hangs_or_answers_500_is_out_with_no_client_involved() {
    let edge = Edge::on(Site::with_api_server(), Node::pod);
    let service = web().with_port(json!({ "name": "web", "appProtocol": "http" }));
    let [local, _remote] = serve(&edge, &service);
    let checked = Service::new("checked", "10.96.0.81")
        .tcp(80, WEB_PORT + 1)
        .annotated("nearside/health-check", " HTTP:/ready ");
    let _checked =
        [&edge.local, &edge.remote].map(|pod| start_nginx(&edge.site, pod, WEB_PORT + 1));
    edge.site.apply(&checked);
    edge.site.apply(checked.slice(&[&edge.local, &edge.remote]));
    edge.n1.wait_for_backends("10.96.0.81:80/6", 2);
    assert_eq!(probes_sent(&edge.n1), 0);
    edge.site.api_server().stop();

    set_broken(&edge.site, &edge.local, true);
    edge.n1.wait_for_backends("10.96.0.81:80/6", 1);
    let health = &explained(&edge.n1, "checked", &edge.local)["health"];
    assert_eq!(
        [&health["probe"], &health["result"], &health["status"]],
        [&json!("HTTP GET /ready"), &json!("fails"), &json!(500)]
    );
    assert_explains(&edge.n1, "checked", "ejected: the probe (HTTP GET /ready) got status 500");
    assert_eq!(edge.n1.ask(at(VIP)).unwrap(), "broken", "an inferred probe takes any answer");
    set_broken(&edge.site, &edge.local, false);
    edge.n1.wait_for_backends("10.96.0.81:80/6", 2);

    local.pause();
    edge.n1.wait_for_log(&[
        "10.244.1.2:7000/TCP is degraded",
        "(HTTP HEAD /) connected, but got no answer",
    ]);
    eventually_eq(|| edge.n1.kernel_view()[&format!("{VIP}/6")].clone(), ["10.244.2.2:7000/6"]);
    assert_eq!(edge.n1.ask(at(VIP)).unwrap(), "remote");
    local.signal(Signal::CONT);
    edge.n1.reaches(at(VIP), &["local"]);

    edge.site.api_server().resume(&edge.site.switch);
    edge.n1.wait_for_log(&["routine probes end"]);
}

#[test]
fn a_success_from_before_a_backend_died_does_not_overrule_a_later_probe() {
    let mut edge = Edge::on(Site::with_api_server(), Node::pod);
    edge.set_backend(&edge.local);
    // The paused agent learns of the backend's first client and of the outage at the same moment.
    edge.n1.agent().pause();
    assert_eq!(edge.n1.ask(at(VIP)).unwrap(), "local");
    edge.servers[0] = None;
    edge.site.api_server().stop();
    edge.n1.agent().signal(Signal::CONT);

    edge.n1.wait_for_log(&["10.244.1.2:8080/TCP is out"]);
    wait_for_two_rounds_of_probes(&edge.n1);
    let log = edge.n1.agent().log();
    assert!(!log.contains(" is back"), "{log}");
}

#[test]
fn clients_expose_a_hung_or_failing_nginx_before_a_silent_uplink_is_noticed() {
    let edge = Edge::on(Site::with_api_server(), Node::pod);
    let service = web().node_port(30_080).annotated("nearside/health-check", "http:/");
    let [local, _remote] = serve(&edge, &service);
    let pod = edge.n1.pod("pod");
    Uplink::meter(&edge.site, &[]).cut(&edge.n1);
    for (client, frontend) in [(&pod, at(VIP)), (&*edge.outside, edge.node_ports()[1])] {
        wait_for_answer(client, frontend, "local");
        set_broken(&edge.site, &edge.local, true);
        wait_for_answer(client, frontend, "remote");
        set_broken(&edge.site, &edge.local, false);
        wait_for_answer(client, frontend, "local");
        local.pause();
        wait_for_answer(client, frontend, "remote");
        local.signal(Signal::CONT);
    }
}

#[test]
fn a_port_named_http_is_probed_behind_an_api_proxy_that_answers_from_its_cache() {
    let mut edge = Edge::on(Site::behind(Platform::YurtHub), Node::pod);
    let [local, _remote] = serve(&edge, &web().with_port(json!({ "name": "http" })));
    assert_eq!(probes_sent(&edge.n1), 0);
    edge.n1.platform().go_offline();
    assert!(edge.n1.take_agent().terminate().success());
    edge.n1.start_agent(&[]);
    local.pause();
    edge.n1.wait_for_log(&["10.244.1.2:7000/TCP is degraded"]);
    wait_for_answer(&edge.n1, at(VIP), "remote");
}

#[test]
fn a_client_with_affinity_leaves_a_server_that_fails_a_guessed_probe_once_it_stalls_itself() {
    let edge = Edge::new();
    let service = web().with_port(json!({ "name": "http" })).with("sessionAffinity", "ClientIP");
    let [local, _remote] = serve(&edge, &service);
    // A probe that overlaps a client's success would be overruled by it.
    wait_for_two_rounds_of_probes(&edge.n1);
    local.pause();
    edge.n1.wait_for_log(&["10.244.1.2:7000/TCP is degraded"]);
    assert_never_ejected(&edge.n1);
    wait_for_answer(&edge.n1, at(VIP), "remote");
    edge.n1.wait_for_log(&["10.244.1.2:7000/TCP is out", "after a client had failed"]);
}

#[test]
fn quick_connections_that_end_with_a_reset_cause_no_probes() {
    let edge = super::tiered(|_| web().node_port(30_080));
    let backend = format!("[{}]:{WEB_PORT}/6", edge.local.ipv6);
    eventually_eq(|| edge.n1.kernel_view()[&format!("{VIP6}/6")].clone(), [backend.as_str()]);
    let pod = edge.n1.pod("pod");
    let listener = edge.local.socket(Domain::IPV6, Type::STREAM);
    listener.bind(&at(&format!("[::]:{WEB_PORT}")).into()).unwrap();
    listener.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    listener.listen(1024).unwrap();
    let connect = |client: &Host, to: SocketAddr, server_resets: bool| {
        for _ in 0..3000 {
            let socket = client.socket(Domain::for_address(to), Type::STREAM);
            socket.set_linger(Some(Duration::ZERO)).unwrap();
            // Another thread may already have accepted and reset this connection.
            let _ = socket.connect_timeout(&to.into(), Duration::from_secs(20));
            let (accepted, _) = listener.accept().unwrap();
            accepted.set_linger(Some(Duration::ZERO)).unwrap();
            drop(if server_resets { [accepted, socket] } else { [socket, accepted] });
        }
    };
    // Finding a new IPv6 neighbour can take a second, and a SYN that waits so long rightly causes a
    // probe.
    for client in [&pod, &*edge.outside] {
        let _first = client.connect((edge.local.ipv6, WEB_PORT).into()).unwrap();
        listener.accept().unwrap();
    }
    let node_port = edge.node_ports()[1];
    for (client, to, threads, server_resets) in [
        (&pod, at(VIP6), 1, false),
        (&pod, at(VIP6), 2, true),
        (&*edge.outside, node_port, 4, true),
    ] {
        thread::scope(|scope| {
            (0..threads).for_each(|_| _ = scope.spawn(|| connect(client, to, server_resets)));
        });
    }
    assert_eq!(probes_sent(&edge.n1), 0, "{}", edge.n1.agent().log());
}

#[test]
fn offline_a_node_tells_its_peers_which_of_its_pods_fail_their_health_page() {
    let pool = Pool::start(&[1, 1], &[("nearside/pool", "shop")]);
    let pods = [0, 1].map(|member| &pool.members[member].places[0].0);
    let _pages = pods.map(|pod| start_nginx(&pool.site, pod, WEB_PORT));
    let service = Service::new("s", "10.96.0.80")
        .tcp(80, 8080)
        .udp(80, 8080)
        .annotated("nearside/health-check", "http:7000/ready");
    pool.site.apply(&service);
    pool.site.apply(service.slice(&pods));
    let n1 = &pool.members[0].node;
    let wait_for_backends =
        |count| [6, 17].map(|protocol| n1.wait_for_backends(&format!("{VIP}/{protocol}"), count));
    wait_for_backends(2);
    pool.members[1].node.wait_for_backends(&format!("{VIP}/6"), 2);
    pool.site.api_server().stop();

    set_broken(&pool.site, pods[1], true);
    wait_for_backends(1);
    assert_eq!(explained(n1, &format!("{VIP}/TCP"), pods[1])["health"]["reportedBy"], "n2");
    assert_explains(&pool.members[1].node, "s", "(HTTP GET :7000/ready) got status 500");
    set_broken(&pool.site, pods[1], false);
    wait_for_backends(2);
}

#[test]
fn an_nginx_that_sheds_load_gets_no_new_clients_unless_all_others_shed_too() {
    let edge = Edge::new();
    let _servers = [&edge.local, &edge.remote].map(|pod| {
        let (name, switch) = (&pod.name, edge.site.file(&format!("broken-{}", pod.name)));
        let answer = |status| format!(r#"return {status} "{name}\n";"#);
        pod.nginx(
            WEB_PORT,
            &format!("if (-e {}) {{ {} }} {}", switch.display(), answer(503), answer(200)),
        )
    });
    edge.site.apply(&web());
    edge.site.apply(web().slice(&[&edge.local, &edge.remote]));
    edge.n1.reaches(at(VIP), &["local"]);
    set_broken(&edge.site, &edge.local, true);
    edge.n1.reaches(at(VIP), &["remote"]);
    assert_explains(&edge.n1, VIP, "gets no new clients: it turns clients away with status 503");
    set_broken(&edge.site, &edge.remote, true);
    edge.n1.reaches(at(VIP), &["local", "remote"]);
    assert_never_ejected(&edge.n1);
}
