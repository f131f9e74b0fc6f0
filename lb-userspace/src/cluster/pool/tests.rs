//! Seeded histories of a pool's Services, as several nodes see them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use fastrand::Rng;
use lb_common::{Address, Protocol};
use serde_json::{Value, json};

use crate::{
    cluster::{Assignments, Change, Kind, Name, State},
    plan::{Planner, Reach, clusters},
    source::decode,
};

pub fn put(kind: Kind, object: &Value) -> Change {
    Change::Put(decode(kind, object, None).object.unwrap())
}

pub fn node(name: &str, pool: &str, addresses: &str) -> Change {
    let annotations = json!({ "nearside/pool-addresses": addresses });
    let metadata =
        json!({ "name": name, "labels": { "x/pool": pool }, "annotations": annotations });
    put(Kind::Node, &json!({ "metadata": metadata }))
}

/// A Node with an address of its own.
pub fn node_at(name: &str, pool: &str, ip: &str) -> Change {
    let metadata = json!({ "name": name, "labels": { "x/pool": pool } });
    put(
        Kind::Node,
        &json!({ "metadata": metadata, "status": { "addresses": [{ "address": ip }] } }),
    )
}

/// The name is `ns/sNUMBER`.
pub fn service(number: u8, ports: &[u16]) -> Value {
    let ports = ports.iter().map(|port| json!({ "name": format!("p{port}"), "port": port }));
    json!({
        "metadata": { "namespace": "ns", "name": format!("s{number}") },
        "spec": {
            "type": "LoadBalancer", "loadBalancerClass": "nearside/pool",
            "clusterIP": format!("10.96.1.{number}"), "ports": Value::from_iter(ports),
        },
    })
}

pub fn name(number: u8) -> Name {
    Name::namespaced("ns", &format!("s{number}"))
}

/// A change to one of eight Services, which want few ports and sometimes one address.
pub fn random_change(random: &mut Rng) -> (Name, Option<Value>) {
    let number = random.u8(1..=8);
    let ports = [80, 81, 82].into_iter().filter(|_| random.bool());
    let ports = Vec::from_iter(ports);
    let object = (!ports.is_empty() && random.u8(..4) > 0).then(|| {
        let mut object = service(number, &ports);
        if random.u8(..5) == 0 {
            object["spec"]["loadBalancerIP"] = format!("10.0.0.{}", random.u8(240..244)).into();
        }
        object
    });
    (name(number), object)
}

fn change((name, object): &(Name, Option<Value>)) -> Change {
    object.as_ref().map_or(Change::Remove(Kind::Service, name.clone()), |o| put(Kind::Service, o))
}

/// An agent that has just listed `services`, after it started with `saved` on its disk.
pub fn agent<'a>(saved: Assignments, services: impl Iterator<Item = &'a Value>) -> State {
    let (mut state, dirty) = (clusters::planner().empty_state(), &mut BTreeSet::new());
    state.restore_assignments(saved);
    let services = services.map(|object| put(Kind::Service, object));
    state.apply_all(services.chain([node("here", "shop", "10.0.0.240-10.0.0.242")]), dirty);
    state.thaw_assignments(dirty);
    state
}

pub fn addresses(state: &State) -> BTreeMap<Name, IpAddr> {
    let placed =
        state.services().filter_map(|s| Some((s.name.clone(), *state.pool_ips(s).first()?)));
    placed.collect()
}

/// Passes the agents' assignments to each other until none of them changes.
fn exchange(agents: &mut [&mut State]) {
    for _ in 0..20 {
        let tables = Vec::from_iter(agents.iter().map(|state| state.assignments().clone()));
        let mut has_news = false;
        for (own, state) in agents.iter_mut().enumerate() {
            let others = (0..tables.len()).filter(|&other| other != own);
            let others =
                others.map(|other| (other.to_string().as_str().into(), tables[other].clone()));
            has_news |= state.set_peers_assignments(others.collect(), &mut BTreeSet::new());
        }
        if !has_news {
            return;
        }
    }
    panic!("the agents keep outbidding each other");
}

