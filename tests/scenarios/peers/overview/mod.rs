//! `nearside status --pool` and the page of `nearside ui`, which Chromium shows.
//!
//! If `LAB_SCREENSHOTS` names a folder, the scenarios save pictures of the page there.

mod access;
mod faults;
mod from_0_1_0;
mod page;

use std::{env, path::Path};

use nearside_lab::{Browser, Node, Pool, Screen, Service, Site, Ui, eventually};
use serde_json::Value;

use super::SHOP;
use crate::{TARGET_PORT, tools::json};

const ADDRESS: &str = "10.0.0.240";

/// Starts a pool with one pod on each node. The agents read manifests, so no API server is needed.
fn shop(size: usize) -> Pool {
    Pool::on(Site::with_manifests(), &vec![1; size], &SHOP)
}

/// Adds the Service `web`, with all pods, at [`ADDRESS`].
fn add_web(pool: &Pool) {
    let web = Service::new("web", "10.96.0.80").tcp(80, TARGET_PORT);
    let web =
        web.annotated("nearside/addresses", ADDRESS).annotated("nearside/locality", "node,pool");
    pool.site.apply(web.slice(&Vec::from_iter(pool.members.iter().map(|m| &m.places[0].0))));
    pool.site.apply(&web);
}

/// Waits for an overview that `is_wanted`, and returns it.
#[track_caller]
fn overview_where(node: &Node, is_wanted: impl Fn(&Value) -> bool) -> Value {
    eventually("the overview", || {
        let overview = json(node, "status --pool");
        if is_wanted(&overview) { Ok(overview) } else { Err(overview.to_string()) }
    })
}

/// Waits until the pool has no finding and [`ADDRESS`] has a holder, and returns that member.
#[track_caller]
fn settled_holder(pool: &Pool) -> usize {
    let holder = |overview: &Value| {
        pool.members.iter().position(|member| overview["addresses"][0]["node"] == member.node.name)
    };
    let is_settled =
        |overview: &Value| overview["findings"][0].is_null() && holder(overview).is_some();
    holder(&overview_where(&pool.members[0].node, is_settled)).unwrap()
}

/// Starts `nearside ui` on the node, and opens its page in a browser there.
fn open_page(node: &Node, screen: Screen) -> (Ui, Browser) {
    let ui = Ui::start(node, &[]);
    let mut browser = Browser::start(node, screen);
    browser.open(&ui.url);
    (ui, browser)
}

/// Checks what must hold for the page at any time, and saves a picture if that is wanted.
#[track_caller]
fn inspect(browser: &mut Browser, name: &str) {
    if let Some(folder) = env::var_os("LAB_SCREENSHOTS") {
        browser.screenshot(&Path::new(&folder).join(format!("{name}.png")));
    }
    let overflow = browser.eval("document.documentElement.scrollWidth - document.body.clientWidth");
    assert_eq!(overflow, 0, "the page is wider than the screen");
    assert_eq!(browser.errors, [""; 0]);
    let origin = format!("{}/", browser.eval("location.origin").as_str().unwrap());
    assert!(browser.requests.iter().all(|url| url.starts_with(&origin)), "{:?}", browser.requests);
}

#[test]
fn hundreds_of_surveys_grow_neither_agent_by_a_mebibyte() {
    let pool = shop(2);
    add_web(&pool);
    settled_holder(&pool);
    let memory = || [0, 1].map(|member| pool.members[member].node.agent_memory("RssAnon"));
    let before = memory();
    for _ in 0..200 {
        overview_where(&pool.members[0].node, |overview| {
            overview["nodes"][1]["health"] == "healthy"
        });
    }
    let after = memory();
    println!("anonymous memory of the asker and its peer, in MiB: {before:?}, then {after:?}");
    assert!(after.iter().zip(before).all(|(after, before)| after - before < 1.0));
    let rejected = pool.members[1].status()["rejected"].take();
    assert_eq!([&rejected["malformed"], &rejected["oversized"]], [0, 0]);
}
