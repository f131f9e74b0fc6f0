//! Tests of ServiceCIDRs, which a cluster may lack or may not let the agent read.

use super::*;
use crate::cluster::{Listing, ServiceCidr, State};

const CIDRS: &str = "/apis/networking.k8s.io/v1/servicecidrs";
const DAY: Duration = Duration::from_secs(24 * 3600);
const IN_THE_SNAPSHOT: &str = "[10.43.0.0/16]";
const IN_THE_CLUSTER: &str = "[10.96.0.0/16]";

async fn run_with(
    length: Duration,
    mut script: impl FnMut(Duration, &str) -> Reply + Send + 'static,
) -> Run {
    run(
        length,
        move |time, target| {
            if target.contains(CIDRS) { script(time, target) } else { Reply::Usual }
        },
    )
    .await
}

impl Run {
    /// Returns the Service ranges that an agent would end up with if it started from a snapshot and
    /// then got this run's updates.
    fn service_ranges(&self) -> String {
        let (mut state, dirty) = (State::new("here".into(), None), &mut BTreeSet::new());
        let saved =
            ServiceCidr { name: "old".into(), ranges: ["10.43.0.0/16".parse().unwrap()].into() };
        state.apply(Change::Put(Object::ServiceCidr(saved.into())), dirty);
        let mut listing = Some(Listing::default());
        for (_, update) in &self.updates {
            let changes = match update {
                Update::Changes(changes) => changes.clone(),
                Update::FirstListEnded => listing.take().unwrap().into_changes().collect(),
                _ => continue,
            };
            for change in changes {
                match &mut listing {
                    Some(listing) => listing.take(change, &state),
                    None => _ = state.apply(change, dirty),
                }
            }
        }
        format!("{:?}", state.service_ranges())
    }
}

/// The lists that an API proxy may give when the cloud is unreachable, refuses the request or lacks
/// the resource.
fn lists_from_a_cache() -> [Reply; 3] {
    let mut stored = list(&[object("7", "shop")]);
    stored["metadata"]["selfLink"] = CIDRS.into();
    [json!({ "items": [] }), list(&[]), stored].map(Reply::Cached)
}

#[tokio::test(start_paused = true)]
async fn listed_service_cidrs_replace_the_snapshots_and_are_watched_with_few_requests() {
    let added = json!({
        "type": "ADDED",
        "object": { "metadata": { "name": "more", "resourceVersion": "8" }, "spec": { "cidrs": ["fd00:96::/112"] } },
    });
    let mut added = Some(Reply::Events(vec![added]));
    let script =
        move |_, target: &str| added.take_if(|_| watches(target, CIDRS)).unwrap_or(Reply::Usual);
    let run = run_with(60 * MINUTE, script).await;
    assert_eq!(run.service_ranges(), "[10.96.0.0/16, fd00:96::/112]");
    assert!(run.times(|target| target.contains(CIDRS)).len() < 20);
}

#[tokio::test(start_paused = true)]
async fn service_cidrs_that_are_not_served_delay_nothing_and_are_no_failure() {
    let refusals = [400, 403, 404, 500].map(Reply::Refuse);
    for reply in
        [Reply::Never, Reply::Stall].into_iter().chain(refusals).chain(lists_from_a_cache())
    {
        let run = run_with(5 * MINUTE, move |_, _| reply.clone()).await;
        assert_eq!((run.synced_at(), run.failures()), (Some(Duration::ZERO), vec![]));
        assert!(run.syncs().last().unwrap().1 > 4 * MINUTE);
        assert!(run.times(|target| watches(target, CIDRS)).is_empty());
        assert_eq!(
            run.times(|target| lists(target, "/services?")).len(),
            1,
            "YurtHub caches the last list"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn service_cidrs_that_are_not_served_are_asked_for_about_once_an_hour() {
    let [from_a_cache, ..] = lists_from_a_cache();
    for (list, watch) in [
        (Reply::Refuse(404), Reply::Never),
        (from_a_cache, Reply::Never),
        (Reply::Usual, Reply::Refuse(403)),
    ] {
        let script =
            move |_, target: &str| if lists(target, CIDRS) { list.clone() } else { watch.clone() };
        let times = run_with(DAY / 4, script).await.times(|target| lists(target, CIDRS));
        assert!((6..=22).contains(&times.len()), "{times:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_api_servers_own_refusal_removes_the_snapshots_service_cidrs() {
    let unsure = [Reply::Never, Reply::Refuse(500), Reply::Body(list(&[]))]
        .into_iter()
        .chain(lists_from_a_cache());
    let sure = [Reply::Refuse(403), Reply::Refuse(404)];
    for (reply, left) in
        unsure.map(|reply| (reply, IN_THE_SNAPSHOT)).chain(sure.map(|reply| (reply, "[]")))
    {
        let script = move |_, target: &str| {
            if lists(target, CIDRS) { reply.clone() } else { Reply::Usual }
        };
        assert_eq!(run_with(MINUTE, script).await.service_ranges(), left);
    }
}

#[tokio::test(start_paused = true)]
async fn behind_a_proxy_service_cidrs_are_watched_only_once_the_cloud_has_listed_them() {
    for offline in lists_from_a_cache() {
        let script = move |time, target: &str| match (lists(target, CIDRS), time < 2 * MINUTE) {
            (true, true) => offline.clone(),
            (true, false) => Reply::Cached(list(&[object("7", "shop")])),
            (false, _) => Reply::Events(Vec::new()),
        };
        let run = run_with(10 * MINUTE, script).await;
        assert!(run.times(|target| watches(target, CIDRS))[0] >= 2 * MINUTE);
        assert_eq!(run.service_ranges(), IN_THE_CLUSTER);
    }
}
