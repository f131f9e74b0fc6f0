//! A stand-in for CloudCore, which makes the edge nodes' requests and filters the answers.

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use serde_json::{Value, json};

use super::{KubeEdge, cloud_core_account, grant};
use crate::{
    ApiRequest, ApiServer,
    api_request::Upstream,
    platform::{
        exchange::Answer,
        objects::{API_SERVICE, items, key, redirect},
    },
};

const ON_LOOPBACK: (&str, u16) = ("127.0.0.1", 10550);

pub struct Cloud {
    pub settings: KubeEdge,
    pub upstream: Upstream,
    token: String,
    pub is_stopped: AtomicBool,
    pub restarts: AtomicUsize,
    /// CloudCore's filter for NodeGroups starts to work only once a custom resource is watched.
    filters_groups: AtomicBool,
    harm: Mutex<Option<String>>,
}

impl Cloud {
    pub fn start(api_server: &ApiServer, settings: KubeEdge, token: String) -> Arc<Self> {
        let rules = json!([
            { "apiGroups": [""], "resources": ["nodes", "services"], "verbs": ["get", "list", "watch"] },
            { "apiGroups": [""], "resources": ["events"], "verbs": ["create"] },
            { "apiGroups": ["networking.istio.io"], "resources": ["*"], "verbs": ["list", "watch"] },
        ]);
        grant(api_server, "lab-cloudcore", cloud_core_account(), rules);
        let (is_stopped, restarts, filters_groups, harm) = Default::default();
        let upstream = Upstream::new(api_server);
        Arc::new(Self { settings, upstream, token, is_stopped, restarts, filters_groups, harm })
    }

    pub fn stop_during(&self, work: impl FnOnce()) {
        self.is_stopped.store(true, Relaxed);
        self.restarts.fetch_add(1, Relaxed);
        work();
        self.is_stopped.store(false, Relaxed);
    }

    pub fn harm(&self) -> Option<String> {
        self.harm.lock().unwrap().clone()
    }

    /// Makes a node's request, with that node's rights if CloudCore impersonates it.
    pub fn ask_for(&self, node: &str, mut request: ApiRequest) -> io::Result<(u16, Value)> {
        if self.settings.impersonates_nodes {
            request.set_header("impersonate-user", &format!("system:node:{node}"));
            request.set_header("impersonate-group", "system:nodes");
        }
        let answer = self.ask(request)?;
        let (code, mut body) = (answer.code, answer.json());
        // The filter that is meant for `default/kubernetes` is applied to every slice of a list.
        for item in items(&mut body) {
            self.filter(node, item);
            redirect(item, ON_LOOPBACK);
        }
        self.filter(node, &mut body);
        Ok((code, body))
    }

    /// Starts a watch of a whole resource. The real CloudCore exits if the resource does not exist,
    /// and stops serving every node while it lacks the right to read the resource.
    pub fn inform(&self, resource: &str) -> io::Result<Answer> {
        // An informer starts from the API server's cache. With no version, the watch would send
        // nothing until that cache was known to be current, and with the lab's etcd that happens
        // only after a change.
        let answer =
            self.ask(ApiRequest::get(&format!("{resource}?watch=true&resourceVersion=0")))?;
        if matches!(answer.code, 403 | 404) {
            *self.harm.lock().unwrap() = Some(format!("a watch of {resource} got {}", answer.code));
        }
        let group = resource.strip_prefix("/apis/").and_then(|rest| rest.split('/').next());
        self.filters_groups.fetch_or(group.is_some_and(|g| !g.ends_with(".k8s.io")), Relaxed);
        Ok(answer)
    }

    /// Changes a single object as CloudCore does before it sends it to `node`.
    pub fn filter(&self, node: &str, object: &mut Value) {
        if key(object) == API_SERVICE {
            redirect(object, ON_LOOPBACK);
        }
        if !self.filters_groups.load(Relaxed) || !object["endpoints"].is_array() {
            return;
        }
        let text = |value: &Value| value.as_str().unwrap_or_default().to_string();
        let namespace = text(&object["metadata"]["namespace"]);
        let service = text(&object["metadata"]["labels"]["kubernetes.io/service-name"]);
        let service = self.get(&format!("/api/v1/namespaces/{namespace}/services/{service}"));
        if service["metadata"]["annotations"]["apps.kubeedge.io/service-topology"]
            == "range-nodegroup"
        {
            let group = |node: &str| {
                let node = self.get(&format!("/api/v1/nodes/{node}"));
                text(&node["metadata"]["labels"]["apps.kubeedge.io/belonging-to"])
            };
            let endpoints = object["endpoints"].as_array_mut().unwrap();
            endpoints.retain(|endpoint| group(&text(&endpoint["nodeName"])) == group(node));
        }
    }

    pub fn get(&self, route: &str) -> Value {
        self.ask(ApiRequest::get(route)).map(Answer::json).unwrap_or_default()
    }

    fn ask(&self, mut request: ApiRequest) -> io::Result<Answer> {
        request.set_header("authorization", &format!("Bearer {}", self.token));
        Answer::to(&self.upstream, request)
    }
}
