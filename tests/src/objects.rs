//! Builders for the Kubernetes objects of scenarios.
//!
//! A name is `namespace/name`, or plain for the namespace `default`. The builders convert into
//! JSON, which a scenario can then change in ways that no API server would allow.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

use k8s_openapi::{
    api::{
        core::v1::{self as core_v1, LoadBalancerStatus, ServicePort, ServiceSpec, ServiceStatus},
        discovery::v1::{Endpoint, EndpointPort, EndpointSlice},
    },
    apimachinery::pkg::{
        apis::meta::v1::{ObjectMeta, Time},
        util::intstr::IntOrString,
    },
    serde::{Serialize, de::DeserializeOwned},
};
use serde_json::{Value, json};

use crate::Host;

/// Returns an object's kind, namespace and name.
pub(crate) fn identity(object: &Value) -> (&str, &str, &str) {
    let metadata = |key| object["metadata"][key].as_str().unwrap_or_default();
    (object["kind"].as_str().unwrap(), metadata("namespace"), metadata("name"))
}

pub fn example_file(name: &str) -> PathBuf {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples")).join(name)
}

/// Reads the objects of a file in `examples/`.
pub fn example(name: &str) -> Vec<Value> {
    objects_in(&example_file(name))
}

pub fn objects_in(file: &Path) -> Vec<Value> {
    serde_saphyr::from_multiple(&fs::read_to_string(file).unwrap()).unwrap()
}

pub fn node(name: &str, labels: &[(&str, &str)]) -> Value {
    let labels = labels.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    let metadata =
        ObjectMeta { name: Some(name.into()), labels: Some(labels), ..Default::default() };
    json!(core_v1::Node { metadata, ..Default::default() })
}

#[derive(Clone)]
pub struct Service(core_v1::Service);

impl Service {
    /// `cluster_ips` is one address, or one of each family with a comma between them.
    pub fn new(name: &str, cluster_ips: &str) -> Self {
        let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
        let ips = Vec::from_iter(cluster_ips.split(',').map(String::from));
        let families = ips.iter().map(|ip| if ip.contains(':') { "IPv6" } else { "IPv4" });
        let policy = if ips.len() > 1 { "RequireDualStack" } else { "SingleStack" };
        let spec = ServiceSpec {
            cluster_ip: Some(ips[0].clone()),
            ip_families: Some(families.map(String::from).collect()),
            ip_family_policy: Some(policy.into()),
            cluster_ips: Some(ips),
            ports: Some(Vec::new()),
            ..Default::default()
        };
        let metadata = ObjectMeta {
            namespace: Some(namespace.into()),
            name: Some(name.into()),
            ..Default::default()
        };
        Self(core_v1::Service { metadata, spec: Some(spec), status: None })
    }

    pub fn tcp(self, port: u16, target: u16) -> Self {
        self.port("TCP", port, target)
    }

    pub fn udp(self, port: u16, target: u16) -> Self {
        self.port("UDP", port, target)
    }

    pub fn port(mut self, protocol: &str, port: u16, target: u16) -> Self {
        self.spec().ports.get_or_insert_default().push(ServicePort {
            name: Some(format!("{}-{port}", protocol.to_lowercase())),
            protocol: Some(protocol.into()),
            port: port.into(),
            target_port: Some(IntOrString::Int(target.into())),
            ..Default::default()
        });
        self
    }

