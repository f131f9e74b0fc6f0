//! This node's plan for each frontend at an announced address, and which of those frontends are
//! spread.

use std::collections::{BTreeMap, BTreeSet};

use lb_common::{Address, Spread};

use super::Endpoints;
use crate::cluster::Name;

/// This limit keeps one Service from using up the room for all others.
pub const MAX_PER_SERVICE: usize = Spread::MAX_FRONTENDS / 4;

#[derive(Clone, Debug, PartialEq)]
pub struct OwnPort {
    /// The Service's time of creation and name. It is `None` for a frontend that is known only from
    /// a previous agent's maps.
    pub service: Option<(i64, Name)>,
    pub endpoints: Endpoints,
    /// Whether the Service's external traffic policy is Local.
    pub is_local: bool,
    pub affinity_seconds: u32,
    pub hashes_clients: bool,
    /// The peers that have no agent but, as far as this node knows, still have an endpoint that
    /// serves. Each is given as a hash of its name.
    pub absent_peers_with_endpoints: BTreeSet<u32>,
}

/// Returns the frontends that fit, with the oldest Services' first, and the Services with frontends
/// that do not fit.
pub fn admit(ports: &BTreeMap<Address, OwnPort>) -> (Vec<Address>, BTreeSet<Name>) {
    let mut by_age =
        Vec::from_iter(ports.iter().map(|(&frontend, port)| (&port.service, frontend)));
    by_age.sort();
    let (mut admitted, mut left_out) = (Vec::new(), BTreeSet::new());
    for frontends in by_age.chunk_by(|a, b| a.0 == b.0 && a.0.is_some()) {
        let room = MAX_PER_SERVICE.min(Spread::MAX_FRONTENDS - admitted.len());
        admitted.extend(frontends.iter().take(room).map(|&(_, frontend)| frontend));
        left_out
            .extend(frontends.get(room).and_then(|(service, _)| Some(service.as_ref()?.1.clone())));
    }
    (admitted, left_out)
}

#[cfg(test)]
mod tests {
    use lb_common::Protocol;

    use super::*;
    use crate::spread::{Grade, Keeps};

    #[test]
    fn new_services_with_many_ports_take_nothing_from_an_older_one() {
        let port = |created, name: &str| OwnPort {
            service: Some((created, name.into())),
            endpoints: Endpoints { grade: Grade::Ready, weight: 1, keeps: Keeps::Clients },
            is_local: false,
            affinity_seconds: 0,
            hashes_clients: false,
            absent_peers_with_endpoints: BTreeSet::new(),
        };
        let at = |host, number| Address::new([10, 0, 0, host].into(), number, Protocol::Tcp);
        let greedy =
            (0..5000).map(|number| (at(240, number), port(2, &format!("b/{}", number / 1000))));
        let (admitted, left_out) =
            admit(&greedy.chain([(at(241, 80), port(1, "a/old"))]).collect());
        assert_eq!((admitted[0], admitted.len()), (at(241, 80), Spread::MAX_FRONTENDS));
        assert_eq!(
            Vec::from_iter(left_out.iter().map(Name::as_str)),
            ["b/0", "b/1", "b/2", "b/3", "b/4"]
        );
    }
}
