//! Draws a bar chart, with one panel for each row that has a target and kube-proxy's figures.

use super::{contender::Balancer, figure::count, report::Row};

const COLUMNS: usize = 2;
const PANEL_WIDTH: usize = 490;
const PANEL_HEIGHT: usize = 100;
const MARGIN: usize = 16;
const BAR_START: usize = 64;
const LONGEST_BAR: f64 = 280.0;

pub fn draw(rows: &[Row]) -> String {
    let rows =
        Vec::from_iter(rows.iter().filter(|row| row.target.is_some() && row.figures.len() > 1));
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
