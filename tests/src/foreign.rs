//! BPF programs that imitate those of another tool. They count their runs and let everything pass.

use std::{fs::File, os::fd::OwnedFd};

use crate::{
    Node,
    bpf::{self, Memory, TcHook},
};

/// One program each on `connect4`, on `sock_ops`, and on both directions of the node's uplink.
pub struct ForeignPrograms {
    counters: Memory,
    _links: Vec<OwnedFd>,
}

impl ForeignPrograms {
    pub fn attach(node: &Node, name: &str) -> Self {
        bpf::without_memlock_limit(|| {
            let counters = Memory::new(size_of::<[u64; 4]>());
            let cgroup = File::open(&node.cgroup).unwrap();
            let mut links = Vec::new();
            for (counter, kind, hook) in [(0, 18, 10), (1, 13, 3)] {
                let program = load(&counters, counter, kind, hook, 1);
                links.push(bpf::link(&program, bpf::number(&cgroup), hook).unwrap());
            }
            for (counter, hook) in [(2, TcHook::Ingress), (3, TcHook::Egress)] {
                let program = load(&counters, counter, bpf::CLASSIFIER, 0, -1);
                links.extend(bpf::attach_to_tc(&program, name, (node, "eth0"), hook));
            }
            Self { counters, _links: links }
        })
    }

    pub fn runs(&self) -> [u64; 4] {
        let bytes = self.counters.read();
        std::array::from_fn(|counter| u64::from_ne_bytes(bytes.as_chunks().0[counter]))
    }
}

const RELEASE_HOOK: u32 = 34;

/// A program attached exclusively to a node's `sock_release` hook, so no link can attach there.
pub struct ExclusiveProgram {
    program: OwnedFd,
    cgroup: File,
}

impl ExclusiveProgram {
    pub fn attach(node: &Node, name: &str) -> Self {
        // The instructions are `r0 = 1; exit`.
        let load = || bpf::load_as(name, 9, RELEASE_HOOK, &[[0x00b7, 1], [0x0095, 0]]);
        let (program, cgroup) =
            (bpf::without_memlock_limit(load), File::open(&node.cgroup).unwrap());
        bpf::set_attached(&program, bpf::number(&cgroup), RELEASE_HOOK, true);
        Self { program, cgroup }
    }

    /// Panics if the program is no longer attached.
    pub fn detach(self) {
        bpf::set_attached(&self.program, bpf::number(&self.cgroup), RELEASE_HOOK, false);
    }
}

impl Node {
    /// Counts the programs on the `sock_release` hook of the node's cgroup, with or without links.
    pub fn release_programs(&self) -> usize {
        bpf::count_programs(bpf::number(&File::open(&self.cgroup).unwrap()), RELEASE_HOOK).unwrap()
    }
}

fn load(counters: &Memory, counter: u32, kind: u32, hook: u32, verdict: i32) -> OwnedFd {
    // The instructions are `r2 = 1; lock *r1 += r2; r0 = verdict; exit`.
    let count = [[0x02b7, 1], [0x21db, 0], [0x00b7, verdict as u32], [0x0095, 0]];
    bpf::load(kind, hook, &[&counters.address_to_r1(8 * counter)[..], &count].concat())
}
