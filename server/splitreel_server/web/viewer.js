// The selected job: its video or its progress, what it was made with, and what can be done to it.
import { videoUrl } from "./api.js";
import { $, element, write } from "./dom.js";
import { showExperts } from "./experts.js";
import { unfinished } from "./jobs.js";
import { play, player } from "./player.js";
import { caption, duration, status, timeLeft } from "./words.js";

let described;

function curtain(job) {
  if (!job) return ["Your video plays here", "Write a prompt and press Generate."];
  if (job.error) return [status(job), job.error.code === "cancelled" ? "Reuse it to try again." : job.error.message];
  if (unfinished(job)) return [status(job), timeLeft(job)];
  return player.failed() ? ["The video cannot be played", "Try its download instead."] : ["", ""];
}

function facts({ request, stats }) {
  const rows = {
    Seed: request.seed,
    Size: `${request.width}×${request.height}`,
    Frames: `${request.num_frames} at ${request.fps} fps`,
    Steps: request.num_inference_steps,
    Guidance: [request.guidance_scale, request.guidance_scale_2].filter((scale) => scale !== null).join(", then "),
    "Flow shift": request.flow_shift,
    "Expert budget": request.expert_budget < 1 && request.expert_budget,
    "Made in": stats && duration(Object.values(stats.seconds).reduce((sum, seconds) => sum + seconds, 0)),
    "Negative prompt": request.negative_prompt,
  };
  const given = Object.entries(rows).filter(([, value]) => value);
  return given.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value)));
}

function confirmDelete(then) {
  const dialog = $("#confirm");
  dialog.onclick = ({ target }) => {
    if (!target.matches("button")) return;
    dialog.close();
    if (target.value) then();
  };
  dialog.showModal();
}

function describe(job, actions) {
  write($("#caption"), caption(job));
  $("#about dl").replaceChildren(...(job.request ? facts(job) : [])); // A damaged job has no request.
  $("#reuse").hidden = !job.request;
  $("#reuse").onclick = () => actions.reuse(job);
  $("#cancel").onclick = () => actions.cancel(job);
  $("#delete").onclick = () => confirmDelete(() => actions.remove(job));
  if (document.activeElement === $("#cancel") && !unfinished(job)) $("#reuse").focus({ preventScroll: true });
  $("#cancel").hidden = !unfinished(job);
  Object.assign($("#download"), {
    hidden: job.status !== "completed",
    href: videoUrl(job.id, "content"),
    download: `splitreel-${job.request?.seed}.mp4`,
  });
}

export function showViewer(job, actions) {
  play(job);
  const [title, detail] = curtain(job);
  const [running, playing] = [job?.status === "in_progress", !$("video").hidden];
  write($("#curtain strong"), title);
  write($("#curtain span"), detail);
  Object.assign($("#curtain progress"), { hidden: !running, value: job?.progress ?? 0 });
  $("#curtain").hidden = playing;
  $("#live").hidden = !(playing && running);
  $("#about").hidden = !job;

  const subject = job && `${job.id} ${job.status}`;
  if (subject === described) return;
  described = subject;
  if (job) describe(job, actions);
  showExperts(job?.stats?.expert_loads ?? []);
}
