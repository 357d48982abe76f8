// Formats numbers, and writes text into the page. Nothing from the server is ever parsed as HTML.

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

/** Sets a node's text only if it has changed, so that a selection in it survives an update. */
function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Makes `parent` have a child for each item. Children are reused, and so keep focus and clicks. */
function fill(parent, items, create, update) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) parent.append(create());
  items.forEach((item, index) => update(parent.children[index], item));
}

const whole = new Intl.NumberFormat("en").format;
const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${rounded(share * 100)}%`;
const duration = (s) => (s < 1 ? `${rounded(s * 1000)} ms` : `${rounded(s)} s`);

const modelOf = ({ id, version }) => (version ? `${id}@${version}` : id);

function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), units.length - 1);
  return `${rounded(bytes / 1024 ** power)} ${units[power]}`;
}

