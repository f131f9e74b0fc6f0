//! Loads and attaches the lab's own small BPF programs, and reads maps, with the raw `bpf` system
//! call.

use std::{
    io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::net::UnixDatagram,
    },
    path::Path,
};

use rustix::{
    net::netdevice::name_to_index,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

use crate::{Host, output, sandbox};

const MAP_CREATE: u32 = 0;
const MAP_LOOKUP: u32 = 1;
const MAP_UPDATE: u32 = 2;
const MAP_NEXT_KEY: u32 = 4;
const PROGRAM_LOAD: u32 = 5;
const PIN: u32 = 6;
const OPEN_PIN: u32 = 7;
const ATTACH: u32 = 8;
const DETACH: u32 = 9;
const QUERY: u32 = 16;
pub const LINK_CREATE: u32 = 28;
const ARRAY: u32 = 2;
/// The type of a program for TC.
pub const CLASSIFIER: u32 = 3;

/// One BPF instruction. From its lowest bit, the first word has the opcode, the destination and
/// source registers, and the offset. The second word is the immediate value.
pub type Instruction = [u32; 2];

/// The values are the attach types of TCX.
#[derive(Clone, Copy, Debug)]
pub enum TcHook {
    Ingress = 46,
    Egress = 47,
}

/// An array map with a single value, which programs address directly.
pub struct Memory {
    map: OwnedFd,
    size: usize,
}

impl Memory {
    pub fn new(size: usize) -> Self {
        Self { map: create(MAP_CREATE, &[ARRAY, 4, size as u32, 1]).unwrap(), size }
    }

    /// Returns the double-width instruction that sets r1 to the address of the byte at `offset`.
    pub fn address_to_r1(&self, offset: u32) -> [Instruction; 2] {
        [[0x2118, number(&self.map)], [0, offset]]
    }

    pub fn read(&self) -> Vec<u8> {
        self.access(MAP_LOOKUP)
    }

    pub fn clear(&self) {
        self.access(MAP_UPDATE);
    }

    /// Runs the command on a buffer of zeros, and returns the buffer.
    fn access(&self, command: u32) -> Vec<u8> {
        let (key, mut value) = (0_u32, vec![0; self.size]);
        let ([a, b], [c, d]) = (halves(&raw const key), halves(value.as_mut_ptr()));
        bpf(command, &[number(&self.map), 0, a, b, c, d]).unwrap();
        value
    }
}

/// Lists the keys of a pinned map whose keys are 32-bit numbers, without starting `bpftool`.
pub fn pinned_keys(pin: &Path) -> io::Result<Vec<u32>> {
    let path = format!("{}\0", pin.display());
    let map = create(OPEN_PIN, &halves(path.as_ptr()))?;
    let key_after = |key: Option<&u32>| {
        let mut next = 0_u32;
        let ([a, b], [c, d]) = (key.map_or([0; 2], |key| halves(key)), halves(&raw mut next));
        bpf(MAP_NEXT_KEY, &[number(&map), 0, a, b, c, d]).ok().map(|_| next)
    };
    Ok(std::iter::successors(key_after(None), |key| key_after(Some(key))).collect())
}

/// Runs `work` with no limit on locked memory. Before Linux 5.11, all of root's maps and programs
/// count against that limit.
pub fn without_memlock_limit<T>(work: impl FnOnce() -> T) -> T {
    let usual = getrlimit(Resource::Memlock);
    let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });
    let result = work();
    setrlimit(Resource::Memlock, usual).unwrap();
    result
}

pub fn load(kind: u32, hook: u32, instructions: &[Instruction]) -> OwnedFd {
    load_as("", kind, hook, instructions)
}

pub fn load_as(name: &str, kind: u32, hook: u32, instructions: &[Instruction]) -> OwnedFd {
    let ([a, b], [c, d]) = (halves(instructions.as_ptr()), halves(c"MIT".as_ptr()));
    let mut attribute = [0; 18];
    attribute[..6].copy_from_slice(&[kind, instructions.len() as u32, a, b, c, d]);
    let name = format!("{name:\0<16}");
    let words = name.as_bytes().as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word));
    attribute[12..16].copy_from_slice(&Vec::from_iter(words));
    attribute[17] = hook;
    create(PROGRAM_LOAD, &attribute).unwrap()
}

/// Attaches a program with a BPF link. `target` is a cgroup's descriptor or a device's index.
pub fn link(program: &OwnedFd, target: u32, hook: u32) -> io::Result<OwnedFd> {
    create(LINK_CREATE, &[number(program), target, hook])
}

/// Attaches a program to a cgroup without a link and without sharing the hook, or detaches it.
pub fn set_attached(program: &OwnedFd, cgroup: u32, hook: u32, is_attached: bool) {
    bpf(if is_attached { ATTACH } else { DETACH }, &[cgroup, number(program), hook]).unwrap();
}

/// Counts the programs on a hook. `target` is a cgroup's descriptor or a device's index.
pub fn count_programs(target: u32, hook: u32) -> io::Result<usize> {
    let mut attribute = [0; 16];
    attribute[..2].copy_from_slice(&[target, hook]);
    call(QUERY, attribute.as_mut_ptr(), attribute.len()).map(|_| attribute[6] as usize)
}

/// Attaches a program to a device, and returns the TCX link. On a kernel without TCX it pins the
/// program as `name`, adds it as a TC filter that lasts as long as the device, and returns `None`.
pub fn attach_to_tc(
    program: &OwnedFd,
    name: &str,
    (host, device): (&Host, &str),
    hook: TcHook,
) -> Option<OwnedFd> {
    let index = host.device_index(device);
    if let Ok(link) = host.within(|| link(program, index, hook as u32)) {
        return Some(link);
    }
    let direction = format!("{hook:?}").to_lowercase();
    let pin = sandbox::path(format!("bpf/{name}-{direction}"));
    let path = format!("{}\0", pin.display());
    let [low, high] = halves(path.as_ptr());
    bpf(PIN, &[low, high, number(program)]).unwrap();
    host.add_clsact(device);
    let filter = format!("filter add dev {device} {direction} prio 1 bpf da object-pinned");
    output(host.command("tc").args(filter.split(' ')).arg(pin));
    None
}

impl Host {
    /// Does nothing if the device has the qdisc already, as it does once an agent has added it.
    pub fn add_clsact(&self, device: &str) {
        self.command("tc").args(["qdisc", "add", "dev", device, "clsact"]).output().unwrap();
    }

    /// Counts the TCX programs on both directions of a device. A kernel without TCX has none.
    pub fn tcx_programs(&self, device: &str) -> usize {
        let index = self.device_index(device);
        let count = |hook| count_programs(index, hook as u32).unwrap_or(0);
        self.within(|| count(TcHook::Ingress) + count(TcHook::Egress))
    }

    pub fn device_index(&self, device: &str) -> u32 {
        // A socket answers for the network namespace in which it was made.
        let socket = self.within(UnixDatagram::unbound).unwrap();
        name_to_index(socket, device).expect(device)
    }
}

pub fn number(descriptor: &impl AsRawFd) -> u32 {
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

fn bpf(command: u32, attribute: &[u32]) -> io::Result<i32> {
    call(command, attribute.as_ptr().cast_mut(), attribute.len())
}

#[expect(unsafe_code, reason = "a raw system call")]
fn call(command: u32, attribute: *mut u32, words: usize) -> io::Result<i32> {
    // SAFETY: the callers above keep what their attributes point at alive, and large enough. The
    // kernel writes only to the attribute of a query, which is mutable.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attribute, 4 * words) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
