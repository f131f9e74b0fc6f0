//! The HTTP client for the API server: its credentials and its timeouts.

use std::{fs, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use http::{HeaderValue, Request, Response, StatusCode, Uri, header::USER_AGENT};
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioTimer},
};
use jiff::Timestamp;
use kube::{
    Config,
    client::{Body, ConfigExt},
    config::{AuthInfo, KubeConfigOptions, Kubeconfig},
};
use tokio::{sync::Mutex, task::spawn_blocking, time::Instant};
use tower::{BoxError, ServiceBuilder};

use super::{ApiError, connector::Connector, exec_plugin, proxy::Server};

/// How long to wait for a response's headers, and then for each further piece of a list. It is
/// longer than the 15 s for which a busy API server may queue a request.
pub(super) const RESPONSE_TIMEOUT: Duration = Duration::from_secs(20);
/// How long an unused connection is kept. That is enough for the next watch to reuse the connection
/// of the last, and a connection that is kept longer may have been dropped by the network
/// unnoticed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a failure to load the credentials is cached. Without that, each watch in turn would
/// wait for a plugin that hangs.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// Credentials are kept for at least this long, since a node with a wrong clock may take every
/// fresh token for an expired one.
const MIN_LIFETIME: Duration = Duration::from_secs(60);

/// A client with loaded credentials, and the time at which those expire.
type Loaded = (kube::Client, Option<Timestamp>);

/// The credentials are loaded by the first request that needs them. If they are unavailable, only
/// that request fails, and the agent goes on serving and retrying as it does on any other outage.
#[derive(Clone)]
pub struct Client {
    session: Arc<Mutex<Option<Session>>>,
    load: Arc<dyn Fn() -> anyhow::Result<Loaded> + Send + Sync>,
    pub(super) server: Arc<Server>,
}

/// The outcome of loading the credentials.
struct Session {
    client: Result<kube::Client, String>,
    ends_at: Option<Instant>,
}

impl Client {
    /// `load` may block.
    pub(super) fn new(load: impl Fn() -> anyhow::Result<Loaded> + Send + Sync + 'static) -> Self {
        Self { session: Arc::default(), load: Arc::new(load), server: Arc::default() }
    }

    /// Sends a request. After a 401 response, the next request loads the credentials again, because
    /// kube would otherwise keep a stale token for up to a minute.
    pub(super) async fn send(&self, request: Request<Body>) -> Result<Response<Body>, ApiError> {
        let client = self.current().await.map_err(ApiError::Connection)?;
        let response = tokio::time::timeout(RESPONSE_TIMEOUT, client.send(request)).await;
        let response = response.map_err(|_| ApiError::Timeout)?.map_err(ApiError::connection)?;
        // If the lock is taken, another request is loading the credentials already.
        if response.status() == StatusCode::UNAUTHORIZED
            && let Ok(mut session) = self.session.try_lock()
        {
            *session = None;
        }
        Ok(response)
    }

    async fn current(&self) -> Result<kube::Client, String> {
        let mut session = self.session.lock().await;
        session.take_if(|session| session.ends_at.is_some_and(|end| end <= Instant::now()));
        if let Some(session) = &*session {
            return session.client.clone();
        }
        let load = self.load.clone();
        let loaded = spawn_blocking(move || load()).await.unwrap_or_else(|error| Err(error.into()));
        let (client, lifetime) = match loaded {
            Ok((client, expiry)) => (Ok(client), expiry.map(lifetime_until)),
            Err(error) => (Err(format!("no credentials: {error:#}")), Some(RELOAD_INTERVAL)),
        };
        let ends_at = lifetime.and_then(|lifetime| Instant::now().checked_add(lifetime));
        session.insert(Session { client, ends_at }).client.clone()
    }
}

fn lifetime_until(expiry: Timestamp) -> Duration {
    let left = Duration::try_from(expiry.duration_since(Timestamp::now()));
    left.unwrap_or_default().max(MIN_LIFETIME)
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
                let has_proxy = names_a_proxy(&kubeconfig);
                let options = KubeConfigOptions::default();
                let mut config = Config::from_custom_kubeconfig(kubeconfig, &options).await?;
                // kube falls back to HTTPS_PROXY and ignores NO_PROXY. Nodes often have that
                // variable for pulling images, from a proxy that cannot reach the API server.
                config.proxy_url.take_if(|_| !has_proxy);
                anyhow::Ok(config)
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

fn names_a_proxy(kubeconfig: &Kubeconfig) -> bool {
    let proxy_url = || {
        let current = kubeconfig.current_context.as_ref()?;
        let context = kubeconfig.contexts.iter().find(|context| context.name == *current)?;
        let name = &context.context.as_ref()?.cluster;
        let cluster = kubeconfig.clusters.iter().find(|cluster| cluster.name == *name)?;
        cluster.cluster.as_ref()?.proxy_url.as_ref()
    };
    proxy_url().is_some_and(|url| !url.is_empty())
}

/// Builds a client like kube's own, except that its sockets get `priority` as their `SO_PRIORITY`.
pub fn client(config: &Config, priority: Option<u32>) -> anyhow::Result<Client> {
    let (config, connector) =
        (config.clone(), Connector::new(config.proxy_url.as_ref(), priority)?);
    Ok(Client::new(move || {
        let mut config = config.clone();
        let expiry = exec_plugin::resolve(&mut config.auth_info)?;
        check_token(&mut config.auth_info)?;
        // kube's errors repeat their causes in their own text, so the causes are dropped.
        let client =
            build(&config, connector.clone()).map_err(|error| anyhow::anyhow!("{error}"))?;
        Ok((client, expiry))
    }))
}

/// Makes up for two differences from client-go. kube does not trim a token file, and it panics on
/// a token that cannot be sent in a header.
fn check_token(user: &mut AuthInfo) -> anyhow::Result<()> {
    if let (None, Some(file)) = (&user.token, &user.token_file)
        && let Ok(token) = fs::read_to_string(file)
        && token != token.trim()
    {
        user.token = Some(token.trim().into());
    }
    let user = serde_json::to_value(&*user)?;
    let is_valid = HeaderValue::from_str(user["token"].as_str().unwrap_or_default()).is_ok();
    ensure!(is_valid, "the token has a line break or another control character");
    Ok(())
}

fn build(config: &Config, connector: Connector) -> kube::Result<kube::Client> {
    let connector = tower::service_fn(move |url: Uri| Box::pin(connector.clone().connect(url)));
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
