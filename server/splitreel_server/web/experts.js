// A heat map for each expert group: a row a layer, a cell an expert.
import { $, element } from "./dom.js";

const COLUMNS = {
  Layer: "The transformer's block",
  Experts: "The choices that each expert ran, over all steps",
  Peak: "The busiest expert's load, as a multiple of an even share",
  Dropped: "Choices lost to capacity or to the expert budget",
  Entropy: "0 for a router that is sure of every token, 1 for one with no opinion",
};

function row({ layer, tokens, dropped, entropy }) {
  const total = tokens.reduce((sum, count) => sum + count, 0);
  const even = total / tokens.length || 1;
  const cells = tokens.map((count, expert) => {
    const cell = element("i", { title: `Expert ${expert}: ${count.toLocaleString("en")} choices` });
    cell.style.setProperty("--load", `${Math.min(100, (50 * count) / even)}%`);
    return cell;
  });
  const heat = element("div", { className: tokens.length > 24 ? "heat fine" : "heat" }, ...cells);
  heat.role = "img";
  heat.ariaLabel = `Choices by expert: ${tokens.join(", ")}`;
  const peak = `${(Math.max(...tokens) / even).toFixed(1)}×`;
  const lost = `${((100 * dropped) / (total + dropped || 1)).toFixed(1)}%`;
  const figures = [heat, peak, lost, entropy.toFixed(2)].map((figure) => element("td", {}, figure));
  return element("tr", {}, element("th", { scope: "row" }, layer), ...figures);
}

function table([name, loads]) {
  const heads = Object.entries(COLUMNS).map(([head, title]) => element("th", { scope: "col", title }, head));
  const caption = element("caption", {}, `${name} · ${loads[0].tokens.length} experts`);
  const head = element("thead", {}, element("tr", {}, ...heads));
  return element("table", {}, caption, head, element("tbody", {}, ...loads.map(row)));
}

export function showExperts(loads) {
  const several = loads.some((load) => load.transformer !== loads[0].transformer);
  const groups = new Map();
  for (const load of loads) {
    const name = `Group “${load.group}”${several ? ` of ${load.transformer}` : ""}`;
    groups.set(name, [...(groups.get(name) ?? []), load]);
  }
  $("#experts").hidden = !loads.length;
  $("#loads").replaceChildren(...[...groups].map(table));
}
