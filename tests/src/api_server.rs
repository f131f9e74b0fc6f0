//! A real etcd and kube-apiserver, which run on the site's switch.

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};
use ureq::{
    http::Request,
    tls::{Certificate, RootCerts, TlsConfig},
};

use crate::{
    Host, Process, eventually, eventually_with_backoff, objects, sandbox::path, wait::WAIT_TIMEOUT,
};

const ADMIN_TOKEN: &str = "lab-admin";
const IP_ADDRESSES: &str = "/apis/networking.k8s.io/v1/ipaddresses";

pub struct ApiServer {
    client: ureq::Agent,
    server: Mutex<Option<Process>>,
    _etcd: Process,
}

impl ApiServer {
    pub const URL: &str = "https://10.0.0.1:6443";
    /// The server's certificate is also valid for these host names.
    pub const NAMES: [&str; 2] = ["api.lab.test", "other.lab.test"];
    /// This token has the rights that the chart gives an agent, and no others.
    pub const AGENT_TOKEN: &str = "lab-agent";

    pub(crate) fn start(switch: &Host) -> Self {
        let certificate = write_credentials();
        let mut etcd = switch.command("etcd");
        etcd.args(["--log-level=error", "--data-dir"]).arg(path("etcd"));
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(crypto())
            .root_certs(RootCerts::new_with_certs(&[certificate]));
        let client = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(WAIT_TIMEOUT));
        let (client, _etcd) = (client.build().into(), switch.spawn("etcd", &mut etcd));
        let api_server = Self { client, server: Mutex::new(None), _etcd };
        api_server.resume(switch);
        api_server.grant_agent_role();
        api_server
    }

    /// Kills the API server. etcd keeps its objects.
    pub fn stop(&self) {
        *self.server.lock().unwrap() = None;
    }

    pub fn resume(&self, switch: &Host) {
        let mut command = switch.command("kube-apiserver");
        // Collecting garbage less often saves much of the CPU time of a start.
        command.env("GOGC", "300").current_dir(path("")).args([
            "--etcd-servers=http://127.0.0.1:2379",
            "--advertise-address=10.0.0.1",
            "--service-cluster-ip-range=10.96.0.0/16,fd00:96::/112",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=lab",
            "--service-account-key-file=server.crt",
            "--service-account-signing-key-file=server.key",
        ]);
        *self.server.lock().unwrap() = Some(switch.spawn("kube-apiserver", &mut command));
        for route in ["/readyz", "/api/v1/namespaces/default/services/kubernetes"] {
            eventually_with_backoff(route, || self.request("GET", route, String::new()));
        }
    }

    pub fn certificate(&self) -> PathBuf {
        path("server.crt")
    }

    pub fn agent_kubeconfig(&self) -> PathBuf {
        path("agent.kubeconfig")
    }

    /// Returns a copy of the agent's kubeconfig that points at a plain HTTP proxy at `address`.
    pub(crate) fn kubeconfig_through(&self, address: &str) -> PathBuf {
        let (direct, file) =
            (fs::read_to_string(self.agent_kubeconfig()), path("proxy.kubeconfig"));
        if !file.exists() {
            fs::write(&file, direct.unwrap().replace(Self::URL, &format!("http://{address}")))
                .unwrap();
        }
        file
    }

    /// Writes a copy of the agent's kubeconfig, in which `change` has edited the cluster and the
    /// user.
    pub fn kubeconfig_with(
        &self,
        name: &str,
        change: impl FnOnce(&mut Value, &mut Value),
    ) -> PathBuf {
        let text = fs::read_to_string(self.agent_kubeconfig()).unwrap();
        let mut config: Value = serde_json::from_str(&text).unwrap();
        let mut user = config["users"][0]["user"].take();
        change(&mut config["clusters"][0]["cluster"], &mut user);
        config["users"][0]["user"] = user;
        let file = path(format!("{name}.kubeconfig"));
        fs::write(&file, config.to_string()).unwrap();
        file
    }

    pub fn admin_kubeconfig(&self) -> PathBuf {
        path("admin.kubeconfig")
    }

    #[track_caller]
    pub fn apply(&self, object: &Value) {
        let route = format!("{}?fieldManager=lab&force=true", route(object));
        let applied = eventually("the Service's addresses free", || {
            match self.request("PATCH", &route, object.to_string()) {
                Err(refusal) if refusal.contains("provided IP is already allocated") => {
                    self.free_leaked_addresses(object);
                    Err(refusal)
                }
                answer => Ok(answer),
            }
        });
        applied.unwrap();
        if object.get("status").is_some() {
            self.request("PATCH", &route.replace('?', "/status?"), object.to_string()).unwrap();
        }
    }

    /// Frees those of a Service's ClusterIPs that are allocated to a Service that no longer exists.
    ///
    /// The API server's repair loop works from a cache. If a Service is deleted soon after a
    /// change, the loop can allocate its address again, and then keeps that address for a minute.
    fn free_leaked_addresses(&self, service: &Value) {
        for address in service["spec"]["clusterIPs"].as_array().into_iter().flatten() {
            let route = format!("{IP_ADDRESSES}/{}", address.as_str().unwrap());
            let Ok(allocation) = self.get(&route) else { continue };
            let [namespace, name] = ["namespace", "name"]
                .map(|key| allocation["spec"]["parentRef"][key].as_str().unwrap());
            let owner = self.get(&format!("/api/v1/namespaces/{namespace}/services/{name}"));
            if owner.is_err_and(|refusal| refusal.contains("NotFound")) {
                // The repair loop may have freed the address in the meantime.
                let _ = self.request("DELETE", &route, String::new());
            }
        }
    }

    #[track_caller]
    pub fn delete(&self, object: &Value) {
        self.request("DELETE", &route(object), String::new()).unwrap();
    }

    /// Applies only an object's status, with `manager` as the field manager.
    #[track_caller]
    pub fn report(&self, manager: &str, object: &Value) {
        let route = format!("{}/status?fieldManager={manager}&force=true", route(object));
        self.request("PATCH", &route, object.to_string()).unwrap();
    }

    /// Returns a new token of a service account.
    pub fn token_of(&self, namespace: &str, account: &str) -> String {
        let route = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let request = json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest" });
        let granted = self.request("POST", &route, request.to_string()).unwrap();
        serde_json::from_str::<Value>(&granted).unwrap()["status"]["token"].as_str().unwrap().into()
    }

    pub fn get(&self, route: &str) -> Result<Value, String> {
        Ok(serde_json::from_str(&self.request("GET", route, String::new())?).unwrap())
    }

    pub fn request(&self, method: &str, route: &str, body: String) -> Result<String, String> {
        let format = if method == "PATCH" { "apply-patch+yaml" } else { "json" };
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{route}", Self::URL))
            .header("Authorization", format!("Bearer {ADMIN_TOKEN}"))
            .header("Content-Type", format!("application/{format}"));
        let mut response =
            self.client.run(request.body(body).unwrap()).map_err(|e| e.to_string())?;
        let text = response.body_mut().read_to_string().map_err(|e| e.to_string())?;
        if response.status().is_success() { Ok(text) } else { Err(text) }
    }

    fn grant_agent_role(&self) {
        let (version, name) = ("rbac.authorization.k8s.io/v1", json!({ "name": "lab-agent" }));
        let verbs = ["list", "watch"];
        self.apply(&json!({
            "apiVersion": version, "kind": "ClusterRole", "metadata": name,
            "rules": [
                { "apiGroups": [""], "resources": ["services", "nodes"], "verbs": verbs },
                { "apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": verbs },
                { "apiGroups": ["networking.k8s.io"], "resources": ["servicecidrs"], "verbs": verbs },
                { "apiGroups": ["multicluster.x-k8s.io"], "resources": ["serviceimports"], "verbs": verbs },
                { "apiGroups": [""], "resources": ["events"], "verbs": ["create"] },
            ],
        }));
        self.apply(&json!({
            "apiVersion": version, "kind": "ClusterRoleBinding", "metadata": name,
            "roleRef": { "kind": "ClusterRole", "name": "lab-agent" },
            "subjects": [{ "kind": "User", "name": "nearside" }],
        }));
    }
}

