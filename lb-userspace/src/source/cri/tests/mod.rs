//! Tests the CRI client against a fake container runtime.

use std::time::Duration;

use bytes::Bytes;
use fake_cri::{Fake, Sandbox, messages::NAMESPACE_MODE_NODE, ready};
use prost::Message;
use tempfile::tempdir;
use tokio::{
    net::UnixListener,
    time::{self, sleep, timeout},
};

use super::{
    Pods, Runtime,
    grpc::{Channel, Error, MAX_MESSAGE},
    inventory::{Inventory, MAX_GONE},
    messages::list,
    poll::GRACE,
};
use crate::cluster::PodId;

fn stopped(mut sandbox: Sandbox) -> Sandbox {
    sandbox.0.state = 1;
    sandbox
}

fn on_host(mut sandbox: Sandbox) -> Sandbox {
    sandbox.1.as_mut().unwrap().linux.namespaces.options.network = NAMESPACE_MODE_NODE;
    sandbox
}

fn without_status(sandbox: Sandbox) -> Sandbox {
    (sandbox.0, None)
}

/// Converts one of the fake's messages into the agent's own type for it, by way of the wire format.
fn received<T: Message + Default>(message: &impl Message) -> T {
    T::decode(&*message.encode_to_vec()).unwrap()
}

fn pods(pods: &[(&str, &[&str])]) -> Pods {
    let parse = |ips: &[&str]| ips.iter().map(|ip| ip.parse().unwrap()).collect();
    pods.iter().map(|(uid, ips)| (PodId::of(uid), parse(ips))).collect()
}

/// Waits until the runtime source publishes a change, and returns the new pods.
async fn next(runtime: &mut Runtime) -> Option<Pods> {
    timeout(GRACE * 2, runtime.pods.changed()).await.unwrap().unwrap();
    runtime.pods.borrow_and_update().clone()
}

/// Skips the initial `None`, which a busy machine may publish before the runtime's first answer.
async fn first_answer(runtime: &mut Runtime) -> Option<Pods> {
    match next(runtime).await {
        None => next(runtime).await,
        answer => answer,
    }
}

#[tokio::test]
async fn each_pod_has_the_addresses_of_its_newest_ready_sandbox() {
    let folder = tempdir().unwrap();
    let sandboxes = vec![
        ready("dual", 0, &["10.0.0.1", "fd00::1"]),
        ready("remade", 1, &["10.0.0.3"]),
        ready("remade", 0, &["10.0.0.2"]),
        stopped(ready("remade", 2, &["10.0.0.4"])),
        stopped(ready("stopped", 0, &["10.0.0.5"])),
        on_host(ready("host", 0, &["192.0.2.1"])),
        stopped(on_host(ready("stopped-host", 0, &[]))),
        ready("garbled", 0, &["ten", "fd00::2"]),
        without_status(ready("mute", 0, &[])),
        ready("", 0, &["10.0.0.6"]),
    ];
    let fake = Fake::at(&folder.path().join("cri"), sandboxes);
    let mut runtime = Runtime::start(Some(fake.socket.clone()));
    let wanted = pods(&[
        ("dual", &["10.0.0.1", "fd00::1"]),
        ("remade", &["10.0.0.3"]),
        ("stopped", &[]),
        ("garbled", &["fd00::2"]),
    ]);
    assert_eq!(first_answer(&mut runtime).await, Some(wanted));
}

#[tokio::test]
async fn only_changes_are_published_and_only_new_sandboxes_asked_about() {
    let folder = tempdir().unwrap();
    let fake = Fake::at(&folder.path().join("cri"), vec![ready("a", 0, &["10.0.0.1"])]);
    let mut runtime = Runtime::start(Some(fake.socket.clone()));
    assert_eq!(first_answer(&mut runtime).await, Some(pods(&[("a", &["10.0.0.1"])])));
    let started = std::time::Instant::now();
    while fake.script().lists < 3 {
        assert!(started.elapsed() < Duration::from_secs(60), "the runtime is not polled again");
        runtime.refresh();
        sleep(Duration::from_millis(10)).await;
    }
    assert!(!runtime.pods.has_changed().unwrap());
    assert_eq!(fake.script().statuses, 1);

    let steps: [(_, &[&str]); 4] = [
        // The sandbox is ready before it has an address.
        (vec![ready("a", 1, &[])], &[]),
        (vec![ready("a", 1, &["10.0.0.2"])], &["10.0.0.2"]),
        (vec![ready("a", 1, &["10.0.0.2"]), without_status(ready("a", 2, &[]))], &[]),
        (vec![ready("a", 2, &["10.0.0.3"])], &["10.0.0.3"]),
    ];
    for (sandboxes, addresses) in steps.into_iter().chain([(vec![], &[][..])]) {
        fake.script().sandboxes = sandboxes;
        runtime.refresh();
        assert_eq!(next(&mut runtime).await, Some(pods(&[("a", addresses)])));
    }
}

