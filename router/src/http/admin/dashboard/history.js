// Turns scrapes of /metrics into points over time. The server keeps no history.

const HISTORY_S = 300;
/** Rates and percentiles cover this much, as a single second holds too few requests. */
const WINDOW_S = 10;

const points = [];
let scrapes = [];

/** For each name its value, or for a histogram's buckets a list of [bound, count]. */
function parseMetrics(text) {
  const metrics = new Map();
  for (const line of text.split("\n")) {
    const [, name, labels, value] = line.match(/^([\w:]+)(?:\{(.*)\})? (\S+)$/s) ?? [];
    if (name?.endsWith("_bucket")) {
      const bound = Number(labels.match(/le="([^"]*)"$/)[1].replace("Inf", "Infinity"));
      metrics.set(name, [...(metrics.get(name) ?? []), [bound, Number(value)]]);
    } else if (name) {
      metrics.set(name, Number(value));
    }
  }
  return metrics;
}

/** Of what was observed between two scrapes, interpolated within a bucket. NaN if nothing was. */
function percentile(share, before, after) {
  const counts = after.map(([, count], index) => count - before[index][1]);
  const rank = share * counts.at(-1);
  if (!(rank > 0)) return NaN;
  const index = counts.findIndex((count) => count >= rank);
  const [low, high, below] = [after[index - 1]?.[0] ?? 0, after[index][0], counts[index - 1] ?? 0];
  return high === Infinity ? low : low + ((high - low) * (rank - below)) / (counts[index] - below);
}

function addPoint(values) {
  const time = Date.now() / 1000;
  points.push({ time, ...values });
  while (points[0].time < time - HISTORY_S) points.shift();
}

function recordScrape(text) {
  const now = { time: performance.now() / 1000, metrics: parseMetrics(text) };
  const total = (scrape, name) => scrape.metrics.get(`lorabay_${name}_tokens_total`);
  // Counters start again with the server.
  scrapes = [...scrapes.filter((old) => total(old, "generated") <= total(now, "generated")), now];
  while (scrapes[1]?.time < now.time - WINDOW_S) scrapes.shift();

  const [then] = scrapes;
  const rate = (name) => (total(now, name) - total(then, name)) / (now.time - then.time);
  const latency = (name) => {
    const buckets = [then, now].map(({ metrics }) => metrics.get(`lorabay_${name}_seconds_bucket`));
    return [0.5, 0.95].map((share) => percentile(share, ...buckets));
  };
  const gauge = (name) => now.metrics.get(`vllm:${name}`);
  addPoint({
    tokens: [rate("generated"), rate("prompt")],
    firstToken: latency("time_to_first_token"),
    perToken: latency("time_per_token"),
    drafts: [rate("accepted_draft"), rate("draft")],
    requests: [gauge("num_requests_running"), gauge("num_requests_waiting")],
    kv: [gauge("kv_cache_usage_perc")],
  });
}

function recordGap() {
  scrapes = [];
  addPoint({});
}

