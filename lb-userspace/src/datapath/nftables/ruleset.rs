//! The table's chains. They do not change with the cluster; only the elements of the sets do.
//!
//! All base chains except the check for invalid packets are NAT chains, which see only the first
//! packet of a connection. So a reply that happens to be addressed to a frontend is never
//! translated, and later packets cost almost nothing.
//!
//! A first packet goes from `prerouting` through `arriving` to `translate`, which applies the DNAT.
//! It then goes from `postrouting` through `translated` to `leaving`, which applies any SNAT.

use lb_common::{BYPASS_PRIORITY, Counter, Protocol, Tag, Verdict};

use super::{
    fields::{Family, Field},
    rule::Rule,
    sets::Set,
};

/// The bit of the packet mark that asks for masquerading. kube-proxy uses the same bit, so CNIs
/// leave it free.
const MASQUERADE_MARK: u32 = 0x4000;
/// These two priorities put the chains just ahead of kube-proxy's chains and of the CNI's
/// masquerading.
const EARLY_DNAT: i32 = -101;
const EARLY_SNAT: i32 = 99;
/// The kernel skips the remaining NAT chains once one has translated a packet, so a chain with this
/// priority sees only what no other tool has translated.
const AFTER_ALL_DNAT: i32 = 100;
/// This priority comes after conntrack and before all NAT.
pub const BEFORE_DNAT: i32 = -110;

pub const STATE_INVALID: u32 = 1;
const STATUS_DNAT: u32 = 0x20;
const FIN_SYN_RST_ACK: u8 = 0x17;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;
/// A device of one of these kinds is assumed to lead to pods, unless the agent has listed it as an
/// uplink.
const POD_DEVICE_KINDS: [&str; 3] = ["veth", "netkit", "bridge"];

pub const LOST_DECISIONS: &str = "lost_decisions";

/// Each verdict that refuses or drops a packet, with the name of its counter. The name's first word
/// decides which of the two happens.
pub const VERDICTS: [(Verdict, &str); 6] = [
    (Verdict::NoBackend, Counter::NoBackend.name()),
    (Verdict::NoLocalBackend, Counter::DroppedNoLocalBackend.name()),
    (Verdict::OutOfRange, Counter::SourceRange.name()),
    (Verdict::NoService, "refused_no_service"),
    (Verdict::UnknownConnection, "refused_unknown_connection"),
    (Verdict::Invalid, "dropped_invalid"),
];

pub fn counters() -> impl Iterator<Item = &'static str> {
    VERDICTS.into_iter().map(|(_, name)| name).chain([Counter::FlowOpened.name()])
}

/// The settings that the rules depend on.
#[derive(Clone, Copy, Default)]
pub struct Variant {
    /// This makes the table refuse unserved addresses before other tools' NAT chains run. The rules
    /// that a stopped kube-proxy has left behind would otherwise translate a deleted Service's
    /// address.
    pub refuses_ahead_of_others: bool,
    pub is_tracing: bool,
    /// Whether the node has held a floating IP since the table was written. Only then does the
    /// table have the rules for floating IPs, because every new connection has to pass them.
    pub holds_addresses: bool,
    /// Whether a rule can look up the host's socket for a packet.
    pub finds_sockets: bool,
    /// With `None`, the kernel chooses from its usual range of ports.
    pub lowest_masquerade_port: Option<u16>,
}

pub struct Chain {
    pub name: String,
    pub hook: Option<Hook>,
    pub rules: Vec<Rule>,
}

pub struct Hook {
    pub kind: &'static str,
    pub number: i32,
    pub priority: i32,
}

pub fn chain(name: impl Into<String>, rules: impl IntoIterator<Item = Rule>) -> Chain {
    Chain { name: name.into(), hook: None, rules: rules.into_iter().collect() }
}

impl Chain {
    pub fn on(self, kind: &'static str, number: i32, priority: i32) -> Self {
        Self { hook: Some(Hook { kind, number, priority }), ..self }
    }
}

