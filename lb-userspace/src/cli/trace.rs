//! `nearside trace`, which prints each choice of a backend, refusal and drop as it happens.

use super::{
    flags::{Output, Trace},
    output::{self, or_dash},
};
use crate::{
    admin::control::{Connection, Request, TraceLine},
    util::text::{Printable, printable_json},
};

pub fn print(Trace { listing, count }: &Trace) -> anyhow::Result<()> {
    let mut agent = Connection::open(
        &listing.inspection.folders.state_dir,
        &Request::Trace(listing.only.clone()),
    )?;
    // The agent's first response only confirms that tracing is on.
    agent.next::<()>()?;
    eprintln!("tracing; a line follows for each new connection, refusal and drop");
    let mut shown = 0;
    while count.is_none_or(|count| shown < count) {
        let traced: TraceLine = agent.next()?;
        let line = match listing.inspection.output {
            Output::Json => printable_json(&serde_json::to_string(&traced)?),
            Output::Table => Printable(line(&traced)).to_string(),
        };
        output::text(&(line + "\n"))?;
        shown += u64::from(traced.frontend.is_some());
    }
    Ok(())
}

fn line(traced: &TraceLine) -> String {
    let TraceLine { outcome, cause, count, .. } = traced;
    let time = traced.time.strftime("%T%.3f");
    let Some(frontend) = traced.frontend else {
        return format!("{time}  {count} decisions came too fast to be shown");
    };
    let process = || format!("{}[{}]", or_dash(traced.command.as_ref()), or_dash(traced.process));
    let client = traced.client.map_or_else(process, |client| client.to_string());
    let [pod, backend_pod] = [&traced.pod, &traced.backend_pod]
        .map(|pod| pod.as_ref().map_or(String::new(), |pod| format!(" ({pod})")));
    let (protocol, service) = (or_dash(traced.protocol.as_ref()), or_dash(traced.service.as_ref()));
    let end = match traced.backend {
        Some(backend) => {
            let [node, tier] = [&traced.node, &traced.tier].map(|name| or_dash(name.as_ref()));
            format!("to {backend}{backend_pod} on {node}, tier {tier}, {cause}")
        }
        None => format!("({cause})"),
    };
    format!("{time}  {client}{pod} -> {frontend}/{protocol}  {service}  {outcome} {end}")
}
