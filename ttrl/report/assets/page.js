"use strict";
const PAGE_SIZES = { gallery: 120, questions: 20 };
const LISTED_OPTIONS = 26;
const MINE = "answered by you";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const cards = new Map(data.cards.map((item) => [item.id, item]));
const START = { view: data.gallery ? "gallery" : "questions", tags: "", label: "", order: "", search: "", page: "0" };
let state = START;

// Children are appended as nodes or as text, never parsed as HTML.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

const pictures = (item) => item.images.map((jpeg) => element("img", { src: "data:image/jpeg;base64," + jpeg, alt: "" }));
const plain = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").replaceAll("_", " ").toLowerCase().trim();
const names = new Map(data.names);
const titled = (label) => (names.has(label) && !plain(label).replaceAll(" ", "").includes(plain(names.get(label)).replaceAll(" ", "")) ? `${label} (${names.get(label)})` : label);
const labelOf = (item) => titled(given[item.id]?.answer ?? item.label[0] ?? "(no answer)"); // as in the sheet
const percent = (share) => `${Math.round(100 * share)}%`;

function answer(title, value, correct) {
  const [className, sign] = correct === null ? ["", ""] : correct ? ["right", " ✓"] : ["wrong", " ✗"];
  return element("span", { className }, title + titled(value ?? "unreadable") + sign);
}

function tally(vote) {
  const tie = vote.length > 1 && vote[0][1] > 0.01 && vote[0][1] === vote[1][1] ? ": a tie" : "";
  return vote.map(([name, share]) => `${titled(name)} (${percent(share)})`).join(" · ") + tie || "no readable reply";
}

function pool({ title, vote, replies }) {
  const heading = replies.length === 1 && vote.length < 2 ? `${title}: the reply` : `${title}: ${tally(vote)}`;
  if (!replies.length) return element("p", { className: "note" }, heading);
  const rows = replies.map(([value, correct, text, notes]) =>
    element("li", {}, element("pre", {}, text), element("p", { className: "note" }, answer("Read as ", value, correct), notes && ` · ${notes}`)));
  return element("details", {}, element("summary", {}, heading), element("ul", { className: "replies" }, ...rows));
}

function card(item) {
  const options = data.lists[item.list];
  const answers = item.answers.map(([title, value, correct]) => answer(title + ": ", value, correct));
  const vote = ([title, shares]) => element("p", { className: "vote" }, `${title}: ${tally(shares)}`);
  return element("article", { className: "card" },
    item.images.length > 0 && element("div", {}, ...pictures(item)),
    element("div", { className: "body" },
      element("p", { className: "note" }, [...new Set([item.id, ...item.files.filter((file) => !item.id.endsWith(file)), ...item.tags])].join(" · ")),
      element("p", { className: "question", dir: "auto" }, item.text),
      options.length <= (data.lists.length > 1 || !data.gallery ? LISTED_OPTIONS : 0) && element("ol", { type: "A" }, ...options.map((name) => element("li", {}, name))),
      element("p", { className: "answers" }, ...answers, item.gold !== null && answer("Key: ", item.gold, null)),
      ...item.votes.slice(0, 1).map(vote),
      item.voters.length > 0 && element("p", { className: "voters" }, "Each voter's choice:", ...item.voters.map(([voter, label, correct]) => answer(`${voter}: `, label, correct))),
      ...item.votes.slice(1).map(vote),
      ...item.pools.map(pool),
      item.history.length > 0 && element("p", { className: "note" }, "During training"),
      ...item.history.map(pool),
      correction(item)));
}

function tile(item) {
  const mine = entryOf(item.id) && (given[item.id].answer ?? "cannot tell");
  const remark = mine ? element("span", { className: "mine" }, `You: ${mine}`)
    : item.label[1] === false && element("span", { className: "wrong" }, `should be ${item.gold}`);
  const open = () => {
    byId("opened").replaceChildren(card(item));
    byId("dialog").showModal();
  };
  const ariaLabel = `${item.id}: ${labelOf(item)}, confidence ${item.confidence.toFixed(2)}`;
  return element("button", { className: "tile", value: item.id, title: item.id, ariaLabel, onclick: open }, pictures(item)[0],
    state.order && element("span", {}, labelOf(item)), element("span", {}, item.confidence.toFixed(2) + (item.tags.includes("tie") ? " tie" : "")), remark);
}

function gallery(items, all) {
  if (state.order) return [element("div", { className: "tiles" }, ...items.map(tile))];
  return [...Map.groupBy(items, labelOf)].flatMap(([label, members]) => [
    element("h3", {}, `${label} (${all.filter((item) => labelOf(item) === label).length})`),
    element("div", { className: "tiles" }, ...members.map(tile)),
  ]);
}

