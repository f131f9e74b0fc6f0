//! How fast a node reacts with the API server unreachable.

use std::{
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use nearside_lab::{Host, Lane, Node, Service, Site, at, eventually, under_load};

const PORT: u16 = 53;
const TRIALS: usize = 5;
/// The client asks this often, and gives up on an answer as soon.
const PACE: Duration = Duration::from_millis(10);
/// A backend that has just come back is not probed again at once.
const REST: Duration = Duration::from_millis(1100);
const IDLE_SPELL: Duration = Duration::from_secs(20);

pub fn measure(verdict: &mut impl FnMut(bool) -> &'static str) {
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
    node.take_agent().terminate();
    site.api_server().stop();

    println!(
        "\nWith the API server unreachable, slowest of {TRIALS} on each path, for a local and a remote backend"
    );
    let mut report = |what: &str, times: &[Duration], target: f64| {
        let slowest = times.iter().max().unwrap().as_secs_f64();
        println!("  {what:<34}{slowest:.2} s; target {target} s {}", verdict(slowest <= target));
    };
    let clients = [&hooked, &unhooked];
    let held = hooked.connect(busy).unwrap();
    let starts = [(); TRIALS].map(|()| start_on_both_paths(&mut node, clients, frontend));
    assert_eq!(held.ask().unwrap(), "steady");
    report("start until a Service answers", &starts, 1.0);

    let mut returns = Vec::new();
    under_load(&clients.map(|client| Lane::steady(client, busy, "steady")), || {
        for (what, is_silent, by_udp, target) in [
            ("a backend that refuses is out", false, false, 0.2),
            ("a silent backend is out", true, false, 3.0),
            ("the same under UDP alone", true, true, 3.0),
        ] {
            let mut times = Vec::new();
            for (client, index) in clients.into_iter().flat_map(|c| [(c, 0), (c, 1)]) {
                let pod = [&local, &remote][index];
                let asker = Asker { client, frontend, by_udp };
                let mut set_alive = |is_alive: bool| match is_silent {
                    true => pod.set_silent(!is_alive),
                    false => servers[index] = is_alive.then(|| pod.serve(PORT)),
                };
                for _ in 0..TRIALS {
                    thread::sleep(REST);
                    set_alive(false);
                    times.push(asker.last_failure());
                    set_alive(true);
                    returns.push(asker.first_answer_from(pod));
                }
            }
            report(what, &times, target);
        }
    });
    report("a backend that recovers is back", &returns, 5.0);

    let heard = || -> u64 {
        let heard =
            |pod: &Host| pod.statistic("Tcp", "PassiveOpens") + pod.statistic("Udp", "InDatagrams");
        [&local, &remote, &steady].map(heard).iter().sum()
    };
    thread::sleep(2 * REST);
    let before = heard();
    thread::sleep(IDLE_SPELL);
    let probes = heard() - before;
    println!("  probes in {IDLE_SPELL:?} of idleness: {probes}; target 0 {}", verdict(probes == 0));
}

/// From the start of the process with no pins, until each client has an answer by TCP and by UDP.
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

/// From the start of the process, with no pins.
pub fn offline_start(node: &mut Node, client: &Host, frontend: SocketAddr) -> Duration {
    node.wipe_datapath();
    let started = Instant::now();
    node.launch_agent(&mut node.agent_command());
    eventually("an answer", || client.connect_within(frontend, PACE).map(drop));
    started.elapsed()
}

struct Asker<'a> {
    client: &'a Host,
    frontend: SocketAddr,
    by_udp: bool,
}

impl Asker<'_> {
    fn ask(&self) -> Option<String> {
        thread::sleep(PACE / 2);
        match self.by_udp {
            true => {
                Some(self.client.passing_udp(self.frontend, PACE).ask_at(self.frontend).ok()?.0)
            }
            false => self.client.connect_within(self.frontend, PACE).ok()?.ask().ok(),
        }
    }

    /// When the last failure before 30 answers in a row was seen.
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
