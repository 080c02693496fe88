"use strict";
const PAGE_SIZE = 20;
const TAGS = ["wrong", "fixed", "broken", "changed", "unreadable", "trained on"];
const byId = (id) => document.getElementById(id);
const cards = JSON.parse(byId("data").textContent);
const view = { tag: "all", search: "", page: 0 };

// Children are appended as nodes or as text, never parsed as HTML.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function answer(label, value, correct) {
  const [className, sign] = correct === null ? ["", ""] : correct ? ["right", " ✓"] : ["wrong", " ✗"];
  return element("span", { className }, label + (value ?? "unreadable") + sign);
}

function pool({ title, vote, rollouts }) {
  const shares = vote.map(([name, share]) => `${name} ${Math.round(100 * share)}%`).join(" · ");
  const heading = rollouts.length === 1 ? `${title}: the reply` : `${title}: ${shares || "no readable reply"}`;
  const rows = rollouts.map(([value, correct, text, notes]) =>
    element("tr", {},
      element("td", {}, answer("", value, correct)),
      element("td", {}, element("pre", {}, text)),
      element("td", {}, notes)));
  return element("details", {}, element("summary", {}, heading), element("table", {}, ...rows));
}

function card(item) {
  const images = item.images.map((data) => element("img", { src: "data:image/jpeg;base64," + data, alt: item.id }));
  const answers = item.answers.map(([label, value, correct]) => answer(label + ": ", value, correct));
  if (item.gold !== null) answers.push(answer("Gold: ", item.gold, null));
  return element("article", { className: "card" },
    ...(images.length ? [element("div", {}, ...images)] : []),
    element("div", { className: "body" },
      element("p", { className: "note" }, [item.id, ...item.tags].join(" · ")),
      element("p", { className: "question", dir: "auto" }, item.text),
      element("ol", { type: "A" }, ...item.choices.map((choice) => element("li", {}, choice))),
      element("p", { className: "answers" }, ...answers),
      ...item.pools.map(pool),
      ...(item.history.length ? [element("p", { className: "note" }, "Votes during training")] : []),
      ...item.history.map(pool)));
}

function tagged(tag) {
  return cards.filter((item) => tag === "all" || item.tags.includes(tag));
}

function show(change) {
  Object.assign(view, change);
  const matching = tagged(view.tag).filter((item) => `${item.id} ${item.text}`.toLowerCase().includes(view.search));
  const start = view.page * PAGE_SIZE;
  const end = Math.min(start + PAGE_SIZE, matching.length);
  byId("cards").replaceChildren(...matching.slice(start, end).map(card));
  byId("position").textContent = matching.length ? `${start + 1}–${end} of ${matching.length}` : "none";
  byId("previous").disabled = !start;
  byId("next").disabled = end >= matching.length;
  for (const button of byId("filters").children) button.setAttribute("aria-pressed", button.value === view.tag);
}

for (const tag of ["all", ...TAGS]) {
  const count = tagged(tag).length;
  if (count) byId("filters").append(element("button", { value: tag, onclick: () => show({ tag, page: 0 }) }, `${tag} (${count})`));
}
byId("search").oninput = (event) => show({ search: event.target.value.toLowerCase(), page: 0 });
byId("previous").onclick = () => show({ page: view.page - 1 });
byId("next").onclick = () => show({ page: view.page + 1 });
show({});
