//! Looks for kube-proxy's chains, which its nftables mode and iptables-nft both keep in nftables.

use std::io;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
};

/// A table's name and a chain's, as they are on the wire.
const NAMES: [&[u8]; 2] = [b"kube-proxy\0", b"KUBE-SERVICES\0"];
const GET_CHAINS: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETCHAIN) as u16;

pub fn has_kube_proxy_rules() -> io::Result<bool> {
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
        if NAMES.iter().any(|name| buffer[..length].windows(name.len()).any(|bytes| bytes == *name))
        {
            return Ok(true);
        }
    }
    Ok(false)
}
