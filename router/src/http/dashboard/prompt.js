// One prompt on several adapters, streamed side by side.

/** A browser opens six connections to a host, and the page's updates need one of them. */
const MAX_ANSWERS = 4;
const MAX_SUGGESTIONS = 20;
const BASE_MODEL = "__base_model__";

/** For each chosen id, its column and the means to stop its request. */
const answers = new Map();
let knownIds = [];

const displayName = (id) => (id === BASE_MODEL ? "Base model" : id);

function showControls() {
  const isRunning = [...answers.values()].some((answer) => answer.request);
  byId("run").disabled = isRunning || answers.size === 0;
  byId("stop").disabled = !isRunning;
}

/** When the columns are full, the oldest makes way. */
function choose(id) {
  if (answers.has(id)) return;
  if (answers.size === MAX_ANSWERS) dismiss(answers.keys().next().value);
  const column = fromTemplate("answer");
  const heading = column.querySelector("h3");
  heading.title = heading.textContent = displayName(id);
  column.querySelector("button").onclick = () => dismiss(id);
  byId("answers").append(column);
  answers.set(id, { column, request: null });
  showControls();
}

function dismiss(id) {
  answers.get(id).request?.abort();
  answers.get(id).column.remove();
  answers.delete(id);
  showControls();
}

function chunksFor(model, signal) {
  const prompt = byId("prompt").value;
  const body = {
    model,
    max_tokens: byId("tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  };
  const messages = [{ role: "user", content: prompt }];
  return byId("chat").checked
    ? stream("v1/chat/completions", { ...body, messages }, signal)
    : stream("v1/completions", { ...body, prompt }, signal);
}

async function ask(id, answer) {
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
    for await (const { choices, usage } of chunksFor(id, answer.request.signal)) {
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
  const usable = adapters.filter((adapter) => !adapter.error);
  knownIds = [...new Set(usable.map((adapter) => adapter.id))].sort();
  suggest();
};
byId("choose").onsubmit = (event) => {
  event.preventDefault();
  choose(byId("choice").value);
  event.target.reset();
};
byId("ask").onsubmit = (event) => {
  event.preventDefault();
  answers.forEach((answer, id) => ask(id, answer));
};
byId("stop").onclick = () => answers.forEach((answer) => answer.request?.abort());
choose(BASE_MODEL);

