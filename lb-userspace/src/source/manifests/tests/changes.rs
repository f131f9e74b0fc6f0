//! Tests that a change to one file touches only that file, and still gives what a fresh start
//! gives.

use super::{super::folder::Observer, *};

/// Records the files that a scan looks at.
#[derive(Default)]
struct Looks(BTreeSet<PathBuf>);

impl Observer for Looks {
    fn activity(&mut self, file: &Path) -> Activity {
        self.0.insert(file.into());
        Activity::Written
    }
}

fn slice(name: &str, service: &str) -> String {
    format!(
        "---\napiVersion: discovery.k8s.io/v1\nkind: EndpointSlice\naddressType: IPv4\n\
         metadata: {{name: {name}, labels: {{kubernetes.io/service-name: {service}}}}}\n"
    )
}

#[test]
fn writing_one_of_many_files_reads_and_changes_only_that_file() {
    let mut files = Files::new();
    for n in 1..100 {
        fs::write(
            files.path(&format!("{n}.yaml")),
            service(&format!("s{n}"), &format!("10.0.0.{n}")),
        )
        .unwrap();
    }
    assert_eq!(files.scan().services.len(), 99);
    for (name, text) in
        [("7.yaml", service("s7", "10.0.1.7")), ("new.yaml", service("new", "10.0.1.1"))]
    {
        let (draft, path, mut looks) = (files.path("draft"), files.path(name), Looks::default());
        fs::write(&draft, text).unwrap();
        fs::rename(&draft, &path).unwrap();
        let scan = files.folder.scan_changed(&[draft, path.clone()], &mut looks);
        assert!(matches!(scan.changes[..], [Change::Put(_)]), "{:?}", scan.changes);
        assert_eq!(looks.0, [path].into());
    }
}

#[test]
fn a_slice_is_reported_when_another_file_stops_defining_its_service() {
    let mut files = Files::new();
    files.save("service.yaml", &service("a", "10.0.0.1"));
    assert_eq!(files.save("slice.yaml", &slice("a", "a")).problems, []);
    for _ in 0..2 {
        let problems = files.save("service.yaml", "# nothing\n").problems;
        assert_eq!(problems[0].message, "no Service default/a is served");
        assert_eq!(files.save("slice.yaml", &(slice("a", "a") + "# again\n")).problems, []);
        assert_eq!(files.save("service.yaml", &service("a", "10.0.0.1")).problems, []);
    }
}

#[test]
fn a_retained_service_gives_way_to_another_file_and_returns_after_it() {
    let mut files = Files::new();
    files.save("1.yaml", &service("a", "10.0.0.1"));
    files.save("1.yaml", "{");
    assert_eq!(files.save("2.yaml", &service("b", "10.0.0.1")).services, set(["b 10.0.0.1"]));
    assert_eq!(files.save("2.yaml", "# nothing\n").services, set(["a 10.0.0.1"]));
}

#[test]
fn any_series_of_valid_edits_serves_what_a_fresh_start_would() {
    let (mut files, mut random) = (Files::new(), fastrand::Rng::with_seed(4));
    files.scan();
    for _ in 0..200 {
        let path = files.path(&format!("{}.yaml", random.u8(..4)));
        let services = (0..random.u8(..4)).map(|_| {
            service(&format!("s{}", random.u8(..5)), &format!("10.0.0.{}", random.u8(1..9)))
        });
        fs::write(&path, String::from_iter(services) + "# end\n").unwrap();
        let scan = files.folder.scan_changed(&[path], &mut Activity::Written);
        let mut fresh = BTreeMap::new();
        apply(scan, &mut files.served);
        apply(read(files.directory.path()), &mut fresh);
        assert_eq!(files.served, fresh);
    }
}
