//! Draws the manual's picture of `nearside ui`, from the demo's site with its agents as peers.

use std::{fs, path::Path};

use nearside_lab::{Browser, Pool, Screen, Site, Ui, at, objects_in};
use serde_json::json;

const WEB: &str = "10.96.0.80:80";
const TILL: &str = "10.96.0.81:80";

pub fn run(example: &Path, picture: &Path) {
    let site = Site::with_manifests();
    let mut nodes = ["shop-1", "shop-2", "plant-1", "plant-2"].map(|name| site.bare_node(name));
    for (mut object, node) in objects_in(&example.join("nodes.yaml")).into_iter().zip(&nodes) {
        object["status"]["addresses"] = json!([{ "type": "InternalIP", "address": node.ipv4 }]);
        site.apply(object);
    }
    let mut services = objects_in(&example.join("services.yaml"));
    services[0]["metadata"]["annotations"]["nearside/addresses"] = "10.0.0.240".into();
    let slices = objects_in(&example.join("endpoints.yaml"));
    services.into_iter().chain(slices).for_each(|object| site.apply(object));
    let backends =
        [0, 1, 2].map(|index| nodes[index].pod(&format!("app-on-{}", nodes[index].name)));
    let [local, _near, _far] = backends.each_ref().map(|backend| backend.serve(8080));
    let keys = site.file("keys");
    fs::write(&keys, Pool::KEY).unwrap();
    let flags = ["--announce-ranges=10.0.0.240/28", "--peer-key-file", keys.to_str().unwrap()];

    // shop-2 starts first, so that it holds the address when it is cut off.
    nodes[1].start_agent(&flags);
    nodes[1].wait_for_log(&["answering for 10.0.0.240"]);
    nodes[0].start_agent(&flags);
    let shop1 = &nodes[0];
    let ui = Ui::start(shop1, &[]);
    let mut browser = Browser::start(shop1, Screen { width: 1180, height: 930, is_dark: false });
    browser.open(&ui.url);
    browser.wait_for(".finding", &["All is well"]);
    shop1.reaches(at(WEB), &["app-on-shop-1"]);
    shop1.reaches(at(TILL), &["app-on-shop-1", "app-on-shop-2"]);

    drop(local);
    shop1.reaches(at(WEB), &["app-on-shop-2"]);
    site.switch.ip("link set node2 nomaster");
    shop1.reaches(at(WEB), &["app-on-plant-1"]);
    browser.wait_for(".incident", &["moved from shop-2 to shop-1"]);
    browser.wait_for(".service", &["web", "any"]);
    browser.wait_for(".node .tier-any", &[]);
    browser.click("[data-toggle='default/web']");
    browser.wait_for(".explain", &["Rule:"]);
    browser.eval("document.activeElement.blur(); scrollTo(0, 0)");
    browser.screenshot(picture);
}
