//! A shop with real nginx and mosquitto behind its address, and 300 open connections to them.

use std::{
    fs,
    io::{self, ErrorKind},
    time::Duration,
};

use nearside_lab::{
    Http, Mqtt, Process, Service, Shop, Site, eventually, eventually_eq, repeat_during,
};

const CONNECTIONS: usize = 300;

struct Servers {
    service: Service,
    /// Each pod's nginx and mosquitto, while they run.
    running: Vec<Option<[Process; 2]>>,
    shop: Shop,
}

enum Client {
    Web(Http),
    Till(Mqtt),
}

struct Connection {
    client: Client,
    pod: usize,
}

impl Connection {
    fn exchange(&self) -> io::Result<()> {
        match &self.client {
            Client::Web(web) => {
                web.ask().map(|answer| assert!(answer.starts_with(&format!("{} ", self.pod))))
            }
            Client::Till(till) => till.publish().and_then(|()| till.acknowledgement()),
        }
    }
}

impl Servers {
    fn start(policy: &str) -> Self {
        Self::on(Shop::on(Site::with_api_server(), 3, Shop::LABELS), policy)
    }

    fn on(shop: Shop, policy: &str) -> Self {
        let service = Shop::service("s", 80)
            .tcp(80, 8080)
            .tcp(Mqtt::PORT, Mqtt::PORT)
            .with("externalTrafficPolicy", policy);
        let mut servers = Self { service, running: Vec::new(), shop };
        servers.run_all_pods();
        servers
    }

    fn all(&self) -> Vec<usize> {
        (0..self.shop.nodes.len()).collect()
    }

    fn run_all_pods(&mut self) {
        for (number, pod) in self.shop.pods.iter().enumerate().skip(self.running.len()) {
            let nginx = pod.nginx(8080, &format!("return 200 \"{number} $remote_addr\\n\";"));
            self.running.push(Some([nginx, pod.mosquitto()]));
        }
        self.shop.publish(&self.service, &self.all(), &[]);
        self.shop.wait_for_spread(&self.all(), "s", &self.all());
    }

    /// Opens the connections, over both families. Each pod must get some, and see the client's
    /// address.
    fn open(&self) -> Vec<Connection> {
        let open = |number: usize| {
            let (client, family) = (&self.shop.client, number % 2);
            let own = client.addresses()[family];
            if number % 4 < 2 {
                let web = client.connect(Shop::frontends(80)[family]).unwrap();
                let answer = web.ask().unwrap();
                let pod = answer.strip_suffix(&format!(" {own}")).expect(&answer).parse().unwrap();
                return Connection { client: Client::Web(web), pod };
            }
            let name = format!("till-{number}");
            let till = client.connect_mqtt(Shop::frontends(Mqtt::PORT)[family], &name).unwrap();
            let line = format!("from {own}:{} as {name} ", till.0.local_addr().unwrap().port());
            let has_it = |pod: &Option<[Process; 2]>| {
                pod.iter().any(|[_, broker]| broker.log().contains(&line))
            };
            let pod = eventually("a broker log the client", || {
                self.running.iter().position(has_it).ok_or(&line)
            });
            Connection { client: Client::Till(till), pod }
        };
        let connections = Vec::from_iter((0..CONNECTIONS).map(open));
        assert!(self.all().iter().all(|&pod| connections.iter().any(|c| c.pod == pod)));
        connections
    }

    /// Cuts the power of the node that holds the pool's IPv4 address, and sends the clients' next
    /// requests without waiting for the failover.
    fn cut_the_holders_power(&mut self, connections: &[Connection]) {
        self.shop.site.api_server().stop();
        let holder = self.shop.holder(0, Shop::IPS[0]);
        self.shop.cut_power(holder);
        for connection in connections {
            let wanted =
                if connection.pod == holder { Err(ErrorKind::ConnectionReset) } else { Ok(()) };
            assert_eq!(
                connection.exchange().map_err(|e| e.kind()),
                wanted,
                "on pod {}",
                connection.pod
            );
        }
    }
}

