//! Tests behind KubeEdge's MetaServer, for what takes too long in a scenario.

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

fn from_the_store() -> Reply {
    Reply::Cached(json!({ "items": [] }))
}

fn checks_the_link(target: &str) -> bool {
    target.contains("name%3D-")
}

/// Runs behind a MetaServer. Unless `script` answers, the cloud is reachable, has no
/// ServiceImports, and lists one object of any other kind.
async fn run_behind(
    length: Duration,
    script: impl FnMut(Duration, &str) -> Option<Reply> + Send + 'static,
) -> Run {
    run(length, meta_server(script)).await
}

fn meta_server(
    mut script: impl FnMut(Duration, &str) -> Option<Reply>,
) -> impl FnMut(Duration, &str) -> Reply {
    move |time, target| {
        if !target.contains("json") {
            return Reply::ProxyRefuses(406);
        }
        script(time, target).unwrap_or_else(|| match target {
            _ if watches(target, "") => Reply::Events(Vec::new()),
            _ if target.contains(IMPORTS) => from_the_store(),
            _ if checks_the_link(target) => Reply::Cached(list(&[])),
            _ => Reply::Cached(list(&[object("7", "shop")])),
        })
    }
}

impl Run {
    /// The times of the complete lists, without the requests for one object that precede them.
    fn whole_lists(&self, part: &str) -> Vec<Duration> {
        let is_whole =
            |t: &str| t.contains("json") && !t.contains("limit=1 ") && !checks_the_link(t);
        self.times(|target| lists(target, part) && is_whole(target))
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_day_has_few_requests_and_data_under_a_minute_old() {
    let run = run_behind(25 * HOUR, |_, _| None).await;
    assert_eq!((run.synced_at(), run.failures()), (Some(Duration::ZERO), vec![]));
    assert!(run.syncs().windows(2).all(|pair| pair[1].0 - pair[0].1 < MINUTE));
    assert_eq!(run.whole_lists("/services").len(), 2);
    assert_eq!(run.times(|target| watches(target, "/services")).len(), 2);
    assert!(run.times(|target| !checks_the_link(target)).len() < 250);
    for unwatched in [IMPORTS, "servicecidrs", "weight"] {
        assert!(run.times(|target| watches(target, unwatched)).is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn every_loss_of_edgecores_connection_causes_a_list_within_seconds_of_its_return() {
    for second in 0..27 {
        let start = MINUTE + Duration::from_secs(second);
        let outage = start..start + Duration::from_secs(30);
        let end = outage.end;
        let script = move |time, _: &str| outage.contains(&time).then(from_the_store);
        let run = run_behind(3 * MINUTE, script).await;
        let [_, again] = run.whole_lists("endpointslices")[..] else { panic!("after {second} s") };
        assert!((end..=end + Duration::from_secs(3)).contains(&again));
        assert!(run.syncs().iter().all(|(_, moment)| !(start..end).contains(moment)));
        assert!(run.syncs().last().unwrap().1 > end);
    }
}

#[tokio::test(start_paused = true)]
async fn one_slow_answer_is_no_outage() {
    let mut late = Some(Reply::Late(Duration::from_secs(10), from_the_store().into()));
    let run = run_behind(5 * MINUTE, move |time, _| late.take_if(|_| time > MINUTE)).await;
    assert_eq!((run.whole_lists("/services").len(), run.failures()), (1, vec![]));
}

#[tokio::test(start_paused = true)]
async fn only_events_that_are_newer_than_the_list_and_than_each_other_are_applied() {
    let script = |_, target: &str| {
        let deleted = json!({ "type": "DELETED", "object": service("brief", "10") });
        let events = [("stale", "5"), ("listed", "7"), ("new", "9"), ("new", "8")];
        let events = events.map(|(name, version)| added(service(name, version))).into_iter();
        let events = events.chain([deleted, added(service("brief", "9"))]);
        watches(target, "/services").then(|| Reply::Events(events.collect()))
    };
    let run = run_behind(MINUTE, script).await;
    let puts = ["stale", "listed", "new", "brief"].map(|n| run.puts(&format!("default/{n}")).len());
    assert_eq!(puts, [0, 0, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_change_during_a_list_outlasts_that_list() {
    let script = |_, target: &str| match target {
        _ if watches(target, "/services") => Some(Reply::Events(vec![added(service("new", "8"))])),
        _ if target.contains("/services") && target.contains("limit=8") => {
            Some(Reply::Late(Duration::from_secs(3), Reply::Cached(list(&[])).into()))
        }
        _ => None,
    };
    let run = run_behind(MINUTE, script).await;
    let is_about_services = |change: &&Change| {
        matches!(change, Change::Put(Object::Service(_)) | Change::KeepOnly(Kind::Service, _))
    };
    let changes = Vec::from_iter(run.changes().map(|(_, change)| change).filter(is_about_services));
    assert!(matches!(changes[..], [Change::KeepOnly(..), Change::Put(_)]), "{changes:?}");
}

#[tokio::test(start_paused = true)]
async fn without_a_snapshot_nothing_is_watched_until_the_agent_can_serve() {
    let script = |_, target: &str| {
        let slices = Reply::Cached(list(&[object("7", "shop")]));
        lists(target, "slices").then(|| Reply::Late(Duration::from_secs(3), slices.into()))
    };
    let run = run_from(false, MINUTE, meta_server(script)).await;
    assert_eq!(run.synced_at(), Some(Duration::from_secs(3)));
    assert_eq!(run.times(|target| watches(target, ""))[0], Duration::from_secs(3));
    assert_eq!(run.whole_lists("endpointslices").len(), 2);
}

#[tokio::test(start_paused = true)]
async fn pages_shrink_until_they_arrive_in_time() {
    let script = |_, target: &str| {
        let is_large = lists(target, "slices") && !target.contains("limit=1 ");
        is_large.then(|| Reply::Late(Duration::from_secs(10), from_the_store().into()))
    };
    let run = run_behind(MINUTE, script).await;
    assert_eq!((run.synced_at(), run.failures()), (Some(Duration::from_secs(20)), vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_kind_that_the_cloud_refuses_to_list_is_never_watched() {
    let run = run_behind(HOUR, |_, target| target.contains("slices").then(from_the_store)).await;
    assert_eq!((run.synced_at(), run.times(|target| watches(target, "slices"))), (None, vec![]));
    let [failure] = &run.failures()[..] else { panic!("{:?}", run.failures()) };
    assert!(failure.contains("EndpointSlices: the cloud refuses to list them"));
}

#[tokio::test(start_paused = true)]
async fn while_cloudcore_is_too_slow_to_watch_lists_bring_the_changes_and_watches_are_few() {
    let script = |time, target: &str| match target {
        _ if watches(target, "/services") => {
            Some(Reply::Late(Duration::from_secs(10), Reply::Events(Vec::new()).into()))
        }
        _ if target.contains("/services") && time > MINUTE => {
            Some(Reply::Cached(list(&[object("7", "shop"), service("new", "7")])))
        }
        _ => None,
    };
    let run = run_behind(HOUR, script).await;
    assert!(run.synced_at().unwrap() < MINUTE);
    assert!(run.puts("default/new")[0] < 5 * MINUTE);
    assert!(run.failures()[0].contains("takes over 10 s"));
    assert!(run.times(|target| watches(target, "/services")).len() < 12);
}

fn slice(version: &str, address: &str, port: u16) -> Value {
    let labels = json!({ "kubernetes.io/service-name": "s" });
    json!({
        "metadata": { "name": "s", "resourceVersion": version, "labels": labels },
        "addressType": "IPv4", "ports": [{ "name": "https", "port": port }],
        "endpoints": [{ "addresses": [address] }],
    })
}

#[tokio::test(start_paused = true)]
async fn a_spoilt_slice_that_is_deleted_before_its_repair_causes_a_quick_list_and_no_failure() {
    let mut is_deleted = false;
    let script = move |_, target: &str| {
        if lists(target, "slices/s") {
            is_deleted = true;
            return Some(Reply::ProxyRefuses(404));
        }
        let spoilt = list(&[object("7", "shop"), slice("6", "127.0.0.1", 10550)]);
        (lists(target, "slices") && !is_deleted).then_some(Reply::Cached(spoilt))
    };
    let run = run_behind(MINUTE, script).await;
    assert_eq!((run.whole_lists("slices?").len(), run.failures()), (2, vec![]));
    assert!(run.synced_at().unwrap() < Duration::from_secs(2));
    assert!(run.puts("default/s").is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_spoilt_slice_is_never_replaced_by_an_older_copy_from_the_store() {
    let script = move |time, target: &str| match target {
        _ if lists(target, "slices/s") => {
            Some(Reply::Cached(slice(if time < MINUTE { "5" } else { "6" }, "10.0.0.2", 443)))
        }
        _ => {
            lists(target, "slices").then(|| Reply::Cached(list(&[slice("6", "127.0.0.1", 10550)])))
        }
    };
    let run = run_behind(5 * MINUTE, script).await;
    assert!(matches!(run.puts("default/s")[..], [time] if time >= MINUTE));
    assert!(run.failures()[0].contains("refuses to get them"));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_falls_silent_causes_one_list_since_it_may_have_left_the_pool() {
    let run = run_behind(HOUR, |_, _| None).await;
    assert_eq!(run.whole_lists("pool%3Dshop"), [Duration::ZERO, 6 * MINUTE]);
    assert_eq!(run.whole_lists("name%3Dhere"), [Duration::ZERO]);
}
