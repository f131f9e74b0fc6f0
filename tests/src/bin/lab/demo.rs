//! The demo that `cargo xtask run` shows. It checks each step, so it is a test as well.

use std::{fs, path::Path, process::Command};

use nearside_lab::{Host, Node, Site, at, nearside, objects_in, output};

const SERVICES: [(&str, &str); 2] = [("web", "10.96.0.80:80"), ("till", "10.96.0.81:80")];
const REFUSED: &str = "(refused)";

pub fn run(example: &Path, shell: bool) {
    let site = Site::with_manifests();
    let read = |file: &str| objects_in(&example.join(file));
    let slices = read("endpoints.yaml");
    [read("nodes.yaml"), read("services.yaml"), slices.clone()]
        .concat()
        .into_iter()
        .for_each(|o| site.apply(o));

    heading("Starting four nodes in two pools, each with its agent and a client pod");
    let nodes = ["shop-1", "shop-2", "plant-1", "plant-2"].map(|name| {
        let mut node = site.bare_node(name);
        node.start_agent(&[]);
        println!("{name} is serving");
        node
    });
    let backends =
        [0, 1, 2].map(|index| nodes[index].pod(&format!("app-on-{}", nodes[index].name)));
    let _servers = backends.each_ref().map(|backend| backend.serve(8080));
    let clients = nodes.each_ref().map(|node| node.pod(&format!("client-on-{}", node.name)));
    let [shop1, shop2, plant1] = backends.each_ref().map(|backend| backend.name.as_str());

    heading("nearside plan, for shop-1");
    print!("{}", output(nodes[0].nearside("plan").arg("--manifests").arg(site.manifests())));

    heading("Who answers: web prefers node, then pool, then any; till stays in its pool");
    let plant: [&[&str]; 2] = [&[plant1], &[plant1]];
    show(&clients, [[&[shop1], &[shop1, shop2]], [&[shop2], &[shop1, shop2]], plant, plant]);

    let keep_from = |first: usize| {
        for mut slice in slices.clone() {
            slice["endpoints"].as_array_mut().unwrap().drain(..first);
            site.apply(slice);
        }
    };
    heading("Taking away shop-1's backend: its client moves to the pool");
    keep_from(1);
    show(&clients, [[&[shop2], &[shop2]], [&[shop2], &[shop2]], plant, plant]);

    heading("Taking away the shop's last backend: web leaves the pool, till does not");
    keep_from(2);
    show(&clients, [[&[plant1], &[REFUSED]], [&[plant1], &[REFUSED]], plant, plant]);

    for map in ["frontends", "backends"] {
        heading(&format!("bpftool map dump pinned {}", nodes[0].pinned_map(map).display()));
        let entries = nearside_lab::eventually("replaced backends go", || {
            let entries = nodes[0].dump(map);
            if entries.len() <= SERVICES.len() { Ok(entries) } else { Err(entries) }
        });
        entries.iter().for_each(|entry| println!("{entry}"));
    }

    if shell {
        keep_from(0);
        explore(&site, &nodes, &clients);
    }
}

fn heading(text: &str) {
    println!("\n== {text}");
}

/// Waits until each client is answered as expected by each Service, and prints it.
fn show(clients: &[Host; 4], expected: [[&[&str]; 2]; 4]) {
    println!(
        "{:<20}{:<20}{}",
        "CLIENT",
        SERVICES[0].0.to_uppercase(),
        SERVICES[1].0.to_uppercase()
    );
    for (client, expected) in clients.iter().zip(expected) {
        for ((_, address), names) in SERVICES.into_iter().zip(expected) {
            match names {
                [REFUSED] => client.is_refused(at(address)),
                names => client.reaches(at(address), names),
            }
        }
        println!("{:<20}{:<20}{}", client.name, expected[0].join(", "), expected[1].join(", "));
    }
}

fn explore(site: &Site, nodes: &[Node], clients: &[Host]) {
    let bin = site.file("bin");
    fs::create_dir(&bin).unwrap();
    std::os::unix::fs::symlink(nearside(), bin.join("nearside")).unwrap();
    let mut profile = format!("PATH={}:$PATH\nPS1='vm:\\w# '\n", bin.display());
    for host in nodes.iter().map(|node| &**node).chain(clients) {
        let (name, cgroup, network) = (&host.name, host.cgroup().display(), host.network_path());
        profile += &format!(
            "{name}() (echo 0 >{cgroup}/cgroup.procs && exec nsenter --net={network} \"$@\")\n"
        );
    }
    fs::write(site.file("profile"), profile).unwrap();

    heading("The backends are back and the site is yours. `exit` powers off.");
    println!("client-on-shop-1 curl -s 10.96.0.80     # each node and client is a command");
    println!("nearside plan --node-name shop-1 --manifests manifests   # edit them: agents follow");
    println!("bpftool map dump pinned bpf/shop-1/v2/frontends");
    let mut bash = Command::new("bash");
    bash.args(["--rcfile", "profile", "-i"]).current_dir(site.file("")).status().unwrap();
}
