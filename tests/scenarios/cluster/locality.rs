//! Traffic follows the locality tiers as endpoints, labels and annotations change.

use nearside_lab::{Service, Site, at, eventually_eq, node};
use serde_json::json;

use crate::TARGET_PORT;

#[test]
fn traffic_moves_outward_as_tiers_empty_and_comes_back() {
    let site = Site::with_api_server();
    let nodes =
        [("n1", "shop"), ("n2", "shop"), ("n3", "plant")].map(|(n, pool)| site.node(n, pool));
    let [here, near, far] = [0, 1, 2].map(|index| nodes[index].pod(["here", "near", "far"][index]));
    let _servers = [&here, &near, &far].map(|pod| pod.serve(TARGET_PORT));
    let client = nodes[0].pod("client");
    let services = [("wide", "10.96.0.80", "node,pool,any"), ("strict", "10.96.0.81", "pool")].map(
        |(name, ip, tiers)| {
            Service::new(name, ip).tcp(80, TARGET_PORT).annotated("nearside/locality", tiers)
        },
    );
    let (wide, strict) = (at("10.96.0.80:80"), at("10.96.0.81:80"));
    services.iter().for_each(|service| site.apply(service));

    let all = [&here, &near, &far];
    for gone in [0, 1, 2, 3, 2, 1, 0] {
        services.iter().for_each(|service| site.apply(service.slice(&all[gone..])));
        for host in [&client, &nodes[0]] {
            match all.get(gone) {
                Some(nearest) => host.reaches(wide, &[&nearest.name]),
                None => host.is_refused(wide),
            }
            match gone {
                0 | 1 => host.reaches(strict, &["here", "near"][gone..]),
                _ => host.is_refused(strict),
            }
        }
    }
}

#[test]
fn labels_annotations_policies_and_hints_take_effect_as_they_change() {
    const ZONE: &str = "topology.kubernetes.io/zone";
    let site = Site::with_api_server();
    let [mut n1, n2, n3] = ["n1", "n2", "n3"].map(|name| site.bare_node(name));
    let [a, b, c] = [(&n1, "a"), (&n2, "b"), (&n3, "c")].map(|(node, name)| node.pod(name));
    let _servers = [&a, &b, &c].map(|pod| pod.serve(TARGET_PORT));
    let (plain, v) = (Service::new("s", "10.96.0.80").tcp(80, TARGET_PORT), at("10.96.0.80:80"));
    let with_tiers = |tiers| site.apply(&plain.clone().annotated("nearside/locality", tiers));
    with_tiers("pool");
    site.apply(plain.slice(&[&b, &c]));

    // The slices exist before any Node does. Until the pool is known, no request may leave it.
    n1.start_agent(&[]);
    n1.is_refused(v);
    site.apply(node("n1", &[("nearside/pool", "shop"), (ZONE, "north"), ("x.io/rack", "7")]));
    site.apply(node("n2", &[("apps.kubeedge.io/belonging-to", "shop"), (ZONE, "south")]));
    site.apply(node("n3", &[("nearside/pool", "plant"), (ZONE, "north"), ("x.io/rack", "7")]));
    n1.reaches(v, &["b"]);
    for (tiers, name) in [("zone", "c"), ("pool", "b"), ("x.io/rack", "c"), ("Pool", "b")] {
        with_tiers(tiers);
        // No request is refused while the Nodes of a new tier are being listed.
        eventually_eq(|| n1.ask(v).unwrap(), name);
        n1.reaches(v, &[name]);
    }

    site.apply(node("n1", &[("nearside/pool", "plant"), (ZONE, "south")]));
    n1.reaches(v, &["c"]);
    site.apply(node("n2", &[("nearside/pool", "plant")]));
    n1.reaches(v, &["b", "c"]);
    site.delete(node("n3", &[]));
    n1.reaches(v, &["b"]);

    with_tiers("pol");
    n1.is_refused(v);
    n1.wait_for_log(&["Service default/s", "nearside/locality", "unknown tier \"pol\""]);

    site.apply(&plain);
    n1.reaches(v, &["b", "c"]);
    let for_zone = |zone| json!({ "hints": { "forZones": [{ "name": zone }] } });
    site.apply(plain.slice(&[]).and(&b, for_zone("north")).and(&c, for_zone("south")));
    n1.reaches(v, &["c"]);

    site.apply(&plain.clone().with("internalTrafficPolicy", "Local"));
    n1.is_refused(v);
    site.apply(plain.slice(&[&a]).named("s-second"));
    n1.reaches(v, &["a"]);
}
