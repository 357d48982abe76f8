// Shows the versions of one uploaded name side by side, and changes which of them take its traffic.

const MAX_NAME_BUTTONS = 8;
/** A trainer may push thousands of versions. These are the newest, besides those with traffic. */
const MAX_VERSION_ROWS = 8;

/** `chosen` is an entry of `uploads` in /adapters. `changes` counts this page's own changes. */
const releases = { uploads: [], chosen: null, changes: 0 };

const uploadKey = (upload) => JSON.stringify([upload?.name, upload?.tenant]);
const uploadName = ({ name, tenant }) => displayName({ id: name, tenant });
const uploadPath = ({ name }) => `adapters/${encodeURIComponent(name)}`;

function showReleaseError(id, error) {
  write(byId(id), error?.message ?? "");
  byId(id).hidden = !error;
}

function showNames() {
  const typed = byId("release-filter").value.toLowerCase();
  const matching = releases.uploads
    .filter((upload) => uploadName(upload).toLowerCase().includes(typed))
    .sort((a, b) => Boolean(b.split) - Boolean(a.split));
  const create = () => fromTemplate("upload");
  fill(byId("uploads"), matching.slice(0, MAX_NAME_BUTTONS), create, (button, upload) => {
    const [name, summary] = button.children;
    const traffic = upload.split ? "split" : upload.current ? `at ${upload.current}` : "staged";
    write(name, uploadName(upload));
    write(summary, `${counted(upload.num_versions, "version")} · ${traffic}`);
    button.title = name.textContent;
    button.ariaPressed = uploadKey(upload) === uploadKey(releases.chosen);
    button.onclick = () => chooseUpload(upload);
  });
  const numHidden = matching.length - MAX_NAME_BUTTONS;
  write(byId("more-uploads"), numHidden > 0 ? `${whole(numHidden)} more` : "");
}

function chooseUpload(upload) {
  releases.chosen = upload;
  // The buttons of the previous name must not outlast the choice.
  byId("release").hidden = true;
  showReleaseError("release-refusal", null);
  showNames();
  updateVersions();
}

function versionState(version, { current, split }) {
  if (version.version === current) return { label: "current", tone: "idle" };
  if (split && version.share > 0) return { label: "canary", tone: "running" };
  return version.staged ? { label: "staged", tone: "loading" } : { label: "inactive", tone: "" };
}

function showVersion(row, upload, history, version) {
  const [name, state, ...cells] = row.cells;
  const { requests, errors } = version;
  const texts = [
    percent(version.share),
    whole(requests),
    errors > 0 ? `${whole(errors)} (${percent(errors / requests)})` : "0",
    ...[version.mean_time_to_first_token_s, version.mean_latency_s].map((seconds) =>
      seconds === null ? "–" : duration(seconds),
    ),
  ];
  texts.forEach((text, index) => write(cells[index], text));
  const { label, tone } = versionState(version, history);
  write(name, `${upload.name}@${version.version}`);
  name.title = `Uploaded ${new Date(version.created * 1000).toLocaleString()}, ${size(version.size)}`;
  write(state.firstChild, label);
  row.dataset.tone = tone;

  const [compareButton, shareButton, promoteButton] = row.querySelectorAll("button");
  const isCurrent = version.version === history.current;
  shareButton.disabled = isCurrent || history.current === null;
  promoteButton.disabled = version.share === 1;
  compareButton.onclick = () => compareVersions(upload, [history.current, version.version]);
  promoteButton.onclick = () => activate(upload, version.version);
  shareButton.onclick = () => {
    const input = byId("share");
    if (input.reportValidity()) activate(upload, version.version, input.valueAsNumber / 100);
  };
}

function showVersions(upload, history) {
  const isKey = ({ version, share }) =>
    share > 0 || version === history.current || version === history.rollback_to;
  const shown = history.versions
    .toReversed()
    .filter((version, index) => index < MAX_VERSION_ROWS || isKey(version));
  fill(byId("versions"), shown, () => fromTemplate("version"), (row, version) =>
    showVersion(row, upload, history, version),
  );
  const numHidden = history.versions.length - shown.length;
  const older = numHidden > 0 ? ` Not shown: ${counted(numHidden, "older version")}.` : "";
  write(byId("release-note"), `Requests and mean times are this replica's, since it started.${older}`);

  const target = history.rollback_to;
  write(byId("rollback"), target ? `Roll back to ${target}` : "Roll back");
  byId("rollback").disabled = !target;
  byId("rollback").onclick = () => activate(upload, target);
  byId("release").hidden = false;
}

/** Puts these versions into the prompt box, in place of what it had. */
function compareVersions({ name, tenant }, numbers) {
  [...panels.keys()].forEach(dismiss);
  numbers.filter(Boolean).forEach((version) => choose({ id: name, tenant, version }));
  byId("prompt").focus();
}

async function activate(upload, version, share) {
  const amount = share === undefined ? "all" : percent(share);
  if (!confirm(`Send ${amount} of the traffic of ${uploadName(upload)} to version ${version}?`)) return;
  try {
    await post(`${uploadPath(upload)}/activate`, { version, share }, { tenant: upload.tenant });
    showReleaseError("release-refusal", null);
  } catch (error) {
    showReleaseError("release-refusal", error);
  }
  releases.changes += 1;
  await updateVersions();
}

async function updateVersions() {
  const { chosen, changes } = releases;
  const isStale = () =>
    uploadKey(chosen) !== uploadKey(releases.chosen) || changes !== releases.changes;
  try {
    const history = await getJson(uploadPath(chosen), { tenant: chosen.tenant });
    if (isStale()) return;
    showVersions(chosen, history);
    showReleaseError("release-error", null);
  } catch (error) {
    if (isStale()) return;
    // A key that may not manage adapters gets here.
    byId("release").hidden = true;
    showReleaseError("release-error", error);
  }
}

async function showReleases({ uploads }) {
  releases.uploads = uploads;
  byId("releases").hidden = uploads.length === 0;
  const stillListed = uploads.find((upload) => uploadKey(upload) === uploadKey(releases.chosen));
  if (!stillListed) byId("release").hidden = true;
  releases.chosen = stillListed ?? uploads.find((upload) => upload.split) ?? uploads[0];
  showNames();
  if (releases.chosen) await updateVersions();
}

byId("release-filter").oninput = showNames;

