//! Says why a Service or one of its slices gives no frontends or backends, for `plan` and
//! `explain`. These cases are valid Kubernetes, so the agent does not log them.

use super::Planner;
use crate::cluster::{Problem, Service, State, Unserved};

impl Planner {
    pub fn unused_parts(&self, state: &State, service: &Service) -> Vec<Problem> {
        let left_out_by = self.left_out_by(state, service);
        let maps_a_port = || {
            service.unserved.as_deref() == Some(&Unserved::Headless)
                || state.frontends_claimed_by(&service.name).next().is_some()
        };
        let mut messages = Vec::new();
        if left_out_by == Some(Self::HEADLESS_FLAG) && maps_a_port() {
            messages.push(format!(
                "it is headless, so its ports are not translated to their target ports; add {} to {}",
                service.name.parts().0,
                Self::HEADLESS_FLAG
            ));
        }
        let by_name = state.slices_of(&service.name).filter(|s| s.is_fqdn && left_out_by.is_none());
        messages.extend(by_name.map(|slice| {
            format!(
                "EndpointSlice {} is not used, since host names are not resolved; list IP addresses \
                 under the addressType IPv4 or IPv6, or make the Service an ExternalName",
                slice.name
            )
        }));
        messages.extend(self.other_pools_note(state, service));
        messages.sort();
        let warnings =
            messages.into_iter().map(|why| Problem::of_service(service, why).into_warning());
        warnings.chain(state.pool_problems(service)).collect()
    }
}
