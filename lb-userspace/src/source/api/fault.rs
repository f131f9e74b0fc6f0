//! Why a list or a watch stopped.

use std::{error::Error, fmt, time::Duration};

use http::StatusCode;
use serde_json::Value;

/// So that a wild `Retry-After` cannot park the agent.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub enum Fault {
    Connection(String),
    Silence,
    Refused {
        code: u16,
        message: String,
        retry_after: Duration,
    },
    Unreadable(String),
    EmptyList,
    /// A proxy's own list lacks this.
    PartialList(String),
    /// It does not show that the cluster has the resource at all.
    UnprovenList,
}

impl Fault {
    /// The root cause alone, since kube's errors repeat their causes in their own text.
    pub fn connection(error: impl Error + Send + Sync + 'static) -> Self {
        Self::Connection(anyhow::Error::new(error).root_cause().to_string())
    }

    pub fn unreadable(reason: impl ToString) -> Self {
        Self::Unreadable(reason.to_string())
    }

    /// From a `Status` object. The code and `Retry-After` of a response come before its own.
    pub fn refused(status: &Value, code: Option<u16>, retry_after: Option<u64>) -> Self {
        let code = code.or_else(|| status["code"].as_u64()?.try_into().ok()).unwrap_or(500);
        let seconds = retry_after.or(status["details"]["retryAfterSeconds"].as_u64());
        let standard = || StatusCode::from_u16(code).ok()?.canonical_reason();
        let message = status["message"].as_str().or_else(standard).unwrap_or_default();
        Self::Refused {
            code,
            message: message.chars().filter(|c| !c.is_control()).take(300).collect(),
            retry_after: Duration::from_secs(seconds.unwrap_or(0)).min(LONGEST_RETRY_AFTER),
        }
    }

    /// The server has no history from the version asked for: it is too old, or etcd was restored.
    pub fn is_lost_version(&self) -> bool {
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

impl Error for Fault {}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connection(reason) => f.write_str(reason),
            Self::Silence => f.write_str("the server has gone silent"),
            Self::Refused { code, message, .. } => write!(f, "{message} ({code})"),
            Self::Unreadable(reason) => write!(f, "unreadable answer: {reason}"),
            Self::PartialList(name) => write!(f, "the proxy's list lacks {name}, so it is ignored"),
            Self::UnprovenList => f.write_str("the list is empty, or from a proxy's own store"),
            Self::EmptyList => f.write_str(
                "the list is empty and the server lacks even default/kubernetes, so it is ignored",
            ),
        }
    }
}
