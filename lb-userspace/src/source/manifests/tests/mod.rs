//! Tests of how a folder of manifests behaves through edits, errors and restarts.

mod changes;
mod limits;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
};

use super::*;
use crate::cluster::{Change, Kind, Name, Object, Problem, State};

fn service(name: &str, ip: &str) -> String {
    format!(
        "---\napiVersion: v1\nkind: Service\nmetadata: {{name: {name}}}\n\
         spec: {{clusterIP: {ip}, ports: [{{port: 80}}]}}\n"
    )
}

/// The result of a scan.
struct Outcome {
    changes: Vec<Change>,
    problems: Vec<Problem>,
    /// Each Service that this scan and the earlier ones leave, as the text `NAME IP`.
    services: BTreeSet<String>,
}

fn set<const N: usize>(items: [&str; N]) -> BTreeSet<String> {
    items.map(String::from).into()
}

struct Files {
    directory: tempfile::TempDir,
    folder: Folder,
    served: BTreeMap<Name, Object>,
}

impl Files {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self { folder: Folder::new(directory.path(), None), directory, served: BTreeMap::new() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().canonicalize().unwrap().join(name)
    }

    fn save(&mut self, name: &str, text: &str) -> Outcome {
        fs::write(self.path(name), text).unwrap();
        self.scan()
    }

    fn scan(&mut self) -> Outcome {
        let scan = self.folder.scan(&mut Activity::Written);
        apply(scan, &mut self.served)
    }
}

fn apply(Scan { changes, problems }: Scan, served: &mut BTreeMap<Name, Object>) -> Outcome {
    for change in &changes {
        match change {
            Change::Put(object @ Object::Service(s)) => {
                served.insert(s.name.clone(), object.clone())
            }
            Change::Remove(Kind::Service, name) => served.remove(name),
            _ => None,
        };
    }
    let services = served.values().filter_map(|object| match object {
        Object::Service(s) => Some(format!("{} {}", s.name.parts().1, s.cluster_ips[0])),
        _ => None,
    });
    Outcome { changes, problems, services: services.collect() }
}

#[test]
fn an_edit_that_introduces_an_error_removes_no_object() {
    let mut files = Files::new();
    let [a, b, c] =
        [("a", "10.0.0.1"), ("b", "10.0.0.2"), ("c", "10.0.0.3")].map(|(n, ip)| service(n, ip));
    files.save("s.yaml", &(a + &b + &c));

    let scan = files.save("s.yaml", &(service("a", "10.0.0.9") + &service("b", "10.0.")));
    assert_eq!(scan.services, set(["a 10.0.0.9", "b 10.0.0.2", "c 10.0.0.3"]));
    assert!(scan.problems[1].message.contains("and 1 more keep their last good content"));
    let again = files.folder.scan(&mut Activity::Written);
    assert!(again.changes.is_empty() && again.problems.is_empty());

    assert_eq!(files.save("s.yaml", &b).services, set(["b 10.0.0.2"]));
    let commented_out = files.save("s.yaml", "# nothing\n");
    assert!(!commented_out.changes.is_empty() && commented_out.services.is_empty());
}

#[test]
fn a_lasting_error_does_not_freeze_the_rest_of_its_file() {
    let mut files = Files::new();
    let placeholder = service("dns", "__dns-ip__");
    files.save("s.yaml", &(service("a", "10.0.0.1") + &service("dns", "10.0.0.53")));
    files.save("s.yaml", &(service("a", "10.0.0.1") + &placeholder));
    let scan = files.save("s.yaml", &(service("b", "10.0.0.2") + &placeholder));
    assert_eq!(scan.services, set(["b 10.0.0.2", "dns 10.0.0.53"]));

    // Even after a new error, an old Service is dropped if a current Service has taken its address.
    let scan = files.save("s.yaml", &(service("c", "10.0.0.2") + &service("new", "?")));
    assert_eq!(scan.services, set(["c 10.0.0.2", "dns 10.0.0.53"]));
}

#[test]
fn a_file_that_is_unreadable_at_the_start_is_served_from_its_copy() {
    let [manifests, disk, state] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let (link, target) = (manifests.path().join("s.yaml"), disk.path().join("s.yaml"));
    fs::write(&target, service("a", "10.0.0.1")).unwrap();
    std::os::unix::fs::symlink(&target, &link).unwrap();
    let start = || {
        let mut folder = Folder::new(manifests.path(), Some(LastGood::new(state.path())));
        apply(folder.scan(&mut Activity::None), &mut BTreeMap::new()).services
    };
    assert_eq!(start(), set(["a 10.0.0.1"]));
    fs::remove_file(&target).unwrap();
    assert_eq!([start(), start()], [set(["a 10.0.0.1"]), set(["a 10.0.0.1"])]);
    fs::remove_file(&link).unwrap();
    assert_eq!(start(), set([]));
}

#[test]
fn a_current_definition_beats_a_retained_one() {
    let mut files = Files::new();
    files.save("1.yaml", &service("a", "10.0.0.1"));
    files.save("1.yaml", "{");
    let scan = files.save("2.yaml", &service("a", "10.0.0.2"));
    assert_eq!((scan.services, scan.problems), (set(["a 10.0.0.2"]), vec![]));

    fs::remove_file(files.directory.path().join("2.yaml")).unwrap();
    fs::remove_file(files.directory.path().join("1.yaml")).unwrap();
    assert_eq!(files.save("3.yaml", &service("a", "10.0.0.3")).services, set(["a 10.0.0.3"]));
}

