//! Visits the node's network namespaces, and works out which path to Services suits each.
//!
//! A *pod* is a namespace with a veth or netkit pair to the node, and a *nested* namespace is one
//! that such pairs link to a pod. `handles` opens namespaces, `queries` looks into one, and
//! `changes` says when to look again.

mod changes;
mod handles;
mod queries;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs::File,
    io,
    net::IpAddr,
    os::{fd::AsFd, unix::fs::MetadataExt},
};

pub use changes::Changes;
use handles::Handles;
use lb_common::Path;
use queries::Route;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{Network, netlink::Socket};

/// The path to Services that suits one namespace, and the source address of its default route. The
/// arrays are for IPv4 and IPv6.
pub struct Finding {
    pub cookie: u64,
    pub paths: [Path; 2],
    pub sources: [Option<IpAddr>; 2],
}

/// Inspects namespaces by moving the calling thread into each, so that thread must do nothing else.
pub struct Surveyor {
    node: File,
    node_inode: u64,
}

/// How a namespace is linked to the node.
#[derive(Clone, Copy)]
enum Place {
    Pod,
    /// The namespace is nested in another, whose paths are given.
    Nested([Path; 2]),
}

impl Surveyor {
    pub fn new() -> io::Result<Self> {
        let node = File::open("/proc/thread-self/ns/net")?;
        Ok(Self { node_inode: node.metadata()?.ino(), node })
    }

    /// Inspects the node's own namespace, which comes first in `findings`, and the namespaces of
    /// the processes in `cgroup`. `cookie` must return the cookie of the calling thread's
    /// namespace.
    ///
    /// An error in one namespace leaves out only that one and those nested in it.
    pub fn survey(
        &self,
        cgroup: Option<&std::path::Path>,
        cookie: impl Fn() -> io::Result<u64>,
        findings: &mut Vec<Finding>,
    ) -> io::Result<()> {
        enter(&self.node)?;
        // Listing the devices waits for the kernel to finish the change that it has announced.
        let (on_the_node, pairs) = (Socket::route(0)?, queries::pairs()?);
        let routes = queries::default_routes(&on_the_node);
        // Without a route, the node's packets to a Service never reach nftables.
        let paths =
            routes.each_ref().map(|r| if r.is_some() { Path::Node } else { Path::HooksOnly });
        findings.push(Finding { cookie: cookie()?, paths, sources: sources(&routes) });
        let Some(cgroup) = cgroup else { return Ok(()) };
        let outcome = self.survey_others(cgroup, (&on_the_node, &pairs), cookie, findings);
        // A thread that stayed in a pod's namespace would keep it alive.
        enter(&self.node).and(outcome)
    }

