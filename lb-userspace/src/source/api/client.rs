//! The HTTP client for the API server: its credentials, its connections and its timeouts.

use std::{
    io,
    path::Path,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use http::{HeaderValue, Request, Response, StatusCode, Uri, header::USER_AGENT};
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::{
    Config,
    client::{Body, ConfigExt},
    config::{KubeConfigOptions, Kubeconfig},
};
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tower::{BoxError, ServiceBuilder};

use super::ApiError;

/// How long to wait for a response's headers, and then for each further piece of a list. It is
/// longer than the 15 s for which a busy API server may queue a request.
pub(super) const RESPONSE_TIMEOUT: Duration = Duration::from_secs(20);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an unused connection is kept. That is enough for the next watch to reuse the connection
/// of the last, and a connection that is kept longer may have been dropped by the network
/// unnoticed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Client {
    current: Arc<Mutex<kube::Client>>,
    was_unauthorized: Arc<AtomicBool>,
    build: Arc<dyn Fn() -> anyhow::Result<kube::Client> + Send + Sync>,
}

impl Client {
    pub(super) fn new(
        build: impl Fn() -> anyhow::Result<kube::Client> + Send + Sync + 'static,
    ) -> anyhow::Result<Self> {
        let current = Arc::new(Mutex::new(build()?));
        Ok(Self { current, was_unauthorized: Arc::default(), build: Arc::new(build) })
    }

    /// Sends a request. After a 401 response, the next request reads the credentials again, because
    /// kube would otherwise keep a stale token for up to a minute.
    pub(super) async fn send(&self, request: Request<Body>) -> Result<Response<Body>, ApiError> {
        let current = || self.current.lock().unwrap_or_else(PoisonError::into_inner);
        if self.was_unauthorized.swap(false, Ordering::Relaxed) {
            match (self.build)() {
                Ok(renewed) => *current() = renewed,
                Err(error) => tracing::warn!("cannot read the credentials again: {error}"),
            }
        }
        let client = current().clone();
        let response = tokio::time::timeout(RESPONSE_TIMEOUT, client.send(request)).await;
        let response = response.map_err(|_| ApiError::Timeout)?.map_err(ApiError::connection)?;
        self.was_unauthorized
            .fetch_or(response.status() == StatusCode::UNAUTHORIZED, Ordering::Relaxed);
        Ok(response)
    }
}

/// Reads the kubeconfig if one is given, and otherwise the pod's service account. If `api_server`
/// is given, it replaces the server address in those credentials.
pub async fn configure(
    kubeconfig: Option<&Path>,
    api_server: Option<Uri>,
) -> anyhow::Result<Config> {
    let mut config = match kubeconfig {
        Some(path) => {
            let read = async {
                let kubeconfig = Kubeconfig::read_from(path)?;
                Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await
            };
            read.await.with_context(|| format!("cannot use the kubeconfig {}", path.display()))?
        }
        None => match api_server {
            Some(_) => Config::incluster_dns(),
            None => Config::incluster_env(),
        }
        .context("no in-cluster credentials; outside a pod, give --kubeconfig or --manifests")?,
    };
    if let Some(url) = api_server {
        config.cluster_url = url;
    }
    let user_agent = concat!("nearside/", env!("CARGO_PKG_VERSION"));
    config.headers.push((USER_AGENT, HeaderValue::from_static(user_agent)));
    Ok(config)
}

/// Builds a client like kube's own, except that its sockets get `priority` as their `SO_PRIORITY`.
pub fn client(config: &Config, priority: Option<u32>) -> anyhow::Result<Client> {
    let config = config.clone();
    Client::new(move || build(&config, priority))
}

fn build(config: &Config, priority: Option<u32>) -> anyhow::Result<kube::Client> {
    let connector = tower::service_fn(move |url: Uri| {
        Box::pin(async move { connect(&url, priority).await.map(TokioIo::new) })
    });
    let connector = config.rustls_https_connector_with_connector(connector)?;
    let connections = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .build(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(connections);
    Ok(kube::Client::new(service, "default"))
}

async fn connect(url: &Uri, priority: Option<u32>) -> io::Result<TcpStream> {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = url.port_u16().unwrap_or(if url.scheme_str() == Some("http") { 80 } else { 443 });
    let mut outcome = Err(io::Error::other(format!("{host} has no address")));
    for address in lookup_host((host, port)).await? {
        let attempt = async {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            priority.map_or(Ok(()), |priority| SockRef::from(&socket).set_priority(priority))?;
            tokio::time::timeout(CONNECT_TIMEOUT, socket.connect(address)).await?
        };
        outcome = attempt.await;
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}