impl Rule {
    fn has_protocol(self, protocol: Protocol) -> Self {
        self.is(Field::Protocol, &[protocol as u8])
    }

    fn has_verdict(self, verdict: Verdict) -> Self {
        self.masked_is(
            Field::Priority,
            &Tag::TARGET_MASK.to_ne_bytes(),
            &(verdict as u32).to_ne_bytes(),
        )
    }

    fn set_verdict(self, verdict: Verdict) -> Self {
        self.set(Field::Priority, Tag::verdict(verdict).0)
    }

    fn set_flag(self, field: Field, flag: u32) -> Self {
        self.set_bits(field, flag, flag)
    }

    fn leave_untouched(self) -> Self {
        self.set(Field::Priority, 0).accept()
    }
}

pub fn chains(variant: Variant) -> Vec<Chain> {
    use libc::{NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING};
    // The agent's own packets are never translated, so that no Service can cut the agent off.
    let bypass = || [Rule::any().is(Field::Priority, &BYPASS_PRIORITY.to_ne_bytes()).accept()];
    let to_frontends =
        |next| Family::BOTH.map(|f| Rule::of(f).found_in(Set::Frontends).goto(&f.name(next)));
    let to_unserved = || {
        let rule = |set| Family::BOTH.map(|f| Rule::of(f).found_in(set).goto(&f.name("unserved")));
        [Set::ClusterIps, Set::ServiceRanges].into_iter().flat_map(rule)
    };
    let early = |next| {
        to_frontends(next)
            .into_iter()
            .chain(to_unserved().filter(|_| variant.refuses_ahead_of_others))
    };
    let last = || to_unserved().chain(to_held_addresses().filter(|_| variant.holds_addresses));
    let is_invalid = Rule::any().has(Field::ConnectionState, STATE_INVALID).goto("unplaced");
    let is_translated = Rule::any().has(Field::ConnectionStatus, STATUS_DNAT).goto("translated");
    let mut chains = vec![
        chain("validate", [is_invalid]).on("filter", NF_INET_PRE_ROUTING, BEFORE_DNAT),
        chain("prerouting", early("arriving")).on("nat", NF_INET_PRE_ROUTING, EARLY_DNAT),
        chain("output", bypass().into_iter().chain(early("own"))).on(
            "nat",
            NF_INET_LOCAL_OUT,
            EARLY_DNAT,
        ),
        chain("prerouting_last", last()).on("nat", NF_INET_PRE_ROUTING, AFTER_ALL_DNAT),
        chain("output_last", bypass().into_iter().chain(last())).on(
            "nat",
            NF_INET_LOCAL_OUT,
            AFTER_ALL_DNAT,
        ),
        chain("postrouting", [is_translated]).on("nat", NF_INET_POST_ROUTING, EARLY_SNAT),
        unplaced(),
        translated(),
        verdicts(variant),
        chain("dropping", dropping(variant)),
    ];
    chains.extend(variant.is_tracing.then(trace));
    for family in Family::BOTH {
        chains.extend([arriving, look_up, unserved].map(|chain| chain(family)));
        chains.extend([untagged, leaving, own, translate].map(|chain| chain(family, variant)));
    }
    chains
}

/// No device has a floating IP, so the kernel would forward its packets that match no frontend. A
/// ping goes to the node's own address instead, and everything else is refused.
fn to_held_addresses() -> impl Iterator<Item = Rule> {
    let icmp = [libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6];
    Family::BOTH.into_iter().zip(icmp).flat_map(|(family, icmp)| {
        [
            Rule::of(family)
                .is(Field::Protocol, &[icmp as u8])
                .dnat_to_address_in(Set::PingTargets),
            Rule::of(family).found_in(Set::HeldAddresses).goto(&family.name("unserved")),
        ]
    })
}

fn arriving(family: Family) -> Chain {
    let (mask, prefix) = (Tag::PREFIX_MASK.to_ne_bytes(), Tag::PREFIX.to_ne_bytes());
    let rules = [
        Rule::any().masked_is_not(Field::Priority, &mask, &prefix).jump(&family.name("untagged")),
        spare_local_pods(family),
        Rule::any().goto(&family.name("translate")),
    ];
    chain(family.name("arriving"), rules)
}

