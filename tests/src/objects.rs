//! Kubernetes objects for scenarios. Names are `namespace/name`, or plain for `default`.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value, json};

use crate::Host;

/// Kind, namespace and name.
pub(crate) fn identity(object: &Value) -> (&str, &str, &str) {
    let metadata = |key| object["metadata"][key].as_str().unwrap_or_default();
    (object["kind"].as_str().unwrap(), metadata("namespace"), metadata("name"))
}

pub fn example_file(name: &str) -> PathBuf {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples")).join(name)
}

/// The objects of a file in `examples/`.
pub fn example(name: &str) -> Vec<Value> {
    objects_in(&example_file(name))
}

pub fn objects_in(file: &Path) -> Vec<Value> {
    serde_saphyr::from_multiple(&fs::read_to_string(file).unwrap()).unwrap()
}

pub fn node(name: &str, labels: &[(&str, &str)]) -> Value {
    let labels: Map<_, _> = labels.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name, "labels": labels } })
}

fn endpoint(host: &Host) -> Value {
    endpoint_at(host, host.ipv4.into())
}

fn endpoint_at(host: &Host, ip: IpAddr) -> Value {
    json!({ "addresses": [ip], "nodeName": host.node })
}

#[derive(Clone)]
pub struct Service(Value);

impl Service {
    /// `cluster_ips` is one address, or one of each family with a comma between them.
    pub fn new(name: &str, cluster_ips: &str) -> Self {
        let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
        let ips: Vec<_> = cluster_ips.split(',').collect();
        let families = ips.iter().map(|ip| if ip.contains(':') { "IPv6" } else { "IPv4" });
        Self(json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": { "namespace": namespace, "name": name },
            "spec": {
                "clusterIP": ips[0], "clusterIPs": ips, "ipFamilies": Value::from_iter(families),
                "ipFamilyPolicy": if ips.len() > 1 { "RequireDualStack" } else { "SingleStack" },
                "ports": [],
            },
        }))
    }

    pub fn tcp(self, port: u16, target: u16) -> Self {
        self.port("TCP", port, target)
    }

    pub fn udp(self, port: u16, target: u16) -> Self {
        self.port("UDP", port, target)
    }

    pub fn port(mut self, protocol: &str, port: u16, target: u16) -> Self {
        let name = format!("{}-{port}", protocol.to_lowercase());
        let port =
            json!({ "name": name, "protocol": protocol, "port": port, "targetPort": target });
        self.0["spec"]["ports"].as_array_mut().unwrap().push(port);
        self
    }

    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = value.into();
        self
    }

    /// For manifests, which no API server stamps.
    pub fn created_in(mut self, year: u16) -> Self {
        self.0["metadata"]["creationTimestamp"] = format!("{year}-01-01T00:00:00Z").into();
        self
    }

    pub fn with(mut self, spec_field: &str, value: impl Into<Value>) -> Self {
        self.0["spec"][spec_field] = value.into();
        self
    }

    /// Makes it a NodePort Service, with one node port for all of its ports.
    pub fn node_port(mut self, number: u16) -> Self {
        for port in self.0["spec"]["ports"].as_array_mut().unwrap() {
            port["nodePort"] = number.into();
        }
        self.with("type", "NodePort")
    }

    /// Makes it a LoadBalancer Service with these entries in its status.
    pub fn balanced(mut self, ingress: Value) -> Self {
        self.0["status"]["loadBalancer"]["ingress"] = ingress;
        self.with("type", "LoadBalancer")
    }

    /// This Service's IPv4 slice, with these hosts ready.
    pub fn slice(&self, hosts: &[&Host]) -> Slice {
        self.slice_in("IPv4", hosts.iter().map(|host| endpoint(host)))
    }

    pub fn slice6(&self, hosts: &[&Host]) -> Slice {
        self.slice_in("IPv6", hosts.iter().map(|host| endpoint_at(host, host.ipv6.into())))
    }

    fn slice_in(&self, family: &str, endpoints: impl Iterator<Item = Value>) -> Slice {
        let (_, namespace, name) = identity(&self.0);
        let ports = self.0["spec"]["ports"].as_array().unwrap().iter().map(|port| {
            json!({ "name": port["name"], "protocol": port["protocol"], "port": port["targetPort"] })
        });
        Slice(json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
            "metadata": {
                "namespace": namespace, "name": format!("{name}-{}", family.to_lowercase()),
                "labels": { "kubernetes.io/service-name": name },
            },
            "addressType": family,
            "ports": Value::from_iter(ports),
            "endpoints": Value::from_iter(endpoints),
        }))
    }
}

impl From<&Service> for Value {
    fn from(service: &Service) -> Self {
        service.0.clone()
    }
}

pub struct Slice(Value);

impl Slice {
    pub fn named(mut self, name: &str) -> Self {
        self.0["metadata"]["name"] = name.into();
        self
    }

    /// Adds `host` with more fields, such as `conditions` or `hints`.
    pub fn and(mut self, host: &Host, fields: Value) -> Self {
        let mut endpoint = endpoint(host);
        endpoint.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self.0["endpoints"].as_array_mut().unwrap().push(endpoint);
        self
    }
}

impl From<Slice> for Value {
    fn from(slice: Slice) -> Self {
        slice.0
    }
}
