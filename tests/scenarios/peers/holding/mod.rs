//! Which node holds a pool's address, in both families, through whatever happens to the holder.

mod conflicts;
mod from_0_1_0;
mod handover;
mod restarts;

use std::{
    io::ErrorKind::{ConnectionRefused, PermissionDenied},
    net::SocketAddr,
    thread,
    time::Duration,
};

use nearside_lab::{Node, Pool, Service, at, eventually_eq, output, repeat_during};

use super::{
    SHOP,
    addresses::{SITE, leads_to, settles, times_taken, trusting_client},
};
use crate::TARGET_PORT;

/// A pool with a pod on each node, and a client outside it.
struct Shop {
    pool: Pool,
    client: Node,
}

fn frontends() -> [SocketAddr; 2] {
    SITE.map(at)
}

impl Shop {
    fn without_a_service(size: usize) -> Self {
        let pool = Pool::start(&vec![1; size], &SHOP);
        Self { client: trusting_client(&pool), pool }
    }

    fn start(size: usize) -> Self {
        let shop = Self::without_a_service(size);
        shop.add_service();
        shop
    }

    fn add_service(&self) {
        let Pool { members, site } = &self.pool;
        let service = Service::new("s", "10.96.0.80,fd00:96::80").tcp(80, TARGET_PORT);
        let service = service.annotated("nearside/addresses", "10.0.0.240, fd00::f0");
        let pods = Vec::from_iter(members.iter().map(|member| &member.places[0].0));
        site.apply(service.slice(&pods));
        site.apply(service.slice6(&pods));
        site.apply(&service);
        for (member, frontend) in members.iter().flat_map(|m| SITE.map(|frontend| (m, frontend))) {
            member.node.wait_for_backends(&format!("{frontend}/6"), members.len());
        }
    }

    fn everyone(&self) -> Vec<usize> {
        (0..self.pool.members.len()).collect()
    }

    fn all_but(&self, member: usize) -> Vec<usize> {
        self.everyone().into_iter().filter(|&other| other != member).collect()
    }

    /// Waits until `members` agree on the holder of each address, and returns the two holders.
    #[track_caller]
    fn holders(&self, members: &[usize]) -> [usize; 2] {
        frontends().map(|frontend| settles(&self.pool, members, &self.client, frontend))
    }

    /// Returns how often each member's current agent has taken the address.
    fn takings(&self, frontend: SocketAddr) -> Vec<usize> {
        self.pool.members.iter().map(|member| times_taken(member, frontend)).collect()
    }

    /// Makes `client` resolve the address afresh, and returns the member that serves it.
    #[track_caller]
    fn resolve(&self, client: &Node, frontend: SocketAddr) -> Option<usize> {
        output(client.command("ip").args(["neighbour", "flush", "all"]));
        client.ask(frontend).unwrap();
        leads_to(&self.pool, client, frontend)
    }

    /// Runs `work` while connections to both addresses are in use. None of them may fail.
    fn with_open_connections(&mut self, work: impl FnOnce(&mut Self)) {
        let open = frontends().into_iter().cycle().take(8).map(|f| self.client.connect(f).unwrap());
        let rounds = Vec::from_iter(open.map(|open| move || _ = open.ask().unwrap()));
        repeat_during(Duration::from_millis(50), rounds, |_| work(self));
    }

    /// Takes the member's carrier away for a tenth of a second. One process does all of it, because
    /// moving a second one into the switch's cgroup can take long enough to make a real outage.
    fn drop_carrier(&self, member: usize) {
        let script = r#"ip link set "$0" down && sleep 0.1 && ip link set "$0" up"#;
        let port = format!("node{}", member + 1);
        output(self.pool.site.switch.command("sh").args(["-c", script]).arg(port));
    }
}

/// Sleeps, so that a fault lasts or an unwanted change has time to appear.
fn pass(seconds: f64) {
    thread::sleep(Duration::from_secs_f64(seconds));
}

fn warnings(node: &Node) -> Vec<String> {
    let warnings = crate::tools::json(node, "status")["agent"]["warnings"].take();
    let warnings: Vec<String> = serde_json::from_value(warnings).unwrap();
    warnings.into_iter().filter(|warning| warning.contains("another device")).collect()
}

#[test]
fn the_address_answers_ping_and_refuses_other_ports_with_or_without_an_agent() {
    let mut shop = Shop::start(2);
    let holders = shop.holders(&[0, 1]);
    shop.pool.site.api_server().stop();
    // The nodes' own listeners must not be reachable at the address.
    let _servers = Vec::from_iter(shop.pool.members.iter().map(|m| m.node.serve_as(2222, "host")));
    let behaves = |shop: &Shop| {
        let Shop { pool, client } = shop;
        let inside = pool.members.iter().flat_map(|member| [&*member.node, &member.places[0].0]);
        for host in inside.chain([&**client]) {
            for (frontend, holder) in frontends().into_iter().zip(holders) {
                for size in ["56", "4000"] {
                    let mut ping = host.command("ping");
                    ping.args(["-n", "-c1", "-W1", "-s", size, &frontend.ip().to_string()]);
                    let answer = format!(" bytes from {}: ", frontend.ip());
                    let mut run = || String::from_utf8(ping.output().unwrap().stdout).unwrap();
                    eventually_eq(|| run().contains(&answer), true);
                }
                host.is_refused((frontend.ip(), 2222).into());
                let refusal = host.connect_udp(frontend).ask().unwrap_err().kind();
                // A datagram that the sender's own kernel rejects fails in `send` already.
                let is_holder = host.name == pool.members[holder].node.name;
                let expected = if is_holder { PermissionDenied } else { ConnectionRefused };
                assert_eq!(refusal, expected, "{}", host.name);
            }
        }
    };
    behaves(&shop);
    shop.pool.members.iter_mut().for_each(|member| drop(member.node.take_agent()));
    for (frontend, holder) in frontends().into_iter().zip(holders) {
        assert_eq!(shop.resolve(&shop.client, frontend), Some(holder));
    }
    behaves(&shop);
}
