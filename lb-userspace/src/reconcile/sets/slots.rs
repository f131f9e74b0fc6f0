//! Decides which backend goes into which slot when a set changes.

use lb_common::Address;

pub struct Arrangement {
    pub slots: Vec<Address>,
    /// The backends that had no slot before.
    pub activated: Vec<Address>,
    /// The backends that have lost their slot.
    pub removed: Vec<Address>,
}

/// Puts the sorted backends `new` into slots, so that as few slots as possible differ from `old`.
pub fn arrange(old: &[Address], new: &[Address]) -> Arrangement {
    let (mut has_slot, mut removed) = (vec![false; new.len()], Vec::new());
    let (mut slots, mut holes, mut displaced) = (Vec::from(new), Vec::new(), Vec::new());
    let mut search = Search::new(new);
    for (slot, &backend) in old.iter().enumerate() {
        match search.position(&backend) {
            Some(position) => {
                has_slot[position] = true;
                match slots.get_mut(slot) {
                    Some(kept) => *kept = backend,
                    None => displaced.push(backend),
                }
            }
            None => {
                removed.push(backend);
                holes.extend((slot < new.len()).then_some(slot));
            }
        }
    }
    let unplaced = new.iter().zip(has_slot).filter(|(_, has_slot)| !has_slot);
    let activated = Vec::from_iter(unplaced.map(|(&backend, _)| backend));
    let free = holes.into_iter().chain(old.len()..new.len());
    free.zip(activated.iter().chain(&displaced)).for_each(|(slot, &backend)| slots[slot] = backend);
    Arrangement { slots, activated, removed }
}

/// Looks backends up in a sorted list. A set's slots start out sorted and mostly stay so, which
/// makes the position after the last hit a good first guess.
pub struct Search<'a> {
    sorted: &'a [Address],
    next: usize,
}

impl<'a> Search<'a> {
    pub fn new(sorted: &'a [Address]) -> Self {
        Self { sorted, next: 0 }
    }

    pub fn position(&mut self, backend: &Address) -> Option<usize> {
        if self.sorted.get(self.next) != Some(backend) {
            self.next = self.sorted.binary_search(backend).ok()?;
        }
        self.next += 1;
        Some(self.next - 1)
    }
}
