//! The ways in which a request to the API server can fail.

use std::{error::Error, fmt, time::Duration};

use http::StatusCode;
use serde_json::Value;

/// Caps `Retry-After`, so that an absurd value cannot stop the agent from watching for hours.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub enum ApiError {
    Connection(String),
    /// The server sent nothing before the deadline.
    Timeout,
    /// The server answered with an HTTP error, or with an `ERROR` event in a watch.
    Refused {
        code: u16,
        message: String,
        retry_after: Duration,
    },
    /// The response could not be decoded, or was too large.
    Unreadable(String),
    /// The list is empty although no real cluster's is, as when an API proxy has lost its cache.
    EmptyList,
    /// A list from an API proxy's cache lacks the named object, which every complete list has.
    PartialList(String),
    /// An API proxy has answered from its cache, which the agent does not want.
    Offline,
    /// The server is KubeEdge's MetaServer, which must be asked in another way.
    MetaServer,
}

impl ApiError {
    /// Keeps only the root cause, because each of kube's errors repeats its causes in its own text.
    pub fn connection(error: impl Error + Send + Sync + 'static) -> Self {
        Self::Connection(anyhow::Error::new(error).root_cause().to_string())
    }

    pub fn unreadable(reason: impl ToString) -> Self {
        Self::Unreadable(reason.to_string())
    }

    /// Reads a Kubernetes `Status` object. The response's own status code and `Retry-After` header,
    /// if they are given, take precedence over the object's fields.
    pub fn refused(status: &Value, code: Option<u16>, retry_after: Option<u64>) -> Self {
        let code = code.or_else(|| status["code"].as_u64()?.try_into().ok()).unwrap_or(500);
        let seconds = retry_after.or(status["details"]["retryAfterSeconds"].as_u64());
        let standard = || StatusCode::from_u16(code).ok()?.canonical_reason();
        let message = status["message"].as_str().or_else(standard).unwrap_or_default();
        Self::Refused {
            code,
            message: message.chars().filter(|c| !c.is_control()).take(300).collect(),
            retry_after: Duration::from_secs(seconds.unwrap_or(0)).min(MAX_RETRY_AFTER),
        }
    }

    /// Whether the server cannot resume from the requested `resourceVersion`, either because that
    /// version is too old or because etcd was restored from a backup.
    pub fn is_version_expired(&self) -> bool {
        matches!(self, Self::Refused { code, message, .. }
            if *code == 410 || message.contains("Too large resource version"))
    }

    pub fn retry_after(&self) -> Duration {
        match self {
            Self::Refused { retry_after, .. } => *retry_after,
            _ => Duration::ZERO,
        }
    }
}

impl Error for ApiError {}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connection(reason) => f.write_str(reason),
            Self::Timeout => f.write_str("the server has gone silent"),
            Self::Refused { code, message, .. } => write!(f, "{message} ({code})"),
            Self::Unreadable(reason) => write!(f, "unreadable answer: {reason}"),
            Self::PartialList(name) => write!(f, "the proxy's list lacks {name}, so it is ignored"),
            Self::Offline => f.write_str("the API proxy cannot reach the cloud"),
            Self::MetaServer => f.write_str("the server is KubeEdge's MetaServer"),
            Self::EmptyList => {
                f.write_str("the list is empty, which it is in no real cluster, so it is ignored")
            }
        }
    }
}
