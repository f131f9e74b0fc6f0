//! Answers ARP and neighbour discovery for the outside addresses that this node holds.
//!
//! The addresses are put on no device, so nothing goes on answering for an agent that has died.

mod frames;
mod socket;

use std::{
    collections::{BTreeMap, btree_map::Entry},
    future::poll_fn,
    io,
    net::IpAddr,
    task::Poll,
    time::Duration,
};

use frames::{Mac, Question};
use socket2::{SockRef, Socket};
use tokio::{
    io::ReadBuf,
    net::UdpSocket,
    time::{Instant, sleep_until},
};
use tracing::{error, info};

/// Before each announcement. A switch's port may take seconds to start forwarding.
const PAUSES_MS: [u64; 6] = [0, 200, 400, 800, 1600, 3200];
const RETRY_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub device: u32,
    pub mac: Mac,
}

#[derive(Default)]
pub struct Announcer {
    held: BTreeMap<IpAddr, Held>,
    /// By device, and whether it is for IPv4. tokio's type serves for any socket of datagrams.
    sockets: BTreeMap<(u32, bool), UdpSocket>,
}

struct Held {
    place: Place,
    subscription: Option<Socket>,
    announced: usize,
    due: Option<Instant>,
}

impl Announcer {
    pub fn hold(&mut self, places: BTreeMap<IpAddr, Place>) {
        for (ip, _) in self.held.extract_if(.., |ip, held| places.get(ip) != Some(&held.place)) {
            info!("no longer answering for {ip}");
        }
        for (&ip, &place) in &places {
            self.held.entry(ip).or_insert_with(|| {
                info!("answering for {ip}");
                Held { place, subscription: None, announced: 0, due: Some(Instant::now()) }
            });
        }
        self.sockets
            .retain(|&key, _| places.iter().any(|(ip, place)| key == (place.device, ip.is_ipv4())));
    }

    /// For when clients may have learnt another node's answer.
    pub fn repeat(&mut self) {
        self.held
            .values_mut()
            .for_each(|held| (held.announced, held.due) = (0, Some(Instant::now())));
    }

    /// Sends one answer or round of announcements, once there is cause. Safe to cancel.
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
        if let Some(question) = Question::read(frame.filled())
            && let Some(held) = self.held.get(&question.target)
            && held.place.device == *device
        {
            // The asker tries again.
            let _ = SockRef::from(socket).send(&question.answer(held.place.mac));
        }
    }

    fn announce(&mut self) {
        let now = Instant::now();
        for (&ip, held) in
            self.held.iter_mut().filter(|(_, held)| held.due.is_some_and(|due| due <= now))
        {
            let Place { device, mac } = held.place;
            let mut send = || -> io::Result<_> {
                let socket = match self.sockets.entry((device, ip.is_ipv4())) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => entry
                        .insert(UdpSocket::from_std(socket::open(device, ip.is_ipv4())?.into())?),
                };
                if held.subscription.is_none() {
                    held.subscription = socket::subscribe(device, ip)?;
                }
                SockRef::from(&*socket).send(&frames::announcement(ip, mac))
            };
            let pause = match send() {
                Ok(_) => {
                    held.announced += 1;
                    PAUSES_MS.get(held.announced).copied().map(Duration::from_millis)
                }
                Err(error) => {
                    error!("cannot announce {ip}: {error}");
                    Some(RETRY_AFTER)
                }
            };
            held.due = pause.map(|pause| now + pause);
        }
    }
}
