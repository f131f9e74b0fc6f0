//! The cases in which translating at the socket could go wrong, although the namespace suits the
//! hooks. Such a socket is left to the packet path if it has one, since conntrack handles these
//! cases correctly.

use aya_ebpf::bindings::BPF_ANY;
use lb_common::{Address, Affinity, AffinityKey, Frontend, Path, Protocol};

use super::{datagrams::Table, may_translate, namespaces};
use crate::{
    kernel::{self, Entries, Socket},
    shared::{
        maps::{AFFINITY, FRONTENDS},
        picker::{Choice, Client},
    },
};

/// The ports of NFS, SMB, SMB over NetBIOS, and NVMe over TCP.
const STORAGE_PORTS: [u16; 4] = [2049, 445, 139, 4420];
/// The kernel's NFS client binds a port below this one, unless it is mounted with `noresvport`.
const FIRST_UNRESERVED_PORT: u32 = 1024;

/// What a `connect` hook does with a socket.
#[derive(Clone, Copy, PartialEq)]
pub enum Handling {
    Translate,
    Leave,
    /// The socket is left alone too, but only after the hook has picked by the pod's affinity.
    LeaveWithAffinity,
}

#[inline(always)]
fn is_storage(dialled: &Address) -> bool {
    let [nfs, smb, netbios, nvme] = STORAGE_PORTS;
    dialled.port == nfs || dialled.port == smb || dialled.port == netbios || dialled.port == nvme
}

/// Where the namespace suits the hooks, two kinds of socket may still be unsafe to translate when
/// they connect.
///
/// The first kind is a socket that the kernel has opened for a mount. Before Linux 6.6 and its
/// backports, `kernel_connect` lets the hook overwrite the address that a mount has stored, and the
/// mount then dials that backend for ever. Only the kernel's BTF could identify such a socket, so
/// the hook goes by the ports.
///
/// The second kind has bound its own port. Another socket with that port may use another Service
/// with the same backend, and the two would then have the same addresses and ports.
#[inline(never)]
pub fn at_connect(socket: &Socket, dialled: &Address) -> Handling {
    if !may_translate(socket, dialled) {
        return Handling::Leave;
    }
    let port = socket.source_port();
    let may_be_a_mount = dialled.has_protocol(Protocol::Tcp)
        && (is_storage(dialled) || (1..FIRST_UNRESERVED_PORT).contains(&port));
    // A UDP socket that the hooks already serve at this frontend keeps its backend. That includes
    // one that the agent is moving.
    if !may_be_a_mount && (port == 0 || socket.remembered(dialled).is_some()) {
        return Handling::Translate;
    }
    let path = packet_path(socket, dialled);
    if path != Path::Pod && !(path == Path::Node && may_be_a_mount) {
        return Handling::Translate;
    }
    match FRONTENDS.lookup(dialled) {
        Some(frontend) if frontend.read(|frontend| &frontend.affinity_seconds) != 0 => {
            Handling::LeaveWithAffinity
        }
        _ => Handling::Leave,
    }
}

/// Whether the socket already reaches this backend through another frontend, or directly. Reverse
/// NAT could then not tell which address a reply should show.
#[inline(never)]
pub fn shares_its_backend(socket: &Socket, choice: &Choice) -> bool {
    let frontend = &choice.frontend;
    Table::Replies.get(socket, &choice.backend).is_some_and(|other| !other.get().same(frontend))
        && packet_path(socket, frontend) != Path::HooksOnly
}

/// Returns `Node` or `Pod` if the packet path would serve this socket at this frontend, and
/// otherwise `HooksOnly`.
#[inline(never)]
pub fn packet_path(socket: &Socket, frontend: &Address) -> Path {
    // Only the hooks serve a NodePort on loopback. The frontends that are only for inside clients
    // are at pods' own addresses, and a packet to those need not pass through the node.
    let Some(found) = FRONTENDS.lookup(frontend) else { return Path::HooksOnly };
    let flags = found.read(|frontend| &frontend.flags);
    let is_reachable = !frontend.is_localhost() && flags & Frontend::ONLY_INSIDE == 0;
    let entry = namespaces::entry(socket, frontend).filter(|_| is_reachable);
    match entry.map(|entry| entry.read(|entry| &entry.path)) {
        // nftables cannot look for a listener on behalf of the host's own packets, so it leaves
        // those packets untranslated.
        Some(path) if path == Path::Node as u16 && flags & Frontend::YIELDS_TO_HOST == 0 => {
            Path::Node
        }
        Some(path) if path == Path::Pod as u16 => Path::Pod,
        _ => Path::HooksOnly,
    }
}

/// Makes TC pick the backend that the hook has picked, if the frontend has affinity. The hooks know
/// a pod by its namespace and TC knows it by its address, so each has an entry of its own.
#[inline(never)]
pub fn share_affinity(socket: &Socket, choice: &Choice) {
    if let Some(namespace) = namespaces::entry(socket, &choice.frontend)
        && let Some(frontend) = FRONTENDS.lookup(&choice.frontend)
        && frontend.read(|frontend| &frontend.affinity_seconds) != 0
    {
        let service_port = frontend.read(|frontend| &frontend.service_port);
        let mut source = Address::default();
        source.set_ip_words(namespace.at(|entry| &entry.source).words::<4>().get());
        let key = AffinityKey { service_port, client: source.ip };
        let affinity =
            Affinity { backend: choice.backend, last_used: kernel::seconds_since_boot() };
        // If the insertion fails, the connection is still served.
        let _ = AFFINITY.insert(key, affinity, BPF_ANY.into());
    }
}
