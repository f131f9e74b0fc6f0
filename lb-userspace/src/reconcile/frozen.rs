//! Keeps an agent that starts from its snapshot from undoing changes that the snapshot lacks.
//!
//! The previous agent marked each frontend that it changed after its last snapshot. Until the
//! source has delivered a full list, those frontends keep the backends that the kernel has for
//! them.

use std::{
    collections::{BTreeMap, HashMap, btree_map::Entry},
    io,
    rc::Rc,
};

use lb_common::{Address, SetId};

use super::{
    desired::{Backends, Desired},
    reconciler::Reconciler,
};
use crate::{
    cluster::{PodIpOverrides, State},
    datapath::{FrontendBitmap, OldFrontend},
};

#[derive(Default)]
pub struct Frozen {
    marks: FrontendBitmap,
    /// The pod IP overrides in force when the previous agent wrote these frontends.
    overrides: PodIpOverrides,
    /// What the kernel held for each frozen frontend when this agent first looked at it.
    inherited: BTreeMap<Address, Option<Desired>>,
    inherited_sets: HashMap<SetId, Rc<Backends>>,
}

/// For each inherited set, its backends that are valid in the current state.
#[derive(Default)]
pub struct ValidSets(HashMap<*const Backends, Rc<Backends>>);

impl Frozen {
    /// `overrides` were in force when the previous agent wrote the frontends in `marks`. If that
    /// agent was release 0.1.0, its maps cannot be adopted, and `old` holds what they had.
    pub fn new(marks: FrontendBitmap, overrides: PodIpOverrides, old: Vec<OldFrontend>) -> Self {
        let old = old.into_iter().filter(|old| marks.contains(&old.address));
        let inherited = old.map(|old| (old.address, Some(old.into()))).collect();
        Self { marks, overrides, inherited, inherited_sets: HashMap::new() }
    }

    /// The frontends that must be written even if the snapshot and the maps both lack them.
    pub(super) fn inherited(&self) -> impl Iterator<Item = Address> {
        self.inherited.keys().copied()
    }

    pub fn contains(&self, frontend: &Address) -> bool {
        self.marks.contains(frontend)
    }

    /// Returns the inherited state, without the backends that this node has since found to be
    /// invalid.
    pub fn desired(
        &mut self,
        reconciler: &Reconciler,
        state: &State,
        frontend: Address,
        valid: &mut ValidSets,
    ) -> io::Result<Option<Desired>> {
        let mut desired = match self.inherited.entry(frontend) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(unknown) => unknown
                .insert(reconciler.current_among(&frontend, &mut self.inherited_sets)?)
                .clone(),
        };
        if let Some(Desired { backends, .. }) = &mut desired {
            let filter =
                || Rc::new(backends.filtered(|list| state.retain_valid(list, &self.overrides)));
            *backends = valid.0.entry(Rc::as_ptr(backends)).or_insert_with(filter).clone();
        }
        Ok(desired)
    }

    /// Unfreezes everything, and returns the frontends whose planning has been put off.
    pub fn thaw(&mut self) -> impl Iterator<Item = Address> + use<> {
        std::mem::take(self).inherited.into_keys()
    }
}
