//! `examples/openyurt`: pools come and go, and kube-controller-manager writes the slices.

use std::process::Command;

use nearside_lab::{Controllers, Host, Platform, Site, at, eventually_eq, example, node, output};
use serde_json::json;

use super::dns::{DNS, start_coredns};
use crate::tools;

const POOL: &str = "apps.openyurt.io/nodepool";

/// Waits until a series of DNS queries is answered by the CoreDNS of `pool` alone.
#[track_caller]
fn asks(client: &Host, pool: &str) {
    let question = format!("@{DNS} kubernetes.default.svc.cluster.local +nsid +tries=1 +time=1");
    let answered_there = || {
        let questions = ["+notcp", "+tcp"].repeat(5).into_iter();
        let words = questions.flat_map(|transport| question.split(' ').chain([transport]));
        let answers = client.command("dig").args(words).output().unwrap().stdout;
        String::from_utf8_lossy(&answers).matches(&format!("(\"{pool}\")")).count()
    };
    eventually_eq(answered_there, 10);
}

#[test]
fn a_new_pool_uses_its_own_coredns_and_a_removed_one_leaves_nothing() {
    let site = Site::behind(Platform::YurtHub);
    let controllers = Controllers::start(&site);
    let account = json!({ "name": "coredns", "namespace": "kube-system" });
    site.apply(json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": account }));
    example("openyurt/pool-dns.yaml").into_iter().for_each(|object| site.apply(object));
    let join = |name, labels: &[_]| {
        site.apply(node(name, labels));
        let mut node = site.bare_node(name);
        node.start_agent(&[]);
        node
    };
    let mut shop = join("shop-1", &[(POOL, "shop"), ("example.com/dns", "true")]);
    let shop_dns = shop.pod("shop-dns");
    let _running = start_coredns(&site, &shop_dns, "shop");
    controllers.run_pod_of("shop-1", shop_dns.ipv4.into(), true);
    asks(&shop, "shop");
    shop.wait_for_backends("10.96.0.11:9153/6", 1);
    let alone = shop.kernel_view();

    let mut worker = join("worker", &[(POOL, "plant")]);
    let client = worker.pod("client");
    client.is_refused(at("10.96.0.10:53"));
    let plant = join("plant-1", &[(POOL, "plant"), ("example.com/dns", "true")]);
    let plant_dns = plant.pod("plant-dns");
    let _running = start_coredns(&site, &plant_dns, "plant");
    let pod = controllers.run_pod_of("plant-1", plant_dns.ipv4.into(), true);
    [&client, &*worker, &*plant].into_iter().for_each(|client| asks(client, "plant"));
    shop.wait_for_backends("10.96.0.11:9153/6", 2);
    asks(&shop, "shop");

    site.apply(node("worker", &[(POOL, "shop")]));
    asks(&client, "shop");
    site.delete(node("plant-1", &[]));
    controllers.remove(&pod);
    for node in [&mut shop, &mut worker] {
        eventually_eq(|| node.kernel_view(), alone.clone());
        eventually_eq(|| node.dump("backends").len(), alone.values().flatten().count());
        // The DNS Service never used the other pool's endpoint here, so only `explain`, and not the
        // BPF maps, shows when that endpoint has left its slice.
        let endpoints = || {
            let explained = tools::json(node, &format!("explain {DNS}"));
            explained["services"][0]["routes"][0]["endpoints"].as_array().map(Vec::len)
        };
        eventually_eq(endpoints, Some(1));
        assert!(node.take_agent().terminate().success());
        let snapshot = std::fs::File::open(node.state_dir().join("snapshot")).unwrap();
        let snapshot = output(Command::new("zcat").stdin(snapshot));
        assert!(snapshot.contains("shop-1") && !snapshot.contains("plant"), "{snapshot}");
    }
}
