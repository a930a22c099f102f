export const $ = (selector, root = document) => root.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Writing the same text again would drop the user's selection, and make a screen reader repeat it.
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function say(node, message) {
  node.hidden = !message;
  write(node, message ?? "");
}

// Rows stay in place from one call to the next, so that polling never takes the focus or swallows a click.
export function syncList(list, jobs, template, fill, update) {
  const ids = new Set(jobs.map((job) => job.id));
  for (const row of [...list.children].filter((row) => !ids.has(row.dataset.id))) {
    if (row.contains(document.activeElement)) $("h2", list.parentNode).focus({ preventScroll: true });
    row.remove();
  }
  let next = list.firstElementChild;
  for (const job of jobs) {
    let row = next;
    if (row?.dataset.id === job.id) next = row.nextElementSibling;
    else {
      row = list.insertBefore(template.content.firstElementChild.cloneNode(true), next);
      row.dataset.id = job.id;
      fill(row, job);
    }
    update(row, job);
  }
  $(".empty", list.parentNode).hidden = jobs.length > 0;
}