/// Runs `work` while every one of the connections is in constant use and must not fail.
fn in_use<'a>(connections: impl Iterator<Item = &'a Connection>, work: impl FnOnce(&dyn Fn())) {
    let connections = Vec::from_iter(connections);
    let round = || connections.iter().for_each(|connection| connection.exchange().unwrap());
    repeat_during(Duration::from_millis(20), [round], |progress| {
        work(&|| progress.wait_for_a_round());
        progress.wait_for_a_round();
    });
}

#[test]
fn only_the_holders_own_connections_end_when_it_loses_power() {
    let mut servers = Servers::start("Cluster");
    let connections = servers.open();
    servers.cut_the_holders_power(&connections);
}

#[test]
fn only_the_holders_own_connections_end_when_it_loses_power_after_a_fourth_node_has_joined() {
    let mut servers = Servers::start("Local");
    let connections = servers.open();
    // Half of the connections stay idle until the holder has gone, so no node has seen them since
    // the fourth node joined.
    in_use(connections.iter().take(CONNECTIONS / 2), |_| {
        servers.shop.add_node();
        servers.shop.start_agent(3);
        servers.run_all_pods();
    });
    servers.cut_the_holders_power(&connections);
}

#[test]
fn a_rolling_restart_of_all_agents_loses_no_connection_and_moves_no_address() {
    let mut servers = Servers::start("Cluster");
    let connections = servers.open();
    let holders = |shop: &Shop| Shop::IPS.map(|ip| shop.holder(0, ip));
    let before = holders(&servers.shop);
    servers.shop.site.api_server().stop();
    in_use(connections.iter(), |wait_for_a_round| {
        for node in servers.all() {
            assert!(servers.shop.nodes[node].take_agent().terminate().success());
            wait_for_a_round();
            servers.shop.start_agent(node);
            servers.shop.wait_for_spread(&servers.all(), "s", &servers.all());
        }
    });
    assert_eq!(holders(&servers.shop), before);
}

#[test]
fn a_drain_of_the_holder_ends_only_the_connections_of_its_evicted_pod() {
    let mut servers = Servers::start("Local");
    let connections = servers.open();
    let holder = servers.shop.holder(0, Shop::IPS[0]);
    let others = Vec::from_iter(servers.all().into_iter().filter(|&node| node != holder));
    in_use(connections.iter(), |_| {
        let mut cordoned = servers.shop.node_object(holder);
        cordoned["spec"]["unschedulable"] = true.into();
        servers.shop.site.apply(cordoned);
        eventually_eq(|| Shop::IPS.map(|ip| servers.shop.holder(0, ip)).contains(&holder), false);
        servers.shop.publish(&servers.service, &others, &[holder]);
        servers.shop.wait_for_spread(&servers.all(), "s", &others);
    });
    let (evicted, rest): (Vec<_>, Vec<_>) = connections.iter().partition(|c| c.pod == holder);
    in_use(rest.into_iter(), |wait_for_a_round| {
        servers.running[holder] = None;
        servers.shop.publish(&servers.service, &others, &[]);
        wait_for_a_round();
        servers.shop.cut_power(holder);
        servers.shop.wait_for_spread(&others, "s", &others);
    });
    assert!(evicted.iter().all(|connection| connection.exchange().is_err()));
}

#[test]
fn agents_that_crash_offline_before_they_have_saved_the_service_keep_its_connections() {
    let shop = Shop::on(Site::with_api_server(), 3, Shop::LABELS);
    // An agent saves its first snapshot at once, and the next one a minute later.
    for node in &shop.nodes {
        eventually("a snapshot", || fs::metadata(node.state_dir().join("snapshot")));
    }
    let mut servers = Servers::on(shop, "Local");
    let connections = servers.open();
    servers.shop.site.api_server().stop();
    for node in servers.all() {
        drop(servers.shop.nodes[node].take_agent());
        servers.shop.start_agent(node);
    }
    for node in servers.all() {
        servers.shop.nodes[node].wait_for_log(&["peer n", "is alive"]);
        servers.shop.enter_by(node);
        connections.iter().for_each(|connection| connection.exchange().unwrap());
    }
    servers.open();
}
