//! Another tool's BPF programs, which count their runs and let everything go on.

use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{Node, output, sandbox};

const MAP_CREATE: u32 = 0;
const MAP_LOOKUP: u32 = 1;
const PROGRAM_LOAD: u32 = 5;
const PIN: u32 = 6;
const LINK_CREATE: u32 = 28;

/// On `connect4`, on `sock_ops`, and on both directions of the node's uplink.
pub struct ForeignPrograms {
    counters: OwnedFd,
    _links: Vec<OwnedFd>,
}

impl ForeignPrograms {
    pub fn attach(node: &Node, name: &str) -> Self {
        // Before Linux 5.11, all of root's maps count against this limit.
        let usual = getrlimit(Resource::Memlock);
        let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });
        // An array with one value of four counters.
        let counters = create(MAP_CREATE, &[2, 4, 32, 1]).unwrap();
        let cgroup = File::open(&node.cgroup).unwrap();
        let link =
            |program: &OwnedFd, target, hook| create(LINK_CREATE, &[number(program), target, hook]);
        let mut links = Vec::new();
        for (counter, kind, hook) in [(0, 18, 10), (1, 13, 3)] {
            links.push(
                link(&load(&counters, counter, kind, hook, 1), number(&cgroup), hook).unwrap(),
            );
        }
        let uplink = output(node.command("ip").args(["-o", "link", "show", "eth0"]));
        let uplink = uplink.split(':').next().unwrap().parse().unwrap();
        for (counter, hook, direction) in [(2, 46, "ingress"), (3, 47, "egress")] {
            let program = load(&counters, counter, 3, 0, -1);
            match node.within(|| link(&program, uplink, hook)) {
                Ok(link) => links.push(link),
                // No TCX.
                Err(_) => {
                    let pin = sandbox::path(format!("bpf/{name}-{direction}"));
                    let path = format!("{}\0", pin.display());
                    let [low, high] = halves(path.as_ptr());
                    bpf(PIN, &[low, high, number(&program)]).unwrap();
                    let _ =
                        node.command("tc").args("qdisc add dev eth0 clsact".split(' ')).output();
                    let filter =
                        format!("filter add dev eth0 {direction} prio 1 bpf da object-pinned");
                    output(node.command("tc").args(filter.split(' ')).arg(pin));
                }
            }
        }
        setrlimit(Resource::Memlock, usual).unwrap();
        Self { counters, _links: links }
    }

    pub fn runs(&self) -> [u64; 4] {
        let (key, mut runs) = (0_u32, [0; 4]);
        let ([a, b], [c, d]) = (halves(&raw const key), halves(&raw mut runs));
        bpf(MAP_LOOKUP, &[number(&self.counters), 0, a, b, c, d]).unwrap();
        runs
    }
}

fn load(counters: &OwnedFd, counter: u32, kind: u32, hook: u32, verdict: i32) -> OwnedFd {
    let instructions = [
        // r1 = the counter's address; r2 = 1; lock *r1 += r2; r0 = verdict; exit
        [0x2118, number(counters)],
        [0, 8 * counter],
        [0x02b7, 1],
        [0x21db, 0],
        [0x00b7, verdict as u32],
        [0x0095, 0],
    ];
    let ([a, b], [c, d]) = (halves(instructions.as_ptr()), halves(c"MIT".as_ptr()));
    let mut attribute = [0; 18];
    attribute[..6].copy_from_slice(&[kind, instructions.len() as u32, a, b, c, d]);
    attribute[17] = hook;
    create(PROGRAM_LOAD, &attribute).unwrap()
}

fn number(descriptor: &impl AsRawFd) -> u32 {
    descriptor.as_raw_fd() as u32
}

fn halves<T>(pointer: *const T) -> [u32; 2] {
    let address = pointer.expose_provenance() as u64;
    [address as u32, (address >> 32) as u32]
}

#[expect(unsafe_code, reason = "a descriptor from a raw system call")]
fn create(command: u32, attribute: &[u32]) -> io::Result<OwnedFd> {
    // SAFETY: these commands return a new descriptor.
    bpf(command, attribute).map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) })
}

#[expect(unsafe_code, reason = "a raw system call")]
fn bpf(command: u32, attribute: &[u32]) -> io::Result<i32> {
    // SAFETY: the callers above keep what their attributes point at alive, and large enough.
    match unsafe {
        libc::syscall(libc::SYS_bpf, command, attribute.as_ptr(), size_of_val(attribute))
    } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
