//! Looks for kube-proxy's chains, without the programs that list them.

use std::{fs, io, os::fd::AsRawFd};

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, ipproto, netlink, recv, send,
    socket_with,
};

/// A table's name and a chain's, as they are on the wire.
const NAMES: [&[u8]; 2] = [b"kube-proxy\0", b"KUBE-SERVICES\0"];
const GET_CHAINS: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETCHAIN) as u16;

/// A kernel that lacks either kind of table has no rules in it.
pub fn has_kube_proxy_rules() -> bool {
    [in_nftables, in_legacy_tables].iter().any(|look| look().unwrap_or(false))
}

fn has_a_name(bytes: &[u8]) -> bool {
    NAMES.iter().any(|name| bytes.windows(name.len()).any(|part| part == *name))
}

#[expect(unsafe_code, reason = "no library here has these socket options")]
fn in_legacy_tables() -> io::Result<bool> {
    const GET_INFO: i32 = 64;
    const GET_ENTRIES: i32 = 65;
    // Asking for a table that is not there would make it.
    if !fs::read_to_string("/proc/net/ip_tables_names")?.lines().any(|table| table == "nat") {
        return Ok(false);
    }
    let socket = socket_with(
        AddressFamily::INET,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(ipproto::RAW),
    )?;
    let ask = |option, buffer: &mut [u8]| {
        buffer[..3].copy_from_slice(b"nat");
        let (fd, mut length) = (socket.as_raw_fd(), buffer.len() as libc::socklen_t);
        // SAFETY: the kernel reads and writes at most `length` bytes.
        match unsafe {
            libc::getsockopt(fd, libc::SOL_IP, option, buffer.as_mut_ptr().cast(), &mut length)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // `ipt_getinfo` ends with the size that `ipt_get_entries` has after the table's name.
    let mut info = [0; 84];
    ask(GET_INFO, &mut info)?;
    let [.., a, b, c, d] = info;
    let mut entries = vec![0; 40 + u32::from_ne_bytes([a, b, c, d]) as usize];
    entries[32..36].copy_from_slice(&[a, b, c, d]);
    ask(GET_ENTRIES, &mut entries).map(|()| has_a_name(&entries))
}

/// iptables-nft keeps its rules there too.
fn in_nftables() -> io::Result<bool> {
    let socket = socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::NETFILTER),
    )?;
    // A netlink header, and a netfilter one that names no family.
    let flags = NLM_F_REQUEST | NLM_F_DUMP;
    let request =
        [&20_u32.to_ne_bytes()[..], &GET_CHAINS.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 12]];
    send(&socket, &request.concat(), SendFlags::empty())?;
    let mut buffer = vec![0; 64 << 10];
    // Each read makes the kernel queue the next part, so an empty queue is the end.
    while let Ok((length, _)) = recv(&socket, &mut buffer[..], RecvFlags::DONTWAIT) {
        if has_a_name(&buffer[..length]) {
            return Ok(true);
        }
    }
    Ok(false)
}
