//! Caching proxies, and the optional ServiceImports.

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
    /// When each put of the named object came.
    fn puts(&self, name: &str) -> Vec<Duration> {
        let changes = self.updates.iter().flat_map(|(time, update)| match update {
            Update::Changes(changes) => changes.iter().map(|change| (*time, change)).collect(),
            _ => Vec::new(),
        });
        let is_it = |change: &Change| matches!(change, Change::Put(o) if o.id().1.as_str() == name);
        changes.filter(|(_, change)| is_it(change)).map(|(time, _)| time).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn a_replay_brings_only_what_is_newer_than_the_list() {
    let script = |_, target: &str| match (lists(target, "services"), watches(target, "services")) {
        (true, _) => Answer::Body(list(&[service("listed", "7")])),
        (_, true) => Answer::Events(
            [("listed", "5"), ("long-deleted", "3"), ("new", "8")]
                .map(|(name, version)| added(service(name, version)))
                .into(),
        ),
        _ => Answer::Usual,
    };
    let run = run(30 * MINUTE, script).await;
    let lists = run.times(|target| lists(target, "services")).len();
    assert_eq!(lists, 2, "one to settle the difference, which is then borne");
    let puts =
        ["listed", "long-deleted", "new"].map(|name| run.puts(&format!("default/{name}")).len());
    assert_eq!(puts, [lists, 0, lists]);
}

#[tokio::test(start_paused = true)]
async fn what_a_replay_lacks_is_listed_again_within_seconds() {
    let script = |time, target: &str| {
        let mut objects = vec![service("kept", "6"), service("deleted", "7")];
        objects.truncate(if time < MINUTE { 2 } else { 1 });
        match (lists(target, "services"), watches(target, "services")) {
            (true, _) => Answer::Body(list(&objects)),
            (_, true) => Answer::Events(objects.into_iter().map(added).collect()),
            _ => Answer::Usual,
        }
    };
    let run = run(10 * MINUTE, script).await;
    let watches = run.times(|target| watches(target, "services"));
    let replayed = watches.into_iter().find(|&time| time >= MINUTE).unwrap();
    let [_, again] = run.times(|target| lists(target, "services"))[..] else { panic!() };
    assert!((replayed..replayed + Duration::from_secs(4)).contains(&again));
}

#[tokio::test(start_paused = true)]
async fn a_cached_list_that_lacks_what_every_list_has_is_ignored() {
    for (resource, lacking) in [("services", "default/kubernetes"), ("name%3Dhere", "here")] {
        let script = move |time, target: &str| match time < MINUTE && lists(target, resource) {
            true => Answer::Cached(list(&[service("last-page", "7")])),
            false => Answer::Usual,
        };
        let run = run(2 * MINUTE, script).await;
        assert!(run.synced_at().unwrap() >= MINUTE);
        assert!(run.failures()[0].contains(&format!("lacks {lacking},")));
    }
}

#[tokio::test(start_paused = true)]
async fn service_imports_neither_hold_up_the_sync_nor_count_as_an_outage() {
    for answer in [Answer::Never, Answer::Refuse(403), Answer::Refuse(500)] {
        let script = move |_, target: &str| {
            if target.contains(IMPORTS) { answer.clone() } else { Answer::Usual }
        };
        let run = run(5 * MINUTE, script).await;
        assert!(run.synced_at().unwrap() <= HOLD && run.failures().is_empty());
        assert!(run.heard().last().unwrap().1 > 4 * MINUTE);
    }
}

#[tokio::test(start_paused = true)]
async fn service_imports_are_asked_for_again_once_a_slice_of_one_appears() {
    let labels = json!({ "multicluster.kubernetes.io/service-name": "s" });
    let slice = json!({ "metadata": { "name": "s", "labels": labels }, "addressType": "IPv4" });
    let mut import = service("s", "7");
    (import["spec"]["type"], import["spec"]["ips"]) =
        ("ClusterSetIP".into(), json!(["10.112.0.1"]));
    let mut slice = Some(Answer::Events(vec![added(slice)]));
    let script = move |time, target: &str| match target.contains("v1alpha1") && time > 20 * MINUTE {
        true if lists(target, IMPORTS) => Answer::Body(list(std::slice::from_ref(&import))),
        true => Answer::Events(Vec::new()),
        false => slice
            .take_if(|_| time > 10 * MINUTE && watches(target, "slices"))
            .unwrap_or(Answer::Usual),
    };
    let run = run(30 * MINUTE, script).await;
    assert!(run.times(|target| target.contains(IMPORTS))[2] > 10 * MINUTE);
    let [found] = run.puts("default/s.clusterset")[..] else { panic!() };
    assert!((20 * MINUTE..21 * MINUTE).contains(&found));
}

#[tokio::test(start_paused = true)]
async fn no_service_imports_is_an_answer_in_either_version() {
    for version in ["v1alpha1", "v1beta1"] {
        let script = move |_, target: &str| match (lists(target, version), watches(target, version))
        {
            (true, _) => Answer::Body(list(&[])),
            (_, true) => Answer::Events(Vec::new()),
            _ => Answer::Usual,
        };
        let run = run(5 * MINUTE, script).await;
        assert_eq!(run.synced_at(), Some(Duration::ZERO));
        assert!(run.times(|target| watches(target, version)).len() > 5);
    }
}
