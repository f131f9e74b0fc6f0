//! `nearside check`.

use serde_json::json;

use super::preflight::{self, Grade, Places};
use super::{
    block_on,
    flags::{Check, Output},
    output::{self, Table},
};

pub fn print(Check { machine, inspection }: Check) -> anyhow::Result<bool> {
    let places = Places {
        cgroup: machine.cgroup,
        runtime_socket: machine.runtime_socket,
        pin_dir: inspection.folders.pin_dir,
        state_dir: inspection.folders.state_dir,
    };
    let outcomes = block_on(async { Ok(preflight::all(places).await) })?;
    let is_fit = outcomes.iter().all(|outcome| outcome.result != Grade::Fail);
    match inspection.output {
        Output::Json => output::json(&json!({ "ok": is_fit, "checks": outcomes }))?,
        Output::Table => {
            let mut table = Table::new(["CHECK", "RESULT", "DETAIL"]);
            outcomes.iter().for_each(|f| {
                table.add([&f.name, &format!("{:?}", f.result).to_lowercase(), &f.detail])
            });
            output::text(&table.to_string())?;
        }
    }
    Ok(is_fit)
}