/// Leaves a packet untouched if its frontend is only for outside clients and has a local pod's
/// address. Another node's pods arrive as outside clients, so listing a pod's address as an
/// external IP would otherwise divert the traffic that they send to that pod.
fn spare_local_pods(family: Family) -> Rule {
    Rule::of(family)
        .has(Field::Priority, Tag::ONLY_OUTSIDE)
        .has_key_in(&[Field::Destination, Field::Destination], Set::Hairpins)
        .leave_untouched()
}

/// Tags a packet that passed no TC program. It gets the tag that TC would have given it, except
/// that the backend is the one that the agent has chosen for the frontend.
fn untagged(family: Family, variant: Variant) -> Chain {
    let from_pods = POD_DEVICE_KINDS.map(|kind| {
        let mut name = [0; libc::IFNAMSIZ];
        name[..kind.len()].copy_from_slice(kind.as_bytes());
        Rule::any().is(Field::InputDeviceKind, &name).missing_from(Set::Uplinks)
    });
    let mut rules = vec![Rule::any().jump(&family.name("look_up")), spare_local_pods(family)];
    let yields = Rule::any().has(Field::Priority, Tag::YIELDS_TO_HOST);
    // If the kernel cannot tell whether the host listens, the host is given the packet.
    let to_the_host = if variant.finds_sockets { with_a_socket(&yields) } else { vec![yields] };
    let only_outside = from_pods.clone().map(|rule| rule.has(Field::Priority, Tag::ONLY_OUTSIDE));
    rules.extend(to_the_host.into_iter().chain(only_outside).map(Rule::leave_untouched));
    rules.push(check_source_ranges(family));
    rules.push(Rule::any().has_verdict(Verdict::OutOfRange).return_to_caller());
    rules.extend(from_pods.map(Rule::return_to_caller));
    rules.push(Rule::of(family).set_from(Field::Priority, Set::UntaggedOutside).return_to_caller());
    rules.push(Rule::any().set_flag(Field::Priority, Tag::MASQUERADE));
    chain(family.name("untagged"), rules)
}

/// nftables cannot match on whether a socket exists, so there is one rule for each value of the
/// socket's `transparent` flag.
fn with_a_socket(rule: &Rule) -> Vec<Rule> {
    [0, 1].map(|value| rule.clone().is(Field::SocketIsTransparent, &[value])).into()
}

/// A chain that the kernel accepts only if [`Variant::finds_sockets`] may be set.
pub fn socket_probe() -> Chain {
    chain("probe", with_a_socket(&Rule::any()))
}

fn look_up(family: Family) -> Chain {
    let rules = [
        // The tag starts as a verdict, because the lookup can miss during an update, and the
        // packet's own priority must not then be read as a tag.
        Rule::any().set_verdict(Verdict::Invalid),
        Rule::of(family).set_from(Field::Priority, Set::Untagged),
    ];
    chain(family.name("look_up"), rules)
}

fn check_source_ranges(family: Family) -> Rule {
    Rule::of(family)
        .has(Field::Priority, Tag::CHECK_SOURCE_RANGES)
        .missing_from(Set::SourceRanges)
        .set_verdict(Verdict::OutOfRange)
}

