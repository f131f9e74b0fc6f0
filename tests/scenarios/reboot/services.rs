//! The Services that both boots use.
//!
//! Each Service has its own target port, so that a pod can recognise a request meant for another.

use std::{
    net::{Ipv6Addr, SocketAddr},
    sync::Mutex,
};

use nearside_lab::{Containerd, Host, Server, Service, Site, at};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

/// Each Service's name and pods.
pub const SERVICES: [(&str, &[&str]); 7] = [
    ("a", &["a"]),
    ("b", &["b"]),
    ("far-a", &["far-a"]),
    ("far-b", &["far-b"]),
    ("spread", &["a", "far-a"]),
    ("host", &["host"]),
    ("far-host", &["far-host"]),
];

fn number(service: &str) -> u16 {
    80 + SERVICES.iter().position(|(name, _)| *name == service).unwrap() as u16
}

pub fn target(service: &str) -> u16 {
    8000 + number(service)
}

pub fn frontends(service: &str) -> [SocketAddr; 2] {
    let number = number(service);
    [at(&format!("10.96.0.{number}:80")), at(&format!("[fd00:96::{number}]:80"))]
}

/// Creates the Services, with slices as the EndpointSlice controller writes them.
pub fn publish(site: &Site, pods: &[&Host]) {
    for (name, members) in SERVICES {
        let [ipv4, ipv6] = frontends(name).map(|frontend| frontend.ip());
        let service = Service::new(name, &format!("{ipv4},{ipv6}"));
        let service = service.tcp(80, target(name)).udp(80, target(name));
        site.apply(&service);
        let members = pods.iter().filter(|pod| members.contains(&pod.name.as_str()));
        let members: Vec<_> = members.copied().collect();
        for mut slice in [service.slice(&members), service.slice6(&members)].map(Value::from) {
            for (index, pod) in members.iter().enumerate() {
                slice["endpoints"][index]["targetRef"] = json!({
                    "kind": "Pod", "namespace": "default",
                    "name": pod.name, "uid": Containerd::uid(&pod.name),
                });
            }
            site.apply(slice);
        }
    }
}

/// Sockets on the ports that a pod does not serve, which catch misdirected requests. A request
/// stays queued until it is counted, so it counts even if its client gave up.
#[derive(Default)]
pub struct Traps(Mutex<Vec<(String, [Socket; 2])>>);

impl Traps {
    /// Serves the pod's own Services, and sets a trap for each of the others.
    pub fn serve(&self, pod: &Host) -> Vec<Server> {
        let mut servers = Vec::new();
        for (service, members) in SERVICES {
            if members.contains(&pod.name.as_str()) {
                servers.push(pod.serve(target(service)));
                continue;
            }
            let sockets = [Type::STREAM, Type::DGRAM].map(|kind| {
                let socket = pod.socket(Domain::IPV6, kind);
                let address = SocketAddr::from((Ipv6Addr::UNSPECIFIED, target(service)));
                socket.bind(&address.into()).unwrap();
                socket.set_nonblocking(true).unwrap();
                socket
            });
            sockets[0].listen(1024).unwrap();
            self.0.lock().unwrap().push((format!("{service} at pod {}", pod.name), sockets));
        }
        servers
    }

    /// Empties the traps, and describes each one that had caught something.
    pub fn take(&self) -> Vec<String> {
        let mut caught = Vec::new();
        for (name, [listener, datagrams]) in self.0.lock().unwrap().iter() {
            let tcp = std::iter::from_fn(|| listener.accept().ok()).count();
            let udp = std::iter::from_fn(|| datagrams.recv(&mut []).ok()).count();
            caught.extend((tcp > 0).then(|| format!("{tcp} TCP for {name}")));
            caught.extend((udp > 0).then(|| format!("{udp} UDP for {name}")));
        }
        caught
    }
}
