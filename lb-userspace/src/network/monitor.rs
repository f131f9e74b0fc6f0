//! Reads all devices and addresses, and reads them again whenever the kernel announces a change.

use std::{
    io, thread,
    time::{Duration, Instant},
};

use netlink_packet_route::{
    RouteNetlinkMessage as Message, address::AddressMessage, link::LinkMessage,
};
use rustix::net::{RecvFlags, recv};
use tokio::sync::watch;

use super::{
    Network,
    netlink::Socket,
    pods,
    rtnetlink::{addresses, device, links, peer_namespace},
};

const GROUPS: u32 =
    (libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR) as u32;
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Starts a thread that publishes every change to the network, until the receiver is dropped.
pub fn watch() -> io::Result<watch::Receiver<Network>> {
    let notifications = Socket::route(GROUPS)?;
    // Changes in the pods' namespaces matter too, because a pod can get a second device at any
    // time.
    notifications.enable_option(libc::NETLINK_LISTEN_ALL_NSID)?;
    let (sender, receiver) = watch::channel(Network::read()?);
    thread::Builder::new().name("netlink".into()).spawn(move || {
        while !sender.is_closed() {
            // Everything is read again after a notification, so neither its contents nor the loss
            // of some matters.
            let _ = recv(&notifications, &mut [0; 1], RecvFlags::empty());
            while recv(&notifications, &mut [0; 1], RecvFlags::DONTWAIT).is_ok() {}
            let started = Instant::now();
            let new = loop {
                match Network::read() {
                    Ok(network) => break network,
                    Err(error) => tracing::warn!("cannot list the network devices: {error}"),
                }
                thread::sleep(RETRY_AFTER);
            };
            sender.send_if_modified(|old| std::mem::replace(old, new) != *old);
            // The pause keeps a pod that constantly changes its devices from using up a whole core.
            thread::sleep((4 * started.elapsed()).min(RETRY_AFTER));
        }
    })?;
    Ok(receiver)
}

impl Network {
    pub fn read() -> io::Result<Self> {
        let links = links(Message::GetLink(LinkMessage::default()))?;
        let mut network = Self { devices: links.iter().map(device).collect() };
        for (index, net) in addresses(Message::GetAddress(AddressMessage::default()))? {
            let owner = network.devices.iter_mut().find(|device| device.index == index);
            owner.into_iter().for_each(|device| device.addresses.push(net));
        }
        for (position, link) in links.iter().enumerate() {
            let namespace =
                peer_namespace(link).filter(|_| network.faces_pods(&network.devices[position]));
            // An error is ignored, because a pod whose namespace cannot be inspected is being
            // deleted.
            network.devices[position].pod = namespace.and_then(|id| pods::inspect(id).ok());
        }
        Ok(network)
    }
}