/// Handles the host's own traffic that the socket hooks do not see: SCTP, kernel tunnels, and
/// processes outside `--cgroup`.
fn own(family: Family, variant: Variant) -> Chain {
    let is_backend = Rule::of(family).has_key_in(Set::Frontends.key(), Set::Endpoints);
    let mut rules = vec![
        // A hook has already chosen this backend, whose address happens to be a frontend too, so it
        // must not be translated twice.
        is_backend.missing_from(Set::ClusterIps).accept(),
        Rule::any().jump(&family.name("look_up")),
        // No rule in this chain can see who listens, so only the hooks divert the host's traffic to
        // its own address.
        Rule::any().has(Field::Priority, Tag::ONLY_OUTSIDE | Tag::YIELDS_TO_HOST).leave_untouched(),
        check_source_ranges(family),
    ];
    // On kernels where a hook cannot refuse a datagram, the hook leaves that to these rules.
    // Rejecting the datagram here would fail its `send` with `EPERM`, on which the kernel's NFS
    // client retries in a busy loop. So it is sent to a closed port instead.
    let lacks_a_backend = |(verdict, _): &(Verdict, _)| {
        matches!(verdict, Verdict::NoBackend | Verdict::NoLocalBackend)
    };
    for (verdict, counter) in VERDICTS.into_iter().filter(lacks_a_backend) {
        let is_refused = || Rule::of(family).has_protocol(Protocol::Udp).has_verdict(verdict);
        rules.extend(variant.is_tracing.then(|| is_refused().jump("trace")));
        rules.push(is_refused().count(counter).dnat_to_a_closed_port());
    }
    // The host's packets need SNAT, because their source address was chosen for the route to the
    // frontend and not to the backend.
    rules.push(
        Rule::any().set_flag(Field::Priority, Tag::MASQUERADE).goto(&family.name("translate")),
    );
    chain(family.name("own"), rules)
}

fn translate(family: Family, variant: Variant) -> Chain {
    let no_backend_id = Tag::TARGET_MASK & !(Tag::FIRST_BACKEND_ID - 1);
    let mut rules = vec![
        Rule::any().lacks(Field::Priority, no_backend_id).goto("verdicts"),
        Rule::any()
            .has_protocol(Protocol::Tcp)
            .masked_is_not(Field::TcpFlags, &[FIN_SYN_RST_ACK], &[SYN])
            .set_verdict(Verdict::UnknownConnection)
            .goto("verdicts"),
        Rule::any().has(Field::Priority, Tag::MASQUERADE).set_flag(Field::Mark, MASQUERADE_MARK),
        Rule::of(family).lacks(Field::Priority, Tag::OUTSIDE_SET).count_in(Set::Connections),
        Rule::of(family).has(Field::Priority, Tag::OUTSIDE_SET).count_in(Set::ConnectionsOutside),
        Rule::any().count(Counter::FlowOpened.name()),
    ];
    rules.extend(variant.is_tracing.then(|| Rule::any().jump("trace")));
    // There is one rule for each protocol, because `nft` accepts a DNAT to a port only after a
    // match on the protocol.
    rules.extend(Protocol::ALL.map(|protocol| {
        Rule::of(family)
            .has_protocol(protocol)
            .dnat(Tag::PREFIX_MASK | Tag::TARGET_MASK, Set::Backends)
    }));
    // A packet gets here if its backend was removed after the pick. It is dropped, and the client's
    // retransmission gets a current backend.
    rules.push(Rule::any().drop());
    chain(family.name("translate"), rules)
}

fn is_refusal(&(_, counter): &(Verdict, &str)) -> bool {
    counter.starts_with("refused_")
}

fn verdicts(variant: Variant) -> Chain {
    let passes = [Verdict::NotForOutside, Verdict::NotDiverted];
    let mut rules =
        Vec::from(passes.map(|verdict| Rule::any().has_verdict(verdict).leave_untouched()));
    // This packet is for another node, and gets here only if the table that sends it there has
    // gone.
    rules.push(Rule::any().has(Field::Priority, Tag::NODE_BITS).drop());
    let (refusals, drops): (Vec<_>, Vec<_>) = VERDICTS.into_iter().partition(is_refusal);
    rules.extend(
        drops.iter().map(|&(verdict, _)| Rule::any().has_verdict(verdict).goto("dropping")),
    );
    rules.extend(
        refusals.iter().map(|&(verdict, name)| Rule::any().has_verdict(verdict).count(name)),
    );
    rules.extend(variant.is_tracing.then(|| Rule::any().jump("trace")));
    rules.extend([Rule::any().has_protocol(Protocol::Tcp).reset(), Rule::any().port_unreachable()]);
    chain("verdicts", rules)
}

