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

/// A tier at its place in a list, as in `node=70`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step<'a> {
    pub tier: &'a Tier,
    /// The percentage of new connections that the tier takes while a later tier has backends.
    /// Without one, it takes all that the earlier tiers have left.
    pub percent: Option<u8>,
}

impl<'a> From<&'a Tier> for Step<'a> {
    fn from(tier: &'a Tier) -> Self {
        Self { tier, percent: None }
    }
}

impl fmt::Display for Step<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.tier)?;
        self.percent.map_or(Ok(()), |percent| write!(f, "={percent}"))
    }
}

/// What follows a tier's name.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
enum Percentage {
    Absent,
    Valid(u8),
    /// An invalid percentage counts as absent, so the tier keeps all traffic and a typo sends none
    /// farther away.
    Invalid(Box<str>),
}

impl Percentage {
    fn read(text: &str) -> Self {
        match text.strip_suffix('%').unwrap_or(text).trim_end().parse() {
            Ok(percent @ 0..=100) => Self::Valid(percent),
            _ => Self::Invalid(text.into()),
        }
    }
}

/// Tiers in order of preference. Without [`Tier::Any`], traffic never leaves them.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(transparent)]
pub struct Locality(List);

/// The variants have no tags, so the snapshot of a plain list is one that release 0.1.0 can read.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(untagged)]
enum List {
    Plain(Box<[Tier]>),
    WithPercentages(Box<ListWithPercentages>),
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
struct ListWithPercentages {
    tiers: Vec<Tier>,
    percentages: Vec<Percentage>,
}

impl Locality {
    pub fn only(tier: Tier) -> Self {
        Self(List::Plain([tier].into()))
    }

    /// Reads a list such as `node=70, pool, any`. `None` if it names no tier.
    pub fn read(text: &str) -> Option<Self> {
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        let read = |item: &str| match item.split_once('=') {
            Some((name, rest)) => (Tier::read(name.trim()), Percentage::read(rest.trim())),
            None => (Tier::read(item), Percentage::Absent),
        };
        let (mut tiers, percentages): (Vec<_>, Vec<_>) =
            items.take(MAX_TIERS + 1).map(read).unzip();
        if let Some(excess) = tiers.get_mut(MAX_TIERS) {
            *excess = Tier::Unknown("...".into());
        }
        let is_plain = percentages.iter().all(|percentage| *percentage == Percentage::Absent);
        (!tiers.is_empty()).then(|| match is_plain {
            true => Self(List::Plain(tiers.into())),
            false => Self(List::WithPercentages(ListWithPercentages { tiers, percentages }.into())),
        })
    }

    pub fn tiers(&self) -> &[Tier] {
        match &self.0 {
            List::Plain(tiers) => tiers,
            List::WithPercentages(list) => &list.tiers,
        }
    }

    fn percentages(&self) -> &[Percentage] {
        match &self.0 {
            List::Plain(_) => &[],
            List::WithPercentages(list) => &list.percentages,
        }
    }

    pub fn steps(&self) -> impl Iterator<Item = Step<'_>> {
        self.tiers().iter().enumerate().map(|(index, tier)| match self.percentages().get(index) {
            Some(&Percentage::Valid(percent)) => Step { tier, percent: Some(percent) },
            _ => tier.into(),
        })
    }

    fn total_percentage(&self) -> u32 {
        self.steps().filter_map(|step| step.percent).map(u32::from).sum()
    }

    /// Says what is wrong with the first bad tier or percentage.
    pub fn complaint(&self) -> Option<String> {
        if self.tiers().len() > MAX_TIERS {
            return Some(format!("only the first {MAX_TIERS} tiers are used"));
        }
        if let Some(tier) = self.tiers().iter().find(|tier| matches!(tier, Tier::Unknown(_))) {
            return Some(format!(
                "unknown tier \"{tier}\"; list node, pool, zone, cluster, any or a label key with \
                 a slash, with commas between them"
            ));
        }
        for (tier, percentage) in self.tiers().iter().zip(self.percentages()) {
            if let Percentage::Invalid(text) = percentage {
                return Some(format!(
                    "the percentage of tier {tier} is {text:?}; write a whole number from 0 to 100"
                ));
            }
        }
        let total = self.total_percentage();
        (total > 100).then(|| format!("the percentages add up to {total}, which is over 100"))
    }

    /// Points out a percentage that is valid, but that the last tier will exceed.
    pub fn remark(&self) -> Option<String> {
        let Step { tier, percent } = self.steps().last()?;
        percent.filter(|_| self.total_percentage() < 100).map(|percent| {
            format!("tier {tier} is the last, so it takes all that is left and not only {percent}%")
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

    fn shown(locality: &Locality) -> String {
        Vec::from_iter(locality.steps().map(|step| step.to_string())).join(",")
    }

    #[test]
    fn percentages_are_read_as_they_are_typed() {
        for text in ["node=70,pool=0,any", " Node = 70 % , POOL=00,any, "] {
            assert_eq!(shown(&text.parse().unwrap()), "node=70,pool=0,any");
        }
    }

    #[test]
    fn a_bad_percentage_is_reported_and_leaves_all_traffic_in_its_tier() {
        for bad in ["", "7o", "-1", "101", "0.7", "70=30", "70%%", "256"] {
            let locality = Locality::read(&format!("node={bad},any")).unwrap();
            assert_eq!(shown(&locality), "node,any");
            assert!(locality.complaint().unwrap().contains(&format!("node is {bad:?}")));
        }
        assert!("node=70,pool=40,any".parse::<Locality>().unwrap_err().contains("up to 110"));
    }

    #[test]
    fn the_snapshot_keeps_percentages_and_the_form_of_a_plain_list() {
        let stored = |text| serde_json::to_string(&Locality::read(text)).unwrap();
        assert_eq!(stored("node,a/b"), r#"["Node",{"Label":"a/b"}]"#);
        for text in ["node,a/b", "node,pool", "node=70,a/b=x,any"] {
            assert_eq!(serde_json::from_str(&stored(text)).ok(), Locality::read(text));
        }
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
