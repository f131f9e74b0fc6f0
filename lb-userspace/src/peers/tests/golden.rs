//! Pins the bytes of each kind of message, as release 0.1.0 sends them and as the example in
//! `docs/peer-protocol.md` shows them. A failure here means that an upgrade would split a pool.

use std::time::Instant;

use lb_common::Protocol;

use super::network::{ADDRESS, KEY, keys, name};
use crate::{
    cluster::{PodId, PodReport},
    peers::{
        election::winners,
        membership::Membership,
        transfer::{Assembly, split},
        wire::{Bid, Content, Extension, NodeId, Packet, Part, Record, encode, open, seal},
    },
    spread::{Endpoints, Grade, Keeps, Offer, PortOffer},
};

const SPECIFICATION: &str = include_str!("../../../../docs/peer-protocol.md");

fn without_whitespace(text: &str) -> String {
    text.split_whitespace().collect()
}

fn record() -> Record {
    let report = PodReport {
        pods: [(PodId::of("a"), [[10, 244, 0, 7].into()].into())].into(),
        excludes_unlisted_pods: false,
        ejected: [(([10, 244, 0, 7], 8080).into(), Protocol::Tcp)].into(),
    };
    let bids = vec![Bid { ip: ADDRESS, shortfall: 0, is_held: true }];
    Record { report: report.into(), bids, partition_size: 2, extension: None }
}

#[test]
fn each_kind_of_message_has_the_bytes_in_the_specification() {
    let [n0, n1] = [0, 1].map(|node| NodeId::of(&name(node)));
    let part = split(&record(), 5).unwrap().remove(0);
    assert_eq!(Assembly::default().add(part.clone()), Ok(Some(record())));

    let [mut swim0, mut swim1] = [n0, n1].map(|node| Membership::new(node, 0));
    swim1.join(n0);
    let (_, announce) = swim1.advance(Instant::now()).0.remove(0);
    assert!(swim0.receive(&announce));
    let (_, feed) = swim0.advance(Instant::now()).0.remove(0);

    let messages = [
        (
            (n1, n0, 0x11, 1, Content::Hello),
            "0101 51798652353690291d372d02e2fcc18d 12 \
             08b37b07b558d4c0 1111111111111111 01 \
             00",
        ),
        (
            (n0, n1, 0x11, 0, Content::Offer([0x22; 8])),
            "0101 10f2b4efbb55d9d3f7cfb3044762089d 1a \
             08b37c07b558d673 1111111111111111 00 \
             012222222222222222",
        ),
        (
            (n1, n0, 0x22, 1, Content::Part(part)),
            "0101 f89f89030df31034bed6054863ef7130 3a \
             08b37b07b558d4c0 2222222222222222 01 \
             0505000124018dd987b0c889f7b1af0101000af400070001000af40007903f000100c0000201000102",
        ),
        (
            (n0, n1, 0x44, 2, Content::Ack(5)),
            "0101 94581b17d1b2fb9b3de485c5da2bbaee 13 \
             08b37c07b558d673 4444444444444444 02 \
             0605",
        ),
        (
            (n1, n0, 0x22, 3, Content::Membership(announce)),
            "0101 ae48faee6bba8e01d86fa68fce36d41c 27 \
             08b37b07b558d4c0 2222222222222222 03 \
             041408b37b07b558d4c0000008b37c07b558d6730006",
        ),
        (
            (n0, n1, 0x44, 3, Content::Membership(feed)),
            "0101 dd2dc942bf013db2807c1fe1fdf56c21 29 \
             08b37c07b558d673 4444444444444444 03 \
             041608b37c07b558d673000008b37b07b558d4c000070000",
        ),
        (
            (n1, n0, 0x22, 4, Content::Ping),
            "0101 676d3037c836bedbfce6c4fa967969b7 12 \
             08b37b07b558d4c0 2222222222222222 04 \
             02",
        ),
        (
            (n0, n1, 0x44, 4, Content::Pong),
            "0101 64cf1158a8584b93e778fd19d3583a97 12 \
             08b37c07b558d673 4444444444444444 04 \
             03",
        ),
    ];
    for ((sender, receiver, token, counter, content), expected) in messages {
        let packet = Packet { sender, token: [token; 8], counter, content };
        let datagram = seal(&packet, receiver, &keys(KEY));
        let hex: String = datagram.iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(hex, without_whitespace(expected), "{packet:?}");
        assert!(without_whitespace(SPECIFICATION).contains(&hex), "the page lacks {hex}");
        assert_eq!(open(&datagram, receiver, &keys(KEY)), Ok(packet));
    }
}

#[test]
fn the_extension_follows_a_record_that_release_0_1_0_can_read() {
    let (node_ip, mac) = ([192, 0, 2, 11].into(), [2, 0, 0, 0, 0, 11]);
    let endpoints = Endpoints { grade: Grade::Ready, weight: 100, keeps: Keeps::Clients };
    let ports = vec![PortOffer { number: 80, protocol: Protocol::Tcp, endpoints }];
    let offers = [Offer { ip: ADDRESS, node_ip, mac, ports, unheard: Vec::new() }].into();
    let extended = Record {
        extension: Some(Extension { offers, is_stopping: true, ..Extension::default() }),
        ..record()
    };
    let bytes = extended.encode();
    let added = bytes.strip_prefix(&record().encode()[..]).unwrap();
    let hex: String = added.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(
        hex,
        without_whitespace("01 00c0000201 00c000020b 02000000000b 01 5000006402 00 01 00 00")
    );
    assert!(without_whitespace(SPECIFICATION).contains(&hex), "the page lacks {hex}");
    assert_eq!(postcard::from_bytes(&bytes), Ok(record()));
    assert_eq!(Record::decode(&[&bytes[..], b"a later field"].concat()), Some(extended));
}

#[test]
fn the_messages_of_a_survey_have_the_bytes_in_the_specification() {
    let part = Part { version: 3, index: 0, count: 1, bytes: b"{}".into() };
    assert_eq!(encode(&Content::Ask), [7]);
    assert_eq!(encode(&Content::Summary(part)), [8, 3, 0, 1, 2, b'{', b'}']);
    assert!(SPECIFICATION.contains("`08 03 00 01 02 7b7d`"));
}

/// Two releases that broke a tie differently would both answer for the address, or neither would.
#[test]
fn equal_bids_are_ranked_by_the_hash_in_the_specification() {
    let (nodes, record) = ([0, 1, 2, 3].map(|node| NodeId::of(&name(node))), record());
    let mut ranking = Vec::new();
    while ranking.len() < nodes.len() {
        let others = nodes.into_iter().filter(|node| !ranking.contains(node));
        let (winner, _) = winners(others.map(|node| (node, &record)))[&ADDRESS];
        ranking.push(winner);
    }
    assert_eq!(ranking, [0, 3, 1, 2].map(|node| nodes[node]));
}
