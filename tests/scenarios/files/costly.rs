//! Files and links that would take an unbounded reader minutes or gigabytes.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

use nearside_lab::{at, nearside};
use rustix::fs::{CWD, Mode, mkfifoat};

use super::{WEB, web};
use crate::Stage;

/// The kernel ends `nearside plan` at these limits. The time has room for an unoptimised build.
const LIMITS: [&str; 2] = ["--data=67108864", "--cpu=10"];
const MAX_LINES: usize = 8;

/// Each case is the cause that a message must name, and a function that fills a folder.
type Case = (&'static str, fn(&Path));

fn write(folder: &Path, name: &str, text: impl AsRef<[u8]>) {
    fs::write(folder.join(name), text).unwrap();
}

/// Returns a document in which each level has nine aliases of the level before.
fn nested_aliases(levels: usize) -> String {
    let level = |n| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9));
    format!(
        "---\nkind: ConfigMap\na0: &a0 {{k: v}}\n{}",
        String::from_iter((1..=levels).map(level))
    )
}

fn slice_with(endpoints: &str) -> String {
    format!(
        r#"{{"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {{"name": "x", "labels": {{"kubernetes.io/service-name": "web"}}}},
        "endpoints": [{endpoints} null]}}"#
    )
}

const FILES: [Case; 9] = [
    ("not a single value", |folder| {
        write(folder, "x.json", format!("[{}1]", "1,".repeat(1 << 19)))
    }),
    ("aliases", |folder| write(folder, "x.yaml", nested_aliases(9))),
    ("aliases expand the file", |folder| write(folder, "x.yaml", nested_aliases(4).repeat(300))),
    ("nested too deeply", |folder| {
        write(folder, "x.json", "[".repeat(1 << 19) + &"]".repeat(1 << 19))
    }),
    ("has more than", |folder| {
        write(folder, "x.json", slice_with(&r#"{"":{"":0}},"#.repeat(100_000)))
    }),
    ("has more problems", |folder| write(folder, "x.json", slice_with(&"1,".repeat(99_000)))),
    ("more errors", |folder| write(folder, "x.yaml", "---\na: 1\n".repeat(5000))),
    (r"\u{1b}[2J", |folder| {
        let name = r"\u001b[2J\n".repeat(100_000);
        write(folder, "\x1b[2J.json", format!(r#"{{"metadata": {{"name": "{name}"}}}}"#));
    }),
    ("larger than 16 MiB", |folder| {
        fs::File::create(folder.join("x.yaml")).unwrap().set_len(1 << 32).unwrap();
    }),
];

const LINKS: [Case; 4] = [
    // These 61 links make a billion paths to the last folder.
    ("a link leads to this folder again", |folder| {
        (0..=30).for_each(|n| fs::create_dir(folder.join(format!(".{n}"))).unwrap());
        symlink(".0", folder.join("start")).unwrap();
        for (n, name) in (0..30).flat_map(|n| [(n, "a"), (n, "b")]) {
            symlink(format!("../.{}", n + 1), folder.join(format!(".{n}/{name}"))).unwrap();
        }
    }),
    ("a link leads to this folder again", |folder| symlink(".", folder.join("again")).unwrap()),
    ("Too many levels of symbolic links", |folder| {
        (0..500).for_each(|n| symlink("0.yaml", folder.join(format!("{n}.yaml"))).unwrap());
    }),
    ("not a regular file", |folder| {
        mkfifoat(CWD, folder.join("fifo.yaml"), Mode::RUSR).unwrap();
        symlink("/dev/zero", folder.join("zero.json")).unwrap();
    }),
];

#[test]
fn costly_files_are_reported_briefly_while_other_files_are_served() {
    check(&FILES);
}

#[test]
fn mazes_of_links_and_special_files_are_reported_briefly_while_other_files_are_served() {
    check(&LINKS);
}

fn check(cases: &[Case]) {
    let stage = Stage::new();
    for (index, ((cause, fill), backend)) in
        cases.iter().zip([&stage.a, &stage.b].into_iter().cycle()).enumerate()
    {
        let name = format!("case-{index}");
        let folder = stage.site.file(&name);
        fs::create_dir(&folder).unwrap();
        fill(&folder);

        write(&folder, "web.yaml", web(&[backend]));
        let mut plan = Command::new("prlimit");
        plan.args(LIMITS).arg(nearside()).args(["plan", "--node-name=n1", "--manifests"]);
        let output = plan.arg(&folder).output().unwrap();
        let [table, messages] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        assert!(
            table.contains(WEB) && messages.contains(cause),
            "{name}: {}: {messages}",
            output.status
        );
        assert!(messages.lines().count() <= MAX_LINES && messages.len() < 4000, "{messages}");
        assert!(!messages.contains('\x1b'), "{messages:?}");

        // The agent keeps the earlier cases, and must still follow a file beside them.
        fs::remove_file(folder.join("web.yaml")).unwrap();
        fs::rename(&folder, stage.site.manifests().join(&name)).unwrap();
        stage.node.wait_for_log(&[&format!("{name}/"), cause]);
        write(&stage.site.manifests(), "web.yaml", web(&[backend]));
        stage.client.reaches(at(WEB), &[&backend.name]);
    }
    assert!(stage.node.agent().log().lines().count() < 20 + MAX_LINES * cases.len());
}
