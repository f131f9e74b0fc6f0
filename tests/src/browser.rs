//! A headless Chromium in one of the lab's hosts, driven over the DevTools protocol's pipe.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    time::{Duration, Instant},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{Host, Process, eventually, sandbox, wait::WAIT_TIMEOUT};

/// Chromium refuses to run as root with its sandbox, and the lab is always root. The flags after
/// `--no-sandbox` keep it from looking for Google's hosts.
const FLAGS: &str = "--headless --disable-gpu --disable-dev-shm-usage --hide-scrollbars \
    --disable-lcd-text --remote-debugging-pipe --no-sandbox --no-first-run --disable-quic \
    --disable-sync --disable-background-networking --disable-component-update --disable-crash-reporter";
/// Each poll makes the browser lay the page out, so this interval is longer than the lab's usual
/// one.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Screen {
    pub width: u32,
    pub height: u32,
    pub is_dark: bool,
}

impl Screen {
    pub const LAPTOP: Self = Self { width: 1280, height: 720, is_dark: false };
    /// What a small phone's browser has left for the page.
    pub const PHONE: Self = Self { width: 360, height: 600, is_dark: false };

    pub fn dark(self) -> Self {
        Self { is_dark: true, ..self }
    }
}

pub struct Browser {
    pipe: BufReader<UnixStream>,
    /// The DevTools session of the one tab, or null until there is one.
    session: Value,
    calls: u64,
    /// The tab's uncaught exceptions, and what the content security policy has blocked.
    pub errors: Vec<String>,
    /// The address of each request that the tab has made.
    pub requests: Vec<String>,
    process: Process,
}

impl Browser {
    /// Starts a browser that has `host`'s network, and so no route out of the lab.
    pub fn start(host: &Host, screen: Screen) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        let home = sandbox::path(format!("{}-chromium", host.name));
        fs::create_dir_all(&home).unwrap();
        let mut command = host.command("sh");
        // Chromium reads the protocol from descriptor 3, and writes it to descriptor 4.
        command.args(["-c", r#"exec chromium "$@" 3<&0 4>&0 </dev/null"#, "sh"]);
        command.args(FLAGS.split(' ')).arg(format!("--user-data-dir={}", home.display()));
        command.env("HOME", &home).env("TMPDIR", &home).stdin(OwnedFd::from(theirs));
        let process = host.spawn("chromium", &mut command);
        drop(command);
        let (session, calls, errors, requests) = Default::default();
        let mut browser =
            Self { pipe: BufReader::new(ours), session, calls, errors, requests, process };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let tab = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session = browser.call("Target.attachToTarget", tab)["sessionId"].take();
        for domain in ["Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.set_screen(screen);
        browser
    }

    #[track_caller]
    fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut request = json!({ "id": self.calls, "method": method, "params": params });
        if !self.session.is_null() {
            request["sessionId"] = self.session.clone();
        }
        self.pipe.get_mut().write_all(format!("{request}\0").as_bytes()).unwrap();
        loop {
            let mut bytes = Vec::new();
            self.pipe.read_until(0, &mut bytes).expect("Chromium does not answer");
            assert_eq!(bytes.pop(), Some(0), "Chromium has exited");
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            if message["id"] == self.calls {
                assert!(message["error"].is_null(), "{request}: {message}");
                return message["result"].take();
            }
            let params = &message["params"];
            match message["method"].as_str().unwrap_or_default() {
                "Runtime.exceptionThrown" => self.errors.push(params.to_string()),
                // A failed request is no fault of the page, and some scenarios cause one.
                "Log.entryAdded"
                    if params["entry"]["level"] == "error"
                        && params["entry"]["source"] != "network" =>
                {
                    self.errors.push(params.to_string());
                }
                "Network.requestWillBeSent" => {
                    self.requests.push(params["request"]["url"].as_str().unwrap().into());
                }
                _ => {}
            }
        }
    }

    pub fn set_screen(&mut self, Screen { width, height, is_dark }: Screen) {
        let is_phone = width <= Screen::PHONE.width;
        let metrics =
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": is_phone });
        self.call("Emulation.setDeviceMetricsOverride", metrics);
        let scheme = if is_dark { "dark" } else { "light" };
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        self.call("Emulation.setEmulatedMedia", features);
    }

    #[track_caller]
    pub fn open(&mut self, url: &str) {
        let outcome = self.call("Page.navigate", json!({ "url": url }));
        assert!(outcome["errorText"].is_null(), "{outcome}");
    }

    /// Evaluates JavaScript in the tab, and returns its value.
    #[track_caller]
    pub fn eval(&mut self, script: &str) -> Value {
        let mut outcome =
            self.call("Runtime.evaluate", json!({ "expression": script, "returnByValue": true }));
        assert!(outcome["exceptionDetails"].is_null(), "{script}: {outcome}");
        outcome["result"]["value"].take()
    }

    /// Returns the text of each visible element that matches `selector` and passes `test`, which is
    /// JavaScript about its rectangle `box`.
    fn texts_where(&mut self, selector: &str, test: &str) -> Vec<String> {
        let script = format!(
            "[...document.querySelectorAll({})]
                .filter((one) => one.checkVisibility() && ((box) => {test})(one.getBoundingClientRect()))
                .map((one) => one.innerText.replace(/\\s+/g, ' '))",
            json!(selector)
        );
        serde_json::from_value(self.eval(&script)).unwrap()
    }

    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        self.texts_where(selector, "true")
    }

