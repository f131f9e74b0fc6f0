//! The cells of the matrix. Each is one Service on either side, with one backend on each node.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use fastrand::Rng;
use nearside_lab::Service;
use serde_json::{Value, json};

pub const NODES: usize = 3;
/// The requests that a cell's clients send in a second, all together.
pub const RATE: u32 = 12;
pub const LOSS_PERCENT: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http,
    /// DNS over UDP, with the usual TCP port beside it.
    Dns,
    /// A UDP server that never answers, with a TCP port for its administration.
    OneWay,
}

impl Protocol {
    /// The name, protocol and number of each port. Clients use the first.
    pub fn ports(self) -> &'static [(&'static str, &'static str, u16)] {
        match self {
            Self::Http => &[("http", "TCP", 80)],
            Self::Dns => &[("dns", "UDP", 53), ("dns-tcp", "TCP", 53)],
            Self::OneWay => &[("statsd", "UDP", 8125), ("admin", "TCP", 8126)],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    Killed,
    /// The kernel accepts connections and datagrams, and the process does nothing.
    Hung,
    /// One backend can serve only a quarter of the cell's requests, and sheds the rest.
    Overloaded,
    /// Every backend is overloaded in that way.
    AllOverloaded,
    /// Answers come later than a probe would wait for, and sooner than the clients give up.
    Slow,
    Lossy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// No locality, with clients on every node.
    Any,
    /// `node,pool,any`, with clients on every node.
    Nearest,
    /// `node,pool,any`, with all clients on the faulty backend's node.
    NearestIsFaulty,
}

impl Layout {
    pub const ALL: [Self; 3] = [Self::Any, Self::Nearest, Self::NearestIsFaulty];
}

#[derive(Clone, Copy, Debug)]
pub struct Cell {
    /// This number is unique in the whole matrix, and seeds the cell's requests.
    pub number: u8,
    pub is_online: bool,
    pub protocol: Protocol,
    pub fault: Fault,
    pub layout: Layout,
    pub faulty_node: usize,
}

impl Cell {
    pub fn all(random: &mut Rng) -> Vec<Self> {
        use Fault::{AllOverloaded, Hung, Killed, Lossy, Overloaded, Slow};
        let faults = [Killed, Hung, Overloaded, AllOverloaded, Slow, Lossy];
        let two_way = faults.map(|fault| [(fault, Protocol::Http), (fault, Protocol::Dns)]);
        let one_way = [Fault::None, Killed].map(|fault| (fault, Protocol::OneWay));
        let mut cells = Vec::new();
        for (fault, protocol) in two_way.concat().into_iter().chain(one_way) {
            for is_online in [true, false] {
                for layout in Layout::ALL {
                    let (number, faulty_node) = (cells.len() as u8, random.usize(..NODES));
                    cells.push(Self { number, is_online, protocol, fault, layout, faulty_node });
                }
            }
        }
        cells
    }

    pub fn fault_on(&self, node: usize) -> Fault {
        match self.fault {
            Fault::AllOverloaded => Fault::Overloaded,
            fault if node == self.faulty_node => fault,
            _ => Fault::None,
        }
    }

    /// Returns when each request is sent, and from which node. Both sides get the same schedule.
    pub fn schedule(&self, seed: u64, length: Duration) -> Vec<(Duration, usize)> {
        let mut random = Rng::with_seed(seed << 8 | u64::from(self.number));
        let requests = (0..length.as_secs() as u32 * RATE).map(|_| {
            let node = match self.layout {
                Layout::NearestIsFaulty => self.faulty_node,
                Layout::Any | Layout::Nearest => random.usize(..NODES),
            };
            (length.mul_f64(random.f64()), node)
        });
        let mut requests = Vec::from_iter(requests);
        requests.sort();
        requests
    }

    /// The frontend of the cell's Service, or of its twin that has `ClientIP` affinity.
    pub fn frontend(&self, side: u8, has_affinity: bool) -> SocketAddr {
        let ip = Ipv4Addr::new(10, 96, 10 + 2 * side + u8::from(has_affinity), 1 + self.number);
        (ip, self.protocol.ports()[0].2).into()
    }

    /// The Service, and its slice with these endpoints.
    pub fn objects(&self, side: u8, has_affinity: bool, endpoints: Value) -> [Value; 2] {
        let ip = self.frontend(side, has_affinity).ip().to_string();
        let mut service = Service::new(&format!("cell-{}", ip.replace('.', "-")), &ip);
        for &(_, protocol, number) in self.protocol.ports() {
            service = service.port(protocol, number, number);
        }
        if self.layout != Layout::Any {
            service = service.annotated("nearside/locality", "node,pool,any");
        }
        service = service.with("sessionAffinity", if has_affinity { "ClientIP" } else { "None" });
        let (mut slice, mut service) = (Value::from(service.slice(&[])), Value::from(&service));
        for (index, (name, ..)) in self.protocol.ports().iter().enumerate() {
            service["spec"]["ports"][index]["name"] = json!(name);
            slice["ports"][index]["name"] = json!(name);
        }
        slice["endpoints"] = endpoints;
        [service, slice]
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let fault = match self.fault {
            Fault::None => "Working",
            Fault::Killed => "Killed",
            Fault::Hung => "Hung",
            Fault::Overloaded => "Overloaded",
            Fault::AllOverloaded => "All overloaded",
            Fault::Slow => "Slow",
            Fault::Lossy => "Lossy",
        };
        let protocol = match self.protocol {
            Protocol::Http => "HTTP",
            Protocol::Dns => "DNS",
            Protocol::OneWay => "one-way UDP",
        };
        write!(f, "{fault}, {protocol}")
    }
}
