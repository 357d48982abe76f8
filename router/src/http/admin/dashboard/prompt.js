// One prompt on several adapters, streamed side by side.

/** A browser opens six connections to a host, and the page's updates need one of them. */
const MAX_ANSWERS = 4;
const MAX_SUGGESTIONS = 20;
const BASE_MODEL = "__base_model__";

/** For each chosen adapter, its column and the means to stop its request. */
const answers = new Map();
let knownIds = [];

// An adapter here is an entry of /adapters, or only the `id` that the user typed.
const modelOf = ({ id, version }) => (version ? `${id}@${version}` : id);

function displayName(adapter) {
  if (adapter.id === BASE_MODEL) return "Base model";
  return modelOf(adapter) + (adapter.tenant ? ` (${adapter.tenant})` : "");
}

function showControls() {
  const isRunning = [...answers.values()].some((answer) => answer.request);
  byId("run").disabled = isRunning || answers.size === 0;
  byId("stop").disabled = !isRunning;
}

/** When the columns are full, the oldest makes way. */
function choose(adapter) {
  const key = JSON.stringify([modelOf(adapter), adapter.tenant, adapter.digest]);
  if (answers.has(key)) return;
  if (answers.size === MAX_ANSWERS) dismiss(answers.keys().next().value);
  const column = fromTemplate("answer");
  const heading = column.querySelector("h3");
  heading.title = heading.textContent = displayName(adapter);
  column.querySelector("button").onclick = () => dismiss(key);
  byId("answers").append(column);
  answers.set(key, { adapter, column, request: null });
  showControls();
}

function dismiss(key) {
  answers.get(key).request?.abort();
  answers.get(key).column.remove();
  answers.delete(key);
  showControls();
}

/** Starts the request, and throws if other weights than those of the adapter's row answer it. */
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

async function ask(answer) {
  const [output, footer] = answer.column.querySelectorAll("pre, footer");
  const text = document.createTextNode("");
  const thought = document.createElement("i");
  const report = (outcome, message) => {
    answer.column.dataset.outcome = outcome;
    write(footer, message);
  };
  output.replaceChildren(text);
  report("waiting", "Waiting…");
  answer.request = new AbortController();
  showControls();

  const start = performance.now();
  const elapsed = () => duration((performance.now() - start) / 1000);
  let firstAfter, count;
  try {
    const response = await send(answer.adapter, answer.request.signal);
    for await (const { choices, usage } of chunksOf(response)) {
      firstAfter ??= elapsed();
      count = usage?.completion_tokens;
      const { reasoning, content } = choices[0]?.delta ?? { content: choices[0]?.text };
      if (reasoning && !thought.isConnected) text.before(thought, "\n\n");
      thought.append(reasoning ?? "");
      text.appendData(content ?? "");
      report("streaming", `First token after ${firstAfter}`);
    }
    report("done", `${counted(count, "token")} in ${elapsed()}, first after ${firstAfter}`);
  } catch (error) {
    if (answer.request.signal.aborted) report("stopped", "Stopped");
    else report("failed", error.message);
  }
  answer.request = null;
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
  // A typed id runs as the caller, whose own names /v1/models lists.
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
  answers.forEach(ask);
};
byId("stop").onclick = () => answers.forEach((answer) => answer.request?.abort());
choose({ id: BASE_MODEL });

