//! Localities, which list the tiers that a Service takes its backends from.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::util::names::is_label_key;

/// The annotation that has asked for a locality. Each edge platform has one of its own.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Annotation {
    Nearside,
    OpenYurt,
    KubeEdge,
    SuperEdge,
}

impl Annotation {
    pub const fn key(self) -> &'static str {
        match self {
            Self::Nearside => "nearside/locality",
            Self::OpenYurt => "openyurt.io/topologyKeys",
            Self::KubeEdge => "apps.kubeedge.io/service-topology",
            Self::SuperEdge => "topologyKeys",
        }
    }
}

/// A group of endpoints, by how near they are to this node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum Tier {
    Node,
    Pool,
    Zone,
    Cluster,
    Any,
    /// The nodes that have the same value for this label as this node.
    Label(Box<str>),
    /// KubeEdge's form of the pool, in which all nodes that have no pool count as one pool.
    NodeGroup,
    /// The nodes that have the same value as this node for any of these labels.
    AnyLabel(Box<[Box<str>]>),
    /// A name that is no tier. It holds no endpoint, so a typo never sends traffic farther away.
    Unknown(Box<str>),
}

pub const MAX_TIERS: usize = 16;

const NAMED: [(&str, Tier); 5] = [
    ("node", Tier::Node),
    ("pool", Tier::Pool),
    ("zone", Tier::Zone),
    ("cluster", Tier::Cluster),
    ("any", Tier::Any),
];

impl Tier {
    /// The name of a built-in tier. `None` for a tier that is given by labels or is unknown.
    pub fn name(&self) -> Option<&'static str> {
        let named = if *self == Self::NodeGroup { &Self::Pool } else { self };
        NAMED.into_iter().find(|(_, tier)| tier == named).map(|(name, _)| name)
    }

    fn read(text: &str) -> Self {
        match NAMED.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text)) {
            Some((_, tier)) => tier,
            None if text.contains('/') && is_label_key(text) => Self::Label(text.into()),
            None => Self::Unknown(text.into()),
        }
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Label(text) | Self::Unknown(text) => write!(f, "{}", text.escape_debug()),
            Self::AnyLabel(keys) => f.write_str(&keys.join("|")),
            named => f.write_str(named.name().unwrap_or_default()),
        }
    }
}

/// Tiers in order of preference. Without [`Tier::Any`], traffic never leaves them.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Locality(Box<[Tier]>);

impl Locality {
    pub fn only(tier: Tier) -> Self {
        Self([tier].into())
    }

    /// Reads a list such as `node, pool, any`. `None` if it names no tier.
    pub fn read(text: &str) -> Option<Self> {
        let names = text.split(',').map(str::trim).filter(|name| !name.is_empty());
        let mut tiers: Box<[Tier]> = names.take(MAX_TIERS + 1).map(Tier::read).collect();
        if let Some(excess) = tiers.get_mut(MAX_TIERS) {
            *excess = Tier::Unknown("...".into());
        }
        (!tiers.is_empty()).then_some(Self(tiers))
    }

    pub fn tiers(&self) -> &[Tier] {
        &self.0
    }

    /// Says what is wrong with the first unknown tier.
    pub fn complaint(&self) -> Option<String> {
        if self.0.len() > MAX_TIERS {
            return Some(format!("only the first {MAX_TIERS} tiers are used"));
        }
        self.0.iter().find(|tier| matches!(tier, Tier::Unknown(_))).map(|tier| {
            format!(
                "unknown tier \"{tier}\"; list node, pool, zone, cluster, any or a label key with \
                 a slash, with commas between them"
            )
        })
    }
}

/// Flags are parsed strictly, since their mistakes can be refused before they affect any traffic.
impl FromStr for Locality {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let locality = Self::read(text).ok_or("name at least one tier")?;
        locality.complaint().map_or(Ok(locality), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_spaces_in_a_locality_do_not_matter() {
        let typed = Locality::read(" Node ,POOL,, example.com/Rack ,\tany\n").unwrap();
        let rack = Tier::Label("example.com/Rack".into());
        assert_eq!(typed.tiers(), [Tier::Node, Tier::Pool, rack, Tier::Any]);
        assert_eq!(typed.complaint(), None);
    }

    #[test]
    fn a_blank_locality_counts_as_none() {
        assert_eq!(Locality::read(" , "), None);
        assert!("".parse::<Locality>().is_err());
    }

    #[test]
    fn a_locality_with_too_many_tiers_is_cut_and_reported() {
        let locality = Locality::read(&("pool,".repeat(40_000) + "any")).unwrap();
        assert!(locality.tiers().len() <= MAX_TIERS + 1 && !locality.tiers().contains(&Tier::Any));
        assert_eq!(locality.complaint().unwrap(), "only the first 16 tiers are used");
    }

    #[test]
    fn text_that_is_no_tier_name_or_label_key_is_an_unknown_tier() {
        for text in ["pol", "node pool", "node;any", "a/", "/b", "a/b/c", "[\"a/b\"]"] {
            assert_eq!(Locality::read(text).unwrap().tiers(), [Tier::Unknown(text.into())]);
            assert!(text.parse::<Locality>().unwrap_err().contains("unknown tier"));
        }
    }
}
