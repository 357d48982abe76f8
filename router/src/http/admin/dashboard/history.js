// Turns scrapes of /metrics into points over time. The server keeps no history.

const HISTORY_S = 300;
/** Rates and percentiles cover this many seconds, as a single second holds too few requests. */
const WINDOW_S = 10;

const points = [];
let scrapes = [];

/** Maps each metric's name to its value, or for a histogram to a list of { bound, count }. */
function parseMetrics(text) {
  const metrics = new Map();
  for (const line of text.split("\n")) {
    const [, name, labels, value] = line.match(/^([\w:]+)(?:\{(.*)\})? (\S+)$/s) ?? [];
    if (name?.endsWith("_bucket")) {
      const bound = Number(labels.match(/le="([^"]*)"$/)[1].replace("Inf", "Infinity"));
      metrics.set(name, [...(metrics.get(name) ?? []), { bound, count: Number(value) }]);
    } else if (name) {
      metrics.set(name, Number(value));
    }
  }
  return metrics;
}

/** Estimates a quantile of the observations between two scrapes, or returns NaN without any. */
function quantile(fraction, before, after) {
  const counts = after.map(({ count }, index) => count - before[index].count);
  const rank = fraction * counts.at(-1);
  if (!(rank > 0)) return NaN;
  const index = counts.findIndex((count) => count >= rank);
  const low = after[index - 1]?.bound ?? 0;
  const high = after[index].bound;
  const below = counts[index - 1] ?? 0;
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
  // A restart of the server resets its counters, so drop the scrapes from before it.
  scrapes = [...scrapes.filter((old) => total(old, "generated") <= total(now, "generated")), now];
  while (scrapes[1]?.time < now.time - WINDOW_S) scrapes.shift();

  const oldest = scrapes[0];
  const rate = (name) => (total(now, name) - total(oldest, name)) / (now.time - oldest.time);
  const latency = (name) => {
    const buckets = (scrape) => scrape.metrics.get(`lorabay_${name}_seconds_bucket`);
    return [0.5, 0.95].map((fraction) => quantile(fraction, buckets(oldest), buckets(now)));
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