    /// Waits for an element that has all of `parts` in its text.
    #[track_caller]
    pub fn wait_for(&mut self, selector: &str, parts: &[&str]) {
        self.wait_where(selector, "true", parts);
    }

    /// Works like [`Self::wait_for`], but all of the element must be on the screen.
    #[track_caller]
    pub fn wait_on_screen(&mut self, selector: &str, parts: &[&str]) {
        let test = "box.top >= 0 && box.bottom <= innerHeight && box.right <= innerWidth";
        self.wait_where(selector, test, parts);
    }

    #[track_caller]
    fn wait_where(&mut self, selector: &str, test: &str, parts: &[&str]) {
        eventually(&format!("{parts:?} in {selector}"), || {
            let texts = self.texts_where(selector, test);
            if texts.iter().any(|text| parts.iter().all(|part| text.contains(part))) {
                return Ok(());
            }
            std::thread::sleep(POLL_INTERVAL);
            Err((texts, self.errors.clone()))
        });
    }

    /// Scrolls to an element, and clicks its middle with the mouse.
    #[track_caller]
    pub fn click(&mut self, selector: &str) {
        let mut event = self.eval(&format!(
            "{{ const element = document.querySelector({});
                element.scrollIntoView({{ block: 'center' }});
                const box = element.getBoundingClientRect();
                ({{ x: box.x + box.width / 2, y: box.y + box.height / 2, button: 'left', clickCount: 1 }}) }}",
            json!(selector)
        ));
        for kind in ["mousePressed", "mouseReleased"] {
            event["type"] = kind.into();
            self.call("Input.dispatchMouseEvent", event.clone());
        }
    }

    /// Types into the element that has the focus.
    pub fn type_text(&mut self, text: &str) {
        self.call("Input.insertText", json!({ "text": text }));
    }

    /// Saves what is on the screen as a PNG file.
    pub fn screenshot(&mut self, file: &Path) {
        let picture = self.call("Page.captureScreenshot", json!({}));
        fs::write(file, BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap())
            .unwrap();
    }
}

/// Chromium stops when its pipe closes. Unlike a kill, that also waits for its other processes,
/// which would keep the lab's cgroup from being removed.
impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.pipe.get_ref().shutdown(Shutdown::Both);
        let deadline = Instant::now() + WAIT_TIMEOUT;
        while !self.process.has_exited() && Instant::now() < deadline {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
