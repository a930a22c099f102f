// Chooses what the video element plays: nothing, the job's stream, or its file.
import { videoUrl } from "./api.js";
import { $ } from "./dom.js";
import { playStream, Unplayable } from "./stream.js";

const RETRY_MS = 2000;
const video = $("video");
let current = {};

export const player = { onChange() {}, failed: () => Boolean(current.brokeAt) };

video.autoplay = !matchMedia("(prefers-reduced-motion: reduce)").matches;
video.onloadedmetadata = () => {
  video.hidden = false;
  player.onChange();
};
video.onerror = () => broke(current, video.error.code === MediaError.MEDIA_ERR_DECODE);

function broke(playing, forGood) {
  if (playing !== current) return;
  playing.stop.abort();
  playing.brokeAt = forGood ? Infinity : performance.now();
  video.hidden = true;
  player.onChange();
}

export function play(job) {
  const decoding = job?.stage === "decode" || job?.stage === "encode";
  const kind = job?.status === "completed" ? "file" : decoding ? "stream" : null;
  if (current.id === job?.id) {
    // A stream that is going well outlasts its job, so that the picture does not jump at the end.
    if (!current.brokeAt && Boolean(kind) === Boolean(current.kind)) return;
    if (kind === current.kind && performance.now() < current.brokeAt + RETRY_MS) return;
  }
  current.stop?.abort();
  const playing = (current = { id: job?.id, kind, stop: new AbortController() });
  video.hidden = true;
  video.removeAttribute("src");
  video.load();
  if (kind === "file") video.src = videoUrl(job.id, "content");
  if (kind === "stream") {
    const whole = playStream(video, videoUrl(job.id, "stream"), playing.stop.signal);
    whole.catch((error) => broke(playing, error instanceof Unplayable));
  }
}
