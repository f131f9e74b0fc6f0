//! `nearside services`, which lists the frontends and backends in the kernel's maps.

use std::{collections::HashMap, path::Path, rc::Rc};

use lb_common::{Address, Counts, Frontend};
use serde_json::{Map, Value, json};

use super::{
    flags::{Filtered, Output},
    output::{self, Table, list, or_dash},
};
use crate::{
    admin::control::{self, NoAgent, Owner, Request, ServiceName},
    cluster::Balance,
    datapath::{ActiveBackends, Inspector},
    plan::{clients, fractions},
    reconcile::Tally,
};

/// A table row shows at most this many of a frontend's backends. The JSON output has all of them.
const MAX_BACKENDS_SHOWN: usize = 4;

/// Asks the agent which Service each frontend belongs to. If no agent runs, the result is empty, so
/// that the kernel's maps can still be listed without names.
pub fn owners(state_dir: &Path) -> anyhow::Result<HashMap<Address, Owner>> {
    let owners = match control::ask::<Vec<Owner>>(state_dir, &Request::Owners) {
        Err(error) if error.is::<NoAgent>() => {
            eprintln!("warning: {error}, so the Services have no names");
            Vec::new()
        }
        outcome => outcome?,
    };
    Ok(owners.into_iter().map(|owner| (bytemuck::cast(owner.frontend), owner)).collect())
}

impl Filtered {
    pub fn shows<'a>(
        &self,
        service: Option<&ServiceName>,
        addresses: impl IntoIterator<Item = &'a Address>,
    ) -> bool {
        self.only.as_ref().is_none_or(|subject| subject.covers(service, addresses))
    }
}

struct Row<'a> {
    owner: Option<&'a Owner>,
    frontend: Address,
    entry: Frontend,
    earlier: Counts,
    backends: Rc<ActiveBackends>,
}

impl Row<'_> {
    fn service(&self) -> Option<&ServiceName> {
        self.owner.map(|owner| &owner.service)
    }

    fn clients(&self) -> &'static str {
        clients(
            &self.frontend,
            self.entry.flags & Frontend::ONLY_OUTSIDE == 0,
            self.entry.flags & (Frontend::HAS_OUTSIDE | Frontend::ONLY_INSIDE) == 0,
        )
    }

    fn tier(&self) -> Option<String> {
        let name =
            Frontend::TIERS.get(usize::from(self.entry.tier)).filter(|_| self.entry.count > 0)?;
        let parts = Frontend::TIERS.into_iter().skip(1).zip(self.entry.tier_percentages);
        let parts = parts.filter(|&(_, percent)| percent > 0);
        let parts = parts.map(|(tier, percent)| format!("{tier}={percent}"));
        Some(parts.reduce(|all, next| all + "," + &next).unwrap_or(name.to_string()))
    }

    fn balance(&self) -> Balance {
        if self.entry.is_hashed == 0 { Balance::Random } else { Balance::ClientHash }
    }

    fn connections(&self) -> impl Iterator<Item = (&'static str, u64)> {
        // The agent also has the counts that did not fit in the pinned map.
        let by_tier = self.owner.and_then(|owner| owner.connections);
        let mut counts =
            Counts { by_tier: by_tier.unwrap_or(self.earlier.by_tier), ..self.earlier };
        Tally::add(&mut counts, &self.entry);
        counts.used_tiers()
    }

    fn to_json(&self) -> Value {
        let ActiveBackends { addresses, shares } = &*self.backends;
        let backends = addresses.iter().zip(fractions(shares, addresses.len()));
        let backends = backends
            .map(|(b, share)| json!({ "address": b.ip_addr(), "port": b.port, "share": share }));
        json!({
            "address": self.frontend.ip_addr(),
            "port": self.frontend.port,
            "protocol": self.frontend.protocol_name(),
            "type": self.owner.map(|owner| &owner.kind),
            "clients": self.clients(),
            "service": self.service(),
            "affinitySeconds": self.entry.affinity_seconds,
            "balance": self.balance().name(),
            "tier": self.tier(),
            "connections": Map::from_iter(self.connections().map(|(tier, count)| (tier.into(), count.into()))),
            "backends": Value::from_iter(backends),
        })
    }
}

pub fn print(flags: &Filtered) -> anyhow::Result<()> {
    let folders = &flags.inspection.folders;
    let kernel = Inspector::of_pins(&folders.pin_dir)?;
    let owners = owners(&folders.state_dir)?;
    let earlier = kernel.earlier_counts()?;
    let rows = kernel.frontends()?.into_iter().map(|(frontend, (entry, backends))| Row {
        owner: owners.get(&frontend),
        frontend,
        entry,
        earlier: earlier.get(&frontend).copied().unwrap_or_default(),
        backends,
    });
    let mut rows: Vec<_> = rows
        .filter(|row| {
            flags.shows(row.service(), row.backends.addresses.iter().chain([&row.frontend]))
        })
        .collect();
    rows.sort_by_key(|row| {
        row.owner.map(|o| (&o.service.namespace, &o.service.name, o.kind != "ClusterIP"))
    });
    if let Output::Json = flags.inspection.output {
        return output::json(
            &json!({ "frontends": Value::from_iter(rows.iter().map(Row::to_json)) }),
        );
    }
    let mut table = Table::new(["SERVICE", "TYPE", "FRONTEND", "TIER", "CONNECTIONS", "BACKENDS"]);
    for row in &rows {
        let ActiveBackends { addresses, shares } = &*row.backends;
        let mut backends = list(output::backends(addresses, shares).take(MAX_BACKENDS_SHOWN));
        if addresses.len() > MAX_BACKENDS_SHOWN {
            backends += &format!(" + {} more", addresses.len() - MAX_BACKENDS_SHOWN);
        }
        if !row.balance().is_random() {
            backends += &format!(" ({})", row.balance().name());
        }
        table.add([
            &or_dash(row.service()),
            &output::kind(&or_dash(row.owner.map(|owner| &owner.kind)), row.clients()),
            &row.frontend,
            &or_dash(row.tier()),
            &list(row.connections().map(|(tier, count)| format!("{tier}={count}"))),
            &backends,
        ]);
    }
    output::text(&table.to_string())
}
