//! Finds the port of a slice that serves a Service port, and the port that is probed for it.

use std::collections::{BTreeMap, HashMap};

use lb_common::Protocol;

use super::probes;
use crate::cluster::{Port, Slice};

/// A slice with up to this many ports is searched from end to end.
const MAX_UNINDEXED: usize = 16;

/// Indexes each slice that has many ports when it is first asked about. Without that, planning all
/// ports of a Service would take quadratic time.
#[derive(Default)]
pub struct SlicePorts<'a>(HashMap<*const Slice, Index<'a>>);

struct Index<'a> {
    by_name: HashMap<(&'a str, Protocol), &'a Port>,
    tcp_by_number: BTreeMap<u16, &'a Port>,
}

impl<'a> SlicePorts<'a> {
    /// Returns the slice's port, and the one that [`probes::probed_port`] gives for it.
    pub fn find(&mut self, slice: &'a Slice, service_port: &'a Port) -> Option<[&'a Port; 2]> {
        if slice.ports.len() <= MAX_UNINDEXED {
            let port = slice.ports.iter().find(|port| port.joins(service_port))?;
            return Some([port, probes::probed_port(&slice.ports, port)]);
        }
        let index = self.0.entry(slice).or_insert_with(|| Index::of(slice));
        let port = *index.by_name.get(&(&*service_port.name, service_port.protocol))?;
        let tcp = &index.tcp_by_number;
        let likely = tcp.get(&port.number).into_iter().chain(tcp.values().next());
        Some([port, probes::probed_port(likely.copied(), port)])
    }
}

impl<'a> Index<'a> {
    fn of(slice: &'a Slice) -> Self {
        // The order is reversed so that the first of two equal keys wins, as it does in a search.
        let ports = || slice.ports.iter().rev();
        let tcp = ports().filter(|port| port.protocol == Protocol::Tcp);
        Self {
            by_name: ports().map(|port| ((&*port.name, port.protocol), port)).collect(),
            tcp_by_number: tcp.map(|port| (port.number, port)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cluster::Object, plan::clusters::object};

    #[test]
    fn the_index_finds_the_same_ports_as_a_search() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut slice = loop {
            if let Object::Slice(slice) = object(&mut random) {
                break Slice::clone(&slice);
            }
        };
        let mut port = |_| Port {
            name: random.u8(..12).to_string().into(),
            number: random.u16(1..40),
            app_protocol: None,
            protocol: Protocol::ALL[random.usize(..Protocol::ALL.len())],
        };
        for _ in 0..50 {
            slice.ports = (0..=MAX_UNINDEXED).map(&mut port).collect();
            for wanted in &Vec::from_iter((0..20).map(&mut port)) {
                let found = slice.ports.iter().find(|port| port.joins(wanted));
                let expected = found.map(|port| [port, probes::probed_port(&slice.ports, port)]);
                assert_eq!(SlicePorts::default().find(&slice, wanted), expected);
            }
        }
    }
}
