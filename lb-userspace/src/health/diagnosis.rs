//! Says what is wrong with a backend, for the log and for `nearside explain`.

use serde::{Deserialize, Serialize};

use super::{
    degradation::Symptom,
    dial::{Finding, Reply, Request},
    http,
    record::Cause,
};
use crate::plan::Target;

/// The field names appear in the JSON of `explain`, so they must not change.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Diagnosis {
    /// The probe that has failed, such as `HTTP GET /ready`.
    pub probe: Option<String>,
    pub result: Option<Reply>,
    /// The status of the probe's HTTP response.
    pub status: Option<u16>,
    /// The endpoint's node, if the verdict is that of its agent.
    pub reported_by: Option<String>,
    pub message: String,
}

impl Diagnosis {
    fn saying(message: String) -> Self {
        Self { probe: None, result: None, status: None, reported_by: None, message }
    }

    pub fn reported_by(node: &str) -> Self {
        let message = format!("it fails the probes of its own node; run explain on {node}");
        Self { reported_by: Some(node.into()), ..Self::saying(message) }
    }

    pub(super) fn of_ejection(target: &Target, cause: Cause, failure: Option<Finding>) -> Self {
        let Some(Finding { request, reply, status }) = failure else {
            return Self::saying("it had failed a probe before the agent restarted".into());
        };
        let probe = match (request, http::declared_path(target), target.health_page()) {
            (Request::Handshake, ..) => "TCP connect".into(),
            (Request::Datagram, ..) => "empty datagram".into(),
            (Request::Dns, ..) => "DNS query".into(),
            (Request::HealthPage, _, Some((port, path))) => format!("HTTP GET :{port}{path}"),
            (_, Some(path), _) => format!("HTTP GET {path}"),
            (Request::Http | Request::HealthPage, ..) => "HTTP HEAD /".into(),
        };
        let result = match (reply, status) {
            (_, Some(status)) => format!("got status {status}"),
            (Reply::Refuses, _) => "was refused".into(),
            (Reply::Unreachable, _) => "could not reach the pod".into(),
            (Reply::Hangs, _) => "connected, but got no answer".into(),
            (Reply::Fails, _) => "got a bad answer".into(),
            (Reply::Silent | Reply::Answers | Reply::Unknown, _) => "got no answer".into(),
        };
        let occasion = match cause {
            Cause::Client(_) => ", after a client had failed",
            Cause::SameService => ", like another backend of its Service",
            Cause::SameNode => ", like another backend on its node",
            Cause::Routine | Cause::PreviousAgent => "",
        };
        let message = format!("the probe ({probe}) {result}{occasion}");
        Self { probe: Some(probe), result: Some(reply), status, ..Self::saying(message) }
    }

    pub(super) fn of_degradation(symptom: Symptom) -> Self {
        Self::saying(match symptom {
            Symptom::Loss => "it loses requests, and some probes too".into(),
            Symptom::Shedding => "it turns clients away with status 503".into(),
            Symptom::Silence => "it has stopped answering its clients".into(),
        })
    }
}
