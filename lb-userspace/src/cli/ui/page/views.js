// Turns the pool's overview into elements. The command supplies the text of the faults, and this
// file only lays it out.

import { el } from "./dom.js";

/** @typedef {import("./dom.js").Child} Child */

/** From near to far, which is the order of a bar's parts. */
const TIERS = ["node", "pool", "zone", "label", "hints", "cluster", "mixed", "any"];
/** The tone and the words for each state of a node. */
const HEALTH = {
  healthy: ["good", "healthy"],
  unhealthy: ["error", "not healthy"],
  running: ["good", "running"],
  noAnswer: ["warning", "no answer"],
  noAgent: ["warning", "no agent"],
  down: ["error", "down"],
  unheard: ["warning", "not heard"],
};
/** @type {Record<string, string>} */
const SOURCES = { apiServer: "API server", apiProxy: "API proxy", manifests: "Manifests" };
/** Matches a table in the text of `explain`, from its head to the next blank line. */
const TABLE = /^(ENDPOINT .*\n(?:.+\n)*)/m;
const MAX_ROWS = 6;
const MAX_SERVICES = 500;
const MAX_HELD = 3;

/** @type {(count: number, noun: string) => string} */
const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
/** @type {(tone: string, text: string) => HTMLElement} */
const chip = (tone, text) => el(`span.chip.${tone}`, {}, text);
/** @type {(...parts: (string | false | null)[]) => HTMLElement} */
const note = (...parts) => el("p.note", {}, parts.filter(Boolean).join(" · "));
/** @type {(tier: string, text: string) => HTMLElement} */
const tierLabel = (tier, text) => el(`span.tier.tier-${tier}`, {}, text);
/** @type {(from: Time, to: Time) => string} */
const between = (from, to) => duration((Date.parse(to) - Date.parse(from)) / 1000);
/** @type {(counts: ByTier) => number} */
const total = (counts) => Object.values(counts).reduce((sum, count) => sum + count, 0);

/**
 * @param {number} seconds
 * @returns {string}
 */
function duration(seconds) {
  if (seconds < 120) return `${Math.max(0, Math.floor(seconds))} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.floor(seconds / 3600)} h`;
  return `${Math.floor(seconds / 86400)} days`;
}

/**
 * Shows a time in the reader's time zone, with its date unless that is the date of `now`.
 * @param {Time} time
 * @param {Time} now
 * @returns {string}
 */
function clock(time, now) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date(now).toDateString();
  return date.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "short" });
}

/**
 * @param {Overview} overview
 * @returns {Child[]}
 */
export function heading({ pool, node }) {
  return [
    el("span", {}, pool === null ? "Nodes without a pool" : `Pool ${pool}`),
    el("small", {}, ` seen from ${node}`),
  ];
}

/**
 * @param {Overview} overview
 * @returns {Child[]}
 */
export function findings({ findings, nodes, time }) {
  if (findings.length === 0) {
    const detail = `No fault was found on ${nodes.length === 1 ? "this node" : `any of the ${nodes.length} nodes`}.`;
    return [el("div.finding.good", {}, el("h2", {}, "All is well"), el("p", {}, detail))];
  }
  return findings.map(({ severity, text, since, detail, service }) =>
    el(
      `div.finding.${severity}`,
      { "data-key": text },
      el("h2", {}, text, since && ` since ${clock(since, time)} (${between(since, time)} ago)`),
      el(
        "p",
        {},
        `${detail} `,
        service && el("button.link", { type: "button", "data-show": service }, "Explain"),
      ),
    ),
  );
}

/**
 * Draws the nodes on a line from their source, with a broken link to each one that is offline.
 * @param {Overview} overview
 * @returns {Child[]}
 */
export function nodes(overview) {
  const summaries = overview.nodes.flatMap((node) => node.summary ?? []);
  const sources = new Set(summaries.map(({ source }) => SOURCES[source] ?? source));
  const isOffline = summaries.every((summary) => summary.offline);
  return [
    el(
      `div.source.${isOffline ? "cut" : "linked"}`,
      {},
      [...sources].join(", "),
      isOffline && " cannot be read",
    ),
    el(
      `div.bus.${isOffline ? "cut" : "linked"}`,
      {},
      ...overview.nodes.map((node) => nodeCard(node, overview.time)),
    ),
    !overview.peersEnabled && note("The agent has no --peer-key-file, so it asks no other node."),
  ];
}

