//! A packet sink: a TC program that counts packets, records their addresses and drops them.

use std::{
    net::{Ipv4Addr, SocketAddrV4},
    os::fd::OwnedFd,
};

use crate::{
    Host,
    bpf::{self, Instruction, Memory, TcHook},
};

/// The offset of the first slot, which follows the packet count.
const FIRST_SLOT: usize = size_of::<u64>();
/// A slot holds two addresses and two ports, as they lie in a packet with no IP options.
const SLOT_SIZE: usize = 12;
/// The highest TTL that is let through. Linux sends with 64.
const MAX_ORDINARY_TTL: u32 = 128;

/// Drops the IPv4 packets that were sent with [`Sink::TTL`], and lets all others through.
pub struct Sink {
    memory: Memory,
    _link: Option<OwnedFd>,
}

impl Sink {
    pub const TTL: u8 = 200;
    /// A packet is recorded in the slot given by its IP identification modulo this number.
    pub const SLOTS: usize = 4096;

    pub fn attach(host: &Host, device: &str) -> Self {
        bpf::without_memlock_limit(|| {
            let memory = Memory::new(FIRST_SLOT + Self::SLOTS * SLOT_SIZE);
            let program = bpf::load(bpf::CLASSIFIER, 0, &instructions(&memory));
            let name = format!("sink-{}-{device}", host.name);
            let _link = bpf::attach_to_tc(&program, &name, (host, device), TcHook::Ingress);
            Self { memory, _link }
        })
    }

    /// Returns how many packets have arrived since the last call, and the source and destination in
    /// each slot.
    pub fn take(&self) -> (usize, Vec<[SocketAddrV4; 2]>) {
        let bytes = self.memory.read();
        self.memory.clear();
        let (count, slots) = bytes.split_first_chunk::<FIRST_SLOT>().unwrap();
        let count = u64::from_ne_bytes(*count) as usize;
        let slots = slots.as_chunks::<SLOT_SIZE>().0.iter().take(count).map(|slot| {
            [(0, 8), (4, 10)].map(|(ip, port)| {
                let ip = Ipv4Addr::new(slot[ip], slot[ip + 1], slot[ip + 2], slot[ip + 3]);
                SocketAddrV4::new(ip, u16::from_be_bytes([slot[port], slot[port + 1]]))
            })
        });
        (count, slots.collect())
    }
}

fn instructions(memory: &Memory) -> Vec<Instruction> {
    let with_offset = |code: u32, offset: usize| code | (offset as u32) << 16;
    let mut note = Vec::from(memory.address_to_r1(0));
    note.extend([
        [0x04b7, 1],                      // r4 = 1
        [0x41db, 0],                      // lock *r1 += r4
        [with_offset(0x2469, 18), 0],     // r4 = the IP identification
        [0x04dc, 16],                     // r4 = be16(r4)
        [0x0457, Sink::SLOTS as u32 - 1], // r4 %= SLOTS
        [0x0427, SLOT_SIZE as u32],       // r4 *= SLOT_SIZE
        [0x410f, 0],                      // r1 += r4
    ]);
    for word in [0, 4, 8] {
        // Copy one word of the addresses and ports into the slot, by way of r4.
        note.push([with_offset(0x2461, 26 + word), 0]);
        note.push([with_offset(0x4163, FIRST_SLOT + word), 0]);
    }
    note.push([0x00b7, 2]); // r0 = TC_ACT_SHOT
    let ipv4 = u32::from((libc::ETH_P_IP as u16).to_be());
    let select = [
        [0x00b7, 0],                                         // r0 = TC_ACT_OK
        [with_offset(0x1261, 76), 0],                        // r2 = skb->data
        [with_offset(0x1361, 80), 0],                        // r3 = skb->data_end
        [0x24bf, 0],                                         // r4 = r2
        [0x0407, 38],                                        // r4 += the end of the ports
        [with_offset(0x342d, note.len() + 4), 0],            // if r4 > r3, exit
        [with_offset(0x2469, 12), 0],                        // r4 = the EtherType
        [with_offset(0x0455, note.len() + 2), ipv4],         // if r4 != IPv4, exit
        [with_offset(0x2471, 22), 0],                        // r4 = the TTL
        [with_offset(0x04b5, note.len()), MAX_ORDINARY_TTL], // if r4 is ordinary, exit
    ];
    [&select[..], &note, &[[0x0095, 0]]].concat()
}
