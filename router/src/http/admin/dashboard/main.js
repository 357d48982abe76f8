// Polls the server to keep the page up to date, and reports when that fails.

const INTERVAL_MS = 1000;

let isPaused = false;
let lastUpdate = null;

function showHealth(health, message = "") {
  document.body.dataset.health = health;
  write(byId("health"), health);
  write(byId("trouble"), message);
  byId("trouble").hidden = !message;
  byId("login").hidden = health !== "locked";
}

function showFailure(error) {
  if (error.status === 401) {
    write(byId("login-reason"), apiKey ? "That key was refused." : "This server needs its API key.");
    return showHealth("locked");
  }
  const age = lastUpdate ? ` What you see is from ${lastUpdate.toLocaleTimeString()}.` : "";
  if (error.status === 503) {
    showHealth("unhealthy", `The server is unhealthy: it is stopping, or its shards are down.${age}`);
  } else {
    showHealth("unreachable", `The server cannot be reached (${error.message}).${age}`);
  }
}

function showInfo(info) {
  const dtype = info.model_dtype.replace("torch.", "");
  write(byId("model"), info.served_model_name);
  write(byId("details"), `${info.model_device_type} · ${dtype} · v${info.version}`);
  const error = info.tenants_file_error;
  write(byId("tenants-error"), error ? `The tenants file is invalid, so only its removals apply: ${error}` : "");
  byId("tenants-error").hidden = !error;
  document.title = `lorabay · ${info.served_model_name}`;
}

async function scrape() {
  try {
    await getText("health");
    recordScrape(await getText("metrics"));
  } catch (error) {
    recordGap();
    throw error;
  }
}

/** Makes one request at a time, which leaves the browser's other connections to the prompt box. */
async function update() {
  await scrape();
  // A hidden tab still records history, but skips the list of adapters, which can be very long.
  if (document.hidden) return;
  if (isPaused) return showHealth("paused");
  const info = await getJson("info");
  const status = await getJson("adapters");
  showInfo(info);
  showPool(status);
  showQueues(status);
  await showReleases(status);
  updateUsage();
  showHealth("live");
  lastUpdate = new Date();
}

byId("pause").onclick = () => {
  isPaused = !isPaused;
  write(byId("pause"), isPaused ? "Resume" : "Pause");
};
byId("login").onsubmit = (event) => {
  event.preventDefault();
  apiKey = byId("key").value;
  event.target.reset();
};

for (;;) {
  await update().catch(showFailure);
  if (!isPaused) showCharts();
  await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
}
