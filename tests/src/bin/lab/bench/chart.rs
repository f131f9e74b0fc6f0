//! Draws a bar chart, with one panel for each of the figures that matter most.

use super::{contender::Balancer, figure::count, report::Row};

/// The measure and the number of Services of each panel.
const PANELS: [(&str, u32); 6] = [
    ("Resident memory", 10_000),
    ("Start until every Service answers", 10_000),
    ("A new Service answers", 10_000),
    ("TCP connect, local backend", 10_000),
    ("A packet of a busy TCP connection, to the better kube-proxy", 100),
    ("A packet at the holder of a pool's address, to the better kube-proxy", 100),
];
const COLUMNS: usize = 2;
const PANEL_WIDTH: usize = 560;
const PANEL_HEIGHT: usize = 100;
const MARGIN: usize = 16;
const BAR_START: usize = 64;
const LONGEST_BAR: f64 = 280.0;

pub fn draw(rows: &[Row]) -> String {
    let find = |case| rows.iter().find(|row| (&*row.measure, row.services) == case);
    let rows = PANELS.map(|case| find(case).unwrap_or_else(|| panic!("no row has {case:?}")));
    let width = MARGIN + COLUMNS * PANEL_WIDTH;
    let height = MARGIN + rows.len().div_ceil(COLUMNS) * PANEL_HEIGHT;
    let panels = String::from_iter(rows.iter().enumerate().map(|(index, row)| panel(index, row)));
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">
<title>nearside beside kube-proxy in nftables and iptables mode</title>
<rect width="{width}" height="{height}" fill="#fff"/>
{panels}</svg>
"##
    )
}

fn panel(index: usize, row: &Row) -> String {
    let (x, y) = (MARGIN + index % COLUMNS * PANEL_WIDTH, MARGIN + index / COLUMNS * PANEL_HEIGHT);
    let largest = row.figures.iter().map(|figure| figure.value).fold(0.0, f64::max);
    let bars = Balancer::ALL.iter().zip(&row.figures).enumerate().map(|(line, (&balancer, figure))| {
        let (top, length) = (22 + 20 * line, (LONGEST_BAR * figure.value / largest).max(1.0));
        let colour = if balancer == Balancer::Nearside { "#0969da" } else { "#afb8c1" };
        format!(
            r#"<text y="{baseline}">{}</text><rect x="{BAR_START}" y="{top}" width="{length:.0}" height="15" fill="{colour}"/><text x="{:.0}" y="{baseline}">{}</text>
"#,
            balancer.name(),
            BAR_START as f64 + length + 6.0,
            row.unit.show(figure.value),
            baseline = top + 12,
        )
    });
    format!(
        r#"<g transform="translate({x} {y})">
<text y="12"><tspan font-weight="bold">{}</tspan>, {} Services</text>
{}</g>
"#,
        row.measure,
        count(row.services),
        String::from_iter(bars),
    )
}
