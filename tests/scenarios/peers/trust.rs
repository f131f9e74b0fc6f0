//! Peer authentication: key rotation, and datagrams that are replayed or forged.

use std::{fs, net::SocketAddr, time::Duration};

use nearside_lab::{Member, Pool, eventually, eventually_eq};
use socket2::{Domain, Protocol, Socket, Type};

use super::{SHOP, serves_all};

type Corruption = fn(&mut Vec<u8>);

fn rejected(member: &Member, cause: &str) -> u64 {
    member.status()["rejected"][cause].as_u64().unwrap()
}

#[test]
fn replayed_cut_forged_and_oversized_datagrams_are_counted_and_change_nothing() {
    let mut pool = Pool::start(&[2, 2], &SHOP);
    pool.site.api_server().stop();
    let tap = pool.members[0]
        .node
        .within(|| Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::UDP)).unwrap());
    let tap = std::net::UdpSocket::from(tap);
    let mut move_pods = || {
        pool.members[1].shuffle_pods();
        serves_all(&pool);
    };
    move_pods();
    let (mut recording, mut packet) = (Vec::new(), [0; 2048]);
    tap.set_nonblocking(true).unwrap();
    while let Ok(length) = tap.recv(&mut packet) {
        recording.extend(
            (packet[22..24] == Pool::PORT.to_be_bytes()).then(|| packet[28..length].to_vec()),
        );
    }
    assert!(recording.iter().any(|datagram| datagram.windows(4).any(|ip| ip == [10, 244, 2, 3])));
    move_pods();

    let (target, outside) = (&pool.members[0], pool.site.bare_node("outside"));
    let (to, written) = (SocketAddr::from((target.node.ipv4, Pool::PORT)), target.node.set_ids());
    let socket = outside.transient_udp(to, Duration::from_secs(1));
    let corruptions: [(_, Corruption); 4] = [
        ("replayed", |_| {}),
        ("malformed", |datagram| datagram.truncate(datagram.len() - 1)),
        ("wrong_key", |datagram| *datagram.last_mut().unwrap() ^= 1),
        ("oversized", |datagram| datagram.resize(5000, 0)),
    ];
    for (cause, corrupt) in corruptions {
        let before = rejected(target, cause);
        for (count, mut datagram) in (1..).zip(recording.iter().cloned()) {
            corrupt(&mut datagram);
            socket.send_to(&datagram, to).unwrap();
            eventually_eq(|| rejected(target, cause) >= before + count, true);
        }
    }
    assert_eq!(target.node.set_ids(), written);
    assert_eq!(target.status()["nodes"][0]["address"], "10.0.0.12");
    serves_all(&pool);
}

#[test]
fn keys_rotate_with_no_outage_and_a_node_with_another_key_is_rejected() {
    let mut pool = Pool::start(&[2, 2, 2], &SHOP);
    pool.site.api_server().stop();
    let new = "the-key-that-comes-next";
    for (keys, said) in [
        (format!("{}\n{new}\n", Pool::KEY), "now has 2"),
        ("short".into(), "earlier keys stay"),
        (new.into(), "now has 1"),
    ] {
        for member in &pool.members {
            fs::write(member.key_file().with_extension("new"), &keys).unwrap();
            fs::rename(member.key_file().with_extension("new"), member.key_file()).unwrap();
            member.node.wait_for_log(&[said]);
        }
    }
    for member in &pool.members {
        assert_eq!(rejected(member, "wrong_key"), 0);
        assert!(!member.node.agent().log().contains("WARN peer"));
    }

    let written = pool.members[0].node.set_ids();
    fs::write(pool.members[2].key_file(), Pool::KEY).unwrap();
    pool.members[2].node.wipe_datapath();
    pool.members[2].shuffle_pods();
    pool.members[2].start_agent();
    eventually("a wrong key", || {
        (rejected(&pool.members[0], "wrong_key") > 2).then_some(()).ok_or(())
    });
    assert_eq!(pool.members[2].peer_states(), ["unheard"; 2]);
    assert_eq!(pool.members[0].node.set_ids(), written);

    fs::write(pool.members[2].key_file(), "").unwrap();
    pool.members[2].launch_agent();
    assert!(!pool.members[2].node.wait_until_serving());
    pool.members[2].node.wait_for_log(&["--peer-key-file", "1 to 4 keys"]);
}
