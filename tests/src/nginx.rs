//! A real nginx in a pod.

use std::fs;

use crate::{Host, Process, eventually, sandbox};

impl Host {
    /// Starts nginx as a single process on `port` of both address families, and waits until it
    /// listens. `directives` go into its `server` block, such as `return 200 "a\n";`.
    pub fn nginx(&self, port: u16, directives: &str) -> Process {
        let folder = sandbox::path(format!("{}-nginx-{port}", self.name));
        fs::create_dir_all(&folder).unwrap();
        // Debian's build has folders under /var as its defaults, and creates them when it starts.
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path temporary;"))
            .concat();
        let configuration = format!(
            "daemon off; master_process off; pid nginx.pid; error_log stderr;
            events {{ worker_connections 1000; }}
            http {{
                access_log off; keepalive_timeout 1h; keepalive_requests 1000000; {temporary}
                server {{ listen {port}; listen [::]:{port}; {directives} }}
            }}"
        );
        fs::write(folder.join("nginx.conf"), configuration).unwrap();
        let mut command = self.command("nginx");
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder);
        let nginx = self.spawn(&format!("nginx-{port}"), &mut command);
        eventually("nginx listen", || self.connect(([127, 0, 0, 1], port).into()));
        nginx
    }
}
