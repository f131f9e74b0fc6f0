//! `nearside ui`, which serves one read-only page that draws the pool.
//!
//! The command serves the page and the agent does not, so the page costs nothing until someone
//! wants it. `access` decides who may read what, `traffic` reads the Services from the kernel's
//! maps, and the folder `page` holds the files that the browser gets.

mod access;
mod traffic;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use access::Token;
use anyhow::Context;
use clap::Args;
use futures::FutureExt;
use http::{Method, Response, StatusCode, request::Parts};
use tokio::{
    net::TcpListener,
    sync::{Notify, Semaphore},
    task::spawn_blocking,
    time::timeout,
};

use super::{explain, flags::Folders, output, pool_status};
use crate::{
    admin::{
        control::{self, Request, Subject},
        http_server::{self, Handler, not_found, respond},
    },
    util::stop::stop_signal,
};

/// Each file's path, type and content. None holds any data of the node, so they need no token.
const FILES: [(&str, &str, &str); 6] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/style.css", "text/css", include_str!("page/style.css")),
    ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/main.js", "text/javascript", include_str!("page/main.js")),
    ("/views.js", "text/javascript", include_str!("page/views.js")),
    ("/dom.js", "text/javascript", include_str!("page/dom.js")),
];
const TEXT: &str = "text/plain; charset=utf-8";
/// After this long, the page is told that the agent does not answer.
const AGENT_TIMEOUT: Duration = Duration::from_secs(8);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(20);
/// The limit keeps threads from piling up while the agent is stuck.
const MAX_QUESTIONS: usize = 4;
/// A `kubectl exec` that has lost its connection leaves the command running, with a valid token. So
/// the command stops after this long without a request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Args)]
pub struct Flags {
    /// Where to serve the page; port 0 takes any free port, and an address on the LAN lets a phone
    /// there open it, over plain HTTP
    #[arg(
        long,
        env = "NEARSIDE_UI_BIND_ADDRESS",
        value_name = "IP:PORT",
        default_value = "127.0.0.1:10358"
    )]
    ui_bind_address: SocketAddr,
    #[command(flatten)]
    folders: Folders,
}

struct Site {
    token: Token,
    folders: Folders,
    questions: Arc<Semaphore>,
    /// Notified by each request that has the token.
    visits: Notify,
}

pub async fn run(Flags { ui_bind_address: address, folders }: Flags) -> anyhow::Result<()> {
    anyhow::ensure!(
        !address.ip().to_canonical().is_unspecified(),
        "{address} would serve the page on every network; give one address of this node"
    );
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.with_context(|| format!("cannot listen on --ui-bind-address {address}"))?;
    let (address, signal, token) = (listener.local_addr()?, stop_signal()?, Token::new()?);
    if !address.ip().to_canonical().is_loopback() {
        eprintln!(
            "warning: the page is not encrypted, so whoever can capture this network's traffic can read it"
        );
    }
    output::text(&format!(
        "Open http://{address}/#{token}\nThe page is served until you press Ctrl-C, or until nobody has looked at it for an hour.\n"
    ))?;
    let questions = Arc::new(Semaphore::new(MAX_QUESTIONS));
    let site = Arc::new(Site { token, folders, questions, visits: Notify::new() });
    let handler: Handler = {
        let site = site.clone();
        Arc::new(move |head| site.clone().answer(head).map(access::with_policies).boxed())
    };
    let idle = async { while timeout(IDLE_TIMEOUT, site.visits.notified()).await.is_ok() {} };
    tokio::select! {
        () = http_server::serve(listener, Vec::new(), CONNECTION_TIMEOUT, handler) => {}
        () = signal => {}
        () = idle => eprintln!("stopping, since nobody has looked at the page for an hour"),
    }
    Ok(())
}

impl Site {
    async fn answer(self: Arc<Self>, head: Parts) -> Response<String> {
        let refuse = |status, why: &str| respond(status, TEXT, format!("{why}\n"));
        if !access::has_a_literal_host(&head.headers) {
            return refuse(StatusCode::FORBIDDEN, "open the page at localhost or at an IP address");
        }
        if head.method != Method::GET {
            return refuse(StatusCode::METHOD_NOT_ALLOWED, "the page is read-only");
        }
        let Some(route) = head.uri.path().strip_prefix("/api/").map(String::from) else {
            let file = FILES.into_iter().find(|(path, ..)| *path == head.uri.path());
            let send =
                |(_, kind, content): (_, _, &str)| respond(StatusCode::OK, kind, content.into());
            return file.map_or_else(not_found, send);
        };
        if !self.token.is_in(&head.headers) {
            return refuse(
                StatusCode::UNAUTHORIZED,
                "this takes the token that nearside ui printed",
            );
        }
        self.visits.notify_one();
        let asking = async {
            let permit = self.questions.clone().acquire_owned().await?;
            spawn_blocking(move || (self.ask(&route), permit).0).await?
        };
        match timeout(AGENT_TIMEOUT, asking).await {
            Ok(Ok(response)) => response,
            Ok(Err(error)) => refuse(StatusCode::SERVICE_UNAVAILABLE, &format!("{error:#}")),
            Err(_) => refuse(StatusCode::SERVICE_UNAVAILABLE, "the agent does not answer"),
        }
    }

    /// This blocks until the agent has answered.
    fn ask(&self, route: &str) -> anyhow::Result<Response<String>> {
        const JSON: &str = "application/json";
        let state_dir = &self.folders.state_dir;
        let (kind, body) = match (route, route.strip_prefix("explain/")) {
            ("pool", _) => (JSON, serde_json::to_string(&pool_status::overview(state_dir)?)?),
            ("services", _) => (JSON, serde_json::to_string(&traffic::read(&self.folders)?)?),
            (_, Some(name)) => {
                let subject = Subject::Service(name.into());
                let request = Request::Explain { subject, probes: false };
                (TEXT, explain::render(&control::ask(state_dir, &request)?)?)
            }
            _ => return Ok(not_found()),
        };
        Ok(respond(StatusCode::OK, kind, body))
    }
}