fn dropping(variant: Variant) -> impl Iterator<Item = Rule> {
    let drops = VERDICTS.into_iter().filter(|verdict| !is_refusal(verdict));
    let counts = drops.map(|(verdict, name)| Rule::any().has_verdict(verdict).count(name));
    counts.chain(variant.is_tracing.then(|| Rule::any().jump("trace"))).chain([Rule::any().drop()])
}

/// Drops the packets of Services that conntrack considers invalid. Such a packet is not translated,
/// and its receiver would answer with a reset that ends the real connection. Dropping all invalid
/// packets would break asymmetric routing.
///
/// From a backend, only a segment with no SYN, FIN or RST is dropped. Conntrack considers those
/// three invalid whenever it has no entry, as for a direct connection that was opened before
/// conntrack was loaded.
fn unplaced() -> Chain {
    let rules = Family::BOTH.into_iter().flat_map(|family| {
        let is_plain_segment = Rule::of(family).has_protocol(Protocol::Tcp).masked_is(
            Field::TcpFlags,
            &[FIN_SYN_RST_ACK],
            &[ACK],
        );
        [Rule::of(family).found_in(Set::Frontends), is_plain_segment.found_in(Set::Endpoints)]
            .map(|rule| rule.set_verdict(Verdict::Invalid).goto("dropping"))
    });
    chain("unplaced", rules)
}

/// Refuses a packet to a ClusterIP or to the Service range that matches no frontend, unless the
/// address is another service proxy's or the node's own.
fn unserved(family: Family) -> Chain {
    let is_local = u32::from(libc::RTN_LOCAL).to_ne_bytes();
    let rules = [
        Rule::of(family).found_in(Set::ForeignIps).accept(),
        Rule::any().is(Field::DestinationType, &is_local).accept(),
        Rule::any().set_verdict(Verdict::NoService).goto("verdicts"),
    ];
    chain(family.name("unserved"), rules)
}

/// Passes on to `leaving` only the connections to nearside's frontends. Other tools' translations,
/// and their marks, are left to those tools.
fn translated() -> Chain {
    let dialled = [Field::OriginalDestination, Field::Protocol, Field::OriginalPort];
    let rules = Protocol::ALL.into_iter().flat_map(|protocol| {
        Family::BOTH.map(|family| {
            let is_ours =
                Rule::of(family).has_protocol(protocol).has_key_in(&dialled, Set::Frontends);
            is_ours.goto(&family.name("leaving"))
        })
    });
    chain("translated", rules)
}

/// Applies SNAT wherever the replies might otherwise not come back through this node's conntrack.
fn leaving(family: Family, variant: Variant) -> Chain {
    let unmark = |rule: Rule| rule.set_bits(Field::Mark, MASQUERADE_MARK, 0);
    let (mask, prefix) = (Tag::PREFIX_MASK.to_ne_bytes(), Tag::PREFIX.to_ne_bytes());
    let rules = [
        Rule::any().masked_is(Field::Priority, &mask, &prefix).set(Field::Priority, 0),
        // This is the hairpin case: a pod that reaches itself through a Service would reply to
        // itself directly.
        unmark(Rule::of(family).found_in(Set::Hairpins)).snat(Field::OriginalDestination),
        // A backend on the same bridge as its client would also reply directly. With br_netfilter,
        // such a packet has no input device here and does not match.
        unmark(Rule::any().found_in(Set::PodDevices)).masquerade(variant.lowest_masquerade_port),
        Rule::any().lacks(Field::Mark, MASQUERADE_MARK).accept(),
        unmark(Rule::any()),
        Rule::of(family).missing_from(Set::SingleHomed).masquerade(variant.lowest_masquerade_port),
    ];
    chain(family.name("leaving"), rules)
}

fn trace() -> Chain {
    let recorded = Set::DECISIONS.into_iter().flat_map(|(set, protocol)| {
        Family::BOTH
            .map(|family| Rule::of(family).has_protocol(protocol).count_in(set).return_to_caller())
    });
    chain("trace", recorded.chain([Rule::any().count(LOST_DECISIONS)]))
}
