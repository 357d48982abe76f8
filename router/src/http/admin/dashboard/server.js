// Makes requests to the server. Paths are relative, so that they follow a proxy's prefix.

const TIMEOUT_MS = 10_000;

let apiKey = "";

class ApiError extends Error {
  constructor(status, body) {
    super(body?.error?.message ?? body?.error ?? `HTTP ${status}`);
    this.status = status;
  }
}

/** With `tenant`, the admin acts as that tenant. */
async function request(path, { headers = {}, tenant, signal, ...options } = {}) {
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  if (tenant) headers["X-Lorabay-Tenant"] = encodeURIComponent(tenant);
  signal ??= AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(path, { headers, signal, cache: "no-store", ...options });
  if (!response.ok) throw new ApiError(response.status, await response.json().catch(() => null));
  return response;
}

const getJson = async (path, options) => (await request(path, options)).json();
const getText = async (path) => (await request(path)).text();

/** It has no timeout, as the server may have to load an adapter first. */
function post(path, body, { tenant, signal = new AbortController().signal }) {
  const headers = { "Content-Type": "application/json" };
  return request(path, { method: "POST", headers, body: JSON.stringify(body), tenant, signal });
}

/** Yields the chunks of an OpenAI stream, and throws if it ends in an error or is cut short. */
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(response.status, chunk);
      yield chunk;
    }
  }
  throw new Error("The stream was cut short.");
}

