//! Selects the backends once for all the frontends of a Service port that get the same ones.

use std::{collections::HashMap, ptr, rc::Rc};

use lb_common::{Address, Scope};

use super::{
    Planner, claims, own_endpoints,
    select::{Selection, select},
    slice_ports::SlicePorts,
};
use crate::cluster::{Claim, Port, Service, State};

/// All that a selection depends on, apart from the state. A port belongs to one Service, so it
/// stands for that too.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    port: *const Port,
    is_ipv4: bool,
    is_for_outside_clients: bool,
    has_internal_policy: bool,
    import: Option<*const Service>,
}

/// The selections that have been made from one state.
#[derive(Default)]
pub struct Selections<'a> {
    shared: HashMap<Key, Rc<Selection<'a>>>,
    slice_ports: SlicePorts<'a>,
}

impl<'a> Selections<'a> {
    pub(super) fn select(
        &mut self,
        planner: &'a Planner,
        state: &'a State,
        claim: &Claim<'a>,
        frontend: &Address,
    ) -> Rc<Selection<'a>> {
        let Claim { service, port, kind, .. } = *claim;
        let is_spread = frontend.has_scope(Scope::Outside)
            && service.external.as_ref().is_some_and(|e| !e.local);
        let select = if is_spread { own_endpoints::select } else { select };
        let mut select = || Rc::new(select(planner, state, claim, frontend, &mut self.slice_ports));
        // A headless Service, or one with no external frontends, has a different selection for each
        // frontend, and keeping those would only cost memory.
        if service.external.is_none() || service.is_headless() {
            return select();
        }
        let key = Key {
            port,
            is_ipv4: frontend.is_ipv4(),
            is_for_outside_clients: frontend.has_scope(Scope::Outside),
            has_internal_policy: service.internal_local && !kind.is_external(),
            import: claims::import_behind(state, claim).map(ptr::from_ref),
        };
        self.shared.entry(key).or_insert_with(select).clone()
    }
}
