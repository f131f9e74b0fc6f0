//! `nearside flows`, which lists the connections that the packet path has translated.

use lb_common::Tuple;
use serde_json::{Value, json};

use super::{
    flags::{Filtered, Output},
    output::{self, Table, or_dash},
    services::owners,
};
use crate::datapath::{Inspector, Progress, Timeouts};

pub fn print(flags: &Filtered) -> anyhow::Result<()> {
    let folders = &flags.inspection.folders;
    let kernel = Inspector::of_pins(&folders.pin_dir)?;
    let owners = owners(&folders.state_dir)?;
    let (mut flows, mut timeouts) = (Vec::new(), Timeouts::default());
    kernel.each_flow(|flow| {
        let Tuple { source: client, destination: frontend } = flow.original;
        let ends = [client, frontend, flow.reply.source, flow.reply.destination];
        let service = owners.get(&frontend).map(|owner| &owner.service);
        if flags.shows(service, &ends) {
            let (state, idle) = (state(flow.progress()), timeouts.idle_seconds(&flow));
            flows.push((
                service,
                frontend.protocol_name(),
                ends.map(|end| end.socket_addr()),
                state,
                idle,
            ));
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

fn state(progress: Progress) -> &'static str {
    match progress {
        Progress::Unreplied => "unreplied",
        Progress::Replied => "replied",
        Progress::Established => "established",
        Progress::Closing => "closing",
        Progress::Closed => "closed",
    }
}
