//! Why a Service has no address in a pool.

use std::net::IpAddr;

use lb_common::Address;

use crate::cluster::{Name, Problem, Service, Severity};

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// The Service itself is at fault, in the way that the text says.
    Invalid(Box<str>),
    /// The pool has no address of any of the Service's families.
    NoAddresses,
    /// The Service insists on an address that is not for this pool to give.
    NotThePools(IpAddr),
    /// The Service insists on an address at which another one has one of its ports.
    Taken(Address, Name),
    /// One of the Service's ports is taken at every address of a family. This is the first clash.
    Full(Address, Name),
}

impl Refusal {
    /// Whether this refusal also occurs in a correctly configured fleet: cloud nodes have no pool
    /// addresses, and a Service may ask for an address that only one pool has.
    pub fn is_routine(&self) -> bool {
        matches!(self, Self::NoAddresses | Self::NotThePools(_))
    }

    /// With a `namespace`, the text is for its tenant, and names no Service of another namespace.
    pub fn describe(&self, namespace: Option<&str>) -> String {
        let clash = |frontend: &Address, owner: &Name| match namespace
            .is_none_or(|namespace| namespace == owner.parts().0)
        {
            true => format!("{frontend} belongs to Service {owner}"),
            false => format!("{frontend} belongs to a Service in another namespace"),
        };
        match self {
            Self::Invalid(why) => why.to_string(),
            Self::NoAddresses => "the pool has no address of the Service's IP family; \
                set the Node annotation nearside/pool-addresses, or --pool-address-hosts"
                .into(),
            Self::NotThePools(ip) => format!(
                "{ip} is not among the pool's addresses, and neither --announce-ranges nor \
                 --external-ip-ranges allows it there"
            ),
            Self::Taken(frontend, owner) => clash(frontend, owner),
            Self::Full(frontend, owner) => format!(
                "{}, and the pool has no other IPv{} address with the Service's ports free",
                clash(frontend, owner),
                if frontend.is_ipv4() { 4 } else { 6 }
            ),
        }
    }

    pub fn problem(&self, service: &Service) -> Problem {
        let severity = if self.is_routine() { Severity::Warning } else { Severity::Error };
        let message = format!("no pool address: {}", self.describe(None));
        Problem { severity, ..Problem::of_service(service, message) }
    }
}
