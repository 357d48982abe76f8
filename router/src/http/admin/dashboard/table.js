// Draws the table of queues: a row for the base model, and then one page of adapters.

const PAGE_ROWS = 10;
const STATES = ["draining", "loading", "resident", "downloading", "failed", "host", "disk"];
const WAIT_REASONS = {
  download_slot: "A turn to download",
  download: "Its download",
  pool: "Room in the pool",
  load: "Its load into the pool",
  drain: "Its next turn: it drains for another",
  kv_blocks: "KV blocks",
  batch: "Room in the batch",
  restart: "The shards' restart",
  resume: "The end of a pause",
};

const reason = ({ error, waiting_for: wait }) => error ?? WAIT_REASONS[wait] ?? wait ?? "";

/** The first click on a column sorts ascending by its key, which puts notable adapters first. */
const SORT_KEYS = {
  id: (adapter) => adapter.id,
  state: (adapter) => STATES.indexOf(adapter.state),
  rank: (adapter) => -adapter.rank,
  bytes: (adapter) => -adapter.bytes,
  running: (adapter) => -adapter.running,
  queued: (adapter) => -adapter.queued,
  reason: (adapter) => reason(adapter) || "~",
};

const view = { adapters: [], page: 0, column: "queued", direction: 1 };

function showRow(row, adapter) {
  const [name, state, ...cells] = row.cells;
  const texts = [
    adapter.rank ? whole(adapter.rank) : "",
    adapter.bytes ? size(adapter.bytes) : "",
    adapter.running ? whole(adapter.running) : "",
    adapter.queued ? whole(adapter.queued) : "",
    reason(adapter),
  ];
  texts.forEach((text, index) => write(cells[index], text));
  write(name, displayName(adapter));
  write(state.firstChild, adapter.pinned && adapter.state === "resident" ? "pinned" : adapter.state);
  name.title = name.textContent;
  cells[4].title = reason(adapter);
  row.dataset.tone = tone(adapter);
  row.querySelector("button").onclick = () => {
    choose(adapter);
    byId("prompt").focus();
  };
}

function matchingAdapters() {
  const typed = byId("filter").value.toLowerCase();
  const state = byId("state").value;
  const by = (column, a, b) => compare(SORT_KEYS[column](a), SORT_KEYS[column](b));
  const tieBreak = (a, b) => by("running", a, b) || by("state", a, b) || by("id", a, b);
  return view.adapters
    .filter((adapter) => displayName(adapter).toLowerCase().includes(typed))
    .filter((adapter) => !state || adapter.state === state)
    .sort((a, b) => view.direction * by(view.column, a, b) || tieBreak(a, b));
}

function showPage(page) {
  const adapters = matchingAdapters();
  const lastPage = Math.max(0, Math.ceil(adapters.length / PAGE_ROWS) - 1);
  view.page = Math.min(page, lastPage);
  const start = view.page * PAGE_ROWS;
  const shown = adapters.slice(start, start + PAGE_ROWS);
  fill(byId("rows"), shown, () => fromTemplate("row"), showRow);

  const range = `${whole(start + 1)}–${whole(start + shown.length)} of ${whole(adapters.length)}`;
  write(byId("range"), shown.length > 0 ? range : "No adapters");
  byId("previous").disabled = view.page === 0;
  byId("next").disabled = view.page === lastPage;
  for (const header of document.querySelectorAll("th[data-sort]")) {
    const isAscending = ["id", "state", "reason"].includes(view.column) === view.direction > 0;
    const order = isAscending ? "ascending" : "descending";
    header.ariaSort = header.dataset.sort === view.column ? order : null;
  }
}

function showQueues({ base, adapters }) {
  view.adapters = adapters;
  const baseRow = { ...base, id: BASE_MODEL, state: "resident" };
  fill(byId("base"), [baseRow], () => fromTemplate("row"), showRow);
  fill(byId("state"), ["", ...STATES], () => new Option(), (option, state) => {
    const count = adapters.filter((adapter) => !state || adapter.state === state).length;
    option.value = state;
    write(option, `${state || "all states"} (${whole(count)})`);
  });
  showPage(view.page);
}

byId("filter").oninput = byId("state").onchange = () => showPage(0);
byId("previous").onclick = () => showPage(view.page - 1);
byId("next").onclick = () => showPage(view.page + 1);
for (const header of document.querySelectorAll("th[data-sort]")) {
  header.onclick = () => {
    view.direction = view.column === header.dataset.sort ? -view.direction : 1;
    view.column = header.dataset.sort;
    showPage(0);
  };
}

