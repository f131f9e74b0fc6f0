// Polls the pool's state, and handles the reader's clicks.

import { keepingPlace, update } from "./dom.js";
import * as views from "./views.js";

const INTERVAL_MS = 2000;
const MAX_INTERVAL_MS = 30000;
/** Longer than the command's timeout for the agent, so that the command's error comes first. */
const TIMEOUT_MS = 10000;

/** @type {Overview | undefined} */
let overview;
/** @type {Service[]} */
let services = [];
/** @type {Choices} */
const choices = { filter: "", explanations: new Map(), expanded: new Set() };
/** @type {Map<string, string>} What was known of each open Service when it was last explained. */
const explained = new Map();
/** @type {Map<string, string>} The last error of each route that is failing. */
const failures = new Map();
let updatedAt = new Date();
let needsToken = false;

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
const filterInput = /** @type {HTMLInputElement} */ (byId("filter"));
const tokenInput = /** @type {HTMLInputElement} */ (byId("token"));

/** @param {string} text The token as it was printed or typed, or the whole address. */
function setToken(text) {
  const letters = text.toLowerCase().replace(/^.*#|[^0-9a-z]/g, "");
  sessionStorage.setItem("token", letters.match(/.{1,4}/g)?.join("-") ?? "");
}

/** Takes the token out of the address bar, where a screenshot or a bookmark would have it. */
function takeTokenFromAddress() {
  if (location.hash === "") return;
  setToken(location.hash);
  history.replaceState(null, "", location.pathname);
}

/**
 * @param {string} route
 * @returns {Promise<string>}
 */
async function get(route) {
  const response = await fetch(`api/${route}`, {
    headers: { Authorization: `Bearer ${sessionStorage.getItem("token")}` },
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => {
    throw new Error("nearside ui has stopped, or the connection to it is lost");
  });
  needsToken = response.status === 401;
  const text = await response.text();
  if (!response.ok) throw new Error(text.trim());
  return text;
}

/** @type {(error: unknown) => string} */
const messageOf = (error) => (error instanceof Error ? error.message : `${error}`);

/**
 * Fetches a route for as long as the page is open and visible, one request at a time.
 * @param {string} route
 * @param {(text: string) => void} take
 * @param {number} restFactor The shortest pause after a request, as a multiple of its duration.
 */
async function follow(route, take, restFactor) {
  for (;;) {
    let rest = INTERVAL_MS;
    if (!document.hidden) {
      const started = performance.now();
      try {
        take(await get(route));
        failures.delete(route);
        rest = Math.max(rest, restFactor * (performance.now() - started));
      } catch (error) {
        failures.set(route, messageOf(error));
      }
      render();
      if (failures.size === 0) refreshExplanations();
    }
    await new Promise((resolve) => setTimeout(resolve, Math.min(rest, MAX_INTERVAL_MS)));
  }
}

/** Explains a Service again only after a change, since `explain` may query the API server. */
function refreshExplanations() {
  for (const name of choices.explanations.keys()) {
    const known = JSON.stringify([
      { ...services.find((service) => service.name === name), connections: null },
      overview?.findings.map(({ text }) => text),
      overview?.addresses,
      overview?.ejections.filter(({ service }) => service === name),
    ]);
    if (explained.get(name) === known) continue;
    explained.set(name, known);
    get(`explain/${name}`)
      .catch((error) => {
        explained.set(name, "failed");
        return messageOf(error);
      })
      .then((text) => {
        if (![known, "failed"].includes(explained.get(name) ?? "")) return;
        choices.explanations.set(name, text);
        render();
      });
  }
}

function render() {
  const failure = failures.get("pool") ?? failures.get("services");
  const isLost = failures.has("pool");
  const shownFrom =
    overview && isLost ? ` This is the pool at ${updatedAt.toLocaleTimeString()}.` : "";
  const what = isLost ? "Lost the agent" : "Cannot read the Services";
  const warning = failure === undefined || needsToken ? "" : `${what}: ${failure}.${shownFrom}`;
  keepingPlace(() => {
    // A screen reader would repeat the alert each time that its text was set.
    if (byId("lost").textContent !== warning) byId("lost").textContent = warning;
    byId("lost").hidden = warning === "";
    byId("live").textContent = isLost ? "Not live" : "Live";
    byId("live").className = `chip ${isLost ? "error" : "good"}`;
    byId("login").hidden = !needsToken;
    byId("main").hidden = needsToken || overview === undefined;
    byId("main").classList.toggle("stale", isLost);
    if (overview === undefined) return;
    const faults = overview.findings.length > 0 ? `(${overview.findings.length}) ` : "";
    document.title = `${isLost ? "(not live) " : faults}${overview.pool ?? overview.node} · nearside`;
    update(byId("heading"), views.heading(overview));
    update(byId("findings"), views.findings(overview));
    update(byId("nodes"), views.nodes(overview));
    update(byId("side"), views.side(overview, choices));
    update(byId("services"), views.services(services, overview, choices));
  });
}

/** @param {string} name */
function openService(name) {
  if (!choices.explanations.has(name)) choices.explanations.set(name, "Asking the agent…");
  refreshExplanations();
}

byId("main").addEventListener("click", ({ target }) => {
  const button = target instanceof Element ? target.closest("button") : null;
  if (button === null) return;
  const { toggle, show, list } = button.dataset;
  if (list && !choices.expanded.delete(list)) choices.expanded.add(list);
  if (toggle && choices.explanations.delete(toggle)) explained.delete(toggle);
  else if (toggle) openService(toggle);
  if (show) {
    choices.filter = filterInput.value = "";
    openService(show);
  }
  render();
  const row = show && document.querySelector(`[data-toggle="${CSS.escape(show)}"]`);
  if (row instanceof HTMLElement) {
    row.scrollIntoView();
    row.focus();
  }
});

filterInput.addEventListener("input", () => {
  choices.filter = filterInput.value.trim().toLowerCase();
  render();
});

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(tokenInput.value);
  location.reload();
});

addEventListener("hashchange", takeTokenFromAddress);
takeTokenFromAddress();
follow(
  "pool",
  (text) => {
    overview = JSON.parse(text);
    updatedAt = new Date();
  },
  0,
);
// Listing thousands of Services takes the node some time, so the pause is nine times as long.
follow(
  "services",
  (text) => {
    services = JSON.parse(text);
  },
  9,
);