/// Calls `check` after each change with the state, the addresses before, and all Services.
fn for_each_history(
    mut check: impl FnMut(&mut State, &Name, &BTreeMap<Name, IpAddr>, &BTreeMap<Name, Value>),
) {
    let planner: Planner = clusters::planner();
    for seed in 0..12 {
        let (mut random, mut services) = (Rng::with_seed(seed), BTreeMap::new());
        let (mut state, mut programmed) =
            (agent(Assignments::default(), [].iter()), BTreeMap::new());
        for _ in 0..30 {
            let (edit, before, mut dirty) =
                (random_change(&mut random), addresses(&state), BTreeSet::new());
            state.apply(change(&edit), &mut dirty);
            services.remove(&edit.0);
            services.extend(edit.1.map(|object| (edit.0.clone(), object)));
            for frontend in dirty {
                programmed.remove(&frontend);
                let entry = planner.entry(&state, &frontend);
                programmed.extend(entry.map(|entry| (frontend, entry.service.name.clone())));
                assert_eq!(planner.problems(&state, &frontend), [], "two Services share a port");
            }
            let whole = planner.entries(&state).into_iter();
            assert_eq!(programmed, whole.map(|e| (e.frontend, e.service.name.clone())).collect());
            check(&mut state, &edit.0, &before, &services);
        }
    }
}

#[test]
fn no_change_to_one_service_moves_another() {
    for_each_history(|state, edited, before, _| {
        let now = addresses(state);
        for (name, ip) in before.iter().filter(|&(name, _)| name != edited) {
            assert_eq!(now.get(name), Some(ip), "{edited} moved {name}");
        }
    });
}

#[test]
fn a_restarted_agent_gives_the_same_addresses() {
    for_each_history(|state, _, _, services| {
        let restarted = agent(state.assignments().clone(), services.values());
        assert_eq!(restarted.assignments(), state.assignments());
    });
}

#[test]
fn new_and_returning_nodes_take_the_pools_addresses_and_move_nothing() {
    let (mut past, mut differences) = (Vec::new(), 0);
    for_each_history(|state, _, _, services| {
        past.retain(|old: &Assignments| old.generation < state.assignments().generation);
        let (expected, table) = (addresses(state), state.assignments().clone());
        for saved in [Assignments::default(), past.iter().rev().nth(3).cloned().unwrap_or_default()]
        {
            let mut stayer = agent(table.clone(), services.values());
            let [mut first, mut second] = [(); 2].map(|()| agent(saved.clone(), services.values()));
            differences += usize::from(addresses(&first) != expected);
            exchange(&mut [&mut first, &mut stayer, &mut second]);
            assert!([first, stayer, second].iter().all(|state| addresses(state) == expected));
        }
        past.push(table);
    });
    assert!(differences > 40, "the past hardly ever matters in these histories");
}

#[test]
fn nodes_that_were_apart_come_to_agree_and_settle_even_while_their_objects_differ() {
    for seed in 0..20 {
        let mut random = Rng::with_seed(seed);
        let [mut a, mut b, mut c] = [(); 3].map(|()| agent(Assignments::default(), [].iter()));
        let mut agents = [&mut a, &mut b, &mut c];
        for _ in 0..30 {
            agents[random.usize(..3)]
                .apply(change(&random_change(&mut random)), &mut BTreeSet::new());
        }
        exchange(&mut agents);
        let last = BTreeMap::from_iter((0..80).map(|_| random_change(&mut random)));
        assert_eq!(last.len(), 8);
        for state in &mut agents {
            state.apply_all(
                last.clone().into_iter().map(|edit| change(&edit)),
                &mut BTreeSet::new(),
            );
        }
        exchange(&mut agents);
        assert!(addresses(&a) == addresses(&b) && addresses(&b) == addresses(&c), "seed {seed}");
    }
}

