//! The `bpf` commands and other system calls that aya and rustix do not offer.
#![expect(unsafe_code, reason = "raw system calls")]

mod attach;

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
};

pub use attach::{Link, LinkInfo, Target, open_program, read_btf};
use aya::maps::MapData;
use aya_obj::generated::bpf_cmd;
use bytemuck::Pod;
use rustix::time::{ClockId, clock_gettime};

/// Reads a whole map with `BPF_MAP_LOOKUP_BATCH`. Unlike a walk from key to key, it does not start
/// over when an entry is deleted meanwhile.
pub fn each<K: Pod, V: Pod>(map: &MapData, mut visit: impl FnMut(K, V)) -> io::Result<()> {
    #[repr(C)]
    struct Attribute {
        from: u64,
        to: u64,
        keys: u64,
        values: u64,
        count: u32,
        fd: RawFd,
    }
    const BATCH: usize = 256;
    let info = map.info().map_err(io::Error::other)?;
    if [info.key_size(), info.value_size()] != [size_of::<K>() as u32, size_of::<V>() as u32] {
        return Err(io::Error::other("the map has another release's layout"));
    }
    let (mut keys, mut values) = (vec![K::zeroed(); BATCH], vec![V::zeroed(); BATCH]);
    // The position is an index for an array, and a bucket for a hash map.
    let (mut position, mut is_first) = (0_u64, true);
    loop {
        let place = (&raw mut position) as u64;
        let mut attribute = Attribute {
            from: if std::mem::take(&mut is_first) { 0 } else { place },
            to: place,
            keys: keys.as_mut_ptr() as u64,
            values: values.as_mut_ptr() as u64,
            count: BATCH as u32,
            fd: map.fd().as_fd().as_raw_fd(),
        };
        // SAFETY: the kernel writes at most `count` keys and values, whose sizes have been checked.
        let is_last = match unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut attribute) } {
            Err(error) if error.kind() == io::ErrorKind::NotFound => true,
            outcome => outcome.map(|_| false)?,
        };
        let entries = keys.iter().zip(&values).take(attribute.count as usize);
        entries.for_each(|(&key, &value)| visit(key, value));
        if is_last {
            return Ok(());
        }
    }
}

/// Loads BTF type information into the kernel, for [`create_map`] to refer to.
pub fn load_btf(btf: &[u8]) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Attribute {
        btf: u64,
        log: u64,
        btf_size: u32,
        log_size: u32,
    }
    let mut attribute =
        Attribute { btf: btf.as_ptr() as u64, log: 0, btf_size: btf.len() as u32, log_size: 0 };
    // SAFETY: the kernel reads `btf_size` bytes from `btf`, and returns a new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_BTF_LOAD, &mut attribute)?)) }
}

/// Creates a map whose key and value have the given type ids in `btf`. aya attaches types only to
/// the maps of an object file.
pub fn create_map(
    name: &str,
    shape: &aya_obj::Map,
    btf: BorrowedFd,
    key_and_value_types: [u32; 2],
) -> io::Result<OwnedFd> {
    #[derive(Default)]
    #[repr(C)]
    struct Attribute {
        map_type: u32,
        key_size: u32,
        value_size: u32,
        max_entries: u32,
        flags: u32,
        inner_map: u32,
        numa_node: u32,
        name: [u8; 16],
        device: u32,
        btf: RawFd,
        key_and_value_types: [u32; 2],
    }
    let mut attribute = Attribute {
        map_type: shape.map_type(),
        key_size: shape.key_size(),
        value_size: shape.value_size(),
        max_entries: shape.max_entries(),
        flags: shape.map_flags(),
        btf: btf.as_raw_fd(),
        key_and_value_types,
        ..Attribute::default()
    };
    attribute.name[..name.len()].copy_from_slice(name.as_bytes());
    // SAFETY: the attribute holds no pointer, and the kernel returns a new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_MAP_CREATE, &mut attribute)?)) }
}

/// Reads the clock that the kernel programs use for their timestamps in seconds.
pub fn seconds_since_boot() -> u32 {
    clock_gettime(ClockId::Boottime).tv_sec as u32
}

/// Returns the cookie of the socket's network namespace, or `None` before Linux 5.14.
pub fn namespace_cookie(socket: BorrowedFd) -> Option<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let (mut cookie, mut length) = (0_u64, size_of::<u64>() as libc::socklen_t);
    let (fd, value) = (socket.as_raw_fd(), (&raw mut cookie).cast());
    // SAFETY: the kernel writes at most `length` bytes to `cookie`.
    let result =
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, SO_NETNS_COOKIE, value, &mut length) };
    (result == 0).then_some(cookie)
}

/// # Safety
/// `attribute` must be laid out as the start of the command's `bpf_attr`, and any pointers in it
/// must be valid.
unsafe fn bpf<T>(command: bpf_cmd, attribute: &mut T) -> io::Result<RawFd> {
    let (attribute, size) = (std::ptr::from_mut(attribute), size_of::<T>());
    // SAFETY: the caller guarantees that the attribute is valid for the command.
    match unsafe { libc::syscall(libc::SYS_bpf, command as libc::c_int, attribute, size) } {
        ..0 => {
            let error = io::Error::last_os_error();
            Err(io::Error::new(error.kind(), format!("{command:?}: {error}")))
        }
        result => Ok(result as RawFd),
    }
}
