//! Fuzzes the peers' protocol, both as a stranger and as a peer that has the key.
//!
//! An input is a series of steps. Each is a control byte, a length byte and that many bytes. The
//! control byte's upper bits say how long to wait afterwards.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use lb_common::Protocol;

use super::{
    LocalState, PeerState, Summaries,
    keys::Keys,
    membership::Membership,
    protocol::{Action, PeerProtocol},
    transfer,
    wire::{
        self, Bid, Content, Extension, MAX_DATAGRAM_BYTES, NodeId, Packet, Part, Record, Token,
    },
};
use crate::{
    admin::overview::{Facts, Member, Overview, Summary},
    cluster::{Name, PodId, PodReport},
};

/// The step's bytes are a whole datagram. Without this bit they are a packet's counter and content,
/// and get a valid token and tag, which a fuzzer could never guess.
const UNSIGNED: u8 = 1;
const FROM_SECOND_PEER: u8 = 2;
/// The packet carries the token of the agent's own packets, as an `Offer` must.
const AGENTS_TOKEN: u8 = 4;
const WAIT_SHIFT: u8 = 3;
const WAIT_UNIT: Duration = Duration::from_millis(100);
/// More steps would make each run slower without reaching more code.
const MAX_STEPS: usize = 32;

const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const PEER_IPS: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 0, 0, 1), Ipv4Addr::new(10, 0, 0, 2)];

fn keys() -> Keys {
    Keys::parse(b"the-first-shared-key").unwrap()
}

fn names() -> [Name; 3] {
    ["n0", "n1", "n2"].map(Name::from)
}

/// Returns whether a peer has answered a survey, which takes a session and a complete record too.
pub fn run(mut input: &[u8]) -> bool {
    let (keys, mut now) = (keys(), Instant::now());
    let [own_id, peer_ids @ ..] = names().each_ref().map(NodeId::of);
    let [own_name, peer_names @ ..] = names();
    let mut agent = PeerProtocol::new(own_name, self::keys(), 0, now);
    let peers = peer_names.into_iter().zip(PEER_IPS.map(|ip| vec![ip.into()])).collect();
    let shortfalls = [(ADDRESS, 1)].into();
    agent.set_own(&LocalState { peers, shortfalls, ..LocalState::default() }, now);

    let (mut granted, mut agents) = ([Token::default(); 2], [Token::default(); 2]);
    let mut has_a_summary = false;
    for _ in 0..MAX_STEPS {
        let Some(&[control, length]) = input.split_off(..2) else { break };
        let Some(bytes) = input.split_off(..usize::from(length)) else { break };
        let peer = usize::from(control & FROM_SECOND_PEER != 0);
        let token = if control & AGENTS_TOKEN == 0 { granted[peer] } else { agents[peer] };
        let datagram = match control & UNSIGNED {
            0 => sign(&[peer_ids[peer].bytes(), &token, bytes].concat(), own_id, &keys),
            _ => bytes.into(),
        };
        agent.start_survey(now);
        agent.receive(PEER_IPS[peer].into(), &datagram);
        now += WAIT_UNIT * u32::from(control >> WAIT_SHIFT);
        agent.advance(now);

        for action in std::mem::take(&mut agent.actions) {
            let Action::Send(_, datagram) = action else {
                match action {
                    Action::Summarise => agent.set_summary(&Summary::default().encode(), now),
                    Action::EndSurvey(summaries) => has_a_summary |= diagnose(&summaries),
                    _ => {}
                }
                continue;
            };
            assert!(datagram.len() <= MAX_DATAGRAM_BYTES);
            let opened =
                |peer: usize| Some((peer, wire::open(&datagram, peer_ids[peer], &keys).ok()?));
            match opened(0).or_else(|| opened(1)).expect("no peer can read the agent's datagram") {
                (peer, Packet { content: Content::Offer(token), .. }) => granted[peer] = token,
                (peer, packet) => agents[peer] = packet.token,
            }
        }
    }
    has_a_summary
}

/// Does with the peers' summaries what `nearside status --pool` does. Returns whether any was
/// valid.
fn diagnose(summaries: &Summaries) -> bool {
    let nodes = summaries.iter().filter_map(|(name, bytes)| {
        let mut node = Member::new(name.as_str(), PeerState::Alive);
        node.set_summary(Summary::decode(bytes, Timestamp::UNIX_EPOCH)?);
        Some(node)
    });
    let overview = Overview::of(Facts { nodes: nodes.collect(), ..Facts::default() });
    serde_json::to_vec(&overview).expect("a peer has kept the overview from being printed");
    !overview.facts.nodes.is_empty()
}

/// Does what [`wire::seal`] does, for a body that need not be a valid packet.
fn sign(body: &[u8], receiver: NodeId, keys: &Keys) -> Vec<u8> {
    let header = (wire::VERSION, keys.sign([receiver.bytes(), body]), body.len() as u16);
    [&wire::encode(&header), body].concat()
}

/// Returns a conversation with every kind of message, for each of the peers.
pub fn seeds() -> Vec<Vec<u8>> {
    let report = PodReport {
        pods: [(PodId::of("a"), [[10, 244, 0, 7].into()].into())].into(),
        excludes_unlisted_pods: false,
        ejected: [(([10, 244, 0, 7], 8080).into(), Protocol::Tcp)].into(),
    };
    let bids = vec![Bid { ip: ADDRESS, shortfall: 0, is_held: true }];
    let extension = Some(Extension::default());
    let record = Record { report: report.into(), bids, partition_size: 2, extension };
    let summary = [
        r#"{"time":"2026-01-01T00:00:00Z","offline":{"since":"2025-01-01T00:00:00Z","error":"e"},
            "faults":["f"],"warnings":["w"],"lostPeers":["n1"],"outages":["a/b"],"#,
        r#""ejections":[{"backend":"b","service":"a/b","node":"n1","cause":"c"}],
            "incidents":[{"kind":"k","since":"2025-01-01T00:00:00Z","until":"2025-02-01T00:00:00Z"}]}"#,
    ];
    let summary = |index: u8| {
        let bytes = summary[usize::from(index)].into();
        Content::Summary(Part { version: 1, index, count: 2, bytes })
    };
    let [own_id, first, second] = names().each_ref().map(NodeId::of);
    let conversation = |(sender, from): (NodeId, u8)| {
        let mut membership = Membership::new(sender, 0);
        membership.join(own_id);
        let (_, announcement) = membership.advance(Instant::now()).0.remove(0);
        let contents = [
            (0, Content::Hello),
            (AGENTS_TOKEN, Content::Offer([1; 8])),
            (0, Content::Part(transfer::split(&record, 1).unwrap().remove(0))),
            (0, Content::Membership(announcement)),
            (0, Content::Ack(1)),
            (0, Content::Ping),
            (0, Content::Pong),
            (0, Content::Ask),
            (0, summary(0)),
            (0, summary(1)),
        ];
        let step = |control: u8, bytes: Vec<u8>| {
            [vec![1 << WAIT_SHIFT | from | control, bytes.len() as u8], bytes].concat()
        };
        let signed = contents.into_iter().zip(1_u64..).flat_map(|((control, content), counter)| {
            step(control, wire::encode(&(counter, content)))
        });
        let hello = Packet { sender, token: [2; 8], counter: 1, content: Content::Hello };
        Vec::from_iter(signed.chain(step(UNSIGNED, wire::seal(&hello, own_id, &keys()))))
    };
    let [first, second] = [(first, 0), (second, FROM_SECOND_PEER)].map(conversation);
    vec![[&first[..], &second].concat(), first]
}
