//! The edge platforms' API proxies, which listen on each node's loopback.
//!
//! `yurt_hub` and `kubeedge` have stand-ins for them, which share `exchange` and `objects`.
//! `kubeedge` can also run KubeEdge's own programs.

mod exchange;
mod kubeedge;
mod objects;
mod yurt_hub;

pub use kubeedge::{CloudCore, EdgeCore, KubeEdge};
pub(crate) use yurt_hub::YurtHub;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Platform {
    /// YurtHub up to OpenYurt 1.5.
    YurtHub,
    /// YurtHub from OpenYurt 1.6, which serves Services and EndpointSlices from a multiplexer.
    YurtHubMultiplexer,
    MetaServer,
}

impl Platform {
    /// Returns the platform that `LAB_PLATFORM` names, which every site of this run is then behind.
    pub(crate) fn of_this_run() -> Option<Self> {
        Some(match &*std::env::var("LAB_PLATFORM").ok()? {
            "yurthub-1.5" => Self::YurtHub,
            "yurthub-1.6" => Self::YurtHubMultiplexer,
            "metaserver" => Self::MetaServer,
            other => panic!("{other} is no platform"),
        })
    }

    pub fn address(self) -> &'static str {
        match self {
            Self::YurtHub | Self::YurtHubMultiplexer => "127.0.0.1:10261",
            Self::MetaServer => "127.0.0.1:10550",
        }
    }
}

/// What a scenario can do to the API proxy of one node.
pub trait PlatformProxy: Send + Sync {
    /// Cuts the link to the cloud. Open watches stay open, but get no more events.
    fn go_offline(&self);
    /// Restores the link. EdgeCore uses it only at its next attempt, up to 30 s later.
    fn go_online(&self);
    fn lose_store(&self);
}

pub(crate) enum NodeProxy {
    YurtHub(YurtHub),
    EdgeCore(Box<dyn EdgeCore>),
}
