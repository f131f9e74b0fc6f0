//! Counts where many real connections go, which would take too long under emulation.

use std::{
    io::Read,
    iter,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use nearside_lab::{Host, Node, Service, Site, at, eventually, node};
use socket2::{Domain, Socket, Type};

use super::{BALANCE, WEIGHT, apply_slices, wait_for_shares};
use crate::{
    TARGET_PORT, VIP, VIP6,
    tools::{has_row, table},
};

const NODE_PORT: u16 = 30_080;

fn service() -> Service {
    Service::new("s", "10.96.0.80,fd00:96::80").tcp(80, TARGET_PORT).node_port(NODE_PORT)
}

/// A listener in each backend. The listeners have no threads, so that a connection costs little.
struct Listeners(Vec<Socket>);

impl Listeners {
    fn in_each(pods: &[Host]) -> Self {
        let listen = |pod: &Host| {
            let socket = pod.socket(Domain::IPV6, Type::STREAM);
            socket.set_nonblocking(true).unwrap();
            socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, TARGET_PORT)).into()).unwrap();
            socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
            socket.listen(1024).unwrap();
            socket
        };
        Self(pods.iter().map(listen).collect())
    }

    /// Makes one connection, and returns the index of the backend that accepts it.
    fn backend_of(&self, client: &Host, from: Option<IpAddr>, to: SocketAddr) -> usize {
        let socket = client.socket(Domain::for_address(to), Type::STREAM);
        socket.set_linger(Some(Duration::ZERO)).unwrap();
        from.inspect(|&ip| socket.bind(&SocketAddr::new(ip, 0).into()).unwrap());
        socket.connect_timeout(&to.into(), Duration::from_secs(20)).unwrap();
        // The byte distinguishes this connection from the agent's probes, which send HTTP or
        // nothing.
        socket.send(b"!").unwrap();
        let has_it = |listener: &Socket| {
            let mut waiting = iter::from_fn(|| listener.accept().ok()).map(|(stream, _)| stream);
            let mut first = [0];
            let mut is_ours =
                |mut stream: &Socket| stream.read_exact(&mut first).is_ok() && first == *b"!";
            // The agent would take a backend that never replies for a hung one.
            waiting.find(|stream| is_ours(stream)).is_some_and(|stream| stream.send(b"!").is_ok())
        };
        let accepted = || self.0.iter().position(has_it).ok_or(());
        eventually("a backend accept", accepted)
    }

    /// Checks that each backend's part of `picks` is within one percentage point of its share.
    #[track_caller]
    fn assert_shares(&self, picks: impl Iterator<Item = usize>, shares: &[u64]) {
        let mut counts = vec![0_u64; self.0.len()];
        picks.for_each(|backend| counts[backend] += 1);
        let total: u64 = counts.iter().sum();
        println!("{counts:?} of {total}, for shares of {shares:?} in 1,000");
        let is_close =
            |(count, share): (&u64, &u64)| (count * 1000).abs_diff(share * total) <= 10 * total;
        assert!(counts.iter().zip(shares).all(is_close));
    }
}

/// Adds a machine that has every address of [`client_address`].
fn many_clients(site: &Site) -> Node {
    let clients = site.bare_node("clients");
    clients.sysctl("ipv6/ip_nonlocal_bind", "1");
    clients.ip("route add local 10.99.0.0/16 dev lo\nroute add local fd00:99::/64 dev lo");
    let (ipv4, ipv6) = (clients.ipv4, clients.ipv6);
    site.switch
        .ip(&format!("route add 10.99.0.0/16 via {ipv4}\nroute add fd00:99::/64 via {ipv6}"));
    clients
}

fn client_address(number: u16, like: IpAddr) -> Option<IpAddr> {
    Some(match like {
        IpAddr::V4(_) => Ipv4Addr::from_bits(0x0a63_0001 + u32::from(number)).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0xfd00, 0x99, 0, 0, 0, 0, 1, number).into(),
    })
}

#[test]
#[ignore = "long"]
fn shares_follow_weights_and_percentages_over_100_000_connections_on_each_path() {
    let site = Site::with_manifests();
    let [n1, n2, n3, n4] = ["n1", "n2", "n3", "n4"].map(|name| site.bare_node(name));
    let (mut n1, clients) = (n1, many_clients(&site));
    for (name, pool, weight) in
        [("n1", "shop", "7"), ("n2", "shop", "100"), ("n3", "shop", "25"), ("n4", "plant", "900")]
    {
        site.apply(node(name, &[("nearside/pool", pool), (WEIGHT, weight)]));
    }
    let pods = [(&n1, "a"), (&n1, "b"), (&n2, "c"), (&n3, "d"), (&n3, "e"), (&n4, "f")];
    let pods = pods.map(|(node, name)| node.pod(name));
    let ([a, b, c, d, e, f], client) = (&pods, n1.pod("client"));
    site.apply(&service().annotated("nearside/locality", "node=60,pool=35,any"));
    apply_slices(&site, &service(), "light", &[a, c, d, f], "100");
    apply_slices(&site, &service(), "heavy", &[b, e], "200");
    let (listeners, shares) = (Listeners::in_each(&pods), [200, 400, 200, 50, 100, 50]);
    n1.start_agent(&[]);
    wait_for_shares(&n1, &shares);

    for (frontend, ip) in [VIP, VIP6].into_iter().zip(n1.addresses()) {
        let by_socket = |_| listeners.backend_of(&client, None, at(frontend));
        listeners.assert_shares((0..50_000).map(by_socket), &shares);
        let by_packet = |number| {
            listeners.backend_of(&clients, client_address(number, ip), (ip, NODE_PORT).into())
        };
        listeners.assert_shares((0..50_000).map(by_packet), &shares);
    }
}