/**
 * @param {Member} node
 * @param {Time} now
 * @returns {HTMLElement}
 */
function nodeCard(node, now) {
  const { name, address, version, holds, ejected, summary } = node;
  const [tone, health] = HEALTH[node.health];
  const link = summary ? (summary.offline ? "cut" : "linked") : "unknown";
  const card = el(
    `div.card.${tone}`,
    {},
    el("div.row", {}, el("h3", {}, name), chip(tone, health)),
    note(address, version && `v${version}`),
    note(nodeState(node, now)),
    summary && bar(summary.connections),
    el(
      "div.chips",
      {},
      ...holds.slice(0, MAX_HELD).map((ip) => chip("held", `holds ${ip}`)),
      holds.length > MAX_HELD && chip("held", `${holds.length - MAX_HELD} more`),
      ejected > 0 && chip("warning", `${ejected} ejected`),
    ),
  );
  return el(`div.node.${link}`, { "data-key": name }, card);
}

/**
 * @param {Member} node
 * @param {Time} now
 * @returns {string | null}
 */
function nodeState({ health, since, summary }, now) {
  if (health === "running") return "This release tells no more";
  if (!summary) return since && health !== "noAnswer" ? `Since ${clock(since, now)}` : null;
  const { offline, dataAgeSeconds, connections } = summary;
  if (offline) return offline.since ? `Offline since ${clock(offline.since, now)}` : "Offline";
  const age = dataAgeSeconds === null ? "" : `Data ${duration(dataAgeSeconds)} old · `;
  return age + counted(total(connections), "connection");
}

/**
 * Draws connections as one bar with a part for each tier.
 * @param {ByTier} counts
 * @returns {HTMLElement}
 */
function bar(counts) {
  const tiers = TIERS.filter((tier) => counts[tier]);
  const label = tiers.map((tier) => `${tier} ${counts[tier]}`).join(", ") || "no connections";
  const share = (/** @type {string} */ tier) => (100 * counts[tier]) / total(counts);
  return el(
    "span.bar",
    { role: "img", "aria-label": label, title: label },
    ...tiers.map((tier) => el(`i.tier-${tier}`, { style: `flex-grow: ${share(tier)};` })),
  );
}

/**
 * @param {Overview} overview
 * @param {Choices} choices
 * @returns {Child[]}
 */
export function side({ addresses, ejections, incidents, time }, { expanded }) {
  /** @type {(title: string, rows: HTMLElement[]) => HTMLElement} */
  const list = (title, rows) => {
    const isExpanded = expanded.has(title);
    const label = isExpanded ? "Show fewer" : `Show all ${rows.length}`;
    return el(
      "section.card",
      { "data-key": title },
      el("div.head", {}, el("h2", {}, title)),
      el("ul", {}, ...(isExpanded ? rows : rows.slice(0, MAX_ROWS))),
      rows.length === 0 && note("Nothing has gone wrong so far."),
      rows.length > MAX_ROWS && el("button.link", { type: "button", "data-list": title }, label),
    );
  };
  const start = Math.min(...incidents.map(({ since }) => Date.parse(since)));
  return [
    addresses.length > 0 && list("Addresses", addresses.map(addressRow)),
    ejections.length > 0 && list("Ejected", ejections.map(ejectionRow)),
    list(
      "Timeline",
      incidents.map((incident) => incidentRow(incident, start, time)),
    ),
  ];
}

/**
 * @param {FloatingIp} floatingIp
 * @returns {HTMLElement}
 */
function addressRow({ address, node, services, conflict }) {
  const holder = node === null ? chip("error", "no holder") : chip("held", `on ${node}`);
  return el(
    "li.address",
    { "data-key": address },
    el("div.row", {}, el("code", {}, address), holder),
    note(services.join(", "), conflict && `device ${conflict} answers for it`),
  );
}

/**
 * @param {Ejection} ejection
 * @returns {HTMLElement}
 */
function ejectionRow({ backend, service, node, degraded, cause, reportedBy }) {
  return el(
    "li.ejection",
    { "data-key": backend },
    el("div.row", {}, el("code", {}, backend), chip("warning", degraded ? "degraded" : "ejected")),
    el("p", {}, cause),
    note(service, node && `on ${node}`, `seen by ${reportedBy.join(", ")}`),
  );
}

