//! Measures 100 Services with the agent's CPU and memory limited as on a small board.

use std::{
    fs,
    path::{Path, PathBuf},
};

use rustix::fs::{Advice, fadvise};

use super::{
    Effort,
    cluster::Cluster,
    contender::{Balancer, Contender, Place, number_after},
    figure::{Unit, count},
    kernel, lifecycle,
    race::race,
    report::{Report, Target},
    sizes::{connect_to_any, connections_from_outside},
};

const MEMORY: u32 = 32 << 20;
/// The CPU quota and its period, in microseconds.
const QUOTA: u32 = 10_000;
const PERIOD: u32 = 100_000;
/// This many rounds make 44,000 connections, faster than conntrack expires them.
const FLOOD_ROUNDS: usize = 80;

pub fn measure(cluster: &Cluster, effort: &Effort, report: &mut Report) {
    cluster.grow_to(100);
    let limits = Limits::new();
    let mut contenders =
        [None, Some(Balancer::Nearside)].map(|balancer| Contender::new(cluster, balancer));
    contenders.iter().for_each(Contender::masquerade);
    let nearside = &mut contenders[1];
    forget_cached_pages(&nearside_lab::nearside());
    let mut command = nearside.node.with_agent_settings("sh");
    let script =
        r#"echo $$ >"$1/cgroup.procs" && echo $$ >"$2/cgroup.procs" && exec "$3" run "$4" "$5""#;
    command.args(["-c", script, "sh"]).args([
        &limits.cpu,
        &limits.memory,
        &nearside_lab::nearside(),
    ]);
    command.arg(nearside.node.source.0).arg(&nearside.node.source.1);
    let start = nearside.start(&mut command);
    nearside.settle();
    let (nearside, at_rest) = (&contenders[1], limits.used());

    let samples = race(&contenders, effort.rounds.div_ceil(2), |contender, random| {
        connect_to_any(contender, Place::Local, random)
    });
    race(&contenders[1..], FLOOD_ROUNDS, connections_from_outside);
    let tracked = conntrack_entries(nearside);
    let change = lifecycle::add_services(nearside, effort.changes).until_answer;
    let mebibytes = |value| Unit::Mebibytes.show(value);
    let rows = [
        ("Start until every Service answers", Unit::Seconds.show(start)),
        ("Memory charged at rest", mebibytes(at_rest)),
        ("TCP connect, local backend", samples[1].ratio_to(&samples[0]).show(Unit::Ratio)),
        ("Conntrack entries after a flood of connections", count(tracked)),
        (
            "Kernel memory of all maps, after that",
            mebibytes(kernel::map_memory(nearside.process())),
        ),
        ("A new Service answers, after that", change.show(Unit::Seconds)),
        ("Kills for lack of memory", limits.kills().to_string()),
    ];
    let peak = ("Memory charged at the peak, on a tenth of a core", cluster.services());
    report.add(peak, Unit::Mebibytes, [limits.peak()], Some(Target::AtMost(28.0)));
    report.board.extend(rows.map(|(measure, figure)| vec![measure.into(), figure]));
}

/// Counts the conntrack entries, whose memory the kernel charges to no cgroup.
fn conntrack_entries(contender: &Contender) -> u32 {
    let read = || fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").unwrap();
    contender.node.within(read).trim().parse().unwrap()
}

/// Drops a file from the page cache, so that its pages are charged to the agent when it reads them.
fn forget_cached_pages(file: &Path) {
    let file = fs::File::open(file).unwrap();
    file.sync_all().unwrap();
    fadvise(file, 0, None, Advice::DontNeed).unwrap();
}

/// The cgroups that limit the agent. With the unified hierarchy, both paths are the same cgroup.
struct Limits {
    cpu: PathBuf,
    memory: PathBuf,
}

impl Limits {
    fn new() -> Self {
        let limits = Self { cpu: new_cgroup("cpu"), memory: new_cgroup("memory") };
        if limits.is_unified() {
            set(&limits.cpu, "cpu.max", format!("{QUOTA} {PERIOD}"));
            set(&limits.memory, "memory.max", MEMORY);
        } else {
            set(&limits.cpu, "cpu.cfs_period_us", PERIOD);
            set(&limits.cpu, "cpu.cfs_quota_us", QUOTA);
            set(&limits.memory, "memory.limit_in_bytes", MEMORY);
        }
        limits
    }

    fn is_unified(&self) -> bool {
        self.cpu == self.memory
    }

    fn read(&self, unified: &str, hybrid: &str) -> String {
        let file = if self.is_unified() { unified } else { hybrid };
        fs::read_to_string(self.memory.join(file)).expect(file)
    }

    fn used(&self) -> f64 {
        in_mebibytes(&self.read("memory.current", "memory.usage_in_bytes"))
    }

    fn peak(&self) -> f64 {
        in_mebibytes(&self.read("memory.peak", "memory.max_usage_in_bytes"))
    }

    fn kills(&self) -> f64 {
        number_after(&self.read("memory.events", "memory.oom_control"), "oom_kill")
    }
}

impl Drop for Limits {
    fn drop(&mut self) {
        let _ = [&self.cpu, &self.memory].map(fs::remove_dir);
    }
}

fn new_cgroup(controller: &str) -> PathBuf {
    let mounts = fs::read_to_string("/proc/thread-self/mounts").unwrap();
    let mounts = Vec::from_iter(mounts.lines().map(|line| Vec::from_iter(line.split(' '))));
    let has_it = |options: &str| options.split(',').any(|option| option == controller);
    let own = mounts.iter().find(|fields| fields[2] == "cgroup" && has_it(fields[3]));
    let mount = own.or(mounts.iter().find(|fields| fields[2] == "cgroup2")).unwrap();
    let cgroup = Path::new(mount[1]).join(format!("nearside-lab-{}-board", std::process::id()));
    fs::create_dir_all(&cgroup).unwrap();
    cgroup
}

fn set(cgroup: &Path, file: &str, value: impl ToString) {
    fs::write(cgroup.join(file), value.to_string()).expect(file);
}

fn in_mebibytes(bytes: &str) -> f64 {
    bytes.trim().parse::<f64>().unwrap() / f64::from(1 << 20)
}