#[test]
fn only_a_differing_redefinition_is_an_error() {
    let mut files = Files::new();
    files.save("1.yaml", &service("a", "10.0.0.1"));
    assert_eq!(files.save("2.yaml", &service("a", "10.0.0.1")).problems, []);
    let scan = files.save("2.yaml", &service("a", "10.0.0.2"));
    assert_eq!(scan.services, set(["a 10.0.0.1"]));
    let problem = scan.problems[0].to_string();
    assert!(
        problem.contains("2.yaml: Service default/a") && problem.contains("1.yaml"),
        "{problem}"
    );
}

fn service_cidr(name: &str, cidrs: &str) -> String {
    format!(
        "---\napiVersion: networking.k8s.io/v1\nkind: ServiceCIDR\nmetadata: {{name: {name}}}\n\
         spec: {{cidrs: [{cidrs}]}}\n"
    )
}

#[test]
fn service_ranges_follow_the_service_cidrs_and_outlast_a_bad_edit() {
    let (mut files, mut state) = (Files::new(), State::new("n1".into(), None));
    let mut save = |text: &str| {
        let changes = files.save("ranges.yaml", text).changes.into_iter();
        let has_changed = changes.fold(false, |any, c| any | state.apply(c, &mut BTreeSet::new()));
        (has_changed, format!("{:?}", state.service_ranges()))
    };
    let first = service_cidr("first", "10.96.0.0/16, 'fd00:96::/112'");
    let both = service_cidr("second", "10.97.0.1/16") + &first;
    assert_eq!(save(&both), (true, "[10.96.0.0/15, fd00:96::/112]".into()));
    assert_eq!(
        save(&both.replace("0.1/16", "0.1/")),
        (false, "[10.96.0.0/15, fd00:96::/112]".into())
    );
    assert_eq!(save(&first), (true, "[10.96.0.0/16, fd00:96::/112]".into()));
    assert_eq!(save("# nothing\n"), (true, "[]".into()));
}

#[test]
fn a_bad_service_cidr_is_reported_by_name_and_field() {
    for (cidrs, expected) in [
        ("", "spec.cidrs: needs one or two ranges"),
        ("10.1.0.0/16, 10.2.0.0/16, 10.3.0.0/16", "spec.cidrs: needs one or two ranges"),
        ("10.96.0.0", r#"spec.cidrs[0]: "10.96.0.0" is not a range"#),
        ("10.96.0.0/16, 10.97.0.0/33", r#"spec.cidrs[1]: "10.97.0.0/33" is not a range"#),
        ("10.96.0.0/0", "spec.cidrs[0]: 0.0.0.0 is a loopback"),
        ("127.0.0.0/8", "spec.cidrs[0]: 127.0.0.0 is a loopback"),
    ] {
        let content = file::parse(Path::new("f.yaml"), service_cidr("r", cidrs).as_bytes());
        let [problem] = &content.problems[..] else { panic!("{cidrs}: {:?}", content.problems) };
        assert!(
            problem.to_string().starts_with(&format!("f.yaml: ServiceCIDR r: {expected}")),
            "{problem}"
        );
        assert_eq!(content.objects, []);
    }
}

#[test]
fn backups_and_hidden_files_are_ignored() {
    let mut files = Files::new();
    for name in ["s.yaml~", ".s.yaml.swp", ".#s.yaml", "._s.yaml", "s.yaml.bak", "README.md"] {
        assert_eq!(files.save(name, "{").problems, []);
    }
    assert_eq!(files.save("S.YML", &service("a", "10.0.0.1")).services, set(["a 10.0.0.1"]));
}

#[test]
fn a_no_break_space_is_named_where_it_may_be_the_cause() {
    let problems = |text: &str| Files::new().save("s.yaml", &text.replace('~', "\u{a0}")).problems;
    let clean = service("a", "10.0.0.1");
    for (text, line) in [
        (clean.replace("kind: ", "kind:~"), 3),
        (format!("# a~remark\n{clean}~~status: {{}}\n"), 7),
    ] {
        let hint = format!("line {line} has a no-break space; type a plain one");
        assert!(problems(&text).iter().any(|problem| problem.message == hint), "{text}");
    }
    assert!(problems(&clean.replace("name: a", "name: a, annotations: {note: 5~km}")).is_empty());
}

#[test]
fn a_corrupted_manifest_never_panics_or_prints_control_characters() {
    let clean = include_bytes!("../../../../tests/golden/standard.yaml");
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..300 {
        let mut bytes = clean[..random.usize(1..clean.len())].to_vec();
        for _ in 0..random.u8(..3) {
            let index = random.usize(..bytes.len());
            bytes[index] = random.u8(..);
        }
        for problem in file::parse(Path::new("f.yaml"), &bytes).problems {
            let line = problem.to_string();
            assert!(line.starts_with("f.yaml: ") && !line.contains(char::is_control), "{line:?}");
        }
    }
}
