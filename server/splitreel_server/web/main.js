// Joins the parts, and keeps the page in step with the server.
import { call } from "./api.js";
import { reuse, setModel, startComposer } from "./composer.js";
import { $, say, write } from "./dom.js";
import * as jobs from "./jobs.js";
import { retryPictures, showGallery, showQueue } from "./lists.js";
import { player } from "./player.js";
import { askForKey, needsKey, signOut } from "./session.js";
import { showViewer } from "./viewer.js";

const BUSY_MS = 250;
const IDLE_MS = 2000;
let connected = false;
let checkedAt = -Infinity;
let wake = () => {};

function attempt(what, work) {
  $("#notice").hidden = true;
  return work.catch((error) => {
    write($("#notice span"), `Could not ${what}. ${error.message}.`);
    $("#notice").hidden = false;
  });
}

const actions = {
  reuse,
  cancel: (job) => attempt("cancel the job", jobs.cancel(job.id)),
  remove: (job) => attempt("delete the video", jobs.remove(job.id)),
  open(job) {
    attempt("open the video", jobs.select(job.id));
    $("#viewer").focus({ preventScroll: true });
    $("#screen").scrollIntoView({ block: "nearest" });
  },
};

function render() {
  const all = jobs.oldestFirst();
  showQueue(all.filter(jobs.unfinished), actions);
  showGallery(all.filter((job) => !jobs.unfinished(job)).reverse(), actions);
  showViewer(jobs.selected(), actions);
}

function showHealth(level, label, trouble) {
  $("#health").dataset.level = level;
  write($("#health"), label);
  say($("#trouble"), trouble);
}

async function checkHealth() {
  checkedAt = performance.now();
  try {
    await call("GET", "/ready");
    showHealth("good", "Ready");
  } catch (error) {
    if (error.code === "not_ready") showHealth("waiting", "Loading the model");
    else if (error.code === "disk_full") showHealth("bad", "Paused", `${error.message}.`);
    else throw error;
  }
}

// Runs after every outage too, since the server may come back with another model or with a key.
async function connect() {
  const [model] = (await call("GET", "/v1/models")).data;
  write($("#model"), model.id);
  setModel(model);
  $("#sign-out").hidden = !(await needsKey());
  retryPictures();
}

async function update() {
  if (!connected) await connect();
  await jobs.poll();
  $("main").hidden = false;
  if (!connected || performance.now() - checkedAt >= IDLE_MS) await checkHealth();
  connected = true;
}

async function follow() {
  for (;;) {
    try {
      await update();
    } catch (error) {
      connected = false;
      if (error.status === 401) {
        $("main").hidden = $("#sign-out").hidden = $("#notice").hidden = true;
        showHealth("", "");
        await askForKey();
        continue;
      }
      showHealth("bad", "Reconnecting", `${error.message}. Trying again.`);
    }
    const busy = connected && !document.hidden && jobs.oldestFirst().some(jobs.unfinished);
    await new Promise((resolve) => setTimeout((wake = resolve), busy ? BUSY_MS : IDLE_MS));
  }
}

jobs.state.onChange = player.onChange = render;
$("#more").onclick = () => attempt("load older videos", jobs.showOlder());
$("#sign-out").onclick = () => attempt("sign out", signOut());
$("#notice button").onclick = () => ($("#notice").hidden = true);
document.onvisibilitychange = () => wake();
startComposer(async (request) => {
  await jobs.create(request).finally(() => wake());
  $("#screen").scrollIntoView({ block: "nearest" });
});
follow();
