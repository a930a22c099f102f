// The page's copy of the server's jobs. It polls, since a stream for each job would use up the browser's six connections.
import { call, videoUrl } from "./api.js";

const PAGE = 24;
const known = new Map();
let settled = null; // every job up to this id has ended, so a poll asks only for later ones
let oldest = "";
let turn = Promise.resolve();

export const state = { selected: null, hasOlder: false, onChange() {} };
export const unfinished = (job) => job.status === "queued" || job.status === "in_progress";
export const selected = () => known.get(state.selected);
export const oldestFirst = () => [...known.keys()].sort().map((id) => known.get(id));

// One at a time, so that a slow poll cannot bring back a job that has been cancelled or deleted since.
const inTurn = (work) => (...values) => {
  const result = turn.then(() => work(...values)).finally(changed);
  turn = result.catch(() => {});
  return result;
};

function changed() {
  if (!selected()) {
    const jobs = oldestFirst();
    state.selected = (jobs.find(unfinished) ?? jobs.at(-1))?.id ?? null;
  }
  state.onChange();
}

function keep(job) {
  known.set(job.id, job);
  return job;
}

// Reads on to a completed job, because the queue's head lies behind every job that was accepted after it.
async function readOlder() {
  const read = [];
  let page;
  do {
    page = await call("GET", `/v1/videos?limit=${PAGE}&after=${read.at(-1)?.id ?? oldest}`);
    read.push(...page.data);
  } while (page.has_more && (unfinished(read.at(-1)) || !read.some((job) => job.status === "completed")));
  read.forEach(keep);
  const head = read.findLastIndex(unfinished);
  if (head >= 0 || settled === null) settled = read[head + 1]?.id ?? "";
  oldest = read.at(-1)?.id ?? oldest;
  state.hasOlder = page.has_more;
}

async function readNewer() {
  const read = [];
  let page;
  do {
    page = await call("GET", `/v1/videos?order=asc&limit=100&after=${read.at(-1)?.id ?? settled}`);
    read.push(...page.data);
  } while (page.has_more);
  for (const id of known.keys()) if (id > settled) known.delete(id);
  read.forEach(keep);
  const head = read.findIndex(unfinished);
  settled = read[(head < 0 ? read.length : head) - 1]?.id ?? settled;
}

// Another client, or the server's --ttl, may have deleted the job already.
const onJob = (work) => inTurn((id) => work(id).catch((error) => {
  if (error.status !== 404) throw error;
  known.delete(id);
}));

export const poll = inTurn(() => (settled === null ? readOlder() : readNewer()));
export const showOlder = inTurn(() => state.hasOlder && readOlder());
export const refresh = onJob(async (id) => keep(await call("GET", videoUrl(id))));
export const cancel = onJob(async (id) => keep(await call("POST", videoUrl(id, "cancel"))));
export const remove = onJob(async (id) => known.delete((await call("DELETE", videoUrl(id))).id));

export const create = inTurn(async (json) => {
  state.selected = keep(await call("POST", "/v1/videos", { json })).id;
});

export function select(id) {
  state.selected = id;
  changed();
  return refresh(id);
}
