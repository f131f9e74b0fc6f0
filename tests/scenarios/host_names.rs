//! `--api-server` with a host name, which the static binary must resolve without NSS libraries.

use std::fs;

use nearside_lab::{ApiServer, Service, Site, at};
use rustix::mount::mount_bind;

use crate::{TARGET_PORT, VIP};

#[test]
fn the_api_server_is_found_by_name() {
    let site = Site::with_api_server();
    let [in_hosts, in_dns] = ApiServer::NAMES;
    let corefile = site.file("Corefile");
    let zone = format!(".:53 {{\nhosts /dev/null {{\n10.0.0.1 {in_dns}\n}}\n}}\n");
    fs::write(&corefile, zone).unwrap();
    let _dns =
        site.switch.spawn("coredns", site.switch.command("coredns").arg("-conf").arg(corefile));
    // These bind mounts exist only in this lab's mount namespace.
    for (name, content) in [
        ("hosts", format!("10.0.0.1 {in_hosts}\n")),
        ("resolv.conf", "nameserver 10.0.0.1\n".into()),
        ("nsswitch.conf", "hosts: files dns\n".into()),
    ] {
        fs::write(site.file(name), content).unwrap();
        mount_bind(site.file(name), format!("/etc/{name}")).unwrap();
    }

    let mut nodes = ["n1", "n2"].map(|name| site.bare_node(name));
    let backend = nodes[0].pod("a");
    let _server = backend.serve(TARGET_PORT);
    let service = Service::new("s", "10.96.0.80").tcp(80, TARGET_PORT);
    site.apply(&service);
    site.apply(service.slice(&[&backend]));
    for (node, name) in nodes.iter_mut().zip(ApiServer::NAMES) {
        site.apply(nearside_lab::node(&node.name, &[]));
        node.start_agent(&["--api-server", &format!("https://{name}:6443")]);
        node.reaches(at(VIP), &["a"]);
    }
}
