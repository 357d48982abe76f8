// Draws the adapter pool as a bar with one segment per adapter. A second bar at the same scale
// shows the adapters that wait for room.

/** The largest adapters get a segment each, and the rest share one more. */
const MAX_SEGMENTS = 60;
const POOL_STATES = ["loading", "resident", "draining"];

const totalBytes = (adapters) => adapters.reduce((sum, adapter) => sum + adapter.bytes, 0);
const compare = (a, b) => (a > b) - (a < b);

/** Names an adapter's colour: its state, with resident split into running and idle. */
function tone({ state, running }) {
  return state === "resident" ? (running > 0 ? "running" : "idle") : state;
}

function showBar(bar, adapters, budget) {
  const sorted = adapters.toSorted((a, b) => b.bytes - a.bytes || compare(a.id, b.id));
  const segments = sorted.slice(0, MAX_SEGMENTS);
  const rest = sorted.slice(MAX_SEGMENTS);
  if (rest.length > 0) {
    segments.push({ id: `${whole(rest.length)} more`, bytes: totalBytes(rest), state: "others" });
  }
  const create = () => document.createElement("span");
  fill(bar, segments, create, (segment, adapter) => {
    const share = adapter.bytes / budget;
    segment.style.width = `${100 * share}%`;
    segment.dataset.tone = tone(adapter);
    segment.title = `${modelOf(adapter)}\n${size(adapter.bytes)}, ${percent(share)} of the pool`;
    write(segment, share < 0.04 ? "" : modelOf(adapter).split("/").at(-1));
  });
}

function showPool(status) {
  const residents = status.adapters.filter((adapter) => POOL_STATES.includes(adapter.state));
  const waiters = status.adapters.filter((adapter) => adapter.waiting_for === "pool");
  showBar(byId("residents"), residents, status.budget_bytes);
  showBar(byId("waiters"), waiters, status.budget_bytes);

  const usage = (tier) =>
    `${size(status[`${tier}used_bytes`])} of ${size(status[`${tier}budget_bytes`])}`;
  const waiting = `${counted(waiters.length, "adapter")}, ${size(totalBytes(waiters))}`;
  write(byId("pool-usage"), `${counted(residents.length, "adapter")}, ${usage("")}`);
  write(byId("waiting-usage"), `Waiting for room: ${waiters.length > 0 ? waiting : "none"}`);
  write(byId("tiers"), `Host memory ${usage("host_")} · Disk ${usage("disk_")}`);
}

