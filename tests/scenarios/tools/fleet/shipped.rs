//! Reads the shipped alert rules and dashboard, and runs them against a Prometheus.

use std::{
    fs,
    time::{SystemTime, UNIX_EPOCH},
};

use nearside_lab::{Prometheus, objects_in};
use serde_json::Value;

use crate::tools::metrics::MONITORING;

/// How many times faster the rules run in the lab. Five minutes become three seconds.
const SPEED: u64 = 100;
/// The data age rises to 48 s on a healthy link, so its limit can shrink only to a minute.
const SPEED_OF_AGES: u64 = 15;

/// Returns the shipped rules with shorter durations, and no other change.
pub fn rules() -> Value {
    let mut file = objects_in(format!("{MONITORING}/alerts.yaml").as_ref()).remove(0);
    for rule in file["groups"][0]["rules"].as_array_mut().unwrap() {
        if let Some(duration) = rule["for"].as_str() {
            rule["for"] = shortened(duration).into();
        }
        // Every second piece is between square brackets.
        let pieces = rule["expr"].as_str().unwrap().split(['[', ']']).enumerate();
        let pieces = pieces.map(|(index, piece)| match piece.split_once("_seconds > ") {
            _ if index % 2 == 1 => format!("[{}]", shortened(piece)),
            Some((metric, limit)) => {
                format!("{metric}_seconds > {}", limit.parse::<u64>().unwrap() / SPEED_OF_AGES)
            }
            None => piece.into(),
        });
        rule["expr"] = String::from_iter(pieces).into();
    }
    file
}

fn shortened(duration: &str) -> String {
    let (number, unit) = duration.split_at(duration.len() - 1);
    let seconds = match unit {
        "m" => 60,
        "d" => 86_400,
        _ => panic!("the unit of {duration} is unknown"),
    };
    format!("{}ms", number.parse::<u64>().unwrap() * seconds * 1000 / SPEED)
}

pub fn dashboard() -> Value {
    serde_json::from_str(&fs::read_to_string(format!("{MONITORING}/dashboard.json")).unwrap())
        .unwrap()
}

/// Fills in the variables as Grafana does. One that `choices` lacks has the value for "All".
pub fn expand(dashboard: &Value, query: &Value, choices: &[(&str, &str)]) -> String {
    let variables = dashboard["templating"]["list"].as_array().unwrap().iter();
    let all = variables.filter_map(|v| Some((v["name"].as_str()?, v["allValue"].as_str()?)));
    let values = choices.iter().copied().chain(all).chain([("__rate_interval", "10s")]);
    let fill = |query: String, (name, value)| query.replace(&format!("${name}"), value);
    values.fold(query.as_str().unwrap().into(), fill)
}

/// Returns each of the dashboard's queries that gives no value or no number, with these variables.
pub fn queries_without_data(prometheus: &Prometheus, choices: &[(&str, &str)]) -> Vec<String> {
    let (dashboard, mut empty) = (dashboard(), Vec::new());
    for variable in &dashboard["templating"]["list"].as_array().unwrap()[1..] {
        let query = expand(&dashboard, &variable["query"], choices);
        let arguments = query.strip_prefix("label_values(").and_then(|rest| rest.strip_suffix(')'));
        let (series, label) = arguments.and_then(|both| both.rsplit_once(", ")).unwrap();
        let values = prometheus.get(&format!("label/{label}/values"), &[("match[]", series)]);
        empty.extend(values[0].is_null().then_some(query));
    }
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let [start, end] = [now - 300, now].map(|seconds| seconds.to_string());
    let panels = dashboard["panels"].as_array().unwrap().iter().filter(|p| p["type"] != "row");
    for target in panels.flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let query = expand(&dashboard, &target["expr"], choices);
        let samples: Vec<Value> = if target["instant"] == true {
            prometheus.query(&query).iter().map(|series| series["value"].clone()).collect()
        } else {
            let range = [("query", &*query), ("start", &start), ("end", &end), ("step", "2")];
            let all = prometheus.get("query_range", &range)["result"].take();
            let all = all.as_array().unwrap().iter();
            all.flat_map(|series| series["values"].as_array().unwrap().clone()).collect()
        };
        empty.extend((!samples.iter().any(|sample| number(sample).is_finite())).then_some(query));
    }
    empty
}

/// Reads a sample, which is a pair of a time and a number in a string.
pub fn number(sample: &Value) -> f64 {
    sample[1].as_str().unwrap().parse().unwrap()
}
