//! Moves the open flows of earlier programs into this agent's table.
//!
//! Each table's programs include one that exports a flow in a form that never changes, and it is
//! pinned. So no agent needs to know another release's layout, older or newer.

use std::path::PathBuf;

use anyhow::Context;
use aya::{
    Ebpf,
    maps::{Array, LpmTrie, Map, MapData},
    programs::{SchedClassifier, TestRun, TestRunOptions},
};
use lb_common::{Handed, NEWS_CAPACITY, News, Parcel, Tuple};

use super::{
    Pins, handle, load_program,
    maps::{WriteMap, hash_map},
};

use crate::disk;

pub const EXPORT: &str = "export_flow";
const IMPORT: &str = "import_flow";
const SWEEP: &str = "sweep_flow";

pub struct Handover {
    /// More than one after a crash in an earlier handover.
    exporters: Vec<PathBuf>,
    switch: Array<MapData, u32>,
}

impl Handover {
    /// From here on, a flow works whichever side's programs its packets meet.
    pub fn begin(ebpf: &mut Ebpf, pins: &Pins) -> anyhow::Result<Self> {
        let own = pins.exporter(handle(ebpf, "flows")?.info()?.id());
        let export = load_program(ebpf, EXPORT)?;
        Pins::replace(&own, |draft| Ok(export.pin(draft)?))?;

        let mut exporters = pins.exporters()?;
        exporters.retain(|pin| *pin != own);
        let switch = Map::Array(handle(ebpf, "handover_switch")?).try_into()?;
        let mut handover = Self { exporters, switch };
        if !handover.exporters.is_empty() {
            [IMPORT, SWEEP].iter().try_for_each(|name| load_program(ebpf, name).map(drop))?;
            // If a failed upgrade has left it open, the news are still needed.
            if handover.switch.get(&0, 0)? == 0 {
                forget_news(ebpf)?;
            }
            handover.switch.set(0, 1, 0)?;
            handover.copy(ebpf, false)?;
        }
        Ok(handover)
    }

    /// Call it once the earlier programs are off every device. After an error, call it again.
    pub fn finish(&mut self, ebpf: &mut Ebpf) -> anyhow::Result<()> {
        if !self.exporters.is_empty() {
            let homeless = self.copy(ebpf, true)?;
            let sweep: &mut SchedClassifier = load_program(ebpf, SWEEP)?.try_into()?;
            let mut parcel = Parcel::default();
            while run(sweep, &parcel)?.0 == Parcel::DONE {
                parcel.number += 1;
            }
            let mut lost = 0;
            for parcel in homeless {
                lost += u32::from(!import(ebpf, &parcel)?);
            }
            tracing::info!("took over the open flows of the earlier table");
            if lost > 0 {
                tracing::error!("{lost} flows found no place; raise --max-flows");
            }
        }
        std::mem::take(&mut self.exporters).iter().try_for_each(|pin| disk::remove(pin))?;
        self.switch.set(0, 0, 0)?;
        forget_news(ebpf)
    }

    /// Returns the flows that found no place.
    fn copy(&self, ebpf: &mut Ebpf, is_final: bool) -> anyhow::Result<Vec<Parcel>> {
        let mut homeless = Vec::new();
        for pin in &self.exporters {
            let export = &SchedClassifier::from_pin(pin)?;
            for number in 0.. {
                let request = Parcel { number, ..Parcel::default() };
                match run(export, &request).context("cannot read the earlier flow table")? {
                    (Parcel::DONE, mut parcel) => {
                        parcel.is_final = is_final.into();
                        if !import(ebpf, &parcel)? {
                            homeless.push(parcel);
                        }
                        // Only now, so that a kill cannot lose the flow between the two tables.
                        if is_final {
                            run(export, &parcel)?;
                        }
                    }
                    (Parcel::NOTHING, _) => {}
                    _ => break,
                }
            }
        }
        Ok(homeless)
    }
}

/// Places are tried at random, and a packet may hold one for a moment, so it tries a few times.
fn import(ebpf: &mut Ebpf, parcel: &Parcel) -> anyhow::Result<bool> {
    let program: &mut SchedClassifier = load_program(ebpf, IMPORT)?.try_into()?;
    for _ in 0..3 {
        if run(program, parcel)?.0 == Parcel::DONE {
            return Ok(true);
        }
    }
    Ok(false)
}

fn forget_news(ebpf: &Ebpf) -> anyhow::Result<()> {
    let mut news = hash_map::<Tuple, Handed>(handle(ebpf, "handover")?)?;
    let keys = news.keys().take(NEWS_CAPACITY).collect::<Result<Vec<_>, _>>()?;
    keys.iter().try_for_each(|key| news.delete(key))?;
    let mut order: LpmTrie<_, u32, News> =
        Map::LpmTrie(handle(ebpf, "handover_order")?).try_into()?;
    let turns = order.keys().take(NEWS_CAPACITY).collect::<Result<Vec<_>, _>>()?;
    Ok(turns.iter().try_for_each(|turn| order.remove(turn))?)
}

fn run(program: &SchedClassifier, parcel: &Parcel) -> anyhow::Result<(u32, Parcel)> {
    let mut returned = *parcel;
    let data_in = Some(bytemuck::bytes_of(parcel));
    let data_out = Some(bytemuck::bytes_of_mut(&mut returned));
    let options = TestRunOptions { data_in, data_out, ..TestRunOptions::default() };
    Ok((program.test_run(options)?.return_value, returned))
}
