//! Cluster DNS with a real CoreDNS in each pool.

use std::fs;

use nearside_lab::{Host, Process, Service, Site, at, eventually, output};

pub const DNS: &str = "10.96.0.10";
const QUERIES_PER_CLIENT: usize = 125;

/// Starts a real CoreDNS, which resolves Services from the API server and puts `pool` in the NSID
/// option of its answers.
pub fn start_coredns(site: &Site, pod: &Host, pool: &str) -> Process {
    let kubeconfig = site.api_server().admin_kubeconfig();
    let corefile = site.file(&format!("Corefile-{pool}"));
    let plugins = format!(
        "kubernetes cluster.local {{\nkubeconfig {} lab\n}}\nnsid {pool}\nprometheus :9153",
        kubeconfig.display()
    );
    fs::write(&corefile, format!(".:53 {{\n{plugins}\n}}\n")).unwrap();
    pod.spawn("coredns", pod.command("coredns").arg("-conf").arg(corefile))
}

#[test]
fn dns_works_everywhere_and_never_crosses_pools() {
    let site = Site::with_api_server();
    let pools = ["shop", "shop", "plant", "plant"];
    let nodes = [0, 1, 2, 3].map(|index| {
        let name = format!("{}-{index}", pools[index]);
        site.apply(nearside_lab::node(&name, &[("apps.openyurt.io/nodepool", pools[index])]));
        let mut node = site.bare_node(&name);
        node.start_agent(&[]);
        node
    });
    let servers = [0, 2].map(|index| nodes[index].pod(&format!("coredns-{}", pools[index])));
    let _running = [0, 1].map(|index| start_coredns(&site, &servers[index], pools[2 * index]));
    let kube_dns = Service::new("kube-system/kube-dns", DNS)
        .udp(53, 53)
        .tcp(53, 53)
        .tcp(9153, 9153)
        .annotated("openyurt.io/topologyKeys", "openyurt.io/nodepool");
    site.apply(&kube_dns);
    site.apply(kube_dns.slice(&servers.each_ref()));

    let question = format!("@{DNS} kubernetes.default.svc.cluster.local +nsid +tries=1");
    let batch = site.file("queries");
    let transports = ["+notcp", "+tcp"].into_iter().cycle().take(QUERIES_PER_CLIENT);
    let lines: Vec<_> = transports.map(|transport| format!("{question} {transport}\n")).collect();
    fs::write(&batch, lines.concat()).unwrap();

    let mut asked = 0;
    for (node, pool) in nodes.iter().zip(pools) {
        for frontend in ["53/17", "53/6", "9153/6"] {
            node.wait_for_backends(&format!("{DNS}:{frontend}"), 1);
        }
        for client in [&node.pod(&format!("client-on-{}", node.name)), node] {
            eventually("CoreDNS answer", || {
                let mut dig = client.command("dig");
                let dig =
                    dig.args(question.split(' ')).args(["+short", "+time=1"]).output().unwrap();
                (dig.stdout == b"10.96.0.1\n").then_some(()).ok_or(dig)
            });
            let answers = output(client.command("dig").arg("-f").arg(&batch));
            let count = |text: &str| answers.matches(text).count();
            assert_eq!(count("\t10.96.0.1\n") + count(" 10.96.0.1\n"), QUERIES_PER_CLIENT);
            assert_eq!(count(&format!("(\"{pool}\")")), QUERIES_PER_CLIENT, "{}", client.name);
            asked += QUERIES_PER_CLIENT;

            assert_eq!(client.ask(at("10.96.0.10:9153")).unwrap(), "404 page not found");
        }
    }
    assert_eq!(asked, 1_000);
}
