//! How fast a node reacts with the API server unreachable.

use std::{
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use nearside_lab::{Host, Node, Service, Site, at, eventually};

const PORT: u16 = 53;
const TRIALS: usize = 5;
/// The client asks this often, and gives up on an answer as soon.
const PACE: Duration = Duration::from_millis(10);
/// A backend that has just come back is not probed again at once.
const REST: Duration = Duration::from_millis(1100);

pub fn measure(verdict: &mut impl FnMut(bool) -> &'static str) {
    let site = Site::with_api_server();
    let (mut node, other) = (site.node("near", "site"), site.node("far", "site"));
    let (local, remote, hooked) = (node.pod("local"), other.pod("remote"), node.pod("hooked"));
    let (unhooked, frontend) = (site.unhooked(&hooked), at("10.96.0.10:53"));
    let mut servers = [&local, &remote].map(|pod| Some(pod.serve(PORT)));
    let service = Service::new("dns", "10.96.0.10").tcp(PORT, PORT).udp(PORT, PORT);
    site.apply(&service);
    site.apply(service.slice(&[&local, &remote]));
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
    let starts = [(); TRIALS].map(|()| offline_start(&mut node, &hooked, frontend));
    report("start until a Service answers", &starts, 1.0);

    let mut returns = Vec::new();
    for (what, is_silent, by_udp, target) in [
        ("a backend that refuses is out", false, false, 0.2),
        ("a silent backend is out", true, false, 3.0),
        ("the same under UDP alone", true, true, 3.0),
    ] {
        let mut times = Vec::new();
        for (client, index) in [&hooked, &unhooked].into_iter().flat_map(|c| [(c, 0), (c, 1)]) {
            let pod = [&local, &remote][index];
            let asker = Asker { client, frontend, by_udp };
            for _ in 0..TRIALS {
                thread::sleep(REST);
                let mut set_alive = |is_alive: bool| match is_silent {
                    true => pod.ip(&format!(
                        "rule {} priority 1 blackhole",
                        if is_alive { "delete" } else { "add" }
                    )),
                    false => servers[index] = is_alive.then(|| pod.serve(PORT)),
                };
                set_alive(false);
                times.push(asker.last_failure());
                set_alive(true);
                returns.push(asker.first_answer_from(pod));
            }
        }
        report(what, &times, target);
    }
    report("a backend that recovers is back", &returns, 5.0);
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
