//! Source ranges, and the `source_ranges` trie in which TC looks up a client's address.

use std::{
    io,
    net::{IpAddr, Ipv6Addr},
};

use aya::maps::{self, LpmTrie, MapData, lpm_trie::Key};
use ipnet::IpNet;
use lb_common::{Ip, RangeKey, SetId};

use super::access::{Map, WriteMap, found, into_io};

/// The length of the prefix `::ffff:0:0/96`, which holds the IPv4-mapped addresses.
const MAPPED_PREFIX_LEN: u16 = 96;

/// One of a Service's `loadBalancerSourceRanges`.
///
/// Like every address in the maps it is kept in IPv6 form, so `10.1.0.0/16` and
/// `::ffff:10.1.0.0/112` are the same range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SourceRange {
    pub(in crate::datapath) ip: Ip,
    /// The length of the prefix, counted over all 128 bits.
    pub(in crate::datapath) prefix_len: u16,
}

impl From<IpNet> for SourceRange {
    fn from(net: IpNet) -> Self {
        let (ip, skipped_bits) = match net.network() {
            IpAddr::V4(ip) => (ip.to_ipv6_mapped(), MAPPED_PREFIX_LEN),
            IpAddr::V6(ip) => (ip, 0),
        };
        Self { ip: ip.octets(), prefix_len: skipped_bits + u16::from(net.prefix_len()) }
    }
}

impl SourceRange {
    /// Converts the range to its own address family. Returns `None` for a mapped address whose
    /// prefix is too short for an IPv4 range.
    pub fn to_net(self) -> Option<IpNet> {
        let ip = Ipv6Addr::from(self.ip).to_canonical();
        let skipped_bits = if ip.is_ipv4() { MAPPED_PREFIX_LEN } else { 0 };
        IpNet::new(ip, self.prefix_len.checked_sub(skipped_bits)? as u8).ok()
    }
}

/// Only the keys matter. Every value is 1.
pub struct RangeTrie(LpmTrie<MapData, RangeKey, u32>);

impl RangeTrie {
    pub fn new(map: MapData) -> anyhow::Result<Self> {
        Ok(Self(maps::Map::LpmTrie(map).try_into()?))
    }
}

impl Map<(SetId, SourceRange), u32> for RangeTrie {
    fn get(&self, key: &(SetId, SourceRange)) -> io::Result<Option<u32>> {
        found(self.0.get(&trie_key(key), 0))
    }

    fn keys(&self) -> Box<dyn Iterator<Item = io::Result<(SetId, SourceRange)>> + '_> {
        Box::new(self.0.keys().map(|key| {
            let key = key.map_err(into_io)?;
            let prefix_len = key.prefix_len().saturating_sub(RangeKey::SET_BITS) as u16;
            Ok((key.data().set, SourceRange { ip: key.data().client, prefix_len }))
        }))
    }
}

impl WriteMap<(SetId, SourceRange), u32> for RangeTrie {
    fn put(&mut self, key: &(SetId, SourceRange), value: &u32) -> io::Result<()> {
        self.0.insert(&trie_key(key), value, 0).map_err(into_io)
    }

    fn delete(&mut self, key: &(SetId, SourceRange)) -> io::Result<()> {
        found(self.0.remove(&trie_key(key))).map(drop)
    }
}

fn trie_key(&(set, range): &(SetId, SourceRange)) -> Key<RangeKey> {
    Key::new(RangeKey::SET_BITS + u32::from(range.prefix_len), RangeKey { set, client: range.ip })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn net(text: &str) -> IpNet {
        text.parse().unwrap()
    }

    #[test]
    fn a_range_has_one_form_however_it_is_written() {
        let convert = |text| SourceRange::from(net(text)).to_net();
        assert_eq!(convert("::ffff:10.1.0.0/112"), Some(net("10.1.0.0/16")));
        assert_eq!(convert("fd00::/64"), Some(net("fd00::/64")));
        assert_eq!(convert("10.1.2.3/16"), Some(net("10.1.0.0/16")));
    }
}
