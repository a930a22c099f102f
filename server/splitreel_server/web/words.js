const STAGES = { text: "Reading the prompt", decode: "Decoding", encode: "Finishing" };

export function duration(seconds) {
  if (seconds < 60) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export const outline = ({ width, height, num_frames, fps }) =>
  `${width}×${height} · ${duration(Math.max(num_frames - 1, 1) / fps)}`;

export const caption = (job) => (job.request ? job.prompt : "A damaged job");

export function status(job) {
  if (job.error) return job.error.code === "cancelled" ? "Cancelled" : "Failed";
  if (job.status === "completed") return outline(job.request);
  if (job.status === "queued") return job.queue_position > 1 ? `Number ${job.queue_position} in line` : "Next in line";
  return STAGES[job.stage] ?? `Step ${job.step} of ${job.request.num_inference_steps}`;
}

export const timeLeft = (job) => (job.eta_seconds ? `about ${duration(Math.ceil(job.eta_seconds))} left` : "");
