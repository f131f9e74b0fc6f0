//! A flow's ends, and the roles in which its packets meet the hooks.

pub use lb_common::roles::{BOTH_STAGES, DIRECT, NEW_DESTINATION, NEW_SOURCE};
use lb_common::{Address, Flow, Tuple};

use super::Scratch;
use crate::{
    kernel::Entries,
    maps::{FLOW_INDEX, FLOWS},
};

/// Indices into [`Flow::ends`].
pub const CLIENT: usize = 0;
pub const FRONTEND: usize = 1;
pub const INNER: usize = 2;
pub const BACKEND: usize = 3;
pub const SOURCE: usize = 4;

/// A stage has three roles. Those of the stage at egress are these plus [`SOURCE_STAGE`].
pub const REQUEST: u32 = 0;
pub const REPLY: u32 = 1;
/// The tuple that a request is given. A packet that comes with it belongs to a clashing flow.
pub const GUARD: u32 = 2;
pub const SOURCE_STAGE: u32 = 3;
pub const ROLES: u32 = 6;
/// Both stages at once, for a packet that skips the stack. No key has these roles.
pub const DIRECT_REQUEST: u32 = 6;
pub const DIRECT_REPLY: u32 = 7;

/// For each role, a hexadecimal digit: role 0 is the rightmost.
const HOOKS: u32 = 0x0010_1010;
const SOURCES: u32 = 0x0043_2230;
const DESTINATIONS: u32 = 0x0034_3321;
const NEW_SOURCES: u32 = 0x1403_4012;
const NEW_DESTINATIONS: u32 = 0x0302_3003;

#[inline(always)]
fn end(ends: &[Address; 5], table: u32, role: u32) -> &Address {
    let index = core::hint::black_box((table >> (role * 4 % 32) & 7) as usize);
    ends.get(index).unwrap_or(&ends[CLIENT])
}

#[inline(never)]
pub fn write_key(ends: &[Address; 5], role: u32, key: &mut Tuple) {
    key.source = *end(ends, SOURCES, role);
    key.destination = *end(ends, DESTINATIONS, role);
    key.source.scope = (HOOKS >> (role * 4 % 32) & 1) as u8;
}

/// What a packet in this role leaves the hook with.
#[inline(always)]
pub fn new_ends(flow: &Flow, role: u32) -> (&Address, &Address) {
    (end(&flow.ends, NEW_SOURCES, role), end(&flow.ends, NEW_DESTINATIONS, role))
}

/// Whether it is no Service's, and has only been given another port.
#[inline(always)]
pub fn is_moved_aside(ends: &[Address; 5]) -> bool {
    ends[FRONTEND].same(&ends[BACKEND])
}

/// The role in which a flow's requests first meet a hook.
#[inline(always)]
pub fn first_role(roles: u32) -> u32 {
    (!roles & 1) * SOURCE_STAGE
}

/// Copies all but the claims, between a [`Flow`] and another or its handed form.
macro_rules! copy_flow {
    ($to:expr, $from:expr) => {{
        let (to, from) = (&mut *$to, &*$from);
        // One at a time: in one go, the compiler stages all of them on the stack.
        for (to, from) in to.ends.iter_mut().zip(&from.ends) {
            *to = *from;
            core::hint::black_box(());
        }
        (to.last_seen, to.state) = (from.last_seen, from.state);
        (to.roles, to.serial) = (from.roles, from.serial);
    }};
}
pub(super) use copy_flow;

/// Copies the packet's flow into the scratch, with its number and the packet's role.
#[inline(never)]
pub fn find(scratch: &mut Scratch) -> bool {
    let Scratch { packet, flow, other_key, .. } = scratch;
    let Some(&entry) = FLOW_INDEX.lookup(&packet.key) else { return false };
    let Some(shared) = FLOWS.lookup(&(entry / 8)) else { return false };
    copy_flow!(flow, shared);
    (scratch.number, scratch.role) = (entry / 8, entry % 8);
    // The place may have gone to another flow since the lookup.
    write_key(&flow.ends, entry % 8, other_key);
    let key = &packet.key;
    key.source.difference(&other_key.source) | key.destination.difference(&other_key.destination)
        == 0
}
