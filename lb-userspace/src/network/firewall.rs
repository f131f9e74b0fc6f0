//! Inspects other tools' netfilter rules, without needing the `iptables` or `nft` programs.

use std::{fs, io, os::fd::AsRawFd};

use netlink_packet_core::NLM_F_DUMP;
use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with};

use super::netlink::{Attribute, HEADER, Socket, Writer};

/// The names of kube-proxy's nftables table and of its iptables chain, with the terminating zero
/// that the kernel stores.
const KUBE_PROXY_NAMES: [&[u8]; 2] = [b"kube-proxy\0", b"KUBE-SERVICES\0"];
/// The rule that the warning recommends carries this comment, by which the agent later sees that
/// the rule has been added.
const FIX_COMMENT: &str = "nearside";

const CHAIN_TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK_NUMBER: [u16; 2] = [4, 1];
const CHAIN_POLICY: u16 = 5;
const RULE_TABLE: u16 = 1;

/// Looks for kube-proxy's rules in iptables-legacy and in nftables. If the kernel lacks one of the
/// two, that one counts as empty.
pub fn has_kube_proxy_rules() -> bool {
    let has_a_name = |bytes: &[u8]| KUBE_PROXY_NAMES.iter().any(|name| contains(bytes, name));
    let mut is_found = LegacyTable::read("nat").is_ok_and(|table| has_a_name(&table.entries));
    // This also covers iptables-nft, which keeps its rules in nftables.
    let _ = dump(libc::NFT_MSG_GETCHAIN, 0, |_| {}, |chain| is_found |= has_a_name(chain));
    is_found
}

/// Returns a warning with the fix if a forward chain drops packets by default, as Docker and ufw
/// set it up to do.
pub fn forward_policy_warning() -> Option<String> {
    let iptables_fix = |program: &str| {
        format!(
            "{program} -I FORWARD -m conntrack --ctstate DNAT -m comment --comment {FIX_COMMENT} -j ACCEPT"
        )
    };
    let is_fixed = |rules: &[u8]| contains(rules, format!("{FIX_COMMENT}\0").as_bytes());
    let mut fixes = Vec::new();
    if LegacyTable::read("filter")
        .is_ok_and(|table| table.drops_forwarded() && !is_fixed(&table.entries))
    {
        fixes.push(iptables_fix("iptables-legacy"));
    }
    for (family, table, chain) in dropping_forward_chains() {
        let (mut has_fix, name_table) =
            (false, |request: &mut Writer| _ = request.text(RULE_TABLE, &table));
        let _ = dump(libc::NFT_MSG_GETRULE, family, name_table, |rule| has_fix |= is_fixed(rule));
        let nft_fix = |family: &str| {
            format!(
                "nft insert rule {family} {table} {chain} ct status dnat accept comment {FIX_COMMENT}"
            )
        };
        let fix = match (family.into(), chain.as_str()) {
            (libc::NFPROTO_IPV4, "FORWARD") => iptables_fix("iptables"),
            (libc::NFPROTO_IPV6, "FORWARD") => iptables_fix("ip6tables"),
            (libc::NFPROTO_IPV4, _) => nft_fix("ip"),
            (libc::NFPROTO_IPV6, _) => nft_fix("ip6"),
            (libc::NFPROTO_INET, _) => nft_fix("inet"),
            _ => continue,
        };
        fixes.extend((!has_fix).then_some(fix));
    }
    (!fixes.is_empty()).then(|| {
        format!(
            "the FORWARD policy is DROP, so outside clients reach only the backends that a rule accepts; to accept all, run `{}`",
            fixes.join("; ")
        )
    })
}

/// Returns the family, table and name of each nftables forward chain whose policy is to drop.
fn dropping_forward_chains() -> Vec<(u8, String, String)> {
    let mut chains = Vec::new();
    let _ = dump(
        libc::NFT_MSG_GETCHAIN,
        0,
        |_| {},
        |message| {
            let chain = Attribute::of_message(message);
            if chain.number(&CHAIN_HOOK_NUMBER) == Some(libc::NF_INET_FORWARD as u64)
                && chain.number(&[CHAIN_POLICY]) == Some(libc::NF_DROP as u64)
                && let [Some(table), Some(name)] =
                    [CHAIN_TABLE, CHAIN_NAME].map(|kind| chain.text(kind))
            {
                chains.push((message[HEADER], table.into(), name.into()));
            }
        },
    );
    chains
}

fn dump(
    command: libc::c_int,
    family: u8,
    fill: impl FnOnce(&mut Writer),
    visit: impl FnMut(&[u8]),
) -> io::Result<bool> {
    let (kind, mut request) =
        ((libc::NFNL_SUBSYS_NFTABLES << 8 | command) as u16, Writer::default());
    Socket::netfilter(0)?.exchange(&request.message(kind, NLM_F_DUMP, family, fill).0, visit)
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

/// An IPv4 table of iptables-legacy.
struct LegacyTable {
    /// The words of `ipt_getinfo` that follow the name: the hooks in use, the offset of each hook's
    /// chain, the offset of each hook's policy, the number of entries, and their total size.
    info: [u32; 13],
    entries: Vec<u8>,
}

impl LegacyTable {
    const GET_INFO: i32 = 64;
    const GET_ENTRIES: i32 = 65;
    const NAME: usize = 32;
    /// The offset of the entries in `ipt_get_entries`, where they follow the name and the size.
    const ENTRIES: usize = (Self::NAME + 4).next_multiple_of(align_of::<u64>());
    const FORWARD_POLICY: usize = 6 + libc::NF_INET_FORWARD as usize;
    /// The offset of the verdict in a policy entry, where it follows an `ipt_entry` and the header
    /// of its target.
    const VERDICT: usize = 112 + 32;

    fn read(name: &str) -> io::Result<Self> {
        // The list is checked first, because asking the kernel for a table that does not exist
        // would create it.
        if !fs::read_to_string("/proc/net/ip_tables_names")?.lines().any(|table| table == name) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let mut head = [0; Self::NAME + size_of::<[u32; 13]>()];
        Self::query(name, Self::GET_INFO, &mut head)?;
        let info @ [.., size] = bytemuck::pod_read_unaligned::<[u32; 13]>(&head[Self::NAME..]);
        let mut entries = vec![0; Self::ENTRIES + size as usize];
        entries[Self::NAME..][..4].copy_from_slice(&size.to_ne_bytes());
        Self::query(name, Self::GET_ENTRIES, &mut entries)?;
        Ok(Self { info, entries: entries.split_off(Self::ENTRIES) })
    }

    #[expect(unsafe_code, reason = "no library here has these socket options")]
    fn query(table: &str, option: i32, buffer: &mut [u8]) -> io::Result<()> {
        let (kind, flags) = (SocketType::RAW, SocketFlags::CLOEXEC);
        let socket = socket_with(AddressFamily::INET, kind, flags, Some(ipproto::RAW))?;
        buffer[..table.len()].copy_from_slice(table.as_bytes());
        let (fd, mut length) = (socket.as_raw_fd(), buffer.len() as libc::socklen_t);
        // SAFETY: the kernel reads and writes at most `length` bytes.
        match unsafe {
            libc::getsockopt(fd, libc::SOL_IP, option, buffer.as_mut_ptr().cast(), &mut length)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn drops_forwarded(&self) -> bool {
        let verdict = self.entries.get(self.info[Self::FORWARD_POLICY] as usize + Self::VERDICT..);
        verdict.is_some_and(|verdict| verdict.starts_with(&(-libc::NF_DROP - 1).to_ne_bytes()))
    }
}
