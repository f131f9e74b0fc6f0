//! How the agent follows changes to the edge platforms' labels and annotations.

use nearside_lab::{Node, Site, at, eventually_eq, node};

use crate::{TARGET_PORT, VIP, packet::Edge, tools};

const GROUP: &str = "apps.kubeedge.io/belonging-to";

#[test]
fn node_groups_and_grids_follow_the_labels() {
    let edge = Edge::on(Site::with_api_server(), Node::pod);
    let far = edge.site.bare_node("far");
    let _server = far.serve(TARGET_PORT);
    let label = |name, labels: &[_]| edge.site.apply(node(name, labels));
    label("far", &[]);
    edge.site.apply(
        &edge.service.clone().annotated("apps.kubeedge.io/service-topology", "range-nodegroup"),
    );
    edge.site.apply(edge.service.slice(&[&edge.remote, &far]));
    edge.n1.reaches(at(VIP), &["remote"]);
    label("n1", &[]);
    edge.n1.reaches(at(VIP), &["far"]);
    label("far", &[(GROUP, "plant"), ("zone2", "x")]);
    edge.n1.is_refused(at(VIP));

    edge.site.apply(&edge.service.clone().annotated("topologyKeys", r#"["zone1","zone2"]"#));
    label("n1", &[("zone1", "a"), ("zone2", "x")]);
    edge.n1.reaches(at(VIP), &["far"]);
    label("n2", &[("zone1", "a")]);
    edge.n1.reaches(at(VIP), &["far", "remote"]);
}

#[test]
fn a_service_leaves_and_returns_with_its_annotations_and_the_nodes_labels() {
    let edge = Edge::on(Site::with_api_server(), Node::pod);
    edge.set_backend(&edge.remote);
    let is_absent = |by: &str| {
        eventually_eq(|| Vec::from_iter(edge.n1.kernel_view().into_keys()), ["10.96.0.1:443/6"]);
        let problems = tools::json(&edge.n1, "explain s")["services"][0]["problems"].to_string();
        assert!(problems.contains(by), "{problems}");
    };
    let is_served = || edge.outside.reaches(edge.node_ports()[0], &["remote"]);
    edge.site.apply(&edge.service.clone().annotated("nodeport.openyurt.io/listen", "-shop,*"));
    is_absent("listen");
    edge.site.apply(node("n1", &[("apps.openyurt.io/nodepool", "plant")]));
    is_served();

    let balanced = edge.service.clone().with("type", "LoadBalancer");
    edge.site.apply(&balanced.clone().annotated("svc.openyurt.io/discard", "true"));
    edge.site.apply(node("n1", &[("openyurt.io/is-edge-worker", "true")]));
    is_absent("discard");
    edge.site.apply(&balanced);
    is_served();
}
