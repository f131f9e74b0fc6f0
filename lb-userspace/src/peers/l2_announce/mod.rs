//! Answers ARP and neighbour discovery for the outside addresses that this node holds.
//!
//! The addresses are not assigned to any device, so the kernel does not keep answering for them
//! after the agent has died. Instead, [`Announcer`] reads requests from the packet sockets of
//! `socket`, and replies with the frames that `frames` builds.

mod frames;
#[cfg(feature = "fuzzing")]
pub mod fuzz;
mod socket;

use std::{
    collections::{BTreeMap, btree_map::Entry},
    future::poll_fn,
    io,
    net::IpAddr,
    task::Poll,
    time::Duration,
};

use frames::{Mac, Request};
use socket2::{SockRef, Socket};
use tokio::{
    io::ReadBuf,
    net::UdpSocket,
    time::{Instant, sleep_until},
};
use tracing::{error, info};

/// The delay before each announcement of a new address. Announcements are repeated because a switch
/// port can take seconds to start forwarding.
const ANNOUNCEMENT_DELAYS_MS: [u64; 6] = [0, 200, 400, 800, 1600, 3200];
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// The device on which an address is announced, and the MAC address to announce.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interface {
    pub device: u32,
    pub mac: Mac,
}

#[derive(Default)]
pub struct Announcer {
    held: BTreeMap<IpAddr, Held>,
    /// One packet socket for each device and IP family, where `true` means IPv4. tokio's
    /// `UdpSocket` is used only because it can poll any datagram socket.
    sockets: BTreeMap<(u32, bool), UdpSocket>,
}

struct Held {
    place: Interface,
    multicast_socket: Option<Socket>,
    /// How many announcements have been sent so far.
    announced: usize,
    due: Option<Instant>,
}

impl Announcer {
    /// Sets the addresses to answer for, and schedules announcements of the new ones.
    pub fn hold(&mut self, places: BTreeMap<IpAddr, Interface>) {
        for (ip, _) in self.held.extract_if(.., |ip, held| places.get(ip) != Some(&held.place)) {
            info!("no longer answering for {ip}");
        }
        for (&ip, &place) in &places {
            self.held.entry(ip).or_insert_with(|| {
                info!("answering for {ip}");
                Held { place, multicast_socket: None, announced: 0, due: Some(Instant::now()) }
            });
        }
        self.sockets
            .retain(|&key, _| places.iter().any(|(ip, place)| key == (place.device, ip.is_ipv4())));
    }

    /// Announces every address again. Call it when clients may have cached another node's MAC
    /// address.
    pub fn repeat(&mut self) {
        self.held
            .values_mut()
            .for_each(|held| (held.announced, held.due) = (0, Some(Instant::now())));
    }

    /// Waits until a request arrives or announcements are due, and handles that. It is safe to
    /// cancel.
    pub async fn serve(&mut self) {
        let due = self.held.values().filter_map(|held| held.due).min();
        tokio::select! {
            () = self.answer() => {}
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => self.announce(),
        }
    }

    async fn answer(&self) {
        let mut buffer = [0; 128];
        let mut frame = ReadBuf::new(&mut buffer);
        let ((device, _), socket) = poll_fn(|context| {
            let mut sockets = self.sockets.iter();
            let ready =
                sockets.find(|(_, socket)| socket.poll_recv(context, &mut frame).is_ready());
            ready.map_or(Poll::Pending, Poll::Ready)
        })
        .await;
        if let Some(request) = Request::read(frame.filled())
            && let Some(held) = self.held.get(&request.target)
            && held.place.device == *device
        {
            // An error is ignored, because a client that gets no reply asks again.
            let _ = SockRef::from(socket).send(&request.answer(held.place.mac));
        }
    }

    fn announce(&mut self) {
        let now = Instant::now();
        for (&ip, held) in
            self.held.iter_mut().filter(|(_, held)| held.due.is_some_and(|due| due <= now))
        {
            let Interface { device, mac } = held.place;
            let mut send = || -> io::Result<_> {
                let socket = match self.sockets.entry((device, ip.is_ipv4())) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => entry
                        .insert(UdpSocket::from_std(socket::open(device, ip.is_ipv4())?.into())?),
                };
                if held.multicast_socket.is_none() {
                    held.multicast_socket = socket::join_solicited_group(device, ip)?;
                }
                SockRef::from(&*socket).send(&frames::announcement(ip, mac))
            };
            let delay = match send() {
                Ok(_) => {
                    held.announced += 1;
                    ANNOUNCEMENT_DELAYS_MS.get(held.announced).copied().map(Duration::from_millis)
                }
                Err(error) => {
                    error!("cannot announce {ip}: {error}");
                    Some(RETRY_INTERVAL)
                }
            };
            held.due = delay.map(|delay| now + delay);
        }
    }
}
