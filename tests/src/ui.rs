//! A running `nearside ui`.

use std::net::SocketAddr;

use crate::{Node, Process, eventually};

pub struct Ui {
    /// The address that the command has printed, with the token.
    pub url: String,
    pub process: Process,
}

impl Ui {
    #[track_caller]
    pub fn start(node: &Node, flags: &[&str]) -> Self {
        let process = node.spawn("ui", node.nearside("ui").args(flags));
        let url = eventually("the page's address", || {
            let log = process.log();
            let line = log.split_inclusive('\n').find_map(|line| line.strip_prefix("Open "));
            line.and_then(|line| line.strip_suffix('\n')).map(String::from).ok_or(log)
        });
        Self { url, process }
    }

    pub fn address(&self) -> SocketAddr {
        self.url.split('/').nth(2).unwrap().parse().unwrap()
    }

    pub fn token(&self) -> &str {
        self.url.split_once('#').unwrap().1
    }
}
