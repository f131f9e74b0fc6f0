//! Decides each node's role for one frontend, from what the nodes offer.

use lb_common::{NodeNumber, Spread};

use super::{Endpoints, Grade, Keeps, Mac, table::Contender};

/// A node that offers the frontend.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    /// A hash of the node's name.
    pub seed: u32,
    pub number: NodeNumber,
    pub mac: Mac,
    pub endpoints: Endpoints,
    /// A node that has only just appeared may not know all the others yet. It would reset their
    /// connections where it should pass them on.
    pub is_newcomer: bool,
}

/// The nodes that take new connections or keep their flows.
pub fn contenders(members: &[Member]) -> Vec<Contender> {
    let rank = |member: &Member| (member.endpoints.grade, member.is_newcomer);
    let has_weight =
        |member: &&Member| member.endpoints.grade != Grade::None && member.endpoints.weight > 0;
    let best = members.iter().filter(has_weight).map(rank).min();
    let takes_new = |member: &Member| has_weight(&member) && Some(rank(member)) == best;
    // A draining node's connections date from when it had a weight, which was probably like the
    // other nodes' weights.
    let usual =
        members.iter().filter(|m| takes_new(m)).map(|m| m.endpoints.weight).max().unwrap_or(1);
    let contender = |member: &Member| Contender {
        seed: member.seed,
        number: member.number,
        weight: if takes_new(member) { member.endpoints.weight } else { usual },
        takes_new: takes_new(member),
    };
    members
        .iter()
        .filter(|m| takes_new(m) || m.endpoints.keeps != Keeps::Nothing)
        .map(contender)
        .collect()
}

/// Fills in the fields that depend on the nodes. If no node takes new connections, this one serves
/// them, by masquerade or with a refusal.
pub fn describe(members: &[Member], contenders: &[Contender]) -> Spread {
    let mut spread = Spread::default();
    let set = |nodes: &mut [u64; 4], number: NodeNumber| {
        nodes[usize::from(number / 64)] |= 1 << (number % 64)
    };
    for contender in contenders {
        set(&mut spread.keeps_flows, contender.number);
        if contender.takes_new {
            set(&mut spread.keeps_clients, contender.number);
        }
    }
    for member in members.iter().filter(|member| member.endpoints.keeps == Keeps::Clients) {
        set(&mut spread.keeps_clients, member.number);
    }
    let heaviest = contenders.iter().filter(|c| c.takes_new).max_by_key(|c| (c.weight, c.seed));
    spread.first = heaviest.map_or(Spread::THIS_NODE, |contender| contender.number);
    let own = members.iter().find(|member| member.number == Spread::THIS_NODE).map(|own| own.mac);
    let next = members.iter().min_by_key(|member| (Some(member.mac) <= own, member.mac));
    spread.next = next.map_or(Spread::THIS_NODE, |member| member.number);
    spread
}

#[cfg(test)]
mod tests {
    use super::*;

    fn members(grades: &[Grade]) -> Vec<Member> {
        let member = |(number, &grade): (NodeNumber, _)| Member {
            seed: number.into(),
            number,
            mac: [2, 0, 0, 0, 0, number],
            endpoints: Endpoints {
                grade,
                weight: 100,
                keeps: match grade {
                    Grade::Ready => Keeps::Clients,
                    Grade::Terminating => Keeps::Flows,
                    _ => Keeps::Nothing,
                },
            },
            is_newcomer: false,
        };
        (0..).zip(grades).map(member).collect()
    }

    /// The nodes that take new connections, and those that keep their flows, as bits.
    fn parts(members: &[Member]) -> (u64, u64) {
        let contenders = contenders(members);
        let takes_new = contenders.iter().filter(|c| c.takes_new).map(|c| 1 << c.number).sum();
        (takes_new, describe(members, &contenders).keeps_flows[0])
    }

    #[test]
    fn new_connections_go_to_the_nodes_with_the_best_grade() {
        use Grade::{Ejected, None, Ready, Terminating};
        assert_eq!(
            parts(&members(&[None, Ready, Terminating, Ejected, Ready])),
            (0b10010, 0b10110)
        );
        assert_eq!(parts(&members(&[None, Terminating, Ejected])), (0b010, 0b010));
        assert_eq!(parts(&members(&[None, None, Ejected])), (0b100, 0b100));
        assert_eq!(parts(&members(&[None, None])), (0, 0));
    }

    #[test]
    fn a_newcomer_takes_new_connections_only_if_no_other_node_is_as_good() {
        for (other, takes_new) in [(Grade::Ready, 0b01), (Grade::Terminating, 0b10)] {
            let mut members = members(&[other, Grade::Ready]);
            members[1].is_newcomer = true;
            assert_eq!(parts(&members), (takes_new, 0b11));
        }
    }

    #[test]
    fn the_ring_visits_every_node_even_one_without_endpoints() {
        let all = members(&[Grade::Ready, Grade::None, Grade::Ready, Grade::Ejected]);
        for own in 0..4 {
            let renumber = |m: &Member| Member { number: (m.number + 4 - own) % 4, ..*m };
            let seen = Vec::from_iter(all.iter().map(renumber));
            assert_eq!(describe(&seen, &contenders(&seen)).next, 1);
        }
        assert_eq!(describe(&all[..1], &[]).next, Spread::THIS_NODE);
    }
}
