//! Measures how much real work one second of CPU does, through each balancer and with none.
//!
//! The client and the server share one processor and take turns on it, so the time of an exchange
//! is the CPU time of both ends and of everything between them.

use std::{
    fs,
    io::{Read, Write},
    net::SocketAddr,
};

use nearside_lab::{Process, Service, at, eventually};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use serde_json::Value;
use socket2::Socket;

use super::{
    Effort,
    cluster::{Cluster, ENDPOINTS},
    contender::Contender,
    figure::count,
    lifecycle::Contenders,
    race::race,
    report::Report,
    shape::{endpoint, slice},
    traffic::{PORT, TIMEOUT, TURN, dial, microseconds, stream, streams},
};

const CLUSTER_IP: &str = "10.96.0.82";
const HTTP_PORT: u16 = 80;
const DNS_PORT: u16 = 53;
const BULK_NODE_PORT: u16 = 30_081;
/// A query for the IPv4 address of `shop.example`, and the address that ends its answer.
const QUERY: &[u8] = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x04shop\x07example\0\0\x01\0\x01";
const ANSWER: [u8; 4] = [192, 0, 2, 1];
/// This fits a socket's send buffer, so one thread can write it and then read it.
const CHUNK: usize = 64 << 10;

type Turn = fn(&Side) -> f64;

pub fn measure(cluster: &Cluster, effort: &Effort, report: &mut Report) {
    cluster.grow_to(100);
    let servers =
        Service::new("work", CLUSTER_IP).tcp(HTTP_PORT, HTTP_PORT).udp(DNS_PORT, DNS_PORT);
    let bulk = Service::new("bulk", "10.96.0.83").tcp(PORT, PORT).node_port(BULK_NODE_PORT);
    let objects =
        [servers, bulk].map(|one| [Value::from(&one), slice(&one, 0..ENDPOINTS)]).concat();
    objects.iter().for_each(|object| cluster.site.apply(object.clone()));
    let mut contenders = Contenders::new(cluster, effort);
    contenders.start_in_turn(|_, _| ());
    contenders.0.iter().for_each(Contender::masquerade);

    // The servers inherit this thread's CPU affinity.
    let (usual, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    one.set(sched_getcpu());
    sched_setaffinity(None, &one).unwrap();
    let sides = Vec::from_iter(contenders.0.iter().map(Side::new));
    let kinds: [(_, _, Turn); _] = [
        ("nginx requests, with keep-alive", 1.0, |side| side.on_one_connection()),
        ("nginx requests, each on a new connection", 1.0, |side| side.on_new_connections()),
        ("CoreDNS queries, each on a new socket", 1.0, |side| side.queries()),
        ("Megabytes through a NodePort", CHUNK as f64 / 1e6, |side| side.transfer()),
    ];
    for (measure, per_exchange, turn) in kinds {
        let before = Vec::from_iter(contenders.0.iter().map(Contender::cpu));
        let samples = race(&sides, effort.rounds.div_ceil(2), |side, _| vec![turn(side)]);
        let direct = samples[0].quantile(0.5);
        let cells = contenders.0.iter().zip(before).zip(&samples).map(|((contender, cpu), own)| {
            // On the direct node, nothing runs in the cgroup that is read here.
            let process = (contender.cpu() - cpu) * 1e6 / own.turns() as f64;
            let time = direct * own.ratio_to(&samples[0]).value + process;
            let rate = count((TURN as f64 * per_exchange * 1e6 / time) as u32);
            format!("{rate} ({:.0}%)", 100.0 * direct / time)
        });
        report.work.push([measure.into()].into_iter().chain(cells).collect());
    }
    sched_setaffinity(None, &usual).unwrap();
    objects.into_iter().for_each(|object| cluster.site.delete(object));
}

/// A contender with its servers. Each kind of work returns the microseconds that a turn took.
struct Side<'a> {
    contender: &'a Contender<'a>,
    kept_alive: Socket,
    /// The sending and the receiving end of the bulk transfer.
    bulk: [Socket; 2],
    _servers: [Process; 2],
}

/// Where a contender's client finds one of the servers.
fn server(contender: &Contender, port: u16) -> SocketAddr {
    match contender.balancer {
        Some(_) => at(&format!("{CLUSTER_IP}:{port}")),
        None => (endpoint(0).ip(), port).into(),
    }
}

fn get(mut socket: &Socket, version: &str) {
    socket.write_all(format!("GET / HTTP/{version}\r\nHost: shop\r\n\r\n").as_bytes()).unwrap();
    let mut reply = [0; 512];
    let length = socket.read(&mut reply).unwrap();
    assert!(reply[..length].ends_with(b"\r\n\r\nok"), "{}", reply[..length].escape_ascii());
}

impl<'a> Side<'a> {
    fn new(contender: &'a Contender<'a>) -> Self {
        let Contender { client, backend, node, cluster, .. } = contender;
        let (pod, corefile) = (&backend.pod, cluster.site.file("Corefile"));
        fs::write(&corefile, ".:53 {\nhosts {\n192.0.2.1 shop.example\n}\n}\n").unwrap();
        let _servers = [
            pod.nginx(HTTP_PORT, "return 200 ok;"),
            pod.spawn("coredns", pod.command("coredns").arg("-conf").arg(corefile)),
        ];
        eventually("CoreDNS listen", || pod.connect(([127, 0, 0, 1], DNS_PORT).into()));
        let connect = |from, to| {
            let socket = stream(from, to);
            socket.set_read_timeout(Some(TIMEOUT)).unwrap();
            socket.set_send_buffer_size(2 * CHUNK).unwrap();
            socket.set_tcp_nodelay(true).unwrap();
            dial(from, &socket, to);
            socket
        };
        let kept_alive = connect(client, server(contender, HTTP_PORT));
        let to = contender.balancer.map_or((pod.ipv4, PORT), |_| (node.ipv4, BULK_NODE_PORT));
        backend.accept_all();
        let sender = connect(&cluster.outside, to.into());
        let receiver =
            eventually("the transfer's connection", || backend.accept_all().pop().ok_or(()));
        Self { contender, kept_alive, bulk: [sender, receiver], _servers }
    }

    fn on_one_connection(&self) -> f64 {
        microseconds(|| (0..TURN).for_each(|_| get(&self.kept_alive, "1.1")))
    }

    fn on_new_connections(&self) -> f64 {
        let (client, to) = (&self.contender.client, server(self.contender, HTTP_PORT));
        let sockets = streams(client, || to);
        microseconds(|| {
            for (socket, to) in sockets {
                dial(client, &socket, to);
                get(&socket, "1.0");
            }
        })
    }

    fn queries(&self) -> f64 {
        let (client, to) = (&self.contender.client, server(self.contender, DNS_PORT));
        let sockets = Vec::from_iter((0..TURN).map(|_| client.transient_udp(to, TIMEOUT)));
        microseconds(|| {
            for socket in sockets {
                let mut answer = [0; 512];
                socket.connect(to).and_then(|()| socket.send(QUERY)).unwrap();
                let length = socket.recv(&mut answer).unwrap();
                assert!(answer[..length].ends_with(&ANSWER));
            }
        })
    }

    fn transfer(&self) -> f64 {
        let ([mut sender, mut receiver], mut chunk) = (self.bulk.each_ref(), vec![0; CHUNK]);
        microseconds(|| {
            for _ in 0..TURN {
                sender.write_all(&chunk).and_then(|()| receiver.read_exact(&mut chunk)).unwrap();
            }
        })
    }
}