// Classes by size, and the words that each card is found by. Both follow the user's answers.
function classify() {
  const classes = [...Map.groupBy(data.cards, labelOf)].sort((a, b) => b[1].length - a[1].length);
  classes.forEach(([label, members], rank) => {
    for (const item of members) {
      if (item.found !== label) item.words = plain([item.id, ...item.files, item.text, label, item.gold].join("\n"));
      Object.assign(item, { rank, found: label });
    }
  });
  const group = (label, prefix, members) => members.length > 0 && element("optgroup", { label }, ...members.map(([name, some]) => element("option", { value: prefix + name }, `${name} (${some.length})`)));
  const keyed = [...Map.groupBy(data.cards.filter((item) => item.gold !== null), (item) => titled(item.gold))];
  byId("label").replaceChildren(byId("label").firstChild, ...[group("Labelled as", "is:", classes), group("In the key as", "key:", keyed)].filter(Boolean));
}

const chosenTags = () => state.tags.split(",").filter(Boolean);
const has = (item, tag) => (tag === MINE ? Boolean(entryOf(item.id)) : item.tags.includes(tag));
const isOfClass = (item) => ["", `is:${labelOf(item)}`, item.gold !== null && `key:${titled(item.gold)}`].includes(state.label);

function show() {
  load();
  for (const button of byId("views").children) button.setAttribute("aria-pressed", button.value === state.view);
  const isChecking = state.view === "check";
  byId("browse").hidden = byId("figures").hidden = isChecking;
  byId("check").hidden = !isChecking;
  showCount();
  if (isChecking) return showCheck();

  classify();
  const search = plain(state.search);
  const matching = data.cards.filter((item) => item.words.includes(search) && isOfClass(item) && chosenTags().every((tag) => has(item, tag)));
  for (const button of byId("filters").children) {
    button.textContent = `${button.value} (${matching.filter((item) => has(item, button.value)).length})`;
    button.setAttribute("aria-pressed", chosenTags().includes(button.value));
  }
  if (state.order || state.view === "gallery") matching.sort((a, b) => (!state.order && a.rank - b.rank) || a.confidence - b.confidence);
  const size = PAGE_SIZES[state.view] ?? PAGE_SIZES.questions;
  const start = (Number(state.page) || 0) * size;
  const items = matching.slice(start, start + size);
  byId("cards").replaceChildren(...(state.view === "gallery" ? gallery(items, matching) : items.map(card)));
  if (!items.length) byId("cards").replaceChildren(element("p", {}, "Nothing matches this search and these filters."));
  byId("hint").hidden = state.view !== "gallery";
  byId("position").textContent = items.length ? `${start + 1}–${start + items.length} of ${matching.length}` : "";
  // Not `disabled`, which would drop the focus on the last page.
  byId("previous").ariaDisabled = !start;
  byId("next").ariaDisabled = start + size >= matching.length;
  byId("order").value = state.order;
  if (byId("search").value !== state.search) byId("search").value = state.search;
  byId("label").value = state.label;
}

// The address holds the view, so that Back and a reload keep it.
function go(change, replace = false) {
  state = { ...state, page: "0", ...change };
  const address = "#" + new URLSearchParams(Object.entries(state).filter(([name, value]) => value !== START[name]));
  history[replace ? "replaceState" : "pushState"](null, "", address);
  show();
  if ("page" in change || "view" in change || byId("top").getBoundingClientRect().top < 0) byId("top").scrollIntoView();
}

function fromAddress() {
  byId("dialog").close();
  state = { ...START, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
  show();
}

function begin() {
  for (const tag of new Set([...data.cards.flatMap((item) => item.tags).sort().reverse(), MINE])) {
    const toggled = () => (chosenTags().includes(tag) ? chosenTags().filter((other) => other !== tag) : [...chosenTags(), tag]);
    byId("filters").append(element("button", { value: tag, onclick: () => go({ tags: toggled().join(",") }) }));
  }
  for (const button of byId("views").children) button.onclick = () => go({ view: button.value });
  byId("search").oninput = (event) => go({ search: event.target.value }, state.search !== "");
  byId("label").onchange = (event) => go({ label: event.target.value });
  byId("order").onchange = (event) => go({ order: event.target.value });
  byId("doubtful").onclick = () => go({ ...START, order: "doubt" });
  byId("draw").onclick = () => go({ view: "check" });
  for (const [name, step] of [["previous", -1], ["next", 1]]) {
    byId(name).onclick = () => byId(name).ariaDisabled === "true" || go({ page: String(Number(state.page) + step) });
  }
  byId("dialog").onclose = () => {
    const name = document.activeElement.value;
    show();
    [...document.querySelectorAll(".tile")].find((one) => one.value === name)?.focus();
  };
  addEventListener("popstate", fromAddress);
  fromAddress();
}
