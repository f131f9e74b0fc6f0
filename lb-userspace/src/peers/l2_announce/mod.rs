//! Speaks ARP and neighbour discovery for the outside addresses that this node holds or could hold.
//!
//! The addresses are not assigned to any device, where they would expose the host's own ports and
//! could never be taken from a node without an agent. Instead, the TC programs answer for them
//! under `leases`. [`Announcer`] sends the announcements and probes that `frames` builds, and reads
//! other machines' claims from the packet sockets of `socket`. It also answers any request that
//! TC has let through, as on a device without the programs.

mod frames;
#[cfg(feature = "fuzzing")]
pub mod fuzz;
mod leases;
mod socket;

use std::{
    collections::BTreeMap,
    future::poll_fn,
    io,
    net::IpAddr,
    task::Poll,
    time::{Duration, Instant},
};

use frames::Request;
pub use frames::{Claim, Mac};
pub use leases::{Leases, Term};
use socket::Sender;
use socket2::{SockRef, Socket};
use tokio::{io::ReadBuf, net::UdpSocket};
use tracing::{error, info};

use super::occupancy::Frame;
use crate::network::Network;

/// The delay before each announcement of a new address. Announcements are repeated because a switch
/// port can take seconds to start forwarding.
const ANNOUNCEMENT_DELAYS_MS: [u64; 6] = [0, 200, 400, 800, 1600, 3200];
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);

/// This node's presence on one subnet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interface {
    pub device: u32,
    /// The device's first ports if it is a bridge, and zeros in the other places.
    pub ports: [u32; 4],
    pub mac: Mac,
    /// The node's own address on the subnet.
    pub own_ip: IpAddr,
}

impl Interface {
    /// Returns the Ethernet uplink on the subnet of `ip`, if it has a carrier.
    pub fn facing(ip: IpAddr, network: &Network) -> Option<Self> {
        let device = network.device_on_the_subnet_of(ip)?;
        let own_ip = device.addresses.iter().find(|net| net.contains(&ip))?.addr();
        let is_port =
            |port: &&_| network.is_bridge_port(port) && port.controller == Some(device.index);
        let mut ports = Vec::from_iter(network.devices.iter().filter(is_port));
        ports.sort_by_key(|port| network.faces_pods(port));
        let ports = std::array::from_fn(|place| ports.get(place).map_or(0, |port| port.index));
        Some(Self { device: device.index, ports, mac: device.mac?, own_ip })
    }
}

pub struct Announcer {
    /// The addresses that this node could hold.
    places: BTreeMap<IpAddr, Interface>,
    held: BTreeMap<IpAddr, Held>,
    pub leases: Leases,
    /// `None` until the leases of an earlier agent have been replaced.
    term: Option<Term>,
    renewal_due: Option<Instant>,
    /// One packet socket for each device and IP family, where `true` means IPv4. tokio's
    /// `UdpSocket` is used only because it can poll any datagram socket.
    sockets: BTreeMap<(u32, bool), UdpSocket>,
    sockets_due: Option<Instant>,
    sender: Sender,
}

struct Held {
    place: Interface,
    multicast_socket: Option<Socket>,
    /// How many announcements have been sent so far.
    announced: usize,
    due: Option<Instant>,
}

impl Announcer {
    pub fn new(leases: Leases) -> Self {
        let (places, held, term, renewal_due, sockets, sockets_due, sender) = Default::default();
        Self { places, held, leases, term, renewal_due, sockets, sockets_due, sender }
    }

    /// Sets the addresses whose requests and claims are read.
    pub fn set_places(&mut self, places: &BTreeMap<IpAddr, Interface>) {
        if self.places != *places {
            self.places.clone_from(places);
            self.open_sockets();
        }
    }

    /// Answers for those of the addresses that `is_held` picks, and schedules announcements of the
    /// new ones.
    pub fn hold(&mut self, is_held: impl Fn(IpAddr) -> bool, term: Term) {
        let mut has_changed = self.term.replace(term) != Some(term);
        let is_gone = |ip: &IpAddr, _: &mut Held| !is_held(*ip) || !self.places.contains_key(ip);
        for (ip, _) in self.held.extract_if(.., is_gone) {
            info!("no longer answering for {ip}");
            has_changed = true;
        }
        for (&ip, &place) in self.places.iter().filter(|&(&ip, _)| is_held(ip)) {
            let earlier = self.held.get(&ip).map(|held| held.place);
            if earlier.is_none() {
                info!("answering for {ip}");
            }
            if earlier != Some(place) {
                let due = Some(Instant::now());
                self.held.insert(ip, Held { place, multicast_socket: None, announced: 0, due });
                has_changed = true;
            }
        }
        if has_changed {
            self.renew_leases();
        }
    }

    /// Announces every address again. Call it when clients may have cached another node's MAC
    /// address.
    pub fn repeat(&mut self) {
        self.held.values_mut().for_each(Held::repeat);
    }

