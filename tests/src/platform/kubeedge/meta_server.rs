//! A stand-in for MetaServer, the HTTP side of EdgeCore.
//!
//! It speaks only JSON, hides every failure of a read behind an answer from its store, and starts
//! each watch by replaying that store.

use std::{
    collections::HashSet,
    fs, io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    time::Instant,
};

use rustls::{ServerConfig, pki_types::PrivateKeyDer};
use serde_json::{Value, json};

use super::{EdgeCore, cloud::Cloud, edge::Edge};
use crate::{
    ApiRequest, Host, Platform, PlatformProxy,
    platform::{
        exchange::{Answer, Exchange, Listener, POLL_INTERVAL},
        objects::{is_selected, key},
    },
    sandbox,
};

pub struct MetaServer {
    server: Arc<Server>,
    _listener: Listener,
}

struct Server {
    edge: Arc<Edge>,
    watches: Mutex<Vec<String>>,
    /// With `requireAuthorization`, MetaServer serves only once the cloud has signed its
    /// certificate.
    awaits_certificate: AtomicBool,
}

impl MetaServer {
    pub fn start(cloud: &Arc<Cloud>, node: &Host) -> Self {
        let tls = cloud.settings.requires_authorization.then(|| tls_of(node));
        let (watches, awaits_certificate) = Default::default();
        let edge = Edge::start(cloud.clone(), &node.name);
        let server = Arc::new(Server { edge, watches, awaits_certificate });
        let serving = server.clone();
        let serve = move |exchange| serving.serve(exchange);
        Self {
            server,
            _listener: Listener::start((node, Platform::MetaServer.address()), tls, serve),
        }
    }
}

/// Writes the certificate to the lab's file `NODE-metaserver.crt`. It does not name the ClusterIP.
fn tls_of(node: &Host) -> Arc<ServerConfig> {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1", "169.254.30.10"].map(String::from));
    let rcgen::CertifiedKey { cert, signing_key } = made.unwrap();
    fs::write(sandbox::path(format!("{}-metaserver.crt", node.name)), cert.pem()).unwrap();
    let key = PrivateKeyDer::Pkcs8(signing_key.serialize_der().into());
    let tls = ServerConfig::builder_with_provider(crate::api_server::crypto());
    let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    tls.with_single_cert(vec![cert.der().clone()], key).unwrap().into()
}

impl PlatformProxy for MetaServer {
    fn go_offline(&self) {
        self.server.edge.state().is_cut = true;
        assert_eq!(self.server.edge.connection(), None);
    }

    fn go_online(&self) {
        self.server.edge.state().is_cut = false;
    }

    /// CloudCore does not notice, and so sends no object again until it changes.
    fn lose_store(&self) {
        self.server.edge.state().store.clear();
        self.restart();
    }
}

impl EdgeCore for MetaServer {
    fn restart(&self) {
        let Server { edge, awaits_certificate, .. } = &*self.server;
        awaits_certificate.store(edge.cloud.settings.requires_authorization, Relaxed);
        edge.state().hooks.clear();
    }

    fn throttle(&self, bits_per_second: u32) {
        self.server.edge.state().bits_per_second = Some(bits_per_second);
    }

    fn take_bytes(&self) -> u64 {
        std::mem::take(&mut self.server.edge.state().bytes)
    }

    fn watches(&self) -> Vec<String> {
        self.server.watches.lock().unwrap().clone()
    }
}