/**
 * @param {Incident} incident
 * @param {number} start The left end of the time axis, whose right end is `now`.
 * @param {Time} now
 * @returns {HTMLElement}
 */
function incidentRow({ kind, subject, text, since, until, times, reportedBy }, start, now) {
  const length = Math.max(Date.parse(now) - start, 1);
  const [from, to] = [since, until ?? now].map((at) => (100 * (Date.parse(at) - start)) / length);
  const isInstant = kind === "addressMoved";
  const tone = until === null ? "error" : isInstant ? "held" : "past";
  const span = until === null ? `${between(since, now)} so far` : between(since, until);
  return el(
    `li.incident.${tone}`,
    { "data-key": `${kind} ${subject}` },
    el("div.row", {}, el("span", {}, text), el("time", {}, clock(since, now))),
    el("span.span", {}, el("i", { style: `--from: ${from}%; --to: ${to}%;` })),
    note(!isInstant && span, times > 1 && `${times} times`, `seen by ${reportedBy.join(", ")}`),
  );
}

/**
 * @param {Service[]} all
 * @param {Overview} overview
 * @param {Choices} choices
 * @returns {Child[]}
 */
export function services(all, overview, { filter, explanations }) {
  const problems = new Map(overview.problems.map(({ service, text }) => [service, text]));
  const matching = all.filter(({ name, frontend, tiers }) =>
    `${name} ${frontend} ${tiers.join(" ") || "no backend"}`.includes(filter),
  );
  // A Service that was opened from a finding may have no frontend, and so no row of its own.
  const shown = matching.filter(
    ({ name }, index) => index < MAX_SERVICES || explanations.has(name),
  );
  for (const name of explanations.keys()) {
    if (name.includes(filter) && !all.some((service) => service.name === name)) {
      shown.unshift({ name, frontend: "", frontends: 0, backends: 0, tiers: [], connections: {} });
    }
  }
  /** @type {ByTier} */
  const sums = {};
  for (const [tier, count] of matching.flatMap(({ connections }) => Object.entries(connections))) {
    sums[tier] = (sums[tier] ?? 0) + count;
  }
  const legend = TIERS.filter((tier) => sums[tier]).map((tier) =>
    tierLabel(tier, `${tier} ${Math.round((100 * sums[tier]) / total(sums))}%`),
  );
  const connections = `${counted(total(sums), "connection")} from ${overview.node}, by tier`;
  return [
    el(
      "div.totals",
      {},
      note(counted(matching.length, "Service"), connections),
      bar(sums),
      el("div.chips", {}, ...legend),
    ),
    el(
      "ul",
      {},
      ...shown.map((one) => serviceRow(one, problems.get(one.name), explanations.get(one.name))),
    ),
    matching.length > shown.length && note("Use the filter to find the other Services."),
  ];
}

/**
 * @param {Service} service
 * @param {string | undefined} problem
 * @param {string | undefined} explanation
 * @returns {HTMLElement}
 */
function serviceRow(service, problem, explanation) {
  const { name, frontend, frontends, backends, tiers, connections } = service;
  const isOpen = explanation !== undefined;
  const slash = name.indexOf("/") + 1;
  const count = total(connections);
  const summary = el(
    "button",
    { type: "button", "data-toggle": name, "aria-expanded": `${isOpen}` },
    el("span.name", {}, el("span.note", {}, name.slice(0, slash)), name.slice(slash)),
    el(
      "span.chips",
      {},
      ...tiers.map((tier) => tierLabel(tier, tier)),
      backends > 0
        ? el("span.note", {}, counted(backends, "backend"))
        : chip("error", "no backend"),
    ),
    el("span.note", {}, frontend, frontends > 1 && ` + ${frontends - 1} more`),
    el("span.traffic", {}, bar(connections), el("span.note", {}, count.toLocaleString())),
  );
  return el(
    "li.service",
    { "data-key": name },
    summary,
    problem && el("p.problem", {}, problem),
    isOpen && el("div.explain", {}, ...explanation.split(TABLE).map(explanationPart)),
  );
}

/**
 * On a narrow screen, sentences wrap. A table keeps its columns, and scrolls sideways instead.
 * @param {string} text
 * @returns {HTMLElement}
 */
function explanationPart(text) {
  return TABLE.test(text) ? el("pre.table", { tabindex: "0" }, text) : el("pre", {}, text);
}
