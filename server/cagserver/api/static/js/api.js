// Calls to the server. A URL is relative to its root, and a key travels only in a header.

export const ROOT = new URL("../..", import.meta.url);

let tenant = null;
let onSignedOut;

/** For someone who has signed in. Each call names it, so that two tabs can be in two tenants. */
export function callAs(name, onEnded) {
  tenant = name;
  onSignedOut = onEnded;
}

export class ApiError extends Error {
  /** `status` is 0 when no HTTP status tells what went wrong. */
  constructor(message, status = 0, body = null) {
    super(message);
    this.status = status;
    this.body = body;
    this.code = body?.error?.code;
  }
}

/** What has no value in `query` is left out. */
export async function send(route, { key, method, query = {}, body, file, headers = {}, signal }) {
  const url = new URL(route, ROOT);
  for (const name in query) if (query[name]) url.searchParams.set(name, query[name]);
  const hasSession = tenant && !key;
  let response;
  try {
    response = await fetch(url, {
      method: method ?? (body ? "POST" : "GET"),
      body: file ?? (body && JSON.stringify(body)),
      headers: {
        ...(key && { Authorization: `Bearer ${key}` }),
        ...(tenant && { "X-Cag-Tenant": tenant }),
        ...(body && { "Content-Type": "application/json" }),
        ...headers,
      },
      signal,
    });
  } catch {
    throw new ApiError("The server cannot be reached. Check that it is running.");
  }
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  if (response.status === 401 && hasSession) {
    onSignedOut();
    // An expired cookie is not sent, so the server's own words would ask for an API key.
    throw new ApiError("Your sign-in ended, so this was not done.", 401, refusal);
  }
  const message = refusal?.error?.message ?? `The server answered with HTTP ${response.status}.`;
  const retryAfter = Number(response.headers.get("Retry-After"));
  throw Object.assign(new ApiError(message, response.status, refusal), { retryAfter });
}

export async function call(route, options = {}) {
  const response = await send(route, options);
  return response.json().catch(() => {
    throw new ApiError("The reply was not the server's. Reload the page.");
  });
}

/** Yields the chunks of a streamed answer, and throws unless the stream reaches its end. */
export async function* streamChat(messages, { key, afresh, temperature, signal }) {
  const body = { messages, temperature, stream: true, stream_options: { include_usage: true } };
  const headers = afresh ? { "Cache-Control": "no-cache" } : {};
  const response = await send("v1/chat/completions", { key, body, headers, signal });
  for await (const line of linesOf(response)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ApiError(chunk.error.message, 0, chunk);
    yield chunk;
  }
  throw new ApiError("The connection was lost before the answer ended.");
}

/** A read may end anywhere, even inside a character. A broken connection just ends the lines. */
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
