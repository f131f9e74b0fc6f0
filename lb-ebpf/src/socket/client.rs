//! Describes a socket to the backend picker.

use lb_common::{Address, Frontend, Ip, PickMethod, Protocol, Scope, SetId, hash_of_ip};

use super::{datagrams::Table, namespaces};
use crate::{
    kernel::{self, Entries, Shared, Socket},
    shared::{
        maps::{CONNECTIONS, HOST},
        picker::{Choice, Client},
        reports,
    },
};

impl Client for Socket {
    /// A socket has no source address before it connects, so its network namespace identifies the
    /// pod.
    #[inline(always)]
    fn identity(&self) -> Ip {
        let mut identity = [0xff; 16];
        identity[8..].copy_from_slice(&self.namespace_cookie().to_be_bytes());
        identity
    }

    #[inline(always)]
    fn is_outside(&self) -> bool {
        false
    }

    #[inline(always)]
    fn scope_at(&self, frontend: &Address) -> Scope {
        if frontend.is_localhost() && is_on_the_host(self) { Scope::Host } else { Scope::Inside }
    }

    /// A socket has no source address before it connects, so only the host's sockets can be allowed
    /// here. A pod's socket stays untranslated, and the packet path checks its packets.
    #[inline(always)]
    fn is_in_range(&self, _: &SetId, flags: u8) -> bool {
        flags & Frontend::ADMITS_HOST != 0 && is_on_the_host(self)
    }

    /// A pod's hook cannot see the host's listeners, so it leaves that check to the packet path.
    #[inline(always)]
    fn skips(&self, frontend: &Address, flags: u8) -> bool {
        flags & (Frontend::HELD_BY_NODE | Frontend::ONLY_OUTSIDE) != 0
            || flags & Frontend::YIELDS_TO_HOST != 0
                && (!is_on_the_host(self) || self.finds_a_listener(frontend))
    }

    #[inline(always)]
    fn remembered(&self, frontend: &Address) -> Option<Shared<Address>> {
        if !frontend.has_protocol(Protocol::Udp) {
            return None;
        }
        // A connected socket receives only from its peer, so `sendto` must use the backend that
        // `connect` chose.
        match self.stored(&CONNECTIONS) {
            Some(connection) if connection.frontend.same(frontend) => {
                Some(Shared::of(&mut connection.backend))
            }
            _ => Table::Choices.get(self, frontend),
        }
    }

    #[inline(always)]
    fn random_number(&self) -> u32 {
        kernel::random()
    }

    /// The address is the one that TC would see: the one that the socket is bound to, or else the
    /// source of its namespace's default route. Until the agent has found that, the namespace's
    /// cookie keeps a pod on one backend.
    #[inline(never)]
    fn address_hash(&self, frontend: &Address) -> u32 {
        let mut source = Address::default();
        source.set_ip_words(self.source(frontend.is_ipv4()));
        // A parked UDP socket has a loopback address that it is about to lose.
        if matches!(source.ip_words(), [0, 0, _, 0]) || source.is_localhost() {
            source.set_ip_words(match namespaces::entry(self, frontend) {
                Some(entry) => entry.at(|entry| &entry.source).words::<4>().get(),
                None => [0; 4],
            });
        }
        hash_of_ip(match source.ip_words() {
            [0, 0, 0, 0] => [self.namespace_cookie() as u32, 0, 0, 0],
            words => words,
        })
    }

    #[inline(always)]
    fn on_pick(&self, method: PickMethod, choice: &Choice, frontend: Shared<Frontend>) {
        frontend.at(|frontend| &frontend.connections).increment();
        reports::choice(method, self, &choice.frontend, &choice.backend);
    }
}

#[inline(always)]
pub fn is_on_the_host(socket: &Socket) -> bool {
    HOST.lookup(&0)
        .is_some_and(|host| host.read(|host| &host.namespace_cookie) == socket.namespace_cookie())
}
