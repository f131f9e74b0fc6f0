//! How a frontend's connections are shared among its backends: weights, and the way of picking.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Node;

/// How a new connection picks among the backends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub enum Balance {
    #[default]
    Random,
    /// Every node that has the same backends sends one client address to the same one.
    ClientHash,
}

impl Balance {
    pub const KEY: &str = "nearside/balance";
    pub const ALL: [Self; 2] = [Self::Random, Self::ClientHash];

    pub fn name(self) -> &'static str {
        match self {
            Self::Random => "random",
            Self::ClientHash => "client-hash",
        }
    }

    pub fn is_random(&self) -> bool {
        *self == Self::Random
    }
}

/// The weight of a Node or of an EndpointSlice. An endpoint's weight is the product of the two.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Weight(u16);

impl Weight {
    pub const KEY: &str = "nearside/weight";
    pub const DEFAULT: Self = Self(100);
    const MAX: u16 = 1000;

    /// A bad label counts as absent. Reading it as zero could empty a tier, and so send traffic
    /// farther away.
    pub fn of_node(node: &Node) -> Self {
        node.label(Self::KEY).and_then(|text| text.parse().ok()).unwrap_or_default()
    }

    /// The label selector of the Nodes that may have a weight other than the default.
    pub fn selector() -> String {
        format!("{0},{0}!={1}", Self::KEY, Self::DEFAULT.0)
    }

    pub fn is_default(&self) -> bool {
        *self == Self::DEFAULT
    }

    pub fn times(self, other: Self) -> u32 {
        u32::from(self.0) * u32::from(other.0)
    }
}

impl Default for Weight {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl FromStr for Weight {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().parse().ok().filter(|&number| number <= Self::MAX);
        number.map(Self).ok_or_else(|| {
            let (max, default) = (Self::MAX, Self::DEFAULT.0);
            format!("{text:?} is not a whole number from 0 to {max}, so the weight is {default}")
        })
    }
}
