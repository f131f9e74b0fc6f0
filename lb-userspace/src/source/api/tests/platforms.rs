//! Tests with a caching API proxy such as YurtHub, and tests of the optional ServiceImports.

use super::*;

/// Whether this is the request by which the agent asks an API proxy if it can reach the cloud.
fn asks_the_cloud(target: &str) -> bool {
    target.starts_with("/api ")
}

/// Answers as an offline YurtHub does, which has the list's objects in its cache.
fn offline(target: &str, cached: Value) -> Reply {
    match target {
        _ if asks_the_cloud(target) || target.contains(IMPORTS) => Reply::ProxyRefuses(400),
        _ => Reply::Cached(list(&[cached, object("7", "shop")])),
    }
}

fn api_service() -> Value {
    service("kubernetes", "7")
}

#[tokio::test(start_paused = true)]
async fn a_proxys_cache_is_used_only_without_a_snapshot_and_is_never_called_current() {
    for has_snapshot in [true, false] {
        let script = |time, target: &str| match time < 5 * MINUTE {
            true => offline(target, api_service()),
            false => Reply::Usual,
        };
        let run = run_from(has_snapshot, 7 * MINUTE, script).await;
        assert_eq!(run.synced_at().unwrap() >= 5 * MINUTE, has_snapshot);
        assert_eq!(run.puts("default/kubernetes").is_empty(), has_snapshot);
        assert!(run.syncs()[0].1 >= 5 * MINUTE && run.syncs()[0].0 < 6 * MINUTE);
        assert!(run.times(|target| watches(target, "")).iter().all(|&time| time >= 5 * MINUTE));
        assert!(run.failures().iter().all(|text| text.ends_with("cannot reach the cloud")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_cached_list_without_its_sentinel_is_ignored() {
    for (resource, lacking) in [("services", "default/kubernetes"), ("name%3Dhere", "here")] {
        let script = move |time, target: &str| match time < MINUTE {
            true if lists(target, resource) => Reply::Cached(list(&[service("last-page", "7")])),
            true => offline(target, api_service()),
            false => Reply::Usual,
        };
        let run = run_from(false, 2 * MINUTE, script).await;
        assert!(run.synced_at().unwrap() >= MINUTE);
        assert!(run.failures().iter().any(|text| text.contains(&format!("lacks {lacking},"))));
    }
}

#[tokio::test(start_paused = true)]
async fn the_weights_are_listed_after_the_pool_and_only_an_offline_proxy_may_lack_them() {
    for is_offline in [false, true] {
        let script = move |time: Duration, target: &str| match target {
            _ if target.contains("weight") && time < MINUTE => Reply::Refuse(500),
            _ if lists(target, "shop") && time.is_zero() => Reply::Refuse(500),
            _ if is_offline => offline(target, api_service()),
            _ => Reply::Usual,
        };
        let run = run_from(false, 2 * MINUTE, script).await;
        let [pool, weights] = ["shop", "weight"].map(|part| run.times(|t| lists(t, part)));
        assert!(weights[0] >= pool[1]);
        assert_eq!(run.synced_at().unwrap() < MINUTE, is_offline);
    }
}

#[tokio::test(start_paused = true)]
async fn a_multiplexer_may_start_slowly_and_send_no_audit_id() {
    let script = |time: Duration, target: &str| match lists(target, "services") {
        true if time.as_secs() < 3 => Reply::ProxyRefuses(429),
        true => Reply::Cached(list(&[api_service()])),
        false => Reply::Usual,
    };
    let run = run(MINUTE, script).await;
    assert_eq!((run.synced_at(), run.failures()), (Some(Duration::from_secs(3)), vec![]));
    let is_first_hand = |update| matches!(update, &Update::Current { from_api_server: true, .. });
    assert!(run.updates.iter().any(|(_, update)| is_first_hand(update)));
}

#[tokio::test(start_paused = true)]
async fn a_proxy_that_drops_every_audit_id_is_followed_but_proves_no_contact() {
    let script = |_, target: &str| match watches(target, "") || target.contains(IMPORTS) {
        true => Reply::Usual,
        false => Reply::Cached(list(&[api_service(), object("7", "shop")])),
    };
    let run = run(Duration::from_secs(10), script).await;
    assert_eq!((run.synced_at(), run.failures()), (Some(Duration::ZERO), vec![]));
    let is_unproven = |update| matches!(update, &Update::Current { from_api_server: false, .. });
    assert!(run.updates.iter().any(|(_, update)| is_unproven(update)));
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
