use std::{io, os::fd::AsFd, os::fd::BorrowedFd, path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use http::{HeaderValue, Uri, header::USER_AGENT};
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioIo},
};
use kube::{
    Client, Config,
    client::ConfigExt,
    config::{KubeConfigOptions, Kubeconfig},
};
use rustix::net::sockopt;
use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tower::{BoxError, ServiceBuilder};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Called with each socket before it connects.
pub type PrepareSocket = Arc<dyn Fn(BorrowedFd) -> io::Result<()> + Send + Sync>;

/// Reads the kubeconfig, or else the pod's credentials. `api_server` replaces their address.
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

/// kube's usual client, but on sockets that the caller gets to see first.
pub fn client(config: &Config, prepare: PrepareSocket) -> anyhow::Result<Client> {
    let connector = tower::service_fn(move |url: Uri| {
        let prepare = prepare.clone();
        Box::pin(async move { connect(&url, &prepare).await.map(TokioIo::new) })
    });
    let connector = config.rustls_https_connector_with_connector(connector)?;
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(legacy::Client::builder(TokioExecutor::new()).build(connector));
    Ok(Client::new(service, "default"))
}

async fn connect(url: &Uri, prepare: &PrepareSocket) -> io::Result<TcpStream> {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = url.port_u16().unwrap_or(if url.scheme_str() == Some("http") { 80 } else { 443 });
    let mut outcome = Err(io::Error::other(format!("{host} has no address")));
    for address in lookup_host((host, port)).await? {
        let attempt = async {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            prepare(socket.as_fd())?;
            notice_a_dead_link(&socket)?;
            tokio::time::timeout(CONNECT_TIMEOUT, socket.connect(address)).await?
        };
        outcome = attempt.await;
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

/// A quiet watch sends nothing, so only keepalives can tell that the uplink has dropped it.
fn notice_a_dead_link(socket: &TcpSocket) -> io::Result<()> {
    socket.set_keepalive(true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(30))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(5))?;
    Ok(sockopt::set_tcp_user_timeout(socket, 45_000)?)
}
