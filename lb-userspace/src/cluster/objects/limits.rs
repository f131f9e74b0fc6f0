//! The limits on the size of one Service. They bound the work that a change to it can cause.

use super::{Service, Unserved};
use crate::cluster::Problem;

const MAX_PORTS: usize = 4096;
const MAX_ADDRESSES: usize = 4096;
const MAX_FRONTENDS: usize = 16_384;
const MAX_SOURCE_RANGES: usize = 1000;
/// The agent goes over the source ranges once for each frontend that has them.
const MAX_RANGE_COPIES: usize = 65_536;

impl Service {
    /// If the Service is past a limit, returns the placeholder that is kept instead of it.
    pub fn refused_for_its_size(&self) -> Option<Self> {
        let (count, limit, what) =
            self.sizes().into_iter().find(|(count, limit, _)| count > limit)?;
        let why = format!("refused: it has {count} {what}, and the limit is {limit}");
        Some(self.placeholder(Unserved::TooLarge(why.into())))
    }

    /// The error to report, if this is the placeholder of a Service that is past a limit.
    pub fn size_problem(&self) -> Option<Problem> {
        let Unserved::TooLarge(why) = self.unserved.as_deref()? else { return None };
        Some(Problem::of_service(self, why.to_string()))
    }

    fn sizes(&self) -> [(usize, usize, &'static str); 5] {
        let (mut addresses, mut ranges, mut ranges_at_addresses) = (0, 0, 0_usize);
        if let Some(external) = &self.external {
            // A pool may give the Service an address in the family of each ClusterIP.
            let may_get = self.pool_request.is_some() && external.load_balancer_ips.is_empty();
            let balanced = if may_get { &*self.cluster_ips } else { &*external.load_balancer_ips };
            let guarded = || balanced.iter().chain(&*external.annotated_ips);
            addresses = guarded().count() + external.external_ips.len();
            ranges = external.source_ranges.len();
            let ipv4 = external.source_ranges.iter().filter(|range| range.addr().is_ipv4()).count();
            ranges_at_addresses = guarded()
                .map(|ip| if ip.is_ipv4() { ipv4 } else { ranges - ipv4 })
                .fold(0, usize::saturating_add);
        }
        let ports = self.ports.len();
        let frontends = ports.saturating_mul(addresses + self.cluster_ips.len());
        let copies = ports.saturating_mul(ranges_at_addresses);
        [
            (ports, MAX_PORTS, "ports"),
            (addresses, MAX_ADDRESSES, "external addresses"),
            (frontends, MAX_FRONTENDS, "pairs of an address and a port"),
            (ranges, MAX_SOURCE_RANGES, "source ranges"),
            (copies, MAX_RANGE_COPIES, "pairs of a frontend and a source range"),
        ]
    }
}
