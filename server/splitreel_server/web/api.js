const TIMEOUT_MS = 30_000;

export class ApiError extends Error {
  constructor(status, { message, code, param }) {
    super(message[0].toUpperCase() + message.slice(1));
    Object.assign(this, { status, code, param });
  }
}

// A seed can exceed 2^53, so it is quoted before parsing. Users' text cannot match: its quotes are escaped.
const parse = (text) => JSON.parse(text.replace(/"seed":\s*(\d+)/g, '"seed":"$1"'));

function refusal(status, text) {
  try {
    return new ApiError(status, JSON.parse(text).error);
  } catch {
    return new ApiError(status, { message: `the server answered with status ${status}` }); // a proxy's own page
  }
}

export async function call(method, path, { json, ...options } = {}) {
  if (json) Object.assign(options, { body: JSON.stringify(json), headers: { "Content-Type": "application/json" } });
  let response, text;
  try {
    response = await fetch(path, { method, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS), ...options });
    text = await response.text();
  } catch {
    throw new ApiError(0, { message: "the server cannot be reached" });
  }
  if (!response.ok) throw refusal(response.status, text);
  return text ? parse(text) : null;
}

export const videoUrl = (id, part) => `/v1/videos/${id}${part ? `/${part}` : ""}`;
