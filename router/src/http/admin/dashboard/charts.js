// Draws the history as small line charts, each with one or two series.

const CHARTS = [
  { key: "tokens", title: "Tokens per second", labels: ["output", "prompt"], format: rounded },
  { key: "firstToken", title: "Time to first token", labels: ["median", "p95"], format: duration },
  { key: "perToken", title: "Time per token", labels: ["median", "p95"], format: duration },
  { key: "drafts", title: "Draft tokens per second", labels: ["accepted", "all"], format: rounded },
  { key: "requests", title: "Requests", labels: ["running", "waiting"], format: whole },
  { key: "kv", title: "KV cache", labels: ["in use"], format: percent, top: 1 },
];

/** Rounds up to 1, 2 or 5 times a power of ten. */
function roundUp(value) {
  const decade = 10 ** Math.floor(Math.log10(value || 1));
  return decade * [1, 2, 5, 10].find((step) => step * decade >= value);
}

/** Returns a series as an SVG path, with a gap at each missing value. A lone point is a dot. */
function linePath(key, series, span, top) {
  let isDrawing = false;
  const steps = points.map((point) => {
    const value = point[key]?.[series];
    const wasDrawing = isDrawing;
    isDrawing = Number.isFinite(value);
    if (!isDrawing) return "";
    const x = 1 - (points.at(-1).time - point.time) / span;
    const y = 1 - value / top;
    const position = `${(100 * x).toFixed(2)} ${(100 * y).toFixed(2)}`;
    return wasDrawing ? `L${position}` : `M${position}h0`;
  });
  return steps.join("");
}

function showChart(figure, { key, title, labels, format, top }) {
  const minutes = Math.max(1, Math.ceil((points.at(-1).time - points[0].time) / 60));
  top ??= roundUp(Math.max(0, ...points.flatMap((point) => point[key] ?? []).filter(isFinite)));
  figure.id = `chart-${key}`;
  write(figure.querySelector("h2"), title);
  write(figure.querySelector(".top"), format(top));
  write(figure.querySelector(".start"), `${minutes} min ago`);
  const readout = () => document.createElement("b");
  fill(figure.querySelector("figcaption"), [...labels.keys()], readout, (node, series) => {
    const name = ["first", "second"][series];
    const value = points.at(-1)[key]?.[series];
    node.className = name;
    node.dataset.label = labels[series];
    write(node, Number.isFinite(value) ? format(value) : "–");
    const path = figure.querySelector(`path.${name}`);
    path.setAttribute("d", linePath(key, series, minutes * 60, top));
  });
}

function showCharts() {
  fill(byId("charts"), CHARTS, () => fromTemplate("chart"), showChart);
}