    fn survey_others(
        &self,
        cgroup: &std::path::Path,
        (on_the_node, pairs): (&Socket, &BTreeMap<u32, i32>),
        cookie: impl Fn() -> io::Result<u64>,
        findings: &mut Vec<Finding>,
    ) -> io::Result<()> {
        let (network, mut outcome) = (Network::read()?, Ok(()));
        let behind_the_node =
            network.devices.iter().filter(|device| network.faces_pods(network.routed_by(device)));
        let ids = behind_the_node.filter_map(|device| pairs.get(&device.index).copied());
        let mut handles = Handles::of_processes_in(cgroup);
        let pods = find(&mut handles, self.node_inode, on_the_node, ids.collect());
        let mut seen = BTreeSet::from_iter(pods.iter().copied().chain([self.node_inode]));
        let mut linked = VecDeque::from_iter(pods.into_iter().map(|pod| (pod, Place::Pod)));

        while let Some((inode, place)) = linked.pop_front() {
            let Some(namespace) = handles.open(inode) else { continue };
            queries::assign_id(on_the_node, &namespace);
            match self.inspect_linked(&namespace, place, &cookie) {
                Ok((finding, socket, others)) => {
                    let nested = find(&mut handles, inode, &socket, others).into_iter();
                    let place = Place::Nested(finding.paths);
                    linked.extend(nested.filter(|&n| seen.insert(n)).map(|n| (n, place)));
                    findings.push(finding);
                }
                Err(error) => outcome = Err(error),
            }
        }

        // The rest reach the network some other way, as ipvlan pods do, or have no network yet.
        // After an error, they may also be nested in the namespace that could not be inspected.
        outcome?;
        let unlinked = handles.in_use().into_iter().filter(|inode| !seen.contains(inode));
        let inspect = |namespace: File| {
            enter(&namespace)?;
            let socket = Socket::route(0)?;
            let routes = queries::default_routes(&socket);
            let has_a_route = routes.iter().any(Option::is_some);
            // A pod that got its veth or netkit pair during this pass must not be mistaken for a
            // namespace that has none.
            let node = queries::id_of(&socket, &self.node);
            let is_new_pod = queries::pairs()?.values().any(|&id| Some(id) == node)
                && queries::id_of(on_the_node, &namespace)
                    .is_none_or(|id| !pairs.values().any(|&known| known == id));
            if has_a_route && !is_new_pod {
                let paths = [Path::HooksOnly; 2];
                findings.push(Finding { cookie: cookie()?, paths, sources: sources(&routes) });
            }
            Ok(())
        };
        unlinked
            .filter_map(|inode| handles.open(inode))
            .map(inspect)
            .reduce(Result::and)
            .unwrap_or(Ok(()))
    }

    /// Returns the namespace's finding, a socket in the namespace, and the ids of the other
    /// namespaces that it has a pair to.
    fn inspect_linked(
        &self,
        namespace: &File,
        place: Place,
        cookie: impl Fn() -> io::Result<u64>,
    ) -> io::Result<(Finding, Socket, BTreeSet<i32>)> {
        enter(namespace)?;
        let (pairs, socket) = (queries::pairs()?, Socket::route(0)?);
        let node = queries::id_of(&socket, &self.node);
        let others = BTreeSet::from_iter(pairs.values().copied().filter(|&id| Some(id) != node));
        let routes = queries::default_routes(&socket);
        let paths = match place {
            Place::Pod => {
                let has_own_nat = !others.is_empty() || queries::has_output_nat()?;
                routes.each_ref().map(|route| pod_path(route.as_ref(), &pairs, node, has_own_nat))
            }
            Place::Nested(paths) => paths,
        };
        Ok((Finding { cookie: cookie()?, paths, sources: sources(&routes) }, socket, others))
    }
}

/// `node` is the id by which the pod refers to the node's namespace.
fn pod_path(
    route: Option<&Route>,
    pairs: &BTreeMap<u32, i32>,
    node: Option<i32>,
    has_own_nat: bool,
) -> Path {
    match route {
        // A VPN or a second network would take the packets that are addressed to a Service.
        Some(route) if pairs.get(&route.device).copied() != node => Path::HooksOnly,
        _ if has_own_nat => Path::PacketsOnly,
        Some(_) => Path::Pod,
        None => Path::Unknown,
    }
}

fn sources(routes: &[Option<Route>; 2]) -> [Option<IpAddr>; 2] {
    routes.each_ref().map(|route| route.as_ref()?.source)
}

fn enter(namespace: &File) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

/// Returns the inodes of the namespaces that have these ids in `parent`, where `socket` was opened.
fn find(handles: &mut Handles, parent: u64, socket: &Socket, mut ids: BTreeSet<i32>) -> Vec<u64> {
    let mut found = Vec::new();
    for list in [|handles: &mut Handles, _| handles.in_use(), Handles::add_mounted_in] {
        if ids.is_empty() {
            break;
        }
        for inode in list(handles, parent) {
            let id = handles.open(inode).and_then(|other| queries::id_of(socket, &other));
            found.extend(id.is_some_and(|id| ids.remove(&id)).then_some(inode));
            if ids.is_empty() {
                break;
            }
        }
    }
    found
}
