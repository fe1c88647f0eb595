// Calls the server. Paths are relative, so that a proxy may mount it under a prefix.

const KEY_ITEM = "ropeway-api-key";

class Refusal extends Error {
  constructor(status, { message, code } = {}) {
    super(message ?? `The server, or a proxy before it, answered with status ${status}.`);
    this.status = status;
    this.code = code;
  }
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem(KEY_ITEM);
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error ?? undefined);
}

/** Yields the JSON of each server-sent event. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}
