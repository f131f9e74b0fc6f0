//! Sets up policy-based ESP with fixed keys, as an IKE daemon would.

use std::{net::SocketAddr, os::fd::AsRawFd};

use nearside_lab::{Host, Udp};

pub const NAT_T_PORT: u16 = 4500;
const ANY_SPI: usize = 0;
const CIPHER: &str = "aead rfc4106(gcm(aes)) 0x0102030405060708090a0b0c0d0e0f1011121314 128";

pub struct End<'a> {
    host: &'a Host,
    /// The addresses and ranges, of both families, whose traffic this end protects.
    selectors: Vec<String>,
    /// The NAT router in front of this end, and the port to which the router maps `NAT_T_PORT`.
    nat: Option<(&'a Host, u16)>,
}

impl<'a> End<'a> {
    /// Protects the host's own traffic.
    pub fn of(host: &'a Host) -> Self {
        Self { host, selectors: host.addresses().map(|ip| ip.to_string()).into(), nat: None }
    }

    /// Also protects the traffic of `pod`'s whole subnet.
    pub fn and_network_of(mut self, pod: &Host) -> Self {
        self.selectors.extend([format!("{}/24", pod.ipv4), format!("{}/64", pod.ipv6)]);
        self
    }

    pub fn behind_nat(self, router: &'a Host, port: u16) -> Self {
        Self { nat: Some((router, port)), ..self }
    }

    fn address(&self, family: usize) -> SocketAddr {
        (self.host.addresses()[family], NAT_T_PORT).into()
    }

    fn public_address(&self, family: usize) -> SocketAddr {
        self.nat.map_or(self.address(family), |(router, port)| {
            (router.addresses()[family], port).into()
        })
    }

    fn selectors(&self, family: usize) -> impl Iterator<Item = &String> {
        self.selectors.iter().filter(move |selector| usize::from(selector.contains(':')) == family)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Transport,
    Tunnel,
    /// ESP encapsulated in UDP, which can cross a NAT.
    TunnelInUdp,
}

pub struct Esp<'a> {
    ends: [End<'a>; 2],
    mode: Mode,
    /// The kernel decapsulates ESP in UDP only on a socket that has `UDP_ENCAP` set.
    _sockets: Vec<Udp>,
}

impl<'a> Esp<'a> {
    /// Adds the security associations in both families. No policy uses them yet.
    pub fn between(ends: [End<'a>; 2], mode: Mode) -> Self {
        let mut esp = Self { ends, mode, _sockets: Vec::new() };
        for (own, family) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let (host, peer) = (esp.ends[own].host, 1 - own);
            let (here, there) =
                (esp.ends[own].address(family), esp.ends[peer].public_address(family));
            for (sender, from, to) in [(own, here, there), (peer, there, here)] {
                let mut state =
                    format!("xfrm state add {} {CIPHER}", esp.template(from, to, 0x1000 + sender));
                if mode == Mode::TunnelInUdp {
                    state += &format!(
                        " encap espinudp {} {} {}",
                        from.port(),
                        to.port(),
                        ["0.0.0.0", "::"][family]
                    );
                }
                host.ip(&state);
            }
            if mode == Mode::TunnelInUdp {
                esp._sockets.push(unwrapping_socket(host, here));
            }
        }
        esp
    }

    /// Encrypts TCP and UDP between the ends' selectors, and drops what comes in the clear.
    pub fn require(&self) {
        self.add_policies(&["in", "fwd", "out"], "required");
    }

    /// As `require`, but lets in clear packets, so that a running flow loses none meanwhile.
    pub fn phase_in(&self) {
        self.add_policies(&["in", "fwd"], "use");
        self.add_policies(&["out"], "required");
    }

    fn add_policies(&self, directions: &[&str], level: &str) {
        for [own, peer] in [[0, 1], [1, 0]].map(|order| order.map(|index| &self.ends[index])) {
            let mut commands = Vec::new();
            for (&direction, family) in directions.iter().flat_map(|way| [(way, 0), (way, 1)]) {
                let mut path = [(own, own.address(family)), (peer, peer.public_address(family))];
                if direction != "out" {
                    path.reverse();
                }
                let [(sender, from), (receiver, to)] = path;
                let add = format!("xfrm policy add dir {direction}");
                let template = format!("tmpl {} level {level}", self.template(from, to, ANY_SPI));
                for source in sender.selectors(family) {
                    for destination in receiver.selectors(family) {
                        // Neighbour discovery has to stay in the clear.
                        commands.extend(["tcp", "udp"].map(|protocol| {
                            format!("{add} src {source} dst {destination} proto {protocol} priority 2 {template}")
                        }));
                    }
                }
                let (source, destination, port) = (from.ip(), to.ip(), to.port());
                commands.push(format!(
                    "{add} src {source} dst {destination} proto udp dport {port} priority 1"
                ));
            }
            own.host.ip(&commands.join("\n"));
        }
    }

    fn template(&self, from: SocketAddr, to: SocketAddr, spi: usize) -> String {
        let mode = if self.mode == Mode::Transport { "transport" } else { "tunnel" };
        format!("src {} dst {} proto esp spi {spi} reqid 1 mode {mode}", from.ip(), to.ip())
    }
}

#[expect(unsafe_code, reason = "no crate of the lab has this socket option")]
fn unwrapping_socket(host: &Host, address: SocketAddr) -> Udp {
    // These values are from linux/udp.h.
    const UDP_ENCAP: libc::c_int = 100;
    const UDP_ENCAP_ESPINUDP: libc::c_int = 2;
    let socket = host.udp(address);
    nearside_lab::bind(&*socket, address);
    let (value, length) = (UDP_ENCAP_ESPINUDP, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: the pointer and the length are those of `value`, which outlives the call.
    let status = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_UDP,
            UDP_ENCAP,
            (&raw const value).cast(),
            length,
        )
    };
    assert_eq!(status, 0, "UDP_ENCAP: {}", std::io::Error::last_os_error());
    socket
}
