//! nearside beside the real kube-proxy, online and offline, with backends that fail in many ways.
//!
//! Each balancer has a pool of its own. Both get the same Services, faults and requests. The
//! results form the table in `docs/failing-backends.md`, and the cells of one column run at once.

mod backend;
mod cell;
mod client;
mod side;
mod trial;

use std::{io::Write, thread, time::Instant};

use cell::{Cell, Layout};
use nearside_lab::Site;
use side::Side;
use trial::{FAULT_AT, Tally, Trial, sleep_until};

/// How many standard deviations count as noise. By chance, fewer than one run in fifty then fails.
const NOISE: f64 = 3.5;

#[test]
#[ignore = "long"]
fn nearside_fails_no_more_requests_than_kube_proxy_and_moves_no_session() {
    let seed = std::env::var("LAB_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (site, cells) = (Site::with_api_server(), Cell::all(&mut fastrand::Rng::with_seed(seed)));
    let sides = [Side::with_kube_proxy(&site, &cells), Side::with_nearside(&site, &cells)];
    let trials = cells.iter().map(|&cell| sides.each_ref().map(|s| Trial::create(&site, s, cell)));
    let trials = Vec::from_iter(trials);
    for trials in trials.chunks(14) {
        thread::scope(|scope| {
            trials.iter().flatten().for_each(|trial| _ = scope.spawn(|| trial.wait_until_served()));
        });
    }

    for is_online in [true, false] {
        if !is_online {
            site.api_server().stop();
            sides[1].members.iter().for_each(|member| member.node.wait_for_log(&["cannot watch"]));
        }
        for layout in Layout::ALL {
            let is_due = |cell: &Cell| (cell.is_online, cell.layout) == (is_online, layout);
            let cells = Vec::from_iter(cells.iter().copied().filter(is_due));
            let due = trials.iter().flatten().filter(|trial| is_due(&trial.cell));
            let due = Vec::from_iter(due.map(|trial| (trial, trial.prepare(seed))));
            let start = Instant::now();
            thread::scope(|scope| {
                due.into_iter().for_each(|(trial, requests)| trial.spawn(scope, requests, start));
                sleep_until(start + FAULT_AT);
                for (node, member) in sides.iter().flat_map(|side| side.members.iter().enumerate())
                {
                    member.start_losses(node, &cells);
                }
            });
        }
    }

    let tallies =
        trials.iter().map(|pair| pair.each_ref().map(|trial| *trial.tally.lock().unwrap()));
    let results = Vec::from_iter(cells.into_iter().zip(tallies));
    // The test harness captures `println!` in a passing test, but not a direct write to stdout.
    std::io::stdout().write_all(table(&results).as_bytes()).unwrap();
    let lost =
        results.iter().filter(|(_, [theirs, ours])| is_worse(theirs, ours) || ours.moved > 0);
    let lost = Vec::from_iter(lost.map(|(cell, tallies)| format!("{cell:?}: {tallies:?}")));
    assert!(lost.is_empty(), "with LAB_SEED={seed}:\n{}", lost.join("\n"));
    for (cell, [theirs, ours]) in &results {
        assert!(
            theirs.requests == ours.requests && ours.requests > 0 && ours.sessions > 0,
            "{cell:?}"
        );
    }
}

/// This is the z-test for two proportions, with the same number of requests on both sides.
fn is_worse(theirs: &Tally, ours: &Tally) -> bool {
    let failed = f64::from(theirs.failed + ours.failed);
    let variance = failed * (1.0 - failed / f64::from(theirs.requests + ours.requests));
    f64::from(ours.failed) > f64::from(theirs.failed) + NOISE * variance.sqrt()
}

/// The table in `docs/failing-backends.md`.
fn table(results: &[(Cell, [Tally; 2])]) -> String {
    let mut table = String::from(
        "\n| Backend | Online, any | Online, nearest | Online, beside it | Offline, any | Offline, nearest \
         | Offline, beside it |\n|---|--:|--:|--:|--:|--:|--:|\n",
    );
    let percent = |tally: &Tally| 100.0 * f64::from(tally.failed) / f64::from(tally.requests);
    for row in results.chunk_by(|(a, _), (b, _)| (a.fault, a.protocol) == (b.fault, b.protocol)) {
        let cells = row.iter().map(|(_, [theirs, ours])| {
            let mark = if is_worse(theirs, ours) { "**" } else { "" };
            format!(" {mark}{:.0} / {:.0}{mark} |", percent(ours), percent(theirs))
        });
        table += &format!("| {} |{}\n", row[0].0, String::from_iter(cells));
    }
    let sum =
        |count: fn(&[Tally; 2]) -> u32| results.iter().map(|(_, pair)| count(pair)).sum::<u32>();
    table
        + &format!(
            "\nOf {} sessions, nearside moved {} off a working backend, and kube-proxy {}.\n",
            sum(|[_, ours]| ours.sessions),
            sum(|[_, ours]| ours.moved),
            sum(|[theirs, _]| theirs.moved),
        )
}
