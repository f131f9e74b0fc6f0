//! Measures how fast a node reacts to changes and failures, mostly with the API server unreachable.

use std::{
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use nearside_lab::{Host, Lane, Node, Service, Site, at, eventually, under_load};

use super::{
    Effort,
    report::{Report, slowest, yes_or_no},
};

const PORT: u16 = 53;
const UDP_MOVES: usize = 20;
/// The client sends a request about this often, and waits this long for each answer.
const REQUEST_INTERVAL: Duration = Duration::from_millis(10);
/// The pause between trials, because the agent does not probe a recovered backend again at once.
const SETTLE_TIME: Duration = Duration::from_millis(1100);
const MAX_IDLE_TIME: Duration = Duration::from_secs(20);

pub fn measure(effort: &Effort, report: &mut Report) {
    let mut add =
        |what: &str, times: &[Duration], target| report.autonomy.push(slowest(what, times, target));
    let site = Site::with_api_server();
    let (mut node, other) = (site.node("near", "site"), site.node("far", "site"));
    let (local, remote, hooked) = (node.pod("local"), other.pod("remote"), node.pod("hooked"));
    let (unhooked, steady) = (site.unhooked(&hooked), other.pod("steady"));
    let (frontend, busy) = (at("10.96.0.10:53"), at("10.96.0.11:53"));
    let mut servers = [&local, &remote, &steady].map(|pod| Some(pod.serve(PORT)));
    for (name, address, pods) in
        [("busy", busy, &[&steady][..]), ("dns", frontend, &[&local, &remote])]
    {
        let service = Service::new(name, &address.ip().to_string()).tcp(PORT, PORT).udp(PORT, PORT);
        site.apply(&service);
        site.apply(service.slice(pods));
    }
    hooked.reaches(frontend, &["local", "remote"]);
    add("A connected UDP socket follows its Service", &udp_moves(&site, &node, &hooked), 1.0);
    node.take_agent().terminate();
    site.api_server().stop();

    let clients = [&hooked, &unhooked];
    let held = hooked.connect(busy).unwrap();
    let starts = Vec::from_iter(
        (0..effort.trials).map(|_| start_on_both_paths(&mut node, clients, frontend)),
    );
    assert_eq!(held.ask().unwrap(), "steady");
    add("A Service answers by TCP and UDP on both paths, from a start with no pins", &starts, 1.0);

    let mut returns = Vec::new();
    under_load(&clients.map(|client| Lane::steady(client, busy, "steady")), || {
        for (what, is_silent, by_udp, target) in [
            ("A backend that refuses is out", false, false, 0.2),
            ("A silent backend is out", true, false, 3.0),
            ("A silent backend is out, under UDP load alone", true, true, 3.0),
        ] {
            let mut times = Vec::new();
            for (client, index) in clients.into_iter().flat_map(|c| [(c, 0), (c, 1)]) {
                let pod = [&local, &remote][index];
                let asker = Asker { client, frontend, by_udp };
                let mut set_alive = |is_alive: bool| match is_silent {
                    true => pod.set_silent(!is_alive),
                    false => servers[index] = is_alive.then(|| pod.serve(PORT)),
                };
                for _ in 0..effort.trials {
                    thread::sleep(SETTLE_TIME);
                    set_alive(false);
                    times.push(asker.last_failure());
                    set_alive(true);
                    returns.push(asker.first_answer_from(pod));
                }
            }
            add(what, &times, target);
        }
    });
    add("A backend that recovers is back", &returns, 5.0);

    // Offline, a node probes its own pods, so the target of no probes applies only online.
    site.api_server().resume(&site.switch);
    node.wait_for_log(&["from a full list"]);
    let heard = || -> u64 {
        let heard =
            |pod: &Host| pod.statistic("Tcp", "PassiveOpens") + pod.statistic("Udp", "InDatagrams");
        [&local, &remote, &steady].map(heard).iter().sum()
    };
    // A watch can fail once more while the API server starts, and the node then probes again.
    eventually("the agent trust its watches", || {
        let before = node.agent().log();
        thread::sleep(2 * SETTLE_TIME);
        let log = node.agent().log();
        let is_online = log.rfind("routine probes end") > log.rfind("probes its own pods");
        if is_online && log == before { Ok(()) } else { Err(log) }
    });
    let before = heard();
    thread::sleep(effort.idle_time.min(MAX_IDLE_TIME));
    let probes = heard() - before;
    let cells = [
        "Probes while idle after that, online".into(),
        probes.to_string(),
        "0".into(),
        yes_or_no(probes == 0),
    ];
    report.autonomy.push(cells.into());
}

/// Times a start with no BPF pins, until each client has an answer by TCP and by UDP.
fn start_on_both_paths(node: &mut Node, clients: [&Host; 2], frontend: SocketAddr) -> Duration {
    node.wipe_datapath();
    let started = Instant::now();
    thread::scope(|scope| {
        for (client, by_udp) in clients.into_iter().flat_map(|c| [(c, false), (c, true)]) {
            let asker = Asker { client, frontend, by_udp };
            scope.spawn(move || eventually("an answer", || asker.ask().ok_or(())));
        }
        node.launch_agent(&mut node.agent_command());
    });
    started.elapsed()
}

/// Moves a Service between two backends, and times each move from the API write until a connected
/// UDP socket hears the new backend.
fn udp_moves(site: &Site, node: &Node, client: &Host) -> Vec<Duration> {
    let pods = ["old", "new"].map(|name| node.pod(name));
    let _servers = pods.each_ref().map(|pod| pod.serve(PORT));
    let service = Service::new("moving", "10.96.0.12").tcp(PORT, PORT).udp(PORT, PORT);
    let address = at("10.96.0.12:53");
    site.apply(&service);
    site.apply(service.slice(&[&pods[0]]));
    client.reaches(address, &["old"]);
    let socket = client.connect_udp(address);
    let time_move = |pod: &Host| {
        let started = Instant::now();
        site.apply(service.slice(&[pod]));
        socket.wait_for_answer(Some(&pod.name), |socket| socket.ask());
        started.elapsed()
    };
    pods.iter().cycle().skip(1).take(UDP_MOVES).map(time_move).collect()
}

struct Asker<'a> {
    client: &'a Host,
    frontend: SocketAddr,
    by_udp: bool,
}

impl Asker<'_> {
    fn ask(&self) -> Option<String> {
        thread::sleep(REQUEST_INTERVAL / 2);
        match self.by_udp {
            true => Some(
                self.client
                    .transient_udp(self.frontend, REQUEST_INTERVAL)
                    .ask_at(self.frontend)
                    .ok()?
                    .0,
            ),
            false => self.client.connect_within(self.frontend, REQUEST_INTERVAL).ok()?.ask().ok(),
        }
    }

    /// Sends requests until 30 in a row are answered, and returns the time until the last failure.
    fn last_failure(&self) -> Duration {
        let (started, mut last, mut run) = (Instant::now(), Duration::ZERO, 0);
        while run < 30 && last < Duration::from_secs(10) {
            (run, last) =
                if self.ask().is_some() { (run + 1, last) } else { (0, started.elapsed()) };
        }
        last
    }

    fn first_answer_from(&self, pod: &Host) -> Duration {
        let started = Instant::now();
        eventually("the backend again", || self.ask().filter(|name| *name == pod.name).ok_or(()));
        started.elapsed()
    }
}