#[test]
fn a_canary_gets_five_percent_from_every_node_of_every_pool() {
    let site = Site::with_api_server();
    let mut nodes = [("n1", "shop"), ("n2", "plant"), ("n3", "depot")]
        .map(|(name, pool)| site.node(name, pool));
    let pods = [0, 1, 2].map(|index| nodes[index].pod(["a", "b", "canary"][index]));
    let listeners = Listeners::in_each(&pods);
    let set_label =
        |weight| site.apply(node("n3", &[("nearside/pool", "depot"), (WEIGHT, weight)]));
    site.apply(&service());
    apply_slices(&site, &service(), "stable", &[&pods[0], &pods[1]], "95");
    apply_slices(&site, &service(), "canary", &[&pods[2]], "20");
    // The other nodes share no pool with the canary's, and must still learn its weight.
    set_label("50");
    for node in &nodes {
        wait_for_shares(node, &[475, 475, 50]);
        let picks = (0..10_000).map(|_| listeners.backend_of(node, None, at(VIP)));
        let canary = picks.filter(|&backend| backend == 2).count();
        assert!((400..=600).contains(&canary), "{canary} of 10,000 from {}", node.name);
    }

    for (label, shares) in
        [("0", &[500, 500][..]), ("100", &[452, 452, 95]), ("950", &[250, 250, 500])]
    {
        set_label(label);
        nodes.iter().for_each(|node| wait_for_shares(node, shares));
    }
    set_label("half");
    nodes[0].wait_for_log(&["Node n3", "metadata.labels.nearside/weight", "\"half\""]);
    wait_for_shares(&nodes[0], &[452, 452, 95]);

    // The snapshot keeps both kinds of weight, the percentages and the balancing mode.
    set_label("950");
    let hashed = service().annotated(BALANCE, "client-hash");
    site.apply(&hashed.annotated("nearside/locality", "node=40,any"));
    let n1 = &mut nodes[0];
    wait_for_shares(n1, &[400, 200, 400]);
    assert!(n1.take_agent().terminate().success());
    site.api_server().stop();
    n1.wipe_datapath();
    n1.start_agent(&[]);
    wait_for_shares(n1, &[400, 200, 400]);
    has_row(&table(n1, "services default/s"), "(client-hash)");
}

#[test]
fn all_nodes_hash_alike_and_removing_one_of_ten_backends_moves_a_tenth_of_the_clients() {
    const CLIENTS: u16 = 3000;
    let site = Site::with_manifests();
    let ([n1, mut n2], clients) =
        (["n1", "n2"].map(|name| site.node(name, "shop")), many_clients(&site));
    let pods = Vec::from_iter((0..10).map(|index| n1.pod(&format!("pod-{index}"))));
    let listeners = Listeners::in_each(&pods);
    site.apply(&service().annotated(BALANCE, "client-hash"));
    let set_backends = |is_kept: &dyn Fn(usize) -> bool| {
        let kept =
            Vec::from_iter((0..10).filter(|&index| is_kept(index)).map(|index| &pods[index]));
        apply_slices(&site, &service(), "all", &kept, "100");
        vec![(1e3 / kept.len() as f64).round() as u64; kept.len()]
    };
    let backends_at = |node: &Node, shares: &[u64]| {
        wait_for_shares(node, shares);
        let of_family = |ip| {
            let listeners = &listeners;
            let clients = &clients;
            (0..CLIENTS).map(move |n| {
                listeners.backend_of(clients, client_address(n, ip), (ip, NODE_PORT).into())
            })
        };
        Vec::from_iter(node.addresses().into_iter().flat_map(of_family))
    };

    // N1 gets the backends in two steps and N2 all at once, so their slots are in different orders.
    wait_for_shares(&n1, &set_backends(&|index| index >= 5));
    let shares = set_backends(&|_| true);
    n2.wipe_datapath();
    n2.start_agent(&[]);
    let before = backends_at(&n1, &shares);
    assert!(before == backends_at(&n2, &shares), "the nodes disagree");

    let shares = set_backends(&|index| index != 3);
    let after = backends_at(&n1, &shares);
    assert!(after == backends_at(&n2, &shares), "the nodes disagree");
    let moved = Vec::from_iter(before.iter().zip(&after).filter(|(old, new)| old != new));
    let needlessly = moved.iter().filter(|(old, _)| **old != 3).count();
    println!("{} of {} clients moved, {needlessly} needlessly", moved.len(), before.len());
    assert!(
        (9..12).contains(&(100 * moved.len() / before.len())) && 200 * needlessly < before.len()
    );
}
