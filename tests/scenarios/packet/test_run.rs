//! Packets in and packets out, through `BPF_PROG_TEST_RUN`. Expected packets are built from
//! scratch, so equality checks the checksums too.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    process::Command,
};

use nearside_lab::{at, output};
use serde_json::Value;

use super::{Edge, NODE_PORT};
use crate::{TARGET, V, V6};

const PASS: i32 = -1;
const REDIRECT: i32 = 7;
const IN: &str = "nearside_in";
const OUT: &str = "nearside_out";

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let words =
        bytes.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0)));
    let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
    (!fold(fold(words.sum())) as u16).to_be_bytes()
}

fn crc32c(bytes: &[u8]) -> [u8; 4] {
    let step = |crc: u32, _| (crc >> 1) ^ (0x82f6_3b78 * (crc & 1));
    (!bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), step))).to_le_bytes()
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

#[derive(Clone, Copy)]
struct Packet {
    from: SocketAddr,
    to: SocketAddr,
    protocol: u8,
    tcp_flags: u8,
    hops: u8,
    /// IPv4 options, or an IPv6 destination options header.
    has_options: bool,
}

impl Packet {
    fn between(self, from: SocketAddr, to: SocketAddr) -> Self {
        Self { from, to, ..self }
    }

    fn ip(&self, protocol: u8, mut payload: Vec<u8>, checksum_at: Option<usize>) -> Vec<u8> {
        let addresses = [octets(self.from.ip()), octets(self.to.ip())].concat();
        let length = |extra: usize| ((payload.len() + extra) as u16).to_be_bytes();
        let options = 8 * usize::from(self.has_options);
        let mut header = if self.from.is_ipv4() {
            let start = [0x45 + options as u8 / 4, 0];
            [
                &start[..],
                &length(20 + options),
                &[0, 7, 0, 0, self.hops, protocol, 0, 0],
                &addresses,
                &[1; 8][..options],
            ]
            .concat()
        } else {
            let next = [if self.has_options { 60 } else { protocol }, self.hops];
            [
                &[0x60, 0, 0, 0][..],
                &length(options),
                &next,
                &addresses,
                &[protocol, 0, 1, 4, 0, 0, 0, 0][..options],
            ]
            .concat()
        };
        if self.from.is_ipv4() {
            let sum = checksum(&header);
            header[10..12].copy_from_slice(&sum);
        }
        if let Some(offset) = checksum_at {
            let pseudo = if protocol == 1 {
                Vec::new()
            } else {
                [&addresses[..], &[0, protocol], &length(0)].concat()
            };
            let sum = checksum(&[pseudo, payload.clone()].concat());
            payload[offset..offset + 2].copy_from_slice(&sum);
        }
        [header, payload].concat()
    }

    fn bytes(&self) -> Vec<u8> {
        let ports = [self.from.port().to_be_bytes(), self.to.port().to_be_bytes()].concat();
        let with = |rest: &[u8]| [&ports, rest, b"odd payload"].concat();
        match self.protocol {
            6 => self.ip(
                6,
                with(&[0, 0, 0, 1, 0, 0, 0, 0, 0x50, self.tcp_flags, 1, 0, 0, 0, 0, 0]),
                Some(16),
            ),
            17 => self.ip(17, with(&[0, 19, 0, 0]), Some(6)),
            _ => {
                let mut sctp = with(&[0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 15]);
                let crc = crc32c(&sctp);
                sctp[8..12].copy_from_slice(&crc);
                self.ip(132, sctp, None)
            }
        }
    }

    /// A size error from `from` to `to`, quoting up to the ports and the four bytes after them.
    fn error_about(&self, quoted: &Self) -> Vec<u8> {
        let (protocol, kind, size) =
            if self.from.is_ipv4() { (1, [3, 4], 28) } else { (58, [2, 0], 48) };
        let quoted = Self { has_options: false, ..*quoted }.bytes();
        self.ip(protocol, [&kind[..], &[0, 0, 0, 0, 5, 0], &quoted[..size]].concat(), Some(2))
    }
}

