//! Filters by which most packets show that they are no frontend's and no flow's.
//!
//! Each is first asked a coarser question. That answer stays in the processor's cache,
//! whereas each new client port leads to one that is not there.

use lb_common::{Address, Flow, Tuple, block_bit, filter_bit};

use super::flow::{BACKEND, FRONTEND};
use crate::{
    kernel::{self, Entries},
    maps::{FLOW_FILTER, FLOW_FILTER_ADDRESSES, FLOW_FILTER_IPS},
    pick::frontend_filter_has,
};

/// As much of an address as the filters go by. In one word, since a function gets only five.
#[derive(Clone, Copy)]
pub struct End(u64);

impl End {
    /// Both in network order.
    #[inline(always)]
    pub fn new(last_ip_word: u32, port: u16) -> Self {
        Self(u64::from(last_ip_word) | u64::from(port) << u32::BITS)
    }

    #[inline(always)]
    fn of(address: &Address) -> Self {
        Self::new(address.ip_words()[3], address.port.to_be())
    }

    #[inline(always)]
    fn last_ip_word(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    fn port(self) -> u16 {
        u16::from_be((self.0 >> u32::BITS) as u16)
    }

    #[inline(always)]
    pub fn filter_bit(self) -> u32 {
        filter_bit(self.last_ip_word(), self.port())
    }

    #[inline(always)]
    pub fn may_be_frontend(self) -> bool {
        frontend_filter_has(block_bit(self.last_ip_word(), self.port()))
            && frontend_filter_has(self.filter_bit())
    }

    /// Whether it may be some flow's frontend or backend.
    #[inline(always)]
    pub fn has_flows(self) -> bool {
        self.flows_at_ip() != 0 && counted(self.by_address()) != 0
    }

    /// With those of other IPs that share the counter.
    #[inline(always)]
    pub fn flows_at_ip(self) -> u32 {
        counted(self.by_ip())
    }

    #[inline(always)]
    fn by_ip(self) -> u32 {
        let hash = u32::from_be(self.last_ip_word()).wrapping_mul(0x9e37_79b1);
        FLOW_FILTER_ADDRESSES + (hash >> (u32::BITS - FLOW_FILTER_IPS.ilog2()))
    }

    #[inline(always)]
    fn by_address(self) -> u32 {
        self.filter_bit() % FLOW_FILTER_ADDRESSES
    }
}

#[inline(always)]
pub fn may_be_ours(key: &Tuple) -> bool {
    let (source, destination) = (End::of(&key.source), End::of(&key.destination));
    destination.may_be_frontend() || source.has_flows() || destination.has_flows()
}

#[inline(always)]
pub fn count(flow: &Flow, amount: i64) {
    for end in [FRONTEND, BACKEND] {
        let end = End::of(&flow.ends[end]);
        add(end.by_ip(), amount);
        add(end.by_address(), amount);
    }
}

#[inline(always)]
fn add(index: u32, amount: i64) {
    if let Some(flows) = counter(index) {
        kernel::add_then_read(flows, amount);
    }
}

#[inline(always)]
fn counted(index: u32) -> u32 {
    counter(index).map_or(0, |flows| *flows)
}

#[inline(always)]
fn counter(index: u32) -> Option<&'static mut u32> {
    FLOW_FILTER.lookup_mut(&(index / 2)).map(|pair| &mut pair[index as usize % 2])
}
