import { $, say, write } from "./dom.js";
import { outline } from "./words.js";

const form = $("#composer");
const fields = form.elements;
const inputs = [...fields].filter((input) => input.name);
let defaults, sending;

function fill(values) {
  for (const input of inputs.filter(({ name }) => name in values)) {
    if (input.type === "checkbox") input.checked = String(values[input.name]) === input.value;
    else input.value = values[input.name] ?? "";
  }
  edited();
}

// Numbers go as the strings that were typed, which keeps a large seed exact. A blank takes the model's default.
function read() {
  const given = inputs.filter((input) => !input.disabled && (input.value.trim() || input.name.endsWith("prompt")));
  return Object.fromEntries(given.map((input) => [input.name, input.type === "checkbox" && !input.checked ? input.dataset.off : input.value]));
}

function edited() {
  const values = { ...defaults, ...read() };
  write($("#outline"), `${outline(values)} · ${values.seed === null ? "random" : "fixed"} seed`);
  say($("#refusal"), null);
  for (const input of inputs) input.removeAttribute("aria-invalid");
}

function refuse({ message, param }) {
  say($("#refusal"), message);
  const input = inputs.find(({ name }) => name === param);
  if (!input) return;
  if (input !== fields.prompt) $("#settings").open = true;
  input.setAttribute("aria-invalid", "true");
  input.focus();
}

export function setModel({ id, defaults: given, limits, abilities }) {
  const { width_multiple: across, height_multiple: down, max_side: max } = abilities;
  Object.assign(fields.width, { min: across, step: across, max });
  Object.assign(fields.height, { min: down, step: down, max });
  Object.assign(fields.num_frames, { step: abilities.frame_multiple, max: limits.max_frames });
  fields.num_inference_steps.max = limits.max_steps;
  const offered = { guidance_scale_2: abilities.two_transformers, expert_budget: abilities.routed_experts };
  for (const [name, has] of Object.entries(offered)) fields[name].disabled = fields[name].parentNode.hidden = !has;
  const { prompt_words: words, draws_only_at: size } = limits;
  say($("#words-hint"), words.length ? `This model knows only these words: ${words.join(", ")}.` : null);
  say($("#size-hint"), size ? `This model draws only at ${size.replace("x", "×")}. Other sizes look wrong.` : null);
  const usual = abilities.structured_prompts ? "A JSON prompt, or plain text if the server has a rewriter" : "Describe a video";
  fields.prompt.placeholder = id === "demo" ? "a red circle moving left" : usual;
  if (JSON.stringify(given) !== JSON.stringify(defaults)) fill((defaults = given)); // a reconnection keeps the edits
}

export function reuse(job) {
  fill(job.request);
  $("#settings").open = true;
  fields.prompt.focus();
}

export function startComposer(create) {
  $("#settings").open = matchMedia("(min-width: 901px)").matches;
  $("#defaults").onclick = () => fill(defaults);
  form.oninput = edited;
  form.onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    if (!event.repeat) form.requestSubmit();
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (sending) return;
    edited();
    if (!fields.prompt.value.trim()) return refuse({ message: "Describe the video first", param: "prompt" });
    const garbled = inputs.find((input) => !input.disabled && input.validity.badInput); // it would read as blank
    if (garbled) return refuse({ message: `${garbled.name} must be a number`, param: garbled.name });
    sending = form.ariaBusy = true;
    await create(read()).catch(refuse);
    sending = form.ariaBusy = false;
  };
}
