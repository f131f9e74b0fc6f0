// Builds elements from text alone, and updates the page in place.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * Makes an element. A string becomes a text node, so nothing from the cluster is parsed as markup.
 * @param {string} name A tag with optional classes, as in "span.chip.bad".
 * @param {Record<string, string>} attributes
 * @param {...Child} children
 * @returns {HTMLElement}
 */
export function el(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes)) set(element, key, value);
  for (const child of children) if (child) element.append(child);
  return element;
}

/**
 * @param {HTMLElement} element
 * @param {string} name
 * @param {string} value
 */
function set(element, name, value) {
  // The content security policy allows a style only through the object model.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

/**
 * Gives `parent` these children, but keeps each old node that stands for the same thing as a new
 * one. Such a node keeps its focus, its selected text and its own scroll position.
 * @param {Node} parent
 * @param {Child[]} children
 */
export function update(parent, children) {
  const wanted = keyed(children.filter((child) => child instanceof Node));
  const present = keyed([...parent.childNodes]);
  // Nodes that have gone are removed first, because moving one of the others would end its focus.
  for (const [key, node] of present) if (!wanted.has(key)) parent.removeChild(node);
  /** @type {Node | null} */
  let next = parent.firstChild;
  for (const [key, model] of wanted) {
    const node = present.get(key) ?? model;
    if (node !== model) copy(model, node);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * Names each node by its `data-key` or its tag, and by how many of that name came before it.
 * @param {Node[]} nodes
 * @returns {Map<string, Node>}
 */
function keyed(nodes) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  return new Map(
    nodes.map((node) => {
      const name = `${node.nodeName} ${node instanceof HTMLElement ? node.dataset.key : ""}`;
      counts.set(name, (counts.get(name) ?? 0) + 1);
      return [`${counts.get(name)} ${name}`, node];
    }),
  );
}

/**
 * @param {Node} model
 * @param {Node} node
 */
function copy(model, node) {
  if (node.isEqualNode(model)) return;
  if (node instanceof HTMLElement && model instanceof HTMLElement) {
    for (const name of node.getAttributeNames()) {
      if (!model.hasAttribute(name)) node.removeAttribute(name);
    }
    for (const { name, value } of model.attributes) set(node, name, value);
    update(node, [...model.childNodes]);
  } else {
    node.nodeValue = model.nodeValue;
  }
}

/**
 * Runs `change`, and keeps what the reader sees in place when something above it grows or shrinks.
 * Not every browser does that by itself. At the top of the page, new faults push the rest down.
 * @param {() => void} change
 */
export function keepingPlace(change) {
  const rows = scrollY > 0 ? [...document.querySelectorAll("[data-key]")] : [];
  const focused = rows.filter((row) => row.contains(document.activeElement));
  const anchor = [...focused.reverse(), ...rows].find((row) => {
    const { top } = row.getBoundingClientRect();
    return top >= 0 && top < innerHeight;
  });
  const before = anchor?.getBoundingClientRect().top ?? 0;
  change();
  const shift = anchor?.isConnected ? anchor.getBoundingClientRect().top - before : 0;
  if (shift) scrollBy(0, shift);
}
