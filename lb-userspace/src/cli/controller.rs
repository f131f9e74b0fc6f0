//! `nearside controller`, which turns the flags into the pools' policy and runs the controller.

use anyhow::bail;

use super::{flags, run::start_logging};
use crate::{
    controller,
    source::{Source, api},
    util::stop,
};

pub async fn run(flags: flags::Controller) -> anyhow::Result<()> {
    start_logging(flags.log_level, flags.log_format);
    let signal = stop::stop_signal()?;
    let (source, mut planner) = flags.input.resolve(None).await?;
    let Source::Api(config, _) = source else {
        bail!("--manifests: files have no status to write, and the agents need no controller");
    };
    planner.announce_ranges = flags.announce_ranges;
    tracing::info!("listing from {}", config.cluster_url);
    tokio::select! {
        () = controller::run(api::client(&config, None)?, planner.pool_policy()) => {}
        () = signal => {}
    }
    Ok(())
}
