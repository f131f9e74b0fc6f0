//! A link that delays, loses and repeats packets, on kernels that have no netem.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    sync::{Arc, Mutex, Weak},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::setpriority_process,
};

use crate::{Host, Tcp};

/// How soon the thread of an idle link notices that the link has been dropped.
const IDLE_INTERVAL: Duration = Duration::from_millis(50);
/// At most this many packets are read from one device before the packets that are due are
/// delivered.
const MAX_BATCH: usize = 64;
/// The nice value of the link's thread. With an equal share of the CPU beside dozens of clients,
/// the thread would fall seconds behind, and so add a delay that no scenario has asked for.
const CARRIER_PRIORITY: i32 = -20;

/// Two tun devices, and a thread that carries packets between them until this is dropped.
///
/// Link N is the device `slowN` at both ends, on `172.17.N.0/24` and `fd00:17:N::/64`.
pub struct SlowLink {
    pub device: String,
    /// The first host's addresses on the link, IPv4 and then IPv6.
    pub near: [IpAddr; 2],
    /// The second host's addresses, in the same order.
    pub far: [IpAddr; 2],
    state: Arc<Mutex<State>>,
}

/// What a link does to packets besides delaying them. The default has no faults.
#[derive(Clone, Copy, Debug, Default)]
pub struct LinkFaults {
    pub seed: u64,
    /// The share of all packets that is lost, from 0 to 1.
    pub loss: f64,
    /// The share of bare SYNs that arrives twice, from 0 to 1.
    pub repeated_syns: f64,
    /// How long after such a SYN its copy arrives.
    pub repeat_after: Duration,
}

impl SlowLink {
    /// The link starts with no delay and no faults.
    pub fn between(near: &Host, far: &Host, number: u8) -> Self {
        let device = format!("slow{number}");
        let addresses = |end: u8| -> [IpAddr; 2] {
            let ipv6 = Ipv6Addr::new(0xfd00, 0x17, number.into(), 0, 0, 0, 0, end.into());
            [Ipv4Addr::new(172, 17, number, end).into(), ipv6.into()]
        };
        let tuns = [(near, 1), (far, 2)].map(|(host, end)| {
            let tun = host.within(|| create_tun(&device)).expect("a tun device");
            let [ipv4, ipv6] = addresses(end);
            host.ip(&format!(
                "link set {device} txqueuelen 10000 up
                address add {ipv4}/24 dev {device}
                address add {ipv6}/64 dev {device}"
            ));
            tun
        });
        let state = Arc::default();
        let shared = Arc::downgrade(&state);
        thread::spawn(move || carry(&tuns, &shared));
        Self { device, near: addresses(1), far: addresses(2), state }
    }

    /// Sets the delay of each direction, so a round trip takes twice as long.
    pub fn set_delay(&self, delay: Duration) {
        self.state.lock().unwrap().delay = delay;
    }

    pub fn set_faults(&self, faults: LinkFaults) {
        let mut state = self.state.lock().unwrap();
        state.faults = faults;
        state.random.seed(faults.seed);
    }

    /// How many copies of SYNs have been delivered so far.
    pub fn repeated_syns(&self) -> usize {
        self.state.lock().unwrap().repeated_syns
    }
}

#[derive(Default)]
struct State {
    delay: Duration,
    faults: LinkFaults,
    random: fastrand::Rng,
    /// The packets on their way, keyed by arrival time and then by a serial number that breaks
    /// ties.
    in_flight: BTreeMap<(Instant, u64), Packet>,
    serial: u64,
    repeated_syns: usize,
}

struct Packet {
    bytes: Vec<u8>,
    /// The index of the device that delivers the packet.
    to: usize,
    is_copy: bool,
}

impl State {
    fn admit(&mut self, bytes: &[u8], to: usize) {
        if self.random.f64() < self.faults.loss {
            return;
        }
        let due = Instant::now() + self.delay;
        self.schedule(due, Packet { bytes: bytes.into(), to, is_copy: false });
        if is_bare_syn(bytes) && self.random.f64() < self.faults.repeated_syns {
            let copy = Packet { bytes: bytes.into(), to, is_copy: true };
            self.schedule(due + self.faults.repeat_after, copy);
        }
    }

    fn schedule(&mut self, due: Instant, packet: Packet) {
        self.serial += 1;
        self.in_flight.insert((due, self.serial), packet);
    }

    /// Delivers the packets that are due, and returns the time until the next one is.
    fn deliver(&mut self, tuns: &[File; 2]) -> Duration {
        let now = Instant::now();
        while let Some(next) = self.in_flight.first_entry() {
            if next.key().0 > now {
                return IDLE_INTERVAL.min(next.key().0 - now);
            }
            let packet = next.remove();
            // A device that is down loses the packet, as a real one would.
            let _ = (&tuns[packet.to]).write(&packet.bytes);
            self.repeated_syns += usize::from(packet.is_copy);
        }
        IDLE_INTERVAL
    }
}

fn carry(tuns: &[File; 2], state: &Weak<Mutex<State>>) {
    setpriority_process(None, CARRIER_PRIORITY).unwrap();
    let mut buffer = vec![0; 1 << 16];
    while let Some(state) = state.upgrade() {
        let mut state = state.lock().unwrap();
        for (from, mut tun) in tuns.iter().enumerate() {
            for _ in 0..MAX_BATCH {
                let Ok(length) = tun.read(&mut buffer) else { break };
                state.admit(&buffer[..length], 1 - from);
            }
        }
        let timeout = Timespec::try_from(state.deliver(tuns)).unwrap();
        drop(state);
        let _ =
            poll(&mut tuns.each_ref().map(|tun| PollFd::new(tun, PollFlags::IN)), Some(&timeout));
    }
}

fn is_bare_syn(packet: &[u8]) -> bool {
    let (protocol, header_length) = match packet[0] >> 4 {
        4 => (packet[9], 4 * usize::from(packet[0] & 0xf)),
        _ => (packet[6], 40),
    };
    i32::from(protocol) == libc::IPPROTO_TCP
        && packet
            .get(header_length + 13)
            .is_some_and(|flags| flags & (Tcp::SYN | Tcp::ACK) == Tcp::SYN)
}

/// Creates a tun device in this thread's network namespace, which lasts until the file is closed.
#[expect(unsafe_code, reason = "a raw ioctl")]
fn create_tun(name: &str) -> io::Result<File> {
    let tun = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")?;
    // The request is a `struct ifreq`, which has the name and then the flags.
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    let flags = (libc::IFF_TUN | libc::IFF_NO_PI) as u16;
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the kernel reads and writes one `struct ifreq`, which is the buffer's size.
    match unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) } {
        0 => Ok(tun),
        _ => Err(io::Error::last_os_error()),
    }
}