struct Programs<'a>(&'a Edge, Vec<Value>);

impl<'a> Programs<'a> {
    fn of(edge: &'a Edge) -> Self {
        let json = |command: &mut Command| serde_json::from_str::<Value>(&output(command)).unwrap();
        // On kernels without TCX, a real packet can interrupt a run and take its working memory.
        for device in ["eth0", "pod2"] {
            edge.n1
                .command("tc")
                .args(["qdisc", "delete", "dev", device, "clsact"])
                .output()
                .unwrap();
        }
        let map = json(
            Command::new("bpftool")
                .args(["-j", "map", "show", "pinned"])
                .arg(edge.n1.pinned_map("flows")),
        );
        let all = json(Command::new("bpftool").args(["-j", "prog", "show"]));
        let uses_it = |program: &&Value| {
            program["map_ids"].as_array().is_some_and(|ids| ids.contains(&map["id"]))
        };
        Self(edge, all.as_array().unwrap().iter().filter(uses_it).cloned().collect())
    }

    /// The verdict and the packet, without its Ethernet header. It seems to come in by loopback.
    fn run(&self, name: &str, packet: &[u8]) -> (i32, Vec<u8>) {
        let [input, result] = ["in.bin", "out.bin"].map(|file| self.0.site.file(file));
        let kind = if packet[0] >> 4 == 6 { [0x86, 0xdd] } else { [8, 0] };
        fs::write(&input, [&[0; 12][..], &kind, packet].concat()).unwrap();
        let id = self.1.iter().find(|program| program["name"] == name).unwrap()["id"].to_string();
        let mut run = self.0.n1.command("bpftool");
        run.args(["-j", "prog", "run", "id", &id, "data_in"])
            .arg(input)
            .arg("data_out")
            .arg(&result);
        let report: Value = serde_json::from_str(&output(&mut run)).unwrap();
        (report["retval"].as_u64().unwrap() as i32, fs::read(result).unwrap()[14..].into())
    }
}

#[test]
fn packets_are_rewritten_at_once_or_by_halves() {
    let mut edge = Edge::new();
    edge.service = edge.service.clone().port("SCTP", 80, TARGET).node_port(NODE_PORT);
    edge.site.apply(&edge.service);
    edge.set_backend(&edge.remote);
    let programs = Programs::of(&edge);
    let mut port = 40_000;
    for (family, frontend) in [V, V6].map(at).into_iter().enumerate() {
        for (protocol, has_options) in
            [6, 17, 132].into_iter().flat_map(|p| [(p, false), (p, true)])
        {
            println!("{frontend} protocol {protocol}, options {has_options}");
            port += 1;
            let client = SocketAddr::new(edge.outside.addresses()[family], port);
            let backend = SocketAddr::new(edge.remote.addresses()[family], TARGET);
            let sent = Packet {
                from: client,
                to: frontend,
                protocol,
                tcp_flags: 0x02,
                hops: 64,
                has_options,
            };
            let (verdict, left) = programs.run(IN, &sent.bytes());
            let ports_at = [20, 40][family] + 8 * usize::from(has_options);
            let source = SocketAddr::new(
                edge.n1.addresses()[family],
                u16::from_be_bytes([left[ports_at], left[ports_at + 1]]),
            );
            assert!((1024..30_000).contains(&source.port()));
            let forwarded = Packet { hops: 63, ..sent };
            assert_eq!((verdict, left), (REDIRECT, forwarded.between(source, backend).bytes()));
            assert_eq!(
                programs.run(IN, &sent.between(backend, source).bytes()),
                (REDIRECT, forwarded.between(frontend, client).bytes())
            );

            // A packet on its last hop goes through the stack, and each hook does half.
            let last = Packet { hops: 1, ..sent };
            for (program, (from, to), (new_from, new_to)) in [
                (IN, (client, frontend), (client, backend)),
                (OUT, (client, backend), (source, backend)),
                (IN, (backend, source), (backend, client)),
                (OUT, (backend, client), (frontend, client)),
            ] {
                assert_eq!(
                    programs.run(program, &last.between(from, to).bytes()),
                    (PASS, last.between(new_from, new_to).bytes())
                );
            }

            if protocol == 6 {
                let router = SocketAddr::new(edge.site.switch.addresses()[family], 0);
                let arriving =
                    sent.between(router, source).error_about(&forwarded.between(source, backend));
                let leaving = forwarded.between(frontend, client).error_about(&forwarded);
                assert_eq!(programs.run(IN, &arriving), (REDIRECT, leaving.clone()));
                let own = forwarded
                    .between(router, client)
                    .error_about(&forwarded.between(client, backend));
                assert_eq!(programs.run(OUT, &own), (PASS, leaving));
            }
        }
    }
}

