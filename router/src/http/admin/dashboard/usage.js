// Shows the stored usage of all replicas over a range of days, by tenant, adapter and version.

/** Each query reads the registry, so usage is fetched less often than the rest. */
const USAGE_INTERVAL_MS = 15_000;
const USAGE_ROWS = 20;
const USAGE_COUNTS = ["requests", "prompt_tokens", "cached_tokens", "completion_tokens"];

const usageView = { rows: [], request: null, fetchedAt: -Infinity };

function sumOverDays(dailyRows) {
  const sums = new Map();
  for (const row of dailyRows) {
    const key = JSON.stringify([row.tenant, row.adapter, row.version]);
    const sum = sums.get(key);
    if (sum) for (const count of USAGE_COUNTS) sum[count] += row[count];
    else sums.set(key, { ...row });
  }
  const tokens = (row) => row.prompt_tokens + row.completion_tokens;
  return [...sums.values()].sort((a, b) => tokens(b) - tokens(a));
}

function showUsageRow(row, usage) {
  const counts = USAGE_COUNTS.map((count) => whole(usage[count]));
  const adapter = usage.version ? `${usage.adapter}@${usage.version}` : usage.adapter;
  [adapter, usage.tenant ?? "", ...counts].forEach((text, index) => write(row.cells[index], text));
  row.cells[0].title = adapter;
}

function showUsage() {
  const typed = byId("usage-filter").value.toLowerCase();
  const matches = (text) => (text ?? "").toLowerCase().includes(typed);
  const rows = usageView.rows.filter((row) => matches(row.tenant) || matches(row.adapter));
  const total = { adapter: rows.length > USAGE_ROWS ? `Total of ${whole(rows.length)}` : "Total" };
  for (const count of USAGE_COUNTS) total[count] = rows.reduce((sum, row) => sum + row[count], 0);
  const create = () => fromTemplate("usage-row");
  fill(byId("usage-rows"), rows.slice(0, USAGE_ROWS), create, showUsageRow);
  fill(byId("usage-total"), [total], create, showUsageRow);
}

/** Never throws, so that a failure of the registry leaves the rest of the page live. */
async function updateUsage() {
  const query = new URLSearchParams();
  for (const bound of ["start", "end"]) {
    if (byId(`usage-${bound}`).value) query.set(bound, byId(`usage-${bound}`).value);
  }
  const request = JSON.stringify([apiKey, `${query}`]);
  const isFresh = performance.now() - usageView.fetchedAt < USAGE_INTERVAL_MS;
  if (request === usageView.request && isFresh) return;
  Object.assign(usageView, { request, fetchedAt: performance.now() });
  const answer = await getJson(`usage?${query}`).catch((error) => ({ usage: [], error }));
  if (request !== usageView.request) return;
  usageView.rows = sumOverDays(answer.usage);
  write(byId("usage-error"), answer.error?.message ?? "");
  byId("usage-error").hidden = !answer.error;
  byId("usage-table").hidden = Boolean(answer.error);
  showUsage();
}

byId("usage-start").value = `${new Date().toISOString().slice(0, "2027-01".length)}-01`;
byId("usage-filter").oninput = showUsage;

