//! OpenYurt's annotations that hide a Service from some nodes altogether.

use serde::{Deserialize, Serialize};

use super::Node;

const EDGE_LABEL: &str = "openyurt.io/is-edge-worker";

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Presence {
    /// Each entry is a pool's name or `*`. A leading minus excludes rather than includes.
    pub pools: Option<Box<[Box<str>]>>,
    pub is_cloud_only: bool,
}

impl Presence {
    pub const LISTEN: &str = "nodeport.openyurt.io/listen";
    pub const DISCARD: &str = "svc.openyurt.io/discard";
    /// OpenYurt hides this Service from edge nodes even though it has no annotation.
    pub const TUNNEL_SERVICE: &str = "kube-system/x-tunnel-server-internal-svc";

    /// The annotation that keeps the Service off a node in this pool, if one does.
    pub fn hidden_by(&self, node: &Node, pool: Option<&str>) -> Option<&'static str> {
        if self.is_cloud_only && node.label(EDGE_LABEL) == Some("true") {
            return Some(Self::DISCARD);
        }
        let (entries, pool) = (self.pools.as_ref()?, pool?);
        // The first entry that names the pool decides. A wildcard counts only if there is none.
        let mention = entries.iter().find(|entry| entry.strip_prefix('-').unwrap_or(entry) == pool);
        let mention =
            mention.or_else(|| entries.iter().find(|entry| ["*", "-*"].contains(&&***entry)));
        mention.is_none_or(|entry| entry.starts_with('-')).then_some(Self::LISTEN)
    }
}