    /// Errors are ignored, because each of these frames is sent several times.
    pub fn send(&mut self, ip: IpAddr, frame: Frame) {
        let Some(place) = self.places.get(&ip) else { return };
        let bytes = match frame {
            Frame::Probe(to) => frames::probe(ip, (place.mac, place.own_ip), to),
            Frame::Eviction(to) => frames::eviction(ip, place.mac, to),
            Frame::Announcement => {
                return self.held.get_mut(&ip).into_iter().for_each(Held::repeat);
            }
        };
        let _ = self.sender.send(place.device, &bytes);
    }

    /// Asks for a peer's MAC address, which completes both kernels' neighbour entries for each
    /// other. A kernel flushes its entries when its carrier drops, and repeats a request that it
    /// sent during the drop only after a second. Until then, the node would look dead.
    pub fn solicit(&mut self, peer: IpAddr, place: &Interface) {
        let _ =
            self.sender.send(place.device, &frames::request(peer, (place.mac, place.own_ip), None));
    }

    /// Waits for a frame, and returns it with its device. It is safe to cancel.
    pub async fn receive(&self) -> (u32, Vec<u8>) {
        let mut buffer = [0; 128];
        let mut frame = ReadBuf::new(&mut buffer);
        let (&(device, _), _) = poll_fn(|context| {
            let mut sockets = self.sockets.iter();
            let ready =
                sockets.find(|(_, socket)| socket.poll_recv(context, &mut frame).is_ready());
            ready.map_or(Poll::Pending, Poll::Ready)
        })
        .await;
        (device, frame.filled().into())
    }

    /// Answers a request for a held address. Returns another machine's claim to an address that
    /// this node could hold.
    pub fn handle(&mut self, device: u32, frame: &[u8]) -> Option<Claim> {
        if let Some(request) = Request::read(frame)
            && let Some(held) = self.held.get(&request.target)
            && held.place.device == device
        {
            // An error is ignored, because a client that gets no reply asks again.
            let _ = self.sender.send(device, &request.answer(held.place.mac));
        }
        let claim = Claim::read(frame)?;
        self.places.get(&claim.ip).filter(|p| p.device == device && p.mac != claim.mac)?;
        if let Some(held) = self.held.get(&claim.ip) {
            // TC may have ended the lease. If this fails, the next renewal reports the error.
            let _ = self.leases.set(claim.ip, &held.place, self.term.unwrap_or_default());
        }
        (!claim.is_eviction).then_some(claim)
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let announcements = self.held.values().map(|held| held.due);
        announcements.chain([self.renewal_due, self.sockets_due]).flatten().min()
    }

    /// Runs the timers that are due.
    pub fn advance(&mut self, now: Instant) {
        let is_due = |due: Option<Instant>| due.is_some_and(|due| due <= now);
        if is_due(self.sockets_due) {
            self.open_sockets();
        }
        if is_due(self.renewal_due) {
            self.renew_leases();
        }
        for (&ip, held) in self.held.iter_mut().filter(|(_, held)| is_due(held.due)) {
            let delay = held.announce(ip, &mut self.sender).unwrap_or_else(|error| {
                error!("cannot announce {ip}: {error}");
                Some(RETRY_INTERVAL)
            });
            held.due = delay.map(|delay| now + delay);
        }
    }

    fn renew_leases(&mut self) {
        let held = self.held.iter().map(|(&ip, held)| (ip, held.place)).collect();
        let outcome = self.leases.set_all(&held, self.term.unwrap_or_default());
        let is_needed = !held.is_empty() || outcome.is_err();
        self.renewal_due = is_needed.then(|| Instant::now() + RENEWAL_INTERVAL);
        outcome.unwrap_or_else(|error| error!("cannot write the floating IPs' leases: {error}"));
    }

    fn open_sockets(&mut self) {
        let mut wanted = BTreeMap::<_, Vec<_>>::new();
        for (&ip, place) in &self.places {
            wanted.entry((place.device, ip.is_ipv4())).or_default().push(ip);
        }
        let mut earlier = std::mem::take(&mut self.sockets);
        self.sockets_due = None;
        for (key @ (device, is_ipv4), ips) in wanted {
            let socket = match earlier.remove(&key) {
                Some(open) => socket::listen_for(&SockRef::from(&open), &ips).map(|()| open),
                None => {
                    socket::open(device, is_ipv4, &ips).and_then(|s| UdpSocket::from_std(s.into()))
                }
            };
            match socket {
                Ok(socket) => drop(self.sockets.insert(key, socket)),
                Err(error) => {
                    error!("cannot listen for other machines that use {}: {error}", ips[0]);
                    self.sockets_due = Some(Instant::now() + RETRY_INTERVAL);
                }
            }
        }
    }
}

impl Held {
    fn repeat(&mut self) {
        (self.announced, self.due) = (0, Some(Instant::now()));
    }

    /// Sends one announcement, and returns the delay until the next, if there is one.
    fn announce(&mut self, ip: IpAddr, sender: &mut Sender) -> io::Result<Option<Duration>> {
        let Interface { device, mac, .. } = self.place;
        if self.multicast_socket.is_none() {
            self.multicast_socket = socket::join_solicited_group(device, ip)?;
        }
        sender.send(device, &frames::announcement(ip, mac))?;
        self.announced += 1;
        Ok(ANNOUNCEMENT_DELAYS_MS.get(self.announced).copied().map(Duration::from_millis))
    }
}
