//! Formats the report as Markdown, and writes it into the manual.

use std::{fs, path::Path, thread};

use super::{
    chart,
    contender::Balancer,
    figure::count,
    packets,
    report::{Report, Row, yes_or_no},
    sizes::WORKLOADS,
};

/// Returns each section's text, with the name that marks the section's place in the page.
pub fn sections(report: &Report) -> Vec<(&'static str, String)> {
    let names = Balancer::ALL.map(Balancer::name).join("|");
    let (mut targets, mut others) = (Vec::new(), Vec::new());
    for row in by_measure(&report.rows) {
        let figure =
            |index| row.figures.get(index).map(|f: &super::figure::Figure| f.show(row.unit));
        let mut cells = vec![row.measure.clone(), count(row.services)];
        cells.extend((0..Balancer::ALL.len()).map(|index| figure(index).unwrap_or_default()));
        match row.verdict() {
            Some((target, holds)) => targets.push([cells, vec![target, yes_or_no(holds)]].concat()),
            None => others.push(cells),
        }
    }
    let tables = [
        ("targets", format!("Measure|Services|{names}|Target|Holds"), &targets),
        ("others", format!("Measure|Services|{names}"), &others),
        ("latencies", format!("Median and p99, in µs|Services|direct|{names}"), &report.latencies),
        ("work", format!("For one second of CPU|direct|{names}"), &report.work),
        ("packets", format!("The node's own cost|{}", packets::HEAD), &report.packets),
        (
            "programs",
            format!("Program|Verified instructions|{}", WORKLOADS.join("|")),
            &report.programs,
        ),
        ("board", "Measure|Confined".into(), &report.board),
        ("growth", "What grows|From and to|CPU|Factor|Peak memory|Factor".into(), &report.growth),
        ("autonomy", "Measure|Slowest|Target|Holds".into(), &report.autonomy),
        ("peers", "Measure|Worst|Target|Holds".into(), &report.peers),
    ];
    let tables = tables.into_iter().filter(|(_, _, rows)| !rows.is_empty());
    let tables = tables.map(|(name, head, rows)| (name, table(&head, rows)));
    [("machine", machine())].into_iter().chain(tables).collect()
}

/// Replaces what stands between `<!-- NAME -->` and `<!-- end -->`, and draws the chart.
pub fn publish(report: &Report, folder: &Path) {
    let pages = ["performance.md", "benchmark.md"].map(|name| folder.join(name));
    let mut texts = pages.each_ref().map(|page| fs::read_to_string(page).unwrap());
    for (name, section) in sections(report) {
        let mark = format!("<!-- {name} -->\n");
        let place = texts.iter_mut().find_map(|text| Some((text.find(&mark)? + mark.len(), text)));
        let (start, text) = place.unwrap_or_else(|| panic!("no page has {mark}"));
        let length = text[start..].find("<!-- end -->").expect("the page lacks an end mark");
        text.replace_range(start..start + length, &format!("\n{section}\n\n"));
    }
    pages.iter().zip(texts).for_each(|(page, text)| fs::write(page, text).unwrap());
    fs::write(folder.join("performance.svg"), chart::draw(&report.rows)).unwrap();
}

/// Sorts the rows so that all sizes of one measure are adjacent.
fn by_measure(rows: &[Row]) -> Vec<&Row> {
    let mut sorted = Vec::from_iter(rows);
    sorted.sort_by_key(|row| rows.iter().position(|first| first.measure == row.measure));
    sorted
}

fn table(head: &str, rows: &[Vec<String>]) -> String {
    let head = Vec::from_iter(head.split('|').map(String::from));
    let line = |cells: &Vec<String>| format!("| {} |", cells.join(" | "));
    let rule = format!("|{}", "---|".repeat(head.len()));
    Vec::from_iter([line(&head), rule].into_iter().chain(rows.iter().map(line))).join("\n")
}

fn machine() -> String {
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap();
    let model =
        processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let kind = if processors.contains(" hypervisor") { "virtual machine" } else { "machine" };
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    format!(
        "Measured on a {kind} with {} cores ({}) and Linux {}.",
        thread::available_parallelism().unwrap(),
        model.map_or(std::env::consts::ARCH, |(_, model)| model),
        Vec::from_iter(release.split('.').take(2)).join("."),
    )
}