#[tokio::test]
async fn the_runtime_with_pods_is_chosen_and_its_last_answer_outlasts_a_short_outage() {
    let folder = tempdir().unwrap();
    let sockets = ["missing", "docker", "stale", "ours", "idle"].map(|s| folder.path().join(s));
    let docker = Fake::at(&sockets[1], vec![]);
    docker.script().fault = Some(Err(12));
    let _stale = Fake::at(&sockets[2], vec![stopped(ready("old", 0, &[]))]);
    let ours = Fake::at(&sockets[3], vec![ready("a", 0, &["10.0.0.1"])]);
    let _idle = Fake::at(&sockets[4], vec![]);
    let mut runtime = Runtime::with_candidates(sockets.to_vec());
    assert_eq!(first_answer(&mut runtime).await, Some(pods(&[("a", &["10.0.0.1"])])));

    drop(ours);
    time::pause();
    sleep(GRACE / 2).await;
    assert!(!runtime.pods.has_changed().unwrap());
    assert_eq!(next(&mut runtime).await, None);

    time::resume();
    let _ours = Fake::at(&sockets[3], vec![ready("b", 0, &["10.0.0.1"])]);
    runtime.refresh();
    assert_eq!(next(&mut runtime).await, Some(pods(&[("a", &[]), ("b", &["10.0.0.1"])])));
}

#[tokio::test(start_paused = true)]
async fn the_start_is_not_held_up_by_a_runtime_that_is_missing_or_silent() {
    let folder = tempdir().unwrap();
    let [missing, silent] = ["missing", "silent"].map(|name| folder.path().join(name));
    let _listener = UnixListener::bind(&silent).unwrap();
    for socket in [missing, silent.clone()] {
        let mut runtime = Runtime::start(Some(socket));
        assert_eq!(timeout(Duration::from_millis(500), next(&mut runtime)).await, Ok(None));
        sleep(GRACE * 2).await;
        assert!(!runtime.pods.has_changed().unwrap());
    }
    let call = async { list(&Channel::open(&silent).await?).await };
    assert!(matches!(call.await, Err(Error::Timeout)));
}

#[tokio::test]
async fn a_bad_answer_is_an_error_and_never_an_empty_list() {
    let folder = tempdir().unwrap();
    let fake = Fake::at(&folder.path().join("cri"), vec![]);
    let channel = Channel::open(&fake.socket).await.unwrap();
    let malformed = "the answer is malformed";
    let faults: [(Result<Bytes, _>, _); 7] = [
        (Ok(vec![].into()), malformed),
        (Ok(vec![0, 0, 0].into()), malformed),
        (Ok(vec![0, 0xff, 0xff, 0xff, 0xff].into()), malformed),
        (Ok(vec![1, 0, 0, 0, 0].into()), malformed),
        (Ok(vec![0, 0, 0, 0, 2, 0x0a, 0x7f].into()), malformed),
        (Ok(vec![0; MAX_MESSAGE + 6].into()), "the answer is longer than 16 MiB"),
        (Err(14), "gRPC status 14: "),
    ];
    for (fault, wanted) in faults {
        fake.script().fault = Some(fault);
        assert_eq!(list(&channel).await.unwrap_err().to_string(), wanted);
    }
}

#[test]
fn the_oldest_deleted_pods_are_forgotten_first() {
    let mut inventory = Inventory::default();
    let mut known = Pods::new();
    for number in 0..MAX_GONE + 2 {
        let (sandbox, status) = ready(&format!("pod-{number}-uid"), 0, &["10.0.0.1"]);
        inventory.learn(&sandbox.id, &received(&status.unwrap()));
        known = inventory.pods(vec![received(&sandbox)]);
    }
    assert_eq!(known.len(), MAX_GONE + 1);
    assert_eq!(known.get(&PodId::of("pod-0-uid")), None);
    assert_eq!(known[&PodId::of("pod-1-uid")], Box::default());
}
