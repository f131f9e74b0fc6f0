//! The page in a real browser, while things happen to the pool.

use std::fs;

use nearside_lab::{Browser, Screen, Service, at, eventually_eq};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{ADDRESS, add_web, inspect, open_page, settled_holder, shop};
use crate::{
    TARGET_PORT,
    tools::{has_row, table},
};

const ROW: &str = "[data-toggle='shop/till-150']";

/// Returns the focused Service, its position on the screen, and how far its `explain` table is
/// scrolled.
fn place(browser: &mut Browser) -> Value {
    browser.eval(
        "{ const row = document.activeElement;
            [row.dataset.toggle, row.getBoundingClientRect().top,
                row.parentNode.querySelector('.table').scrollLeft] }",
    )
}

#[test]
fn a_failover_shows_live_among_200_services_and_leaves_the_reader_in_place() {
    let mut pool = shop(3);
    add_web(&pool);
    let holder = settled_holder(&pool);
    let viewer = (holder + 1) % 3;
    let pods = Vec::from_iter(pool.members.iter().map(|member| &member.places[0].0));
    // With `web` and the Service of each pod, these make 200.
    let objects = (1..=196).flat_map(|number| {
        let till = Service::new(&format!("shop/till-{number:03}"), &format!("10.96.9.{number}"));
        let locality = ["pool", "node,pool", "any"][number % 3];
        let till = till.tcp(80, TARGET_PORT).annotated("nearside/locality", locality);
        [Value::from(&till), till.slice(&pods).into()]
    });
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter(objects) });
    fs::write(pool.site.file("tills.json"), list.to_string()).unwrap();
    fs::rename(pool.site.file("tills.json"), pool.site.manifests().join("tills.json")).unwrap();
    let (node, lost) = (&pool.members[viewer].node, pool.members[holder].node.name.clone());
    node.wait_for_backends("10.96.9.196:80/6", 1);
    for (last, count) in [(1, 30), (2, 10), (3, 20)] {
        (0..count).for_each(|_| _ = node.ask(at(&format!("10.96.9.{last}:80"))).unwrap());
    }

    let (ui, mut browser) = open_page(node, Screen::LAPTOP);
    browser.wait_for(
        ".totals",
        &["200 Services", "60 connections", "node 50%", "pool 33%", "any 17%"],
    );
    browser.wait_for(".node", &[&lost, "healthy", "holds 10.0.0.240"]);
    assert_eq!(browser.texts(".service").len(), 200);
    inspect(&mut browser, "laptop");
    browser.set_screen(Screen::PHONE);
    browser.click(ROW);
    browser.wait_on_screen(ROW, &["till-150", "pool", "3 backends"]);
    browser.wait_for(".explain", &["Service shop/till-150", "tier pool is in use"]);
    browser.eval("document.querySelector('.table').scrollLeft = 40");
    let before = place(&mut browser);
    assert_eq!([&before[0], &before[2]], [&json!("shop/till-150"), &json!(40)]);

    pool.set_cut_off(holder, true);
    browser.wait_for(".finding", &[&format!("Node {lost} has been down")]);
    browser.wait_for(".incident", &[&format!("{ADDRESS} moved from {lost} to n")]);
    browser.wait_for(".incident", &[&format!("node {lost} was down"), "so far"]);
    browser.wait_on_screen(ROW, &["2 backends"]);
    browser.wait_for(".explain", &["its node does not answer this one"]);
    let after = place(&mut browser);
    assert_eq!([&after[0], &after[2]], [&before[0], &before[2]]);
    // The browser keeps its scroll position in whole pixels, and rows have fractional heights.
    let moved = after[1].as_f64().unwrap() - before[1].as_f64().unwrap();
    assert!(moved.abs() <= 3.0, "the row has moved by {moved} pixels");
    inspect(&mut browser, "phone-explain");
    browser.set_screen(Screen::LAPTOP.dark());
    browser.eval("scrollTo(0, 0)");
    inspect(&mut browser, "failover-dark");
    browser.click("#filter");
    browser.type_text(" Till-19 ");
    browser.wait_for(".totals", &["7 Services"]);
    let history = table(node, "status");
    has_row(&history, &format!("now 1 node {lost} was down"));
    has_row(&history, &format!("1 {ADDRESS} moved from {lost} to n"));

    assert!(pool.members[viewer].node.take_agent().terminate().success());
    browser.wait_on_screen("#lost", &["Lost the agent: no agent listens", "This is the pool at"]);
    inspect(&mut browser, "lost");
    pool.members[viewer].start_agent();
    eventually_eq(|| browser.texts("#lost, #live"), ["Live"]);
    browser.wait_for(".incident", &[&format!("node {lost} was down"), "so far"]);
    assert_eq!(
        browser.eval("[document.activeElement.id, filter.value]"),
        json!(["filter", " Till-19 "])
    );
    ui.process.signal(Signal::INT);
    browser.wait_on_screen("#lost", &["nearside ui has stopped"]);
}

#[test]
fn markup_in_an_annotation_stays_text_on_a_phone_that_was_given_the_token_by_hand() {
    const MARKUP: &str = "<img src=x onerror=document.title=1><script>alert(1)</script>";
    let pool = shop(1);
    let node = &pool.members[0].node;
    // Without `=`, the whole text is the name of a tier. With it, the rest is a percentage.
    let localities = [MARKUP.replace('=', " ") + "\u{1b}[2J", format!("node={MARKUP}")];
    for (number, locality) in (1..).zip(&localities) {
        let service = Service::new(&format!("bad-{number}"), &format!("10.96.0.{number}"));
        pool.site.apply(&service.tcp(80, TARGET_PORT).annotated("nearside/locality", locality));
    }
    let ui = nearside_lab::Ui::start(node, &["--ui-bind-address=10.0.0.11:0"]);
    assert!(ui.process.log().contains("warning: the page is not encrypted"));
    let phone = pool.site.bare_node("phone");
    let mut browser = Browser::start(&phone, Screen::PHONE.dark());
    browser.open(&format!("http://{}/", ui.address()));
    browser.wait_on_screen("#login", &["Enter the token"]);
    assert_eq!(browser.texts(".node, .finding"), [""; 0]);
    inspect(&mut browser, "login");
    browser.click("#token");
    browser.type_text(&ui.token().to_uppercase().replace('-', " "));
    browser.click("#login button");

    browser.wait_for(".finding", &["default/bad-1", "<script>alert(1)</script>"]);
    browser.wait_for(".finding", &["default/bad-2", MARKUP]);
    inspect(&mut browser, "markup");
    browser.click("[data-show='default/bad-2']");
    browser.wait_for(".explain", &["Service default/bad-2", MARKUP]);
    browser.wait_on_screen(".problem", &[MARKUP]);
    assert_eq!(browser.eval("document.querySelectorAll('main img, main script').length"), 0);
    assert_eq!(browser.eval("document.title"), "(2) shop · nearside");
    inspect(&mut browser, "markup-explain");
    let table = node.nearside("status").arg("--pool").output().unwrap().stdout;
    let table = String::from_utf8(table).unwrap();
    assert!(table.contains(MARKUP) && !table.contains('\u{1b}'), "{table}");

    // The token leaves the address bar, and no request has it in its address.
    browser.open(&ui.url);
    eventually_eq(|| browser.eval("location.hash"), "");
    assert!(!browser.requests.iter().any(|url| url.contains(ui.token())));
}
