//! Writes a Service's `status.loadBalancer`.
//!
//! On every node, kube-proxy or its replacement takes over the IP addresses in a status, unless
//! their `ipMode` is `Proxy`. A pool's address must be left alone, so that traffic to it travels to
//! that pool. The status has host names instead wherever a kube-proxy might not know that field.

use serde_json::{Value, json};

use crate::{
    cluster::{Name, Place, Recorded},
    source::api::{self, ApiError, Client},
};

/// kube-proxy honours `ipMode` by default from Kubernetes 1.30, and may be three minor versions
/// older than the API server. No API shows what the kube-proxies support, so that is inferred from
/// the API server's version.
const FIRST_VERSION_WITH_IP_MODE: (u32, u32) = (1, 33);

pub struct StatusWriter {
    client: Client,
    /// The API server keeps track of what each field manager has written.
    manager: String,
    /// `None` until the API server has reported its version.
    can_list_ips: Option<bool>,
}

impl StatusWriter {
    pub fn new(client: Client, proxy_name: Option<&str>) -> Self {
        let suffix = proxy_name.map(|name| format!("-{name}")).unwrap_or_default();
        Self { client, manager: format!("nearside-controller{suffix}"), can_list_ips: None }
    }

    /// With no places, this removes what this controller has written, and nothing else.
    pub async fn write(
        &mut self,
        service: &Name,
        uid: Option<&str>,
        recorded: &Recorded,
    ) -> Result<(), ApiError> {
        let can_list_ips = match self.can_list_ips {
            Some(known) => known,
            None => honours_ip_mode(&api::get(&self.client, "/version").await?),
        };
        self.can_list_ips = Some(can_list_ips);
        let (namespace, name) = service.parts();
        let mut object = json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": { "namespace": namespace, "name": name, "uid": uid },
        });
        if !recorded.places.is_empty() {
            object["status"]["loadBalancer"]["ingress"] = ingress(recorded, can_list_ips);
        }
        let route = format!("/api/v1/namespaces/{namespace}/services/{name}/status");
        match api::force_apply(&self.client, &route, &self.manager, &object).await {
            Err(ApiError::Refused { code: 404, .. }) => Ok(()),
            outcome => outcome,
        }
    }
}

/// Takes the answer to `/version`. Some distributions add a `+` to the minor version.
pub fn honours_ip_mode(version: &Value) -> bool {
    let number = |key: &str| version[key].as_str()?.trim_end_matches('+').parse::<u32>().ok();
    let emulated = number("emulationMajor").zip(number("emulationMinor"));
    emulated.or(number("major").zip(number("minor"))) >= Some(FIRST_VERSION_WITH_IP_MODE)
}

/// The ports are the same at every place, so only the first entry lists them.
pub fn ingress(Recorded { places, ports }: &Recorded, can_list_ips: bool) -> Value {
    let mut entries = Vec::from_iter(places.iter().map(|&place| match place {
        Place::Address(ip) if can_list_ips => json!({ "ip": ip, "ipMode": "Proxy" }),
        _ => json!({ "hostname": place.host_name() }),
    }));
    if let Some(first) = entries.first_mut() {
        let ports = ports
            .iter()
            .map(|(port, protocol)| json!({ "port": port, "protocol": protocol.name() }));
        first["ports"] = ports.collect();
    }
    entries.into()
}

/// Lists the places for the log.
pub fn summary(Recorded { places, .. }: &Recorded) -> String {
    let names = Vec::from_iter(places.iter().map(|&place| match place {
        Place::Address(ip) => ip.to_string(),
        Place::Position { .. } => place.host_name(),
    }));
    if names.is_empty() { "no address".into() } else { names.join(", ") }
}
