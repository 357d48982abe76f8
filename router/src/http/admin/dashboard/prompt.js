// Sends one prompt to several adapters, and streams their responses side by side.

/** A browser opens six connections to a host, and the page's updates need one of them. */
const MAX_PANELS = 4;
const MAX_SUGGESTIONS = 20;
const BASE_MODEL = "__base_model__";

/** Each chosen adapter has a panel: its column, and the AbortController of its running request. */
const panels = new Map();
let knownIds = [];

// An adapter here is an entry of /adapters, or only the `id` that the user typed.
function displayName(adapter) {
  if (adapter.id === BASE_MODEL) return "Base model";
  return modelOf(adapter) + (adapter.tenant ? ` (${adapter.tenant})` : "");
}

function showControls() {
  const isRunning = [...panels.values()].some((panel) => panel.controller);
  byId("run").disabled = isRunning || panels.size === 0;
  byId("stop").disabled = !isRunning;
}

/** Adds a panel for an adapter. At the limit, it replaces the oldest panel. */
function choose(adapter) {
  const key = JSON.stringify([modelOf(adapter), adapter.tenant, adapter.digest]);
  if (panels.has(key)) return;
  if (panels.size === MAX_PANELS) dismiss(panels.keys().next().value);
  const column = fromTemplate("answer");
  const heading = column.querySelector("h3");
  heading.title = heading.textContent = displayName(adapter);
  column.querySelector("button").onclick = () => dismiss(key);
  byId("answers").append(column);
  panels.set(key, { adapter, column, controller: null });
  showControls();
}

function dismiss(key) {
  panels.get(key).controller?.abort();
  panels.get(key).column.remove();
  panels.delete(key);
  showControls();
}

/** Starts the request, and throws if it is served by other weights than the chosen table row's. */
async function send(adapter, signal) {
  const prompt = byId("prompt").value;
  const body = {
    model: modelOf(adapter),
    max_tokens: byId("tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  };
  const messages = [{ role: "user", content: prompt }];
  const options = { tenant: adapter.tenant, signal };
  const response = await (byId("chat").checked
    ? post("v1/chat/completions", { ...body, messages }, options)
    : post("v1/completions", { ...body, prompt }, options));
  // Only uploads have versions to ask for. Any other id may since have been given new weights.
  const digest = response.headers.get("x-adapter-digest");
  if (adapter.digest && digest !== adapter.digest) {
    await response.body.cancel();
    throw new Error(`"${modelOf(adapter)}" now names other weights than those of this row.`);
  }
  return response;
}

async function generate(panel) {
  const [output, footer] = panel.column.querySelectorAll("pre, footer");
  const text = document.createTextNode("");
  const reasoningNode = document.createElement("i");
  const report = (outcome, message) => {
    panel.column.dataset.outcome = outcome;
    write(footer, message);
  };
  output.replaceChildren(text);
  report("waiting", "Waiting…");
  panel.controller = new AbortController();
  showControls();

  const start = performance.now();
  const elapsed = () => duration((performance.now() - start) / 1000);
  let timeToFirstToken;
  let numTokens;
  try {
    const response = await send(panel.adapter, panel.controller.signal);
    for await (const { choices, usage } of chunksOf(response)) {
      timeToFirstToken ??= elapsed();
      numTokens = usage?.completion_tokens;
      const { reasoning, content } = choices[0]?.delta ?? { content: choices[0]?.text };
      if (reasoning && !reasoningNode.isConnected) text.before(reasoningNode, "\n\n");
      reasoningNode.append(reasoning ?? "");
      text.appendData(content ?? "");
      report("streaming", `First token after ${timeToFirstToken}`);
    }
    const tokens = counted(numTokens, "token");
    report("done", `${tokens} in ${elapsed()}, first after ${timeToFirstToken}`);
  } catch (error) {
    if (panel.controller.signal.aborted) report("stopped", "Stopped");
    else report("failed", error.message);
  }
  panel.controller = null;
  showControls();
}

function suggest() {
  const typed = byId("choice").value.toLowerCase();
  const ids = knownIds.filter((id) => id.toLowerCase().includes(typed)).slice(0, MAX_SUGGESTIONS);
  fill(byId("suggestions"), ids, () => new Option(), (option, id) => (option.value = id));
}

byId("choice").oninput = suggest;
byId("choice").onfocus = async () => {
  // A named adapter may be in no tier, and an adapter in a tier may have no name.
  const lists = await Promise.all([getJson("v1/models"), getJson("adapters")]).catch(() => []);
  const adapters = lists.flatMap((list) => list.adapters ?? list.data.slice(1));
  // A typed id is sent without X-Lorabay-Tenant, so suggest no other tenant's adapters.
  const usable = adapters.filter((adapter) => !adapter.error && !adapter.tenant);
  knownIds = [...new Set(usable.map((adapter) => adapter.id))].sort();
  suggest();
};
byId("choose").onsubmit = (event) => {
  event.preventDefault();
  choose({ id: byId("choice").value });
  event.target.reset();
};
byId("ask").onsubmit = (event) => {
  event.preventDefault();
  panels.forEach(generate);
};
byId("stop").onclick = () => panels.forEach((panel) => panel.controller?.abort());
choose({ id: BASE_MODEL });