    /// Sets fields of the port that was added last, such as `name` or `appProtocol`.
    #[track_caller]
    pub fn with_port(mut self, fields: Value) -> Self {
        set_fields(self.spec().ports.iter_mut().flatten().last().unwrap(), fields);
        self
    }

    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.0.metadata.annotations.get_or_insert_default().insert(key.into(), value.into());
        self
    }

    /// Sets the creation time, which manifests lack because no API server stamps them.
    pub fn created_in(mut self, year: u16) -> Self {
        let time = format!("{year}-01-01T00:00:00Z").parse().unwrap();
        self.0.metadata.creation_timestamp = Some(Time(time));
        self
    }

    /// Sets a field of the spec, named as in a manifest.
    #[track_caller]
    pub fn with(mut self, spec_field: &str, value: impl Into<Value>) -> Self {
        set_fields(self.spec(), json!({ spec_field: value.into() }));
        self
    }

    /// Makes this a NodePort Service, with one node port for all of its ports.
    pub fn node_port(mut self, number: u16) -> Self {
        for port in self.spec().ports.iter_mut().flatten() {
            port.node_port = Some(number.into());
        }
        self.spec().type_ = Some("NodePort".into());
        self
    }

    /// Makes this a LoadBalancer Service, with these entries as its `status.loadBalancer.ingress`.
    #[track_caller]
    pub fn balanced(mut self, ingress: Value) -> Self {
        let mut status = LoadBalancerStatus::default();
        set_fields(&mut status, json!({ "ingress": ingress }));
        self.0.status = Some(ServiceStatus { load_balancer: Some(status), conditions: None });
        self.spec().type_ = Some("LoadBalancer".into());
        self
    }

    /// Returns this Service's IPv4 slice, with these hosts as ready endpoints.
    pub fn slice(&self, hosts: &[&Host]) -> Slice {
        self.slice_in("IPv4", hosts.iter().map(|host| endpoint(host, host.ipv4.into())))
    }

    pub fn slice6(&self, hosts: &[&Host]) -> Slice {
        self.slice_in("IPv6", hosts.iter().map(|host| endpoint(host, host.ipv6.into())))
    }

    fn slice_in(&self, family: &str, endpoints: impl Iterator<Item = Endpoint>) -> Slice {
        let name = self.0.metadata.name.as_deref().unwrap();
        let ports = self.0.spec.iter().flat_map(|spec| spec.ports.iter().flatten());
        let ports = ports.map(|port| EndpointPort {
            name: port.name.clone(),
            protocol: port.protocol.clone(),
            port: match port.target_port {
                Some(IntOrString::Int(number)) => Some(number),
                _ => None,
            },
            app_protocol: None,
        });
        Slice(EndpointSlice {
            metadata: ObjectMeta {
                namespace: self.0.metadata.namespace.clone(),
                name: Some(format!("{name}-{}", family.to_lowercase())),
                labels: Some([("kubernetes.io/service-name".into(), name.into())].into()),
                ..Default::default()
            },
            address_type: family.into(),
            ports: Some(ports.collect()),
            endpoints: Some(endpoints.collect()),
        })
    }

    fn spec(&mut self) -> &mut ServiceSpec {
        self.0.spec.get_or_insert_default()
    }
}

impl From<&Service> for Value {
    fn from(service: &Service) -> Self {
        json!(service.0)
    }
}

pub struct Slice(EndpointSlice);

impl Slice {
    pub fn named(mut self, name: &str) -> Self {
        self.0.metadata.name = Some(name.into());
        self
    }

    /// Adds `host` as an IPv4 endpoint with more fields, such as `conditions` or `hints`.
    #[track_caller]
    pub fn and(mut self, host: &Host, fields: Value) -> Self {
        let mut endpoint = endpoint(host, host.ipv4.into());
        set_fields(&mut endpoint, fields);
        self.0.endpoints.get_or_insert_default().push(endpoint);
        self
    }
}

impl From<Slice> for Value {
    fn from(slice: Slice) -> Self {
        json!(slice.0)
    }
}

fn endpoint(host: &Host, ip: IpAddr) -> Endpoint {
    Endpoint {
        addresses: vec![ip.to_string()],
        node_name: Some(host.node.clone()),
        ..Default::default()
    }
}

/// Overwrites fields of `object` with those of a JSON object. It panics on a field that the type
/// lacks, which serde would drop silently and so leave a scenario testing nothing.
#[track_caller]
fn set_fields<T: Serialize + DeserializeOwned>(object: &mut T, fields: Value) {
    let mut wanted = json!(object);
    wanted.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    *object = serde_json::from_value(wanted.clone()).unwrap();
    assert_eq!(json!(object), wanted, "Kubernetes has no such field");
}

/// Returns the address that comes `number` places after `first`.
pub fn nth_ip(first: [u8; 4], number: u32) -> std::net::Ipv4Addr {
    (u32::from_be_bytes(first) + number).into()
}
