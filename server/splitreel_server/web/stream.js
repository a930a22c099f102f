// A video element given the stream's URL waits for tens of kilobytes, which can be the whole of a small video.
// Media Source Extensions show each frame as it comes.
const Source = window.MediaSource ?? window.ManagedMediaSource;

export class Unplayable extends Error {}

const once = (target, name) => new Promise((resolve) => target.addEventListener(name, resolve, { once: true }));

// The profile and level depend on the video's size, and follow the version byte of the avcC box.
function mediaType(bytes) {
  const at = new TextDecoder("latin1").decode(bytes).indexOf("avcC");
  if (at < 0 || bytes.length < at + 8) return null;
  const digits = Array.from(bytes.subarray(at + 5, at + 8), (byte) => byte.toString(16).padStart(2, "0"));
  return `video/mp4; codecs="avc1.${digits.join("")}"`;
}

// Resolves once the video is whole, and rejects if the connection breaks.
export async function playStream(video, url, signal) {
  if (!Source) throw new Unplayable();
  const source = new Source();
  video.disableRemotePlayback = !window.MediaSource; // an iPhone opens its ManagedMediaSource only then
  const address = (video.src = URL.createObjectURL(source));
  signal.addEventListener("abort", () => URL.revokeObjectURL(address));
  await once(source, "sourceopen");
  const response = await fetch(url, { signal });
  if (!response.ok) throw new Error(`the stream answered with status ${response.status}`);
  const reader = response.body.getReader();
  let buffer, pending = [];
  for (let chunk; !(chunk = await reader.read()).done; ) {
    pending.push(chunk.value);
    const bytes = new Uint8Array(await new Blob(pending).arrayBuffer());
    if (!buffer && !mediaType(bytes)) continue;
    try {
      buffer ??= source.addSourceBuffer(mediaType(bytes));
      buffer.appendBuffer(bytes);
    } catch (cause) {
      throw new Unplayable(cause.message);
    }
    pending = [];
    await once(buffer, "updateend");
  }
  source.endOfStream();
}
