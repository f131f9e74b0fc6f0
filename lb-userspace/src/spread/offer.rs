//! What a node tells its peers about the connections that it takes at a pool's address. These types
//! are part of the peers' protocol, so the order of their fields and variants is a wire format.

use std::net::IpAddr;

use lb_common::{Address, Protocol, StoredOffer};
use serde::{Deserialize, Serialize};

pub type Mac = [u8; 6];

/// A node's offer to serve the frames that its peers hand it for one address.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Offer {
    pub ip: IpAddr,
    /// The node's own IP and MAC address on that subnet.
    pub node_ip: IpAddr,
    pub mac: Mac,
    pub ports: Vec<PortOffer>,
    /// The peers of which the node knows nothing, each as a hash of its name. Only the node's first
    /// offer lists them.
    pub unheard: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct PortOffer {
    pub number: u16,
    pub protocol: Protocol,
    pub endpoints: Endpoints,
}

/// What a node's own endpoints can do for one port.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Endpoints {
    pub grade: Grade,
    /// The sum of the weights of the endpoints that have this grade.
    pub weight: u32,
    pub keeps: Keeps,
}

/// What a node goes on serving even while other nodes take the new connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum Keeps {
    Nothing,
    /// Its UDP flows, because an endpoint is terminating and still serves.
    Flows,
    /// Its flows and the clients that have affinity to it, because an endpoint is ready.
    Clients,
}

/// The state of the endpoints to which a node would send a new connection. New connections go to
/// the nodes with the earliest grade that any node has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum Grade {
    Ready,
    Terminating,
    Ejected,
    /// The node would use none of its own endpoints, but may still have open connections.
    None,
}

impl Offer {
    /// Lists the offer's frontends in the form in which they are stored. It lists none if no frame
    /// could be sent to the node.
    pub(super) fn stored(&self) -> impl Iterator<Item = (Address, StoredOffer)> {
        let is_unicast = self.mac[0] & 1 == 0 && self.mac != Mac::default();
        let is_valid = is_unicast && self.node_ip.is_ipv4() == self.ip.is_ipv4();
        self.ports.iter().filter(move |_| is_valid).map(|port| {
            let offer = StoredOffer {
                node_ip: Address::default().at(self.node_ip).ip,
                weight: port.endpoints.weight,
                mac: self.mac,
                grade: port.endpoints.grade as u8,
                keeps: port.endpoints.keeps as u8,
            };
            (Address::new(self.ip, port.number, port.protocol), offer)
        })
    }
}

impl Endpoints {
    /// Converts `grade` and `keeps` from the numbers under which they are stored.
    pub(super) fn from_stored(grade: u8, weight: u32, keeps: u8) -> Self {
        let grade =
            [Grade::Ready, Grade::Terminating, Grade::Ejected].get(usize::from(grade)).copied();
        let keeps = [Keeps::Nothing, Keeps::Flows].get(usize::from(keeps)).copied();
        Self { grade: grade.unwrap_or(Grade::None), weight, keeps: keeps.unwrap_or(Keeps::Clients) }
    }
}
