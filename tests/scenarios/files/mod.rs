//! How `--manifests` copes with untidy, half-written and broken files.

mod costly;

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::symlink,
    path::Path,
};

use nearside_lab::{Host, Service, at, eventually_eq};
use serde_json::Value;

use crate::{Stage, TARGET_PORT};

const WEB: &str = "10.96.0.81:80";

/// Returns Service `web` and its slice as two YAML documents.
fn web(backends: &[&Host]) -> String {
    let service = Service::new("web", "10.96.0.81").tcp(80, TARGET_PORT);
    format!("{}\n---\n{}\n", Value::from(&service), Value::from(service.slice(backends)))
}

#[test]
fn an_untidy_manifest_is_served_and_its_invalid_placeholder_is_logged() {
    let stage = Stage::new();
    let others = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: web}\n---\n\
        apiVersion: serving.knative.dev/v1\nkind: Service\nmetadata: {name: web}\n---\n\
        apiVersion: v1\nkind: Service\nmetadata: {name: dns}\n\
        spec: {clusterIP: __dns-ip__, ports: [{port: 53}]}\n";
    let text = format!("\u{feff}# site\n---\n---\n{}---\n{others}---\n", web(&[&stage.a]));
    fs::create_dir(stage.site.manifests().join("apps")).unwrap();
    fs::write(stage.site.manifests().join("apps/site.yml"), text.replace('\n', "\r\n")).unwrap();

    stage.client.reaches(at(WEB), &["a"]);
    stage.node.wait_for_log(&["apps/site.yml: Service default/dns: spec.clusterIP", "__dns-ip__"]);
}

#[test]
fn a_half_written_file_keeps_its_last_good_content() {
    let stage = Stage::new();
    write_in_halves(&stage, &stage.site.manifests().join("web.yaml"));
}

#[test]
fn a_half_written_symlink_target_keeps_its_last_good_content() {
    let stage = Stage::new();
    let target = stage.site.file("elsewhere.yaml");
    fs::write(&target, "# empty\n").unwrap();
    symlink(&target, stage.site.manifests().join("web.yaml")).unwrap();
    write_in_halves(&stage, &target);
}

fn write_in_halves(stage: &Stage, path: &Path) {
    fs::write(path, web(&[&stage.a])).unwrap();
    stage.client.reaches(at(WEB), &["a"]);

    // The first half is valid by itself, and has no slice.
    let next = web(&[&stage.b]);
    let (first_half, second_half) = next.split_at(next.find("---").unwrap());
    let mut writer = File::create(path).unwrap();
    writer.write_all(first_half.as_bytes()).unwrap();
    // Another file's change shows that the folder has been scanned since.
    stage.set_backends(&[&stage.b]);
    assert_eq!(stage.client.ask(at(WEB)).unwrap(), "a");

    writer.write_all(second_half.as_bytes()).unwrap();
    drop(writer);
    stage.client.reaches(at(WEB), &["b"]);
}

#[test]
fn a_file_that_no_longer_parses_keeps_its_last_good_content_through_a_restart() {
    let mut stage = Stage::new();
    let path = stage.site.manifests().join("web.yaml");
    fs::write(&path, web(&[&stage.a])).unwrap();
    stage.client.reaches(at(WEB), &["a"]);

    for (broken, complaint) in [(&web(&[&stage.b])[..300], "line"), ("", "empty")] {
        fs::write(&path, broken).unwrap();
        stage.node.wait_for_log(&["ERROR", "web.yaml", complaint]);
        stage.set_backends(&[&stage.b]);
        assert_eq!(stage.client.ask(at(WEB)).unwrap(), "a");

        // Restart with nothing left in the kernel, as after a reboot.
        drop(stage.node.take_agent());
        fs::remove_dir_all(stage.node.pin_dir()).unwrap();
        eventually_eq(|| stage.node.hooks_in_use().len(), 0);
        stage.node.start_agent(&[]);
        assert_eq!(stage.client.ask(at(WEB)).unwrap(), "a");
        stage.set_backends(&[]);
    }

    fs::remove_file(&path).unwrap();
    eventually_eq(|| stage.node.kernel_view().contains_key("10.96.0.81:80/6"), false);
}

#[test]
fn a_mounted_config_map_is_followed() {
    let stage = Stage::new();
    let folder = stage.site.manifests();
    for (version, backend) in [("..1", &stage.a), ("..2", &stage.b)] {
        fs::create_dir(folder.join(version)).unwrap();
        fs::write(folder.join(version).join("web.yaml"), web(&[backend])).unwrap();
        symlink(version, folder.join("..data_tmp")).unwrap();
        fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
        let _ = symlink("..data/web.yaml", folder.join("web.yaml"));
        stage.client.reaches(at(WEB), &[&backend.name]);
    }
    assert!(!stage.node.agent().log().contains("ERROR"));
}

#[test]
fn services_stay_when_the_manifest_folder_vanishes() {
    let stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let (folder, aside) = (stage.site.manifests(), stage.site.file("aside"));
    fs::rename(&folder, &aside).unwrap();
    stage.node.wait_for_log(&["ERROR", "manifests", "No such file"]);
    assert_eq!(stage.client.ask(at(crate::VIP)).unwrap(), "a");

    fs::rename(&aside, &folder).unwrap();
    stage.set_backends(&[&stage.b]);
}

#[test]
fn files_in_a_folder_that_is_moved_away_are_removed_and_return_with_it() {
    let stage = Stage::new();
    let (folder, aside) = (stage.site.manifests().join("apps"), stage.site.file("aside"));
    fs::create_dir(&aside).unwrap();
    fs::write(aside.join("web.yaml"), web(&[&stage.a])).unwrap();
    for _ in 0..2 {
        fs::rename(&aside, &folder).unwrap();
        stage.client.reaches(at(WEB), &["a"]);
        fs::rename(&folder, &aside).unwrap();
        eventually_eq(|| stage.node.kernel_view().contains_key("10.96.0.81:80/6"), false);
    }
}
