//! The sets of source ranges in the kernel. A set never changes, and is shared by all frontends
//! that have the same ranges.

use std::{
    collections::{HashMap, VecDeque},
    io,
    time::Instant,
};

use lb_common::{Address, Frontend, SetId};

use super::{GRACE_PERIOD, sets::next_free_id};
use crate::datapath::{Map, SourceRange};

#[derive(Default)]
struct RangeSet {
    ranges: Vec<SourceRange>,
    users: u32,
}

pub struct RangeSets {
    trie: Box<dyn Map<(SetId, SourceRange), u32>>,
    sets: HashMap<SetId, RangeSet>,
    /// Only the sets that are in use are listed.
    by_ranges: HashMap<Vec<SourceRange>, SetId>,
    last_id: SetId,
    live_size: usize,
    retired: VecDeque<(SetId, Instant)>,
}

impl RangeSets {
    /// Takes over what the trie holds, and schedules the sets that no frontend uses for deletion.
    pub fn load(
        trie: Box<dyn Map<(SetId, SourceRange), u32>>,
        frontends: &[(Address, Frontend)],
    ) -> io::Result<Self> {
        let mut sets = HashMap::<SetId, RangeSet>::new();
        for key in trie.keys() {
            let (id, range) = key?;
            sets.entry(id).or_default().ranges.push(range);
        }
        for (_, entry) in frontends.iter().filter(|(_, entry)| entry.range_set != 0) {
            sets.entry(entry.range_set).or_default().users += 1;
        }
        let (mut by_ranges, mut live_size, mut retired) = (HashMap::new(), 0, VecDeque::new());
        for (&id, set) in &mut sets {
            set.ranges.sort_unstable();
            if set.users == 0 {
                retired.push_back((id, Instant::now() + GRACE_PERIOD));
            } else {
                by_ranges.insert(set.ranges.clone(), id);
                live_size += set.ranges.len();
            }
        }
        retired.make_contiguous().sort_unstable_by_key(|&(id, due)| (due, id));
        let last_id = sets.keys().max().copied().unwrap_or_default();
        Ok(Self { trie, sets, by_ranges, last_id, live_size, retired })
    }

    pub fn ranges(&self, id: SetId) -> &[SourceRange] {
        self.sets.get(&id).map_or(&[], |set| &set.ranges)
    }

    /// The number of ranges in the sets that are in use.
    pub fn live_size(&self) -> usize {
        self.live_size
    }

    /// Counts one more user of the set with these ranges, which it writes if there is none. Returns
    /// the set's id, or zero for no ranges.
    pub fn acquire(&mut self, ranges: &[SourceRange]) -> io::Result<SetId> {
        if ranges.is_empty() {
            return Ok(0);
        }
        if let Some(&id) = self.by_ranges.get(ranges) {
            self.sets.entry(id).and_modify(|set| set.users += 1);
            return Ok(id);
        }
        let id = next_free_id(&mut self.last_id, |id| self.sets.contains_key(id));
        self.sets.insert(id, RangeSet { ranges: ranges.into(), users: 1 });
        self.by_ranges.insert(ranges.into(), id);
        self.live_size += ranges.len();
        let written = ranges.iter().try_for_each(|&range| self.trie.put(&(id, range), &1));
        written.inspect_err(|_| self.release(id)).map(|()| id)
    }

    pub fn release(&mut self, id: SetId) {
        let Some(set) = self.sets.get_mut(&id) else { return };
        set.users -= 1;
        if set.users == 0 {
            if self.by_ranges.get(&set.ranges) == Some(&id) {
                self.by_ranges.remove(&set.ranges);
            }
            self.live_size -= set.ranges.len();
            self.retired.push_back((id, Instant::now() + GRACE_PERIOD));
        }
    }

    pub fn next_collection(&self) -> Option<Instant> {
        self.retired.front().map(|&(_, due)| due)
    }

    /// Deletes the retired sets whose grace period is over by `now`.
    pub fn collect(&mut self, now: Instant) -> io::Result<()> {
        while let Some(&(id, due)) = self.retired.front()
            && due <= now
        {
            let ranges = self.sets.get(&id).into_iter().flat_map(|set| &set.ranges);
            ranges.into_iter().try_for_each(|&range| self.trie.delete(&(id, range)))?;
            self.sets.remove(&id);
            self.retired.pop_front();
        }
        Ok(())
    }
}
