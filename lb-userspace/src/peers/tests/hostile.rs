//! Tests with corrupted, forged and replayed datagrams, and with invalid key files.

use fastrand::Rng;

use super::{
    SECOND,
    network::{KEY, Network, ip, keys, name},
};
use crate::{
    cluster::PodId,
    peers::{
        keys::Keys,
        transfer::{Assembly, split},
        wire::*,
        *,
    },
};

fn bytes(random: &mut Rng, max_length: usize) -> Vec<u8> {
    (0..random.usize(..=max_length)).map(|_| random.u8(..)).collect()
}

fn mutated(random: &mut Rng, original: &[u8]) -> Vec<u8> {
    let (mut bytes, at) = (original.to_vec(), random.usize(..original.len()));
    match random.u8(..4) {
        0 => bytes.truncate(at),
        1 => bytes.insert(at, random.u8(..)),
        2 => _ = bytes.remove(at),
        _ => bytes[at] ^= 1 << random.u8(..8),
    }
    bytes
}

fn packet(random: &mut Rng) -> Packet {
    let content = match random.u8(..5) {
        0 => Content::Hello,
        1 => Content::Offer(random.u64(..).to_be_bytes()),
        2 => Content::Ack(random.u64(..)),
        3 => Content::Membership(bytes(random, MAX_PAYLOAD_BYTES)),
        _ => Content::Part(Part {
            version: random.u64(..),
            index: random.u8(..),
            count: random.u8(..),
            bytes: vec![7; MAX_PAYLOAD_BYTES],
        }),
    };
    Packet {
        sender: NodeId::of(&name(1)),
        token: random.u64(..).to_be_bytes(),
        counter: random.u64(..),
        content,
    }
}

#[test]
fn a_datagram_is_accepted_only_intact_with_a_shared_key_and_by_its_receiver() {
    let (mut random, receiver) = (Rng::with_seed(1), NodeId::of(&name(0)));
    let (ours, theirs) = (keys(KEY), keys("another-pools-key"));
    let all = keys(&format!("{KEY}-1\n{KEY}-2\n{KEY}-3\n{KEY}"));
    for _ in 0..1500 {
        let packet = packet(&mut random);
        assert_eq!(open(&seal(&packet, receiver, &all), receiver, &ours), Ok(packet.clone()));
        let datagram = seal(&packet, receiver, &ours);
        assert_eq!(open(&datagram, receiver, &theirs), Err(Rejection::WrongKey));
        assert_eq!(open(&datagram, NodeId::of(&name(2)), &ours), Err(Rejection::WrongKey));
        assert_eq!(
            open(&datagram[..random.usize(..datagram.len())], receiver, &ours),
            Err(Rejection::Malformed)
        );
        for bad in [mutated(&mut random, &datagram), bytes(&mut random, 2 * MAX_DATAGRAM_BYTES)] {
            assert!(open(&bad, receiver, &ours).is_err());
        }
    }
}

#[test]
fn a_corrupted_record_decodes_to_a_valid_record_or_an_error() {
    let (mut random, mut outcomes) = (Rng::with_seed(2), [0; 2]);
    let pods =
        (0..9).map(|n| (PodId::of(&n.to_string()), [[126, 0, 0, n].into()].into())).collect();
    let record =
        Record { report: PodReport { pods, ..PodReport::default() }.into(), ..Record::default() };
    let mut membership = membership::Membership::new(NodeId::of(&name(0)), 0);
    for _ in 0..3000 {
        let mut part = split(&record, 1).unwrap().remove(0);
        part.bytes = mutated(&mut random, &part.bytes);
        let outcome = Assembly::default().add(part);
        outcomes[usize::from(outcome.is_ok())] += 1;
        let mut records = outcome.into_iter().flatten();
        assert!(records.all(|record| record.report.pod_ips().all(|ip| !ip.is_loopback())));
        membership.receive(&bytes(&mut random, 60));
    }
    assert!(outcomes.iter().all(|&count| count > 100), "{outcomes:?}");
}

#[test]
fn replayed_datagrams_change_nothing_even_after_a_restart_or_a_partition() {
    let mut network = Network::settled(3, 5);
    let report = |host| {
        Arc::new(PodReport {
            pods: [(PodId::of("a"), [ip(host)].into())].into(),
            ..PodReport::default()
        })
    };
    network.change(1, |own| own.report = report(7));
    network.run(SECOND);
    let recording = std::mem::take(&mut network.recording);
    let events: [fn(&mut Network); 4] = [
        |_| {},
        |network| network.restart(1),
        |network| network.restart(0),
        |network| network.partition(&[1]),
    ];
    for event in events {
        event(&mut network);
        network.change(1, |own| own.report = report(8));
        network.run(4 * SECOND);
        let before = network.view(0).clone();
        network.protocol(0).rejections.clear();
        recording
            .iter()
            .for_each(|(from, datagram)| network.protocol(0).receive(ip(*from), datagram));
        // A replayed `Hello` may not be counted here, because it only asks for a token. Its
        // original sender rejects the resulting `Offer`.
        let counted = network.protocol(0).rejections[&Rejection::Replayed] as usize;
        assert!((recording.len() - 2..=recording.len()).contains(&counted));
        network.run_checking(SECOND, |network| assert_eq!(*network.view(0), before));
    }
}

#[test]
fn a_key_file_is_read_however_it_was_saved_or_is_refused_with_the_cause() {
    let tags = |keys: Keys| keys.sign([b"", b""]);
    let utf16 = format!("\u{feff}{KEY}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in
        [format!("{KEY}\n").into(), format!("\u{feff}# old\r\n\r\n {KEY} \r\n").into(), utf16]
    {
        let file: Vec<u8> = file;
        assert_eq!(tags(Keys::parse(&file).unwrap()), tags(keys(KEY)));
    }
    for (file, cause) in [
        (b"\n".to_vec(), "1 to 4 keys"),
        (format!("{KEY}\n").repeat(5).into(), "1 to 4 keys"),
        (format!("{KEY}\nsecret").into(), "line 2 has under 16"),
        (vec![0x80; 32], "base64"),
        (vec![b'a'; 5000], "larger than"),
    ] {
        assert!(Keys::parse(&file).err().unwrap().to_string().contains(cause), "{cause}");
    }
}
