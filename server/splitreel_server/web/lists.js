// The queue and the gallery.
import { videoUrl } from "./api.js";
import { $, syncList, write } from "./dom.js";
import { state } from "./jobs.js";
import { caption, status, timeLeft } from "./words.js";

function fillRow(row, job, actions, verb) {
  write($(".prompt", row), caption(job));
  $(".open", row).onclick = () => actions.open(job);
  const button = $(`.${verb}`, row);
  button.onclick = () => actions[verb](job);
  button.ariaLabel = `${button.textContent}: ${job.prompt.slice(0, 80)}`;
}

function updateRow(row, job) {
  write($(".state", row), [status(job), timeLeft(job)].filter(Boolean).join(" · "));
  $(".open", row).ariaCurrent = job.id === state.selected;
  row.dataset.status = job.error?.code === "cancelled" ? "cancelled" : job.status;
}

export function showQueue(jobs, actions) {
  write($("#queue .count"), jobs.length ? String(jobs.length) : "");
  syncList($("#queue ol"), jobs, $("#queue-row"), (row, job) => fillRow(row, job, actions, "cancel"), (row, job) => {
    updateRow(row, job);
    $("progress", row).value = job.progress;
  });
}

export function showGallery(jobs, actions) {
  const fill = (tile, job) => {
    fillRow(tile, job, actions, "reuse");
    write($(".seed", tile), job.request ? `Seed ${job.request.seed}` : ""); // A damaged job has no request.
    $(".reuse", tile).hidden = !job.request;
    const picture = $("img", tile);
    if (job.error) return picture.remove();
    picture.onerror = () => (picture.hidden = true);
    picture.src = videoUrl(job.id, "content?variant=thumbnail");
  };
  syncList($("#gallery ul"), jobs, $("#tile"), fill, updateRow);
  $("#more").hidden = !state.hasOlder;
}

export function retryPictures() {
  for (const picture of document.querySelectorAll("#gallery img[hidden]")) {
    Object.assign(picture, { hidden: false, src: picture.src });
  }
}
