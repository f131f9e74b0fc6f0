//! `examples/kubeedge`: headless Services with a port mapping, and the chart's update strategy.

use std::{fs, process::Command};

use nearside_lab::{
    Controllers, Platform, Service, Site, eventually, eventually_eq, example, node, output,
};
use serde_json::{Value, json};

use super::dns::{DNS, start_coredns};

const EDGE: (&str, &str) = ("node-role.kubernetes.io/edge", "");
const PAGES: [(&str, u16); 3] = [("till", 12345), ("camera", 12346), ("reports", 12347)];

#[test]
fn requests_by_name_each_get_their_own_services_page() {
    fetch_pages_by_name(300);
}

#[test]
#[ignore = "long"]
fn ten_thousand_requests_by_name_each_get_their_own_services_page() {
    fetch_pages_by_name(10_000);
}

fn fetch_pages_by_name(requests: usize) {
    let site = Site::behind(Platform::MetaServer);
    let controllers = Controllers::start(&site);
    let edges = ["edge-1", "edge-2"].map(|name| {
        site.apply(node(name, &[EDGE]));
        let mut edge = site.bare_node(name);
        edge.start_agent(&["--headless-ports", "default"]);
        edge
    });
    site.apply(node("cloud", &[]));
    let cloud = site.bare_node("cloud");
    let (reports, dns) = (cloud.pod("reports"), cloud.pod("dns"));
    let _coredns = start_coredns(&site, &dns, "cloud");
    let kube_dns = Service::new("kube-system/kube-dns", DNS).udp(53, 53).tcp(53, 53);
    site.apply(&kube_dns);
    site.apply(kube_dns.slice(&[&dns]));
    example("kubeedge/headless.yaml").into_iter().for_each(|object| site.apply(object));
    let hosts = [&*edges[0], &*edges[1], &reports];
    let _servers = Vec::from_iter(hosts.iter().zip(PAGES).map(|(host, (page, _))| {
        controllers.run_pod_of(&host.node, host.ipv4.into(), true);
        host.serve_as(80, page)
    }));
    let resolver = site.file("resolv.conf");
    fs::write(&resolver, format!("nameserver {DNS}\nsearch default.svc.cluster.local\n")).unwrap();
    output(Command::new("mount").arg("--bind").arg(resolver).arg("/etc/resolv.conf"));

    let urls = PAGES.map(|(name, port)| format!("http://{name}:{port}/"));
    let pages = PAGES.map(|(name, _)| format!("{name}\n")).concat();
    for edge in &edges {
        // Each round starts a new process, so that every name is looked up again.
        let fetch = || {
            let mut curl = edge.command("curl");
            curl.args(["--disable", "--silent", "--noproxy", "*", "--max-time", "20"]).args(&urls);
            String::from_utf8(curl.output().unwrap().stdout).unwrap()
        };
        edge.wait_for_backends(&format!("{DNS}:53/17"), 1);
        eventually_eq(fetch, &*pages);
        let rounds = requests.div_ceil(edges.len() * PAGES.len());
        assert_eq!((0..rounds).filter(|_| fetch() != pages).count(), 0);
    }

    let (till, pod) = ((edges[0].ipv4, 12345).into(), edges[0].pod("pod"));
    site.unhooked(&pod).reaches(till, &["till"]);
    site.unhooked(&pod).reaches((reports.ipv4, 12347).into(), &["reports"]);
    // The cloud node has no agent, so it gets no port mapping. No other port is mapped either.
    cloud.is_refused(till);
    pod.is_refused((edges[0].ipv4, 12346).into());
    controllers.remove(&controllers.pods_of("edge-1")[0]);
    pod.is_refused(till);
}

#[test]
fn a_chart_update_reaches_the_one_node_that_is_online() {
    let site = Site::with_api_server();
    let controllers = Controllers::start(&site);
    let install = |tag: &str| {
        let root = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
        let mut helm = Command::new("helm");
        helm.current_dir(root).args(["template", "nearside", "deploy/chart", "--no-hooks"]);
        helm.args(["--namespace=kube-system", "--values=examples/kubeedge/values.yaml"]);
        let objects: Vec<Value> =
            serde_saphyr::from_multiple(&output(helm.arg(format!("--set=image.tag={tag}"))))
                .unwrap();
        objects.into_iter().for_each(|object| site.apply(object));
    };
    let names = ["online", "offline-1", "offline-2", "offline-3"];
    let labels = [EDGE, ("kubernetes.io/os", "linux"), ("kubernetes.io/arch", "arm64")];
    names.iter().for_each(|name| site.apply(node(name, &labels)));
    site.apply(node("cloud", &[("kubernetes.io/os", "linux")]));
    install("old");
    for (number, name) in (1..).zip(names) {
        controllers.run_pod_of(name, [10, 0, 0, 10 + number].into(), name == "online");
    }
    let route = "/apis/apps/v1/namespaces/kube-system/daemonsets/nearside";
    eventually_eq(
        || site.api_server().get(route).unwrap()["status"]["numberAvailable"].clone(),
        json!(1),
    );

    install("new");
    let old = eventually("the old pod told to stop", || {
        let pod = controllers.pods_of("online").remove(0);
        pod["metadata"]["deletionTimestamp"].is_string().then_some(pod).ok_or(())
    });
    controllers.remove(&old);
    let new = controllers.run_pod_of("online", [10, 0, 0, 11].into(), true);
    assert_eq!(new["spec"]["containers"][0]["image"], "localhost/nearside:new");
    assert_eq!(controllers.pods_of("cloud"), [] as [Value; 0]);
}
