//! Tests with the edge platforms' caching API proxies, and tests of the optional ServiceImports.

use super::*;

fn service(name: &str, version: &str) -> Value {
    json!({
        "metadata": { "name": name, "resourceVersion": version },
        "spec": { "clusterIP": "10.96.0.2", "ports": [{ "port": 80 }] },
    })
}

fn added(object: Value) -> Value {
    json!({ "type": "ADDED", "object": object })
}

impl Run {
    /// Returns the times at which the named object was added or changed.
    fn puts(&self, name: &str) -> Vec<Duration> {
        let changes = self.updates.iter().flat_map(|(time, update)| match update {
            Update::Changes(changes) => changes.iter().map(|change| (*time, change)).collect(),
            _ => Vec::new(),
        });
        let is_match =
            |change: &Change| matches!(change, Change::Put(o) if o.id().1.as_str() == name);
        changes.filter(|(_, change)| is_match(change)).map(|(time, _)| time).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn a_replay_applies_only_objects_newer_than_the_list() {
    let script = |_, target: &str| match (lists(target, "services"), watches(target, "services")) {
        (true, _) => Reply::Body(list(&[service("listed", "7")])),
        (_, true) => Reply::Events(
            [("listed", "5"), ("long-deleted", "3"), ("new", "8")]
                .map(|(name, version)| added(service(name, version)))
                .into(),
        ),
        _ => Reply::Usual,
    };
    let run = run(30 * MINUTE, script).await;
    let lists = run.times(|target| lists(target, "services")).len();
    assert_eq!(lists, 2, "the same difference causes only one more list");
    let puts =
        ["listed", "long-deleted", "new"].map(|name| run.puts(&format!("default/{name}")).len());
    assert_eq!(puts, [lists, 0, lists]);
}

#[tokio::test(start_paused = true)]
async fn an_object_missing_from_a_replay_causes_a_new_list_within_seconds() {
    let script = |time, target: &str| {
        let mut objects = vec![service("kept", "6"), service("deleted", "7")];
        objects.truncate(if time < MINUTE { 2 } else { 1 });
        match (lists(target, "services"), watches(target, "services")) {
            (true, _) => Reply::Body(list(&objects)),
            (_, true) => Reply::Events(objects.into_iter().map(added).collect()),
            _ => Reply::Usual,
        }
    };
    let run = run(10 * MINUTE, script).await;
    let watches = run.times(|target| watches(target, "services"));
    let replayed = watches.into_iter().find(|&time| time >= MINUTE).unwrap();
    let [_, again] = run.times(|target| lists(target, "services"))[..] else { panic!() };
    assert!((replayed..replayed + Duration::from_secs(4)).contains(&again));
}

#[tokio::test(start_paused = true)]
async fn a_cached_list_without_its_sentinel_is_ignored() {
    for (resource, lacking) in [("services", "default/kubernetes"), ("name%3Dhere", "here")] {
        let script = move |time, target: &str| match time < MINUTE && lists(target, resource) {
            true => Reply::Cached(list(&[service("last-page", "7")])),
            false => Reply::Usual,
        };
        let run = run(2 * MINUTE, script).await;
        assert!(run.synced_at().unwrap() >= MINUTE);
        assert!(run.failures()[0].contains(&format!("lacks {lacking},")));
    }
}

#[tokio::test(start_paused = true)]
async fn the_weights_are_listed_after_the_pool_and_only_an_offline_proxy_may_lack_them() {
    for is_offline in [false, true] {
        let script = move |time: Duration, target: &str| match target {
            _ if target.contains("weight") && time < MINUTE => Reply::Refuse(500),
            _ if lists(target, "shop") && time.is_zero() => Reply::Refuse(500),
            _ if lists(target, "shop") && is_offline => Reply::Cached(list(&[object("7", "shop")])),
            _ => Reply::Usual,
        };
        let run = run(2 * MINUTE, script).await;
        let [pool, weights] = ["shop", "weight"].map(|part| run.times(|t| lists(t, part)));
        assert!(weights[0] >= pool[1]);
        assert_eq!(run.synced_at().unwrap() < MINUTE, is_offline);
    }
}

#[tokio::test(start_paused = true)]
async fn service_imports_neither_hold_up_the_sync_nor_count_as_an_outage() {
    for reply in [Reply::Never, Reply::Refuse(403), Reply::Refuse(500)] {
        let script = move |_, target: &str| {
            if target.contains(IMPORTS) { reply.clone() } else { Reply::Usual }
        };
        let run = run(5 * MINUTE, script).await;
        assert!(run.synced_at().unwrap() <= LIST_WAIT && run.failures().is_empty());
        assert!(run.syncs().last().unwrap().1 > 4 * MINUTE);
    }
}

#[tokio::test(start_paused = true)]
async fn service_imports_are_asked_for_again_once_a_slice_of_one_appears() {
    let labels = json!({ "multicluster.kubernetes.io/service-name": "s" });
    let slice = json!({ "metadata": { "name": "s", "labels": labels }, "addressType": "IPv4" });
    let mut import = service("s", "7");
    (import["spec"]["type"], import["spec"]["ips"]) =
        ("ClusterSetIP".into(), json!(["10.112.0.1"]));
    let mut slice = Some(Reply::Events(vec![added(slice)]));
    let script = move |time, target: &str| match target.contains("v1alpha1") && time > 20 * MINUTE {
        true if lists(target, IMPORTS) => Reply::Body(list(std::slice::from_ref(&import))),
        true => Reply::Events(Vec::new()),
        false => slice
            .take_if(|_| time > 10 * MINUTE && watches(target, "slices"))
            .unwrap_or(Reply::Usual),
    };
    let run = run(30 * MINUTE, script).await;
    assert!(run.times(|target| target.contains(IMPORTS))[2] > 10 * MINUTE);
    let [found] = run.puts("default/s.clusterset")[..] else { panic!() };
    assert!((20 * MINUTE..21 * MINUTE).contains(&found));
}

#[tokio::test(start_paused = true)]
async fn an_empty_service_import_list_is_accepted_in_either_api_version() {
    for version in ["v1alpha1", "v1beta1"] {
        let script = move |_, target: &str| match (lists(target, version), watches(target, version))
        {
            (true, _) => Reply::Body(list(&[])),
            (_, true) => Reply::Events(Vec::new()),
            _ => Reply::Usual,
        };
        let run = run(5 * MINUTE, script).await;
        assert_eq!(run.synced_at(), Some(Duration::ZERO));
        assert!(run.times(|target| watches(target, version)).len() > 5);
    }
}
