//! `nearside flows`.

use lb_common::{
    Flow,
    roles::NEW_SOURCE,
    state::{BACKEND_FIN, CLASHED, CLIENT_FIN, CLOSED, ESTABLISHED, REPLIED},
};
use serde_json::{Value, json};

use super::{
    flags::{Filtered, Output},
    output::{self, Table, or_dash},
    services::owners,
};
use crate::datapath::Inspector;

pub fn print(flags: &Filtered) -> anyhow::Result<()> {
    let folders = &flags.inspection.folders;
    let kernel = Inspector::of_pins(&folders.pin_dir)?;
    let owners = owners(&folders.state_dir)?;
    let mut flows = Vec::new();
    kernel.each_flow(|flow, idle| {
        let [client, frontend, inner, backend, source] = flow.ends;
        let service = owners.get(&frontend).map(|owner| &owner.service);
        // A flow whose source is not rewritten as it leaves keeps the one that it has in the stack.
        let seen_as = if flow.roles & NEW_SOURCE == 0 { inner } else { source };
        if flags.shows(service, &flow.ends) {
            let ends = [client, frontend, backend, seen_as].map(|end| end.socket_addr());
            flows.push((service, frontend.protocol_name(), ends, state(flow), idle));
        }
    })?;
    flows.sort();
    if let Output::Json = flags.inspection.output {
        let flows = flows.iter().map(|(service, protocol, [client, frontend, backend, seen_as], state, idle)| {
            json!({
                "service": service, "protocol": protocol, "client": client, "frontend": frontend,
                "backend": backend, "seenAs": seen_as, "state": state, "idleSeconds": idle,
            })
        });
        return output::json(&json!({ "flows": Value::from_iter(flows) }));
    }
    let mut table = Table::new([
        "SERVICE", "PROTOCOL", "CLIENT", "FRONTEND", "BACKEND", "SEEN-AS", "STATE", "IDLE",
    ]);
    for (service, protocol, [client, frontend, backend, seen_as], state, idle) in &flows {
        table.add([
            &or_dash(*service),
            protocol,
            client,
            frontend,
            backend,
            seen_as,
            state,
            &format!("{idle}s"),
        ]);
    }
    output::text(&table.to_string())
}

fn state(flow: &Flow) -> &'static str {
    let names = [
        (CLOSED | CLASHED, "closed"),
        (CLIENT_FIN | BACKEND_FIN, "closing"),
        (ESTABLISHED, "established"),
        (REPLIED, "replied"),
    ];
    names.into_iter().find(|(bits, _)| flow.state & bits != 0).map_or("unreplied", |(_, name)| name)
}
