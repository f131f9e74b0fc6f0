//! Kubernetes objects as large as a real fleet's, for measuring API traffic.
//!
//! Their names and digests are random, so that they compress no better than real ones.

use fastrand::Rng;
use serde_json::{Value, json};

pub const POOL_SIZE: usize = 5;

pub fn node_name(number: usize) -> String {
    format!("edge-{number:03}")
}

/// Returns a Node with 25 images, as its kubelet reports it at `second` of the day.
pub fn node(number: usize, second: usize) -> Value {
    let mut random = Rng::with_seed(number as u64);
    let name = node_name(number);
    let time =
        format!("2026-01-01T{:02}:{:02}:{:02}Z", second / 3600, second / 60 % 60, second % 60);
    let conditions = [
        ("MemoryPressure", "False", "HasSufficientMemory", "has sufficient memory available"),
        ("DiskPressure", "False", "HasNoDiskPressure", "has no disk pressure"),
        ("PIDPressure", "False", "HasSufficientPID", "has sufficient PID available"),
        ("Ready", "True", "Ready", "is posting ready status"),
    ];
    let conditions = conditions.map(|(kind, status, reason, message)| {
        json!({
            "type": kind, "status": status,
            "reason": format!("Kubelet{reason}"), "message": format!("kubelet {message}"),
            "lastHeartbeatTime": time, "lastTransitionTime": "2026-01-01T00:00:00Z",
        })
    });
    let images = Value::from_iter((0..25).map(|_| {
        let image = format!("registry.example.com/edge/{}", hex(&mut random, 12));
        let names = [format!("{image}@sha256:{}", hex(&mut random, 64)), format!("{image}:v1.2.3")];
        json!({ "names": names, "sizeBytes": random.u32(..500_000_000) })
    }));
    let resources = json!({ "cpu": "4", "memory": "8052564Ki", "ephemeral-storage": "61202244Ki", "pods": "110" });
    json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {
            "name": name,
            "labels": {
                "nearside/pool": format!("site-{}", number / POOL_SIZE),
                "kubernetes.io/hostname": name, "kubernetes.io/arch": "arm64",
                "kubernetes.io/os": "linux", "beta.kubernetes.io/arch": "arm64",
                "beta.kubernetes.io/os": "linux", "node-role.kubernetes.io/edge": "",
            },
            "annotations": {
                "node.alpha.kubernetes.io/ttl": "0",
                "volumes.kubernetes.io/controller-managed-attach-detach": "true",
            },
        },
        "status": {
            "capacity": resources, "allocatable": resources,
            "conditions": conditions, "images": images,
            "addresses": [
                { "type": "InternalIP", "address": format!("10.0.{}.{}", number / 200, 11 + number % 200) },
                { "type": "Hostname", "address": name },
            ],
            "daemonEndpoints": { "kubeletEndpoint": { "Port": 10250 } },
            "nodeInfo": {
                "machineID": hex(&mut random, 32), "systemUUID": hex(&mut random, 36),
                "bootID": hex(&mut random, 36), "kernelVersion": "6.1.0-28-arm64",
                "osImage": "Debian GNU/Linux 12 (bookworm)", "operatingSystem": "linux",
                "containerRuntimeVersion": "containerd://1.7.24", "kubeletVersion": "v1.34.3",
                "architecture": "arm64",
            },
        },
    })
}

pub fn service(number: usize) -> crate::Service {
    let ip = format!("10.96.{}.{}", 1 + number / 250, 1 + number % 250);
    let name = format!("app-{number}");
    crate::Service::new(&name, &ip).tcp(80, 8080).with("selector", json!({ "app": name }))
}

/// Returns the slice of the [`service`] with this `number`. Each `revision` has different pods.
pub fn slice(number: usize, pods: usize, revision: u64) -> Value {
    let mut random = Rng::with_seed(revision << 32 | number as u64);
    let mut slice = Value::from(service(number).slice(&[]));
    slice["metadata"]["labels"]["endpointslice.kubernetes.io/managed-by"] =
        "endpointslice-controller.k8s.io".into();
    slice["endpoints"] = Value::from_iter((0..pods).map(|index| {
        let name = format!("app-{number}-{}", hex(&mut random, 16));
        json!({
            "addresses": [format!("10.245.{}.{}", random.u8(..), index + 1)],
            "conditions": { "ready": true, "serving": true, "terminating": false },
            "nodeName": node_name(random.usize(..500)),
            "targetRef": { "kind": "Pod", "namespace": "default", "name": name, "uid": hex(&mut random, 36) },
        })
    }));
    slice
}

fn hex(random: &mut Rng, length: usize) -> String {
    (0..length).map(|_| random.digit(16)).collect()
}
