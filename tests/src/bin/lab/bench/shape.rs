//! The kinds of Service that the benchmark mixes, and their addresses.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use fastrand::Rng;
use nearside_lab::{Service, nth_ip};
use serde_json::{Value, json};

use super::traffic::PORT;

/// Every backend pod owns all of these addresses, and a node's routes decide which pod the node
/// reaches.
pub const ENDPOINT_RANGES: [&str; 2] = ["10.244.128.0/17", "fd00:f4:8000::/64"];
const ENDPOINT_ADDRESSES: u32 = 32_000;
/// The distance between the first endpoints of two consecutive Services. A Service with more
/// endpoints than this shares some with the Services after it.
const STRIDE: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Single,
    Few,
    Many,
    Affinity,
    Weights,
    DualStack,
}

impl Shape {
    pub const ALL: [Self; 6] =
        [Self::Single, Self::Few, Self::Many, Self::Affinity, Self::Weights, Self::DualStack];

    /// Of every ten Services, the last is dual-stack.
    pub fn of(number: u32) -> Self {
        match number % 10 {
            0..3 => Self::Single,
            3..6 => Self::Few,
            6 => Self::Many,
            7 => Self::Affinity,
            8 => Self::Weights,
            _ => Self::DualStack,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Single => "one endpoint",
            Self::Few => "two or three endpoints",
            Self::Many => "4 to 20 endpoints",
            Self::Affinity => "affinity",
            Self::Weights => "weights",
            Self::DualStack => "IPv6",
        }
    }

    /// Returns the number of a Service that has this shape, and is below `services`.
    pub fn draw(self, services: u32, random: &mut Rng) -> u32 {
        std::iter::repeat_with(|| random.u32(..services)).find(|&n| Self::of(n) == self).unwrap()
    }
}

fn ipv6(first: &str, offset: u32) -> IpAddr {
    Ipv6Addr::from_bits(first.parse::<Ipv6Addr>().unwrap().to_bits() + u128::from(offset)).into()
}

/// A Service's IPv4 frontend.
pub fn frontend(number: u32) -> SocketAddr {
    (nth_ip([10, 96, 1, 0], number), 80).into()
}

/// The frontend that clients use, which is the IPv6 one if there is one.
pub fn dialled(number: u32) -> SocketAddr {
    match Shape::of(number) {
        Shape::DualStack => (ipv6("fd00:96::100", number), 80).into(),
        _ => frontend(number),
    }
}

pub fn endpoint(number: u32) -> SocketAddr {
    (nth_ip([10, 244, 128, 1], number % ENDPOINT_ADDRESSES), PORT).into()
}

fn endpoint6(number: u32) -> SocketAddr {
    (ipv6("fd00:f4:8000::1", number), PORT).into()
}

fn endpoints_of(number: u32) -> std::ops::Range<u32> {
    let count = match Shape::of(number) {
        Shape::Single => 1,
        Shape::Few => 2 + number % 2,
        Shape::Many => 4 + number % 17,
        Shape::Affinity | Shape::Weights | Shape::DualStack => 3,
    };
    number * STRIDE..number * STRIDE + count
}

/// One of the endpoints behind [`dialled`], for a client on a node with no balancer.
pub fn backend_of(number: u32, random: &mut Rng) -> SocketAddr {
    let address = if Shape::of(number) == Shape::DualStack { endpoint6 } else { endpoint };
    address(random.u32(endpoints_of(number)))
}

pub fn plain_service(number: u32) -> Service {
    Service::new(&format!("service-{number}"), &frontend(number).ip().to_string()).tcp(80, PORT)
}

pub fn slice(service: &Service, endpoints: impl Iterator<Item = u32>) -> Value {
    with_endpoints(service.slice(&[]).into(), endpoints.map(endpoint))
}

fn with_endpoints(mut slice: Value, endpoints: impl Iterator<Item = SocketAddr>) -> Value {
    let ready = |at: SocketAddr| json!({ "addresses": [at.ip()], "conditions": { "ready": true } });
    slice["endpoints"] = endpoints.map(ready).collect();
    slice
}

/// Returns a Service of the mix, with its slices.
pub fn objects(number: u32) -> (Service, Vec<Value>) {
    let (mut service, mut endpoints) = (plain_service(number), endpoints_of(number));
    let mut slices = Vec::new();
    match Shape::of(number) {
        Shape::Single | Shape::Few | Shape::Many => {}
        Shape::Affinity => service = service.with("sessionAffinity", "ClientIP"),
        Shape::Weights => {
            let mut canary = slice(&service, endpoints.next_back().into_iter());
            canary["metadata"]["name"] = format!("canary-{number}").into();
            canary["metadata"]["annotations"] = json!({ "nearside/weight": "10" });
            slices.push(canary);
        }
        Shape::DualStack => {
            let ips = format!("{},{}", frontend(number).ip(), dialled(number).ip());
            service = Service::new(&format!("service-{number}"), &ips).tcp(80, PORT);
            slices
                .push(with_endpoints(service.slice6(&[]).into(), endpoints.clone().map(endpoint6)));
        }
    }
    slices.push(slice(&service, endpoints));
    (service, slices)
}
