//! Golden tests of `nearside plan`, from manifests to printed text. To rewrite the expected files,
//! set `UPDATE_GOLDEN=1`.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};

const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden");

/// Runs `nearside plan`, and returns its standard output, standard error and exit code as one text.
fn plan(folder: &Path, arguments: &str) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nearside"));
    let output =
        command.current_dir(folder).arg("plan").args(arguments.split(' ')).output().unwrap();
    let text = [output.stdout, output.stderr].concat();
    format!("{}exit {}\n", String::from_utf8(text).unwrap(), output.status.code().unwrap())
}

/// Runs each `$ nearside plan` line of each `.txt` file, and compares the output with the lines
/// that follow the command.
#[test]
fn transcripts_match() {
    let mut commands = 0;
    for entry in fs::read_dir(GOLDEN).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().unwrap() != "txt" {
            continue;
        }
        let expected = fs::read_to_string(&path).unwrap();
        let calls = expected.lines().filter_map(|line| line.strip_prefix("$ nearside plan "));
        let runs =
            calls.map(|call| format!("$ nearside plan {call}\n{}", plan(GOLDEN.as_ref(), call)));
        let runs: Vec<_> = runs.collect();
        commands += runs.len();
        let actual = runs.join("\n");
        if std::env::var_os("UPDATE_GOLDEN").is_some() {
            fs::write(&path, &actual).unwrap();
        } else {
            assert!(actual == expected, "{} differs. Now:\n{actual}", path.display());
        }
    }
    assert!(commands > 0);
}

#[test]
fn a_service_is_refused_only_past_a_limit() {
    let hosts =
        |count: u32| (1..=count).map(|host| std::net::Ipv4Addr::from_bits(198 << 24 | host));
    for (ports, addresses, ranges, refusal) in [
        (4096, 3, 0, None),
        (4097, 0, 0, Some("4097 ports")),
        (1, 4096, 16, None),
        (1, 4097, 0, Some("4097 external addresses")),
        (4, 4096, 0, Some("16388 pairs of an address and a port")),
        (1, 1, 1000, None),
        (1, 1, 1001, Some("1001 source ranges")),
        (2, 1800, 19, Some("68400 pairs of a frontend and a source range")),
    ] {
        let list = (1..=ports).map(|port| json!({ "name": format!("p{port}"), "port": port }));
        let ranges = Value::from_iter(hosts(ranges).map(|ip| format!("{ip}/32")));
        let ingress = Value::from_iter(hosts(addresses).map(|ip| json!({ "ip": ip })));
        let service = json!({
            "apiVersion": "v1", "kind": "Service", "metadata": { "name": "s" },
            "spec": {
                "type": "LoadBalancer", "clusterIP": "10.96.0.1", "ports": Value::from_iter(list),
                "loadBalancerSourceRanges": ranges,
            },
            "status": { "loadBalancer": { "ingress": ingress } },
        });
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("s.json"), service.to_string()).unwrap();
        let text = plan(folder.path(), "--node-name here --manifests s.json");
        let served = text.lines().filter(|line| line.starts_with("default/s ")).count() as u32;
        assert_eq!(served, if refusal.is_some() { 0 } else { ports * (addresses + 1) });
        let report = refusal.map(|why| format!("Service default/s: refused: it has {why}"));
        assert!(report.is_none_or(|report| text.contains(&report)), "{text}");
    }
}

#[test]
fn a_file_gives_the_same_plan_however_it_was_saved() {
    let clean = fs::read_to_string(Path::new(GOLDEN).join("standard.yaml")).unwrap();
    let objects: Vec<Value> = serde_saphyr::from_str_multiple(&clean).unwrap();
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": objects });
    let lines: Vec<_> = objects.iter().map(Value::to_string).collect();
    let typed_lists = objects.iter().map(|object| {
        let mut item = object.as_object().unwrap().clone();
        let kind = format!("{}List", item.remove("kind").unwrap().as_str().unwrap());
        json!({ "apiVersion": item.remove("apiVersion"), "kind": kind, "items": [item] })
            .to_string()
    });
    let utf16 =
        |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let other_kinds = "---\napiVersion: apps/v1\nkind: Deployment\nmetadata: {name: d}\n\
        ---\napiVersion: apps.openyurt.io/v1beta1\nkind: NodePool\nmetadata: {name: p}\n\
        ---\napiVersion: serving.knative.dev/v1\nkind: Service\nmetadata: {name: dual}\n\
        ---\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: c}\ndata: {80: x, n: .inf}\n";

    let variants: [(&str, Vec<u8>); 14] = [
        (
            "empty-documents.yaml",
            format!("---\n---\n{}---\n", clean.replace("---\n", "---\n# none\n---\n")).into(),
        ),
        ("marked.yaml", format!("\u{feff}{clean}").into()),
        ("concatenated-marks.yaml", clean.replace("---\n", "---\n\u{feff}").into()),
        ("crlf.yml", clean.replace('\n', "\r\n").into()),
        ("latin-1.yaml", [b"# caf\xe9\n", clean.as_bytes()].concat()),
        ("powershell.yaml", utf16(&clean.replace('\n', "\r\n"))),
        ("strangers.yaml", format!("{clean}{other_kinds}").into()),
        ("list.yaml", list.to_string().into()),
        ("list.json", format!("\u{feff}{list:#}").into()),
        ("tabs.json", format!("{list:#}").replace("  ", "\t").into()),
        ("powershell.json", utf16(&list.to_string())),
        ("array.json", json!(objects).to_string().into()),
        ("lines.json", lines.join("\n").into()),
        ("typed-lists.json", typed_lists.collect::<String>().into()),
    ];
    let expected = plan(GOLDEN.as_ref(), "--node-name here --manifests standard.yaml");
    let expected = |name| expected.replace("standard.yaml", &format!("./{name}"));
    for (name, bytes) in variants {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(name), bytes).unwrap();
        assert_eq!(plan(folder.path(), "--node-name here --manifests ."), expected(name), "{name}");
    }
}
