//! The lab: nodes and pods as network namespaces and cgroups, with a real API server.
//!
//! The lab needs root, has no route out, and touches nothing outside its own namespaces and cgroup.
//! Whatever goes wrong panics, since every caller is a test, the demo or the benchmark.

mod agent;
mod api_proxy;
mod api_request;
mod api_server;
mod bpf;
mod client;
mod cni;
mod containerd;
mod controllers;
mod firewalld;
pub mod fleet;
mod foreign;
mod host;
mod host_network;
mod kube_proxy;
mod kubernetes;
mod load;
mod netfilter;
mod objects;
mod platform;
pub mod pod_process;
mod pool;
mod process;
mod raw_packet;
mod runtime;
mod sandbox;
mod server;
mod sink;
mod site;
mod slow_link;
mod stack_counter;
mod uplink;
mod wait;
mod wiretap;

pub use agent::nearside;
pub use api_proxy::{ApiProxy, Verdict};
pub use api_request::ApiRequest;
pub use api_server::ApiServer;
pub use client::{Http, Udp, at, bind};
pub use cni::overlay;
pub use containerd::{BUSYBOX_IMAGE, Containerd, Pod};
pub use controllers::Controllers;
pub use firewalld::Firewalld;
pub use foreign::ForeignPrograms;
pub use host::{Host, has_ipv6};
pub use kubernetes::Cluster;
pub use load::{Lane, Progress, repeat_during, under_load};
pub use netfilter::TrackedConnection;
pub use objects::{Service, Slice, example, example_file, node, objects_in};
pub use platform::{Platform, PlatformProxy};
pub use pool::{Member, Pool, pod_reference};
pub use process::{Process, output};
pub use raw_packet::{Fragmentation, IpFields, RawPacket, Tcp};
pub use runtime::Runtime;
pub use sandbox::{must_be_in_a_vm_with, must_be_in_a_vm_with_a_disk};
pub use server::Server;
pub use sink::Sink;
pub use site::{Node, Site, lacks_tcx};
pub use slow_link::{LinkFaults, SlowLink};
pub use stack_counter::StackCounter;
pub use uplink::Uplink;
pub use wait::{eventually, eventually_eq, eventually_with_backoff};
pub use wiretap::Wiretap;
