//! The KubeEdge settings and RBAC grants that the agent needs. When one is missing, MetaServer
//! answers from its store instead of returning an error.

use nearside_lab::{CloudCore, KubeEdge, at, example};

use super::Shop;
use crate::VIP;

#[test]
fn the_agent_names_the_role_that_cloudcore_lacks_and_serves_once_the_chart_has_granted_it() {
    let mut shop = Shop::behind(KubeEdge { lacks_the_chart: true, ..KubeEdge::default() });
    shop.launch_agent();
    shop.n1.wait_for_log(&["WARN", "EndpointSlices", "refuses to list", "cloudcore's ClusterRole"]);
    CloudCore::install_the_chart(&shop.site);
    shop.n1.reaches(at(VIP), &["n2"]);
}

#[test]
#[ignore = "long"]
fn the_agent_names_the_dynamic_controller_when_that_is_off() {
    let mut shop = Shop::behind(KubeEdge { lacks_dynamic_controller: true, ..KubeEdge::default() });
    shop.launch_agent();
    shop.n1.wait_for_log(&["WARN", "Services", "dynamicController", "ClusterRole"]);
}

#[test]
fn with_cloudhub_authorization_the_agent_says_what_nodes_lack_and_the_example_grants_it() {
    let mut shop = Shop::behind(KubeEdge { impersonates_nodes: true, ..KubeEdge::default() });
    shop.add_https();
    shop.launch_agent();
    for kind in ["EndpointSlices", "Nodes"] {
        shop.n1.wait_for_log(&["WARN", kind, "cloudHub.authorization", "system:nodes"]);
    }
    example("kubeedge/node-grants.yaml").into_iter().for_each(|object| shop.site.apply(object));
    shop.n1.reaches(at(VIP), &["n2"]);
}

#[test]
fn with_require_authorization_the_charts_rights_suffice_and_an_offline_start_uses_the_snapshot() {
    let mut shop = Shop::behind(KubeEdge { requires_authorization: true, ..KubeEdge::default() });
    shop.add_https();
    let api_server = shop.site.api_server();
    shop.n1.source.1 = api_server.kubeconfig_with("authorized", |cluster, user| {
        cluster["server"] = "https://127.0.0.1:10550".into();
        cluster["certificate-authority"] = shop.site.file("n1-metaserver.crt").to_str().into();
        user["token"] = api_server.token_of("kube-system", "nearside").into();
    });
    shop.n1.start_agent(&[]);
    shop.n1.reaches(at(VIP), &["n2"]);

    assert!(shop.n1.take_agent().terminate().success());
    shop.n1.wipe_datapath();
    shop.n1.platform().go_offline();
    shop.n1.edge_core().restart();
    shop.n1.start_agent(&[]);
    shop.n1.wait_for_log(&["cannot watch Services"]);
    shop.n1.reaches(at(VIP), &["n2"]);
}