impl Server {
    fn serve(&self, exchange: Exchange) -> io::Result<()> {
        let request = exchange.request.clone();
        if self.awaits_certificate.load(Relaxed) && self.edge.connection().is_none() {
            return Ok(());
        }
        self.awaits_certificate.store(false, Relaxed);
        if let Some(code) = self.refusal(&request) {
            return exchange.refuse(code, "", "the client may not do this");
        }
        if request.header("accept").is_some_and(|types| !types.contains("json") && types != "*/*") {
            return exchange.refuse(406, "", "only JSON and YAML are served");
        }
        if request.is_watch() {
            return self.watch(exchange);
        }
        let by_name = request.path().split_once("/namespaces/").and_then(|(root, rest)| {
            let [namespace, resource, name] = *Vec::from_iter(rest.split('/')) else { return None };
            Some((format!("{root}/{resource}"), format!("{namespace}/{name}")))
        });
        match (self.edge.ask(&request), by_name) {
            (Some((code, body)), _) if request.method != "GET" => exchange.answer(code, "", &body),
            (None, _) if request.method != "GET" => exchange.refuse(500, "", "connection lost"),
            (Some((200, body)), by_name) => {
                by_name.inspect(|(resource, _)| self.edge.state().write(resource, &body, false));
                exchange.answer(200, "", &body)
            }
            (_, None) => exchange.answer(200, "", &self.list_the_store(&request)),
            (_, Some((resource, name))) => {
                let stored = self.edge.state().objects(&resource);
                match stored.iter().find(|object| key(object) == name) {
                    Some(object) => exchange.answer(200, "", object),
                    None => exchange.refuse(404, "", "not found"),
                }
            }
        }
    }

    /// With `requireAuthorization`, MetaServer applies the cluster's RBAC to the client's own
    /// token.
    fn refusal(&self, request: &ApiRequest) -> Option<u16> {
        let cloud = &self.edge.cloud;
        let is_checked = cloud.settings.requires_authorization && request.method == "GET";
        let answer = is_checked.then(|| Answer::to(&cloud.upstream, request.clone()))?;
        Some(answer.ok()?.code).filter(|code| matches!(code, 401 | 403))
    }

    fn list_the_store(&self, request: &ApiRequest) -> Value {
        let kind = match request.resource() {
            "services" => "ServiceList",
            "nodes" => "NodeList",
            "endpointslices" => "EndpointSliceList",
            "servicecidrs" => "ServicecidrList",
            _ => "ServiceimportList",
        };
        let state = self.edge.state();
        let mut objects = state.objects(request.path());
        if objects.is_empty() {
            return json!({ "kind": kind, "items": [] });
        }
        objects.retain(|object| is_selected(request, object));
        let metadata =
            json!({ "resourceVersion": state.revision.to_string(), "selfLink": request.path() });
        json!({ "kind": kind, "metadata": metadata, "items": objects })
    }

    fn watch(&self, mut exchange: Exchange) -> io::Result<()> {
        let (request, watching) = (exchange.request.clone(), Arc::new(()));
        self.watches.lock().unwrap().push(request.path().into());
        // This request stands for the one by which CloudCore checks the node's own rights.
        let check = ApiRequest::get(&format!("{}?fieldSelector=metadata.name%3D-", request.path()));
        let is_denied = |code| code == 403 && self.edge.cloud.settings.impersonates_nodes;
        let is_accepted = self.edge.ask(&check).is_some_and(|(code, _)| !is_denied(code));

        let (hook, events) = mpsc::channel();
        let mut state = self.edge.state();
        for object in state.objects(request.path()) {
            hook.send(json!({ "type": "ADDED", "object": object })).unwrap();
        }
        let revision = state.revision;
        state.hooks.push((request.path().into(), revision, hook));
        drop(state);
        if is_accepted {
            self.edge.listen(request.clone(), Arc::downgrade(&watching));
        }
        exchange.begin(200, "")?;

        let mut sent = HashSet::new();
        while Instant::now() < exchange.due && !exchange.has_client_left() {
            let mut event = match events.recv_timeout(POLL_INTERVAL) {
                Ok(event) => event,
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            };
            let (name, is_selected) =
                (key(&event["object"]), is_selected(&request, &event["object"]));
            match (sent.remove(&name), is_selected) {
                (false, false) => continue,
                (true, false) => event["type"] = "DELETED".into(),
                (false, true) if event["type"] == "MODIFIED" => event["type"] = "ADDED".into(),
                _ => {}
            }
            sent.extend((event["type"] != "DELETED").then_some(name));
            exchange.send(&event)?;
        }
        exchange.end()
    }
}