#[test]
fn a_connection_is_closed_by_both_fins_or_by_a_reset_that_its_side_keeps_to() {
    const CLOSED: u64 = 64;
    let mut edge = Edge::new();
    edge.n1.start_agent(&["--max-flows", "64"]);
    edge.set_backend(&edge.local);
    let programs = Programs::of(&edge);
    let (client, backend) = ((edge.outside.ipv4, 40_000).into(), (edge.local.ipv4, TARGET).into());
    let (syn, ack, fin, rst) = (0x02, 0x10, 0x11, 0x04);
    for (program, tcp_flags, is_closed) in [
        (IN, syn, false),
        (OUT, syn | ack, false),
        (IN, ack, false),
        (IN, rst, true),
        (OUT, ack, true),
        (IN, ack, false),
        (IN, fin, false),
        (OUT, fin, true),
        (IN, syn, false),
    ] {
        let (from, to) = if program == IN { (client, at(V)) } else { (backend, client) };
        let packet = Packet { from, to, protocol: 6, tcp_flags, hops: 64, has_options: false };
        assert_ne!(programs.run(program, &packet.bytes()).1, packet.bytes());
        let flows = edge.n1.dump("flows");
        let flow = flows.iter().find(|flow| flow["value"]["roles"] != 0).unwrap();
        assert_eq!(
            flow["value"]["state"].as_u64().unwrap() & CLOSED != 0,
            is_closed,
            "{program} {tcp_flags}"
        );
    }
}

#[test]
fn a_packet_that_is_no_services_leaves_as_it_came() {
    let edge = Edge::new();
    edge.set_backend(&edge.remote);
    let programs = Programs::of(&edge);
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..120 {
        let family = random.usize(..2);
        let frontend = at([V, V6][family]);
        let mut packet = Packet {
            from: SocketAddr::new(edge.outside.addresses()[family], random.u16(1..)),
            to: frontend,
            protocol: [6, 17][random.usize(..2)],
            tcp_flags: 0x02,
            hops: random.u8(1..),
            has_options: random.bool(),
        };
        // Each differs from a Service's packet in one way.
        let way = random.u8(..7);
        match way {
            0 => packet.to.set_port(random.u16(81..)),
            1 => packet.to.set_ip(edge.remote.addresses()[family]),
            2 => packet.protocol = 132,
            3 => (packet.protocol, packet.tcp_flags) = (6, random.u8(..) | 0x10),
            4 => packet = packet.between(packet.to, packet.from),
            _ => {}
        }
        let mut bytes = packet.bytes();
        match way {
            5 => bytes.truncate(random.usize([20, 40][family]..bytes.len())),
            6 if family == 0 => bytes[0] = 0x40 | random.u8(..5),
            6 => bytes[8..20].copy_from_slice(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 255, 255]),
            _ => {}
        }
        for program in [IN, OUT] {
            assert_eq!(programs.run(program, &bytes), (PASS, bytes.clone()), "way {way}");
        }
    }
    assert_eq!(edge.n1.counter("flows_opened"), 0);
    assert!(edge.n1.counter("passed_truncated") > 0 && edge.n1.counter("passed_malformed") > 0);
}