#[test]
fn assignments_outlast_an_old_snapshot_and_a_spell_without_addresses() {
    let (services, dirty) = ([service(1, &[80]), service(2, &[80])], &mut BTreeSet::new());
    let saved = agent(Assignments::default(), services.iter()).assignments().clone();
    let mut state = clusters::planner().empty_state();
    state.restore_assignments(saved);
    state.apply(node("here", "shop", "10.0.0.240-10.0.0.242"), dirty);
    state.apply(put(Kind::Service, &services[1]), dirty);
    state.thaw_assignments(dirty);
    for list in ["10.0.0.240-10.0.0.242", "none", "10.0.0.239-10.0.0.242"] {
        state.apply(node("here", "shop", list), dirty);
        let expected = (list != "none").then(|| (name(2), IpAddr::from([10, 0, 0, 241])));
        assert_eq!(addresses(&state), BTreeMap::from_iter(expected));
    }
}

#[test]
fn only_a_node_of_the_pool_takes_an_address_from_it() {
    let planner = clusters::planner();
    // The second address is in `--announce-ranges`.
    for text in ["10.0.0.240", "10.96.0.6"] {
        let (ip, mut object) = (text.parse::<IpAddr>().unwrap(), service(1, &[80]));
        object["spec"]["loadBalancerIP"] = text.into();
        let mut state = agent(Assignments::default(), [&object].into_iter());
        state.apply(node_at("other", "another-shop", text), &mut BTreeSet::new());
        assert_eq!(addresses(&state), [(name(1), ip)].into());
        let ranges = planner.announced_ranges(&state);
        assert_eq!(planner.announceable(&state, &ranges, |_| true).0, [ip].into());
        let entry = planner.entry(&state, &Address::new(ip, 80, Protocol::Tcp));
        assert_eq!(entry.unwrap().reach, Reach::All);

        state.apply(node_at("other", "shop", text), &mut BTreeSet::new());
        assert_eq!(addresses(&state), [].into());
    }
}

#[test]
fn an_edit_of_free_ports_leaves_a_service_where_it_has_settled() {
    let recorded = |ports: &[u16], in_status: &[u16]| {
        let mut object = service(1, ports);
        let ports =
            Value::from_iter(in_status.iter().map(|p| json!({ "port": p, "protocol": "TCP" })));
        object["status"]["loadBalancer"]["ingress"] =
            json!([{ "hostname": "ipv4-address-1.pool.nearside.invalid", "ports": ports }]);
        object
    };
    for ports in [&[80, 81, 82][..], &[80], &[82]] {
        // A node that was offline sees the edit only together with the new status.
        for statuses in [&[&[80, 81], ports][..], &[ports]] {
            let mut state = agent(Assignments::default(), [recorded(&[80, 81], &[80, 81])].iter());
            state.apply(node("here", "shop", "10.0.0.239-10.0.0.242"), &mut BTreeSet::new());
            for in_status in statuses {
                state.apply(put(Kind::Service, &recorded(ports, in_status)), &mut BTreeSet::new());
                assert_eq!(addresses(&state)[&name(1)], IpAddr::from([10, 0, 0, 240]), "{ports:?}");
            }
        }
    }
}

#[test]
fn an_older_service_that_enters_a_pool_does_not_evict_the_one_at_its_address() {
    let confined = |number, pools: &str| {
        let mut object = service(number, &[80]);
        object["metadata"]["annotations"] = json!({ "nodeport.openyurt.io/listen": pools });
        object["spec"]["loadBalancerIP"] = "10.0.0.240".into();
        let ports = json!([{ "port": 80, "protocol": "TCP" }]);
        object["status"]["loadBalancer"]["ingress"] =
            json!([{ "ip": "10.0.0.240", "ipMode": "Proxy", "ports": ports }]);
        object
    };
    let mut state = agent(Assignments::default(), [confined(1, "y"), confined(2, "shop")].iter());
    state.apply(put(Kind::Service, &confined(1, "y,shop")), &mut BTreeSet::new());
    assert_eq!(addresses(&state), [(name(2), [10, 0, 0, 240].into())].into());
}
