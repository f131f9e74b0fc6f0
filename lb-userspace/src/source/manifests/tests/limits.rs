//! Tests of the limits on a file's cost, on its messages and on the walk through links. The
//! scenarios check the memory and the time that these inputs take.

use std::os::unix::fs::symlink;

use super::*;

fn lines(problems: &[Problem]) -> Vec<String> {
    problems.iter().map(ToString::to_string).collect()
}

#[test]
fn a_costly_file_is_refused_in_one_line_and_keeps_its_last_good_content() {
    let scalar = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a, ".repeat(100));
    let merges = (1..30).map(|n| format!("a{n}: &a{n} {{<<: [*a{0}, *a{0}]}}\n", n - 1));
    let chain = (1..55).map(|n| format!("a{n}: &a{n} {{<<: *a{}, k{n}: v}}\n", n - 1));
    let long = "x".repeat(600_000);
    for (text, cause) in [
        ("x".repeat((4 << 20) + 1), "a value is longer than 4 MiB"),
        ("#".repeat((16 << 20) + 1), "larger than 16 MiB"),
        (scalar, "line 2: aliases expand the file to more than 5 MiB"),
        (format!("a0: &a0 {{k: v}}\n{}", String::from_iter(merges)), "anchors, aliases and keys"),
        (format!("? [{long}, {long}"), "anchors, aliases and keys"),
        (format!("<<: {{a: {long}, b: {long}}}"), "anchors, aliases and keys"),
        (format!("a: &a [&b [{long}]]"), "anchors, aliases and keys"),
        (format!("a0: &a0 {{k: v}}\n{}", String::from_iter(chain)), "anchors, aliases and keys"),
        ("--- &a ~\n".repeat(20_000), "too many documents and anchors"),
        ("- ".repeat(100), "nested more than 64 levels"),
        ("[".repeat(100_000), "line 1"),
        ("[".repeat(20) + &"]".repeat(20), "lists are nested too deeply"),
        ("a: &a [*a]".into(), "line 1"),
    ] {
        let mut files = Files::new();
        files.save("s.yaml", &service("a", "10.0.0.1"));
        let outcome = files.save("s.yaml", &text);
        let lines = lines(&outcome.problems);
        assert!(lines.len() == 2 && lines[0].contains(cause), "{cause}: {lines:?}");
        assert_eq!(outcome.services, set(["a 10.0.0.1"]));
    }
}

#[test]
fn one_anchor_can_serve_hundreds_of_objects() {
    let items = (1..250).map(|n| {
        format!("- {{<<: *head, metadata: {{name: s{n}}}, spec: {{clusterIP: 10.0.0.{n}, ports: *ports}}}}\n")
    });
    let text = "head: &head {apiVersion: v1, kind: Service}\nports: &ports [{port: 80}]\nitems:\n";
    let text = format!("{text}{}kind: List\n", String::from_iter(items));
    let outcome = Files::new().save("s.yaml", &text);
    assert_eq!((outcome.services.len(), outcome.problems), (249, vec![]));
}

#[test]
fn an_oversized_object_alone_is_refused_and_only_if_its_kind_is_used() {
    let object = |kind: &str, name: &str, ip: &str, maps: usize| {
        let (spec, junk) =
            (format!(r#""clusterIP":"{ip}","ports":[{{"port":80}}]"#), "{},".repeat(maps));
        format!(
            r#"{{"apiVersion":"v1","kind":"{kind}","metadata":{{"name":"{name}"}},"spec":{{{spec}}},
            "status":{{"conditions":[{junk}{{}}]}}}}"#
        )
    };
    let mut files = Files::new();
    files.save("s.json", &object("Service", "a", "10.0.0.1", 0));
    let large = object("Service", "a", "10.0.0.9", 30_000) + &object("Pod", "p", "", 30_000);
    files.save("s.json", &(large.clone() + &object("Service", "b", "10.0.0.2", 0)));
    let outcome = files.save("s.json", &(large + &object("Service", "c", "10.0.0.3", 0)));
    assert_eq!(outcome.services, set(["a 10.0.0.1", "c 10.0.0.3"]));
    let lines = lines(&outcome.problems);
    assert!(lines.len() == 2 && lines[0].contains("Service default/a: has more than"), "{lines:?}");
}

#[test]
fn repeated_and_long_problems_take_a_few_short_lines() {
    let text = service("a", &"9".repeat(100_000)) + &"---\nkind: 5\n".repeat(1000);
    let lines = lines(&file::parse(Path::new("f.yaml"), text.as_bytes()).problems);
    assert!(lines[0].len() < 500 && lines[0].ends_with("is not an IP address"), "{}", lines[0]);
    assert_eq!(lines[5..], ["f.yaml: document 6: kind: missing", "f.yaml: and 995 more errors"]);
}

#[test]
fn an_error_that_is_not_shown_still_marks_a_file_as_truncated() {
    let (mut files, old_errors) = (Files::new(), "---\nkind: 5\n".repeat(10));
    files.save("s.yaml", &(old_errors.clone() + &service("a", "10.0.0.1")));
    assert_eq!(
        files.save("s.yaml", &(old_errors + "---\napiVersion: v1\n")).services,
        set(["a 10.0.0.1"])
    );
}

#[test]
fn warnings_never_hide_an_error() {
    let fields = String::from_iter(
        ('a'..='z').flat_map(|a| ('a'..='z').map(move |b| format!("z{a}{b}: 1\n"))),
    );
    let text = service("a", "10.0.0.1") + &fields + &service("b", "?");
    let lines = lines(&file::parse(Path::new("f.yaml"), text.as_bytes()).problems);
    assert!(lines[100].contains("Service default/b: spec.clusterIP"), "{lines:?}");
    assert_eq!(lines[101..], ["f.yaml: and 576 more warnings"]);
}

#[test]
fn a_file_with_many_names_is_read_once_under_its_own() {
    let mut files = Files::new();
    fs::create_dir(files.path("v2")).unwrap();
    symlink("v2", files.path("current")).unwrap();
    symlink("v2/s.yaml", files.path("a.yaml")).unwrap();
    let lines = lines(&files.save("v2/s.yaml", &service("a", "?")).problems);
    assert!(
        lines.len() == 2 && lines[0].contains("current: a link leads to this folder again"),
        "{lines:?}"
    );
    assert!(lines[1].contains("v2/s.yaml: Service default/a"), "{lines:?}");
}

#[test]
fn a_folder_that_is_too_deep_is_reported_and_the_rest_is_read() {
    let mut files = Files::new();
    fs::create_dir_all(files.path(&"d/".repeat(100))).unwrap();
    let outcome = files.save("s.yaml", &service("a", "10.0.0.1"));
    assert_eq!(outcome.services, set(["a 10.0.0.1"]));
    assert_eq!(outcome.problems[0].message, "more than 64 folders deep");
}
