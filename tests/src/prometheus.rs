//! A real Prometheus on the site's switch, which scrapes the agents and evaluates alert rules.

use std::{
    fs,
    io::{Read, Write},
};

use serde_json::{Value, json};

use crate::{Host, Node, Process, Site, at, eventually};

const ADDRESS: &str = "127.0.0.1:9090";

pub struct Prometheus<'a> {
    switch: &'a Host,
    _process: Process,
}

impl<'a> Prometheus<'a> {
    /// Each node's agent must serve its metrics at the node's own address. Its target gets the
    /// labels that a PodMonitor would give it.
    pub fn start(site: &'a Site, nodes: &[&Node], rules: &Value) -> Self {
        let targets = nodes.iter().map(|node| {
            let labels = json!({ "node": node.name, "namespace": "kube-system" });
            json!({ "targets": [format!("{}:10249", node.ipv4)], "labels": labels })
        });
        let [config_file, rule_file] =
            ["prometheus.yaml", "rules.yaml"].map(|name| site.file(name));
        let config = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": [rule_file],
            "scrape_configs": [{ "job_name": "any-name", "static_configs": Value::from_iter(targets) }],
        });
        fs::write(&config_file, config.to_string()).unwrap();
        fs::write(&rule_file, rules.to_string()).unwrap();
        let mut command = site.switch.command("prometheus");
        command.arg("--config.file").arg(config_file).args(["--web.listen-address", ADDRESS]);
        command.arg("--storage.tsdb.path").arg(site.file("tsdb"));
        let _process = site.switch.spawn("prometheus", &mut command);
        Self { switch: &site.switch, _process }
    }

    /// Returns the series that the query gives now, each with its `metric` and `value`.
    #[track_caller]
    pub fn query(&self, query: &str) -> Vec<Value> {
        self.get("query", &[("query", query)])["result"].as_array().unwrap().clone()
    }

    /// Returns the `data` of a route of the HTTP API. It waits while Prometheus is starting.
    #[track_caller]
    pub fn get(&self, route: &str, parameters: &[(&str, &str)]) -> Value {
        let query =
            form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish();
        let mut answer: Value = eventually("Prometheus answer", || {
            let (mut stream, mut response) = (self.switch.connect(at(ADDRESS))?.0, String::new());
            stream.write_all(format!("GET /api/v1/{route}?{query} HTTP/1.0\r\n\r\n").as_bytes())?;
            stream.read_to_string(&mut response)?;
            let (_, body) = response.split_once("\r\n\r\n").unwrap_or_default();
            std::io::Result::Ok(serde_json::from_str(body)?)
        });
        assert_eq!(answer["status"], "success", "{parameters:?}: {answer}");
        answer["data"].take()
    }
}