#[expect(deprecated, reason = "the agent builds ring already")]
pub(crate) fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn write_credentials() -> Certificate<'static> {
    let names =
        ["10.0.0.1", "10.96.0.1", "::1"].into_iter().chain(ApiServer::NAMES).map(String::from);
    let server = rcgen::generate_simple_self_signed(Vec::from_iter(names)).unwrap();
    fs::write(path("server.crt"), server.cert.pem()).unwrap();
    fs::write(path("server.key"), server.signing_key.serialize_pem()).unwrap();
    let agent_token = ApiServer::AGENT_TOKEN;
    let tokens = format!("{ADMIN_TOKEN},admin,1,system:masters\n{agent_token},nearside,2\n");
    fs::write(path("tokens.csv"), tokens).unwrap();
    for (user, token) in [("admin", ADMIN_TOKEN), ("agent", agent_token)] {
        let cluster =
            json!({ "server": ApiServer::URL, "certificate-authority": path("server.crt") });
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{ "name": "lab", "cluster": cluster }],
            "users": [{ "name": "lab", "user": { "token": token } }],
            "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "lab" } }],
        });
        fs::write(path(format!("{user}.kubeconfig")), kubeconfig.to_string()).unwrap();
    }
    Certificate::from_der(server.cert.der()).to_owned()
}

pub(crate) fn route(object: &Value) -> String {
    let (kind, namespace, name) = objects::identity(object);
    let version = object["apiVersion"].as_str().unwrap();
    let root = if version.contains('/') { "apis" } else { "api" };
    let scope =
        if namespace.is_empty() { String::new() } else { format!("namespaces/{namespace}/") };
    format!("/{root}/{version}/{scope}{}s/{name}", kind.to_lowercase())
}
