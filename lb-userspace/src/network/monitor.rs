//! Reads all devices and addresses, and reads them again whenever the kernel announces a change.

use std::{io, thread, time::Duration};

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
use crate::util::throttle::Throttle;

const GROUPS: u32 =
    (libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR) as u32;
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A pod that constantly changes its devices must not hide a lost uplink for longer than this.
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// An uplink's carrier that returns within this time is not reported as lost, so that the node
/// keeps its floating IPs. It is shorter than the time after which the peers take them over.
const CARRIER_GRACE: Duration = Duration::from_millis(600);

/// Starts a thread that publishes every change to the network, until the receiver is dropped.
pub fn watch() -> io::Result<watch::Receiver<Network>> {
    let notifications = Socket::route(GROUPS)?;
    // Changes in the pods' namespaces matter too, because a pod can get a second device at any
    // time.
    notifications.set_option(libc::NETLINK_LISTEN_ALL_NSID, 1)?;
    let (sender, receiver) = watch::channel(Network::read()?);
    thread::Builder::new().name("netlink".into()).spawn(move || {
        let mut throttle = Throttle::for_this_thread();
        while !sender.is_closed() {
            // Everything is read again after a notification, so neither its contents nor the loss
            // of some matters.
            let _ = recv(&notifications, &mut [0; 1], RecvFlags::empty());
            while recv(&notifications, &mut [0; 1], RecvFlags::DONTWAIT).is_ok() {}
            let mut new = loop {
                match Network::read() {
                    Ok(network) => break network,
                    Err(error) => tracing::warn!("cannot list the network devices: {error}"),
                }
                thread::sleep(RETRY_AFTER);
            };
            if new.lacks_a_carrier_of(&sender.borrow()) {
                thread::sleep(CARRIER_GRACE);
                new = Network::read().unwrap_or(new);
            }
            sender.send_if_modified(|old| std::mem::replace(old, new) != *old);
            thread::sleep(throttle.next_pause().min(MAX_PAUSE));
        }
    })?;
    Ok(receiver)
}

impl Network {
    fn lacks_a_carrier_of(&self, earlier: &Self) -> bool {
        let uplinks = earlier.devices.iter().filter(|d| d.mac.is_some() && !d.addresses.is_empty());
        let mut uplinks = uplinks.filter(|device| !earlier.faces_pods(device));
        uplinks.any(|old| self.devices.iter().any(|d| d.index == old.index && d.mac.is_none()))
    }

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
