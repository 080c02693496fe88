"use strict";
const PAGE_SIZES = { gallery: 120, questions: 20 };
const LISTED_OPTIONS = 26;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const cards = new Map(data.cards.map((item) => [item.id, item]));
const START = { view: data.gallery ? "gallery" : "questions", tag: "all", label: "", search: "", page: "0" };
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
  const tie = vote.length > 1 && vote[0][1] === vote[1][1] ? " (a tie)" : "";
  return vote.map(([name, share]) => `${titled(name)} ${percent(share)}`).join(" · ") + tie || "no readable reply";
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
  return element("article", { className: "card" },
    item.images.length > 0 && element("div", {}, ...pictures(item)),
    element("div", { className: "body" },
      element("p", { className: "note" }, [item.id, ...item.tags].join(" · ")),
      element("p", { className: "question", dir: "auto" }, item.text),
      options.length <= (data.lists.length > 1 || !data.gallery ? LISTED_OPTIONS : 0) && element("ol", { type: "A" }, ...options.map((name) => element("li", {}, name))),
      element("p", { className: "answers" }, ...answers, item.gold !== null && answer("Key: ", item.gold, null)),
      ...item.votes.map(([title, vote]) => element("p", { className: "vote" }, `${title}: ${tally(vote)}`)),
      item.voters.length > 1 && element("p", { className: "note" }, item.voters.map(([voter, label]) => `${voter}: ${titled(label)}`).join(" · ")),
      ...item.pools.map(pool),
      item.history.length > 0 && element("p", { className: "note" }, "Votes during training"),
      ...item.history.map(pool),
      correction(item)));
}

function tile(item) {
  const mine = entryOf(item.id) && (given[item.id].answer ?? "cannot tell");
  const remark = mine ? element("span", { className: "mine" }, `You: ${mine}`)
    : item.label[1] === false && element("span", { className: "wrong" }, `✗ ${item.gold}`);
  const open = () => {
    byId("opened").replaceChildren(card(item));
    byId("dialog").showModal();
  };
  return element("button", { className: "tile", value: item.id, title: item.id, onclick: open }, pictures(item)[0],
    element("span", {}, item.confidence.toFixed(2) + (item.tags.includes("tie") ? " tie" : "")), remark);
}

function gallery(items, all) {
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
      if (item.found !== label) item.words = plain([item.id, item.text, label, item.gold].join("\n"));
      Object.assign(item, { rank, found: label });
    }
  });
  const options = classes.map(([label, members]) => element("option", { value: label }, `${label} (${members.length})`));
  byId("label").replaceChildren(byId("label").firstChild, ...(data.gallery ? options : []));
}

function show() {
  load();
  for (const button of byId("views").children) button.setAttribute("aria-pressed", button.value === state.view);
  const isChecking = state.view === "check";
  byId("browse").hidden = byId("figures").hidden = byId("verdict").hidden = isChecking;
  byId("check").hidden = !isChecking;
  showCount();
  if (isChecking) return showCheck();

  classify();
  const search = plain(state.search);
  const found = data.cards.filter((item) => item.words.includes(search) && (!state.label || labelOf(item) === state.label));
  const tagged = (tag) => found.filter((item) => tag === "all" || item.tags.includes(tag));
  for (const button of byId("filters").children) {
    button.textContent = `${button.value} (${tagged(button.value).length})`;
    button.setAttribute("aria-pressed", button.value === state.tag);
  }
  const matching = tagged(state.tag);
  if (state.view === "gallery") matching.sort((a, b) => a.rank - b.rank || a.confidence - b.confidence);
  const size = PAGE_SIZES[state.view] ?? PAGE_SIZES.questions;
  const start = (Number(state.page) || 0) * size;
  const items = matching.slice(start, start + size);
  byId("cards").replaceChildren(...(state.view === "gallery" ? gallery(items, matching) : items.map(card)));
  byId("order").hidden = state.view !== "gallery";
  byId("position").textContent = items.length ? `${start + 1}–${start + items.length} of ${matching.length}` : "none";
  byId("previous").disabled = !start;
  byId("next").disabled = start + size >= matching.length;
  if (byId("search").value !== state.search) byId("search").value = state.search;
  byId("label").value = state.label;
}

// The address holds the view, so that Back and a reload keep it.
function go(change, replace = false) {
  state = { ...state, page: "0", ...change };
  const address = "#" + new URLSearchParams(Object.entries(state).filter(([name, value]) => value !== START[name]));
  history[replace ? "replaceState" : "pushState"](null, "", address);
  show();
  if ("page" in change || "view" in change) byId("top").scrollIntoView();
}

function fromAddress() {
  byId("dialog").close();
  state = { ...START, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
  show();
}

function begin() {
  for (const tag of new Set(["all", ...data.cards.flatMap((item) => item.tags).sort().reverse()])) {
    byId("filters").append(element("button", { value: tag, onclick: () => go({ tag }) }));
  }
  for (const button of byId("views").children) button.onclick = () => go({ view: button.value });
  byId("search").oninput = (event) => go({ search: event.target.value }, state.search !== "");
  byId("label").onchange = (event) => go({ label: event.target.value });
  byId("previous").onclick = () => go({ page: String(Number(state.page) - 1) });
  byId("next").onclick = () => go({ page: String(Number(state.page) + 1) });
  byId("dialog").onclose = () => {
    const name = document.activeElement.value;
    show();
    [...document.querySelectorAll(".tile")].find((one) => one.value === name)?.focus();
  };
  addEventListener("popstate", fromAddress);
  fromAddress();
}
