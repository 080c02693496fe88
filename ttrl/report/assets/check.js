// A person's own answers: drawn at random and asked blind, or picked and corrected.
const KEYS = "1234567890";
const ENOUGH = 40;
const STORAGE = `ttrl-${data.storage}`;
// The one record: the run's, with this browser's changes over it. An entry has its `answer` and how it was `drawn`.
// A check also has its `turn`, and the correction that stood `before` it. A check that was withdrawn is `open` again.
let changes = {};
let given = {};

function load() {
  try {
    changes = JSON.parse(localStorage.getItem(STORAGE)) ?? changes;
  } catch {
    byId("unsaved").hidden = false; // storage is turned off, and Save still works
  }
  given = Object.assign(Object.create(null), data.given, changes);
}

function remember(id, entry) {
  load(); // another tab may have changed it
  changes = { ...changes, [id]: entry };
  given[id] = entry;
  try {
    localStorage.setItem(STORAGE, JSON.stringify(changes));
  } catch {
    byId("unsaved").hidden = false;
  }
  showCount();
}

const entryOf = (id) => (given[id]?.open ? null : given[id]);
const isDrawn = (id) => entryOf(id)?.drawn === "random";
const nextDrawn = () => cards.get(data.queue.find((id) => !isDrawn(id)));

function showCount() {
  byId("save").textContent = `Save answers.csv (${Object.keys(given).filter(entryOf).length})`;
  byId("save").disabled = !Object.keys(given).length;
}

function correction(item) {
  const options = data.lists[item.list];
  const field = options.length
    ? element("select", {}, ...["", ...options, ...(data.none ? [data.none] : [])].map((name) => element("option", { value: name }, titled(name))))
    : element("input", {});
  field.value = given[item.id]?.answer ?? "";
  field.onchange = () => {
    const answer = field.value.trim() || null;
    const entry = given[item.id];
    // A photo that was drawn stays so, whatever its answer becomes.
    if (entry?.drawn === "random") remember(item.id, { ...entry, answer, before: answer, open: !answer });
    else remember(item.id, answer && { answer, drawn: entry?.drawn ?? "picked" });
  };
  return element("label", { className: "correction" }, "Your answer ", field);
}

const turnOf = (id) => given[id].turn ?? 0;
let asked = null; // the photo that Check shows

function decide(answer) {
  const before = given[asked]?.answer ?? null;
  const turn = 1 + Math.max(0, ...data.queue.filter(isDrawn).map(turnOf));
  remember(asked, { answer: answer ?? before, drawn: "random", turn, before });
  showCheck();
}

function undo() {
  load();
  const last = data.queue.filter(isDrawn).sort((a, b) => turnOf(a) - turnOf(b)).at(-1);
  if (last !== undefined) remember(last, given[last].before ? { answer: given[last].before, drawn: "picked" } : null);
  showCheck();
}

// The second half of a double click would land on the next photo, unseen.
const once = (action) => (event) => event.detail < 2 && action();

// Nothing here shows the model's answer, its confidence or the file's name, and the options keep their own order.
function showCheck() {
  const item = nextDrawn();
  const done = data.queue.filter(isDrawn).length;
  asked = item?.id;
  byId("checked").textContent = item ? `${done} checked. About ${ENOUGH} usually settle it.` : "All are checked.";
  byId("undo").disabled = !done;
  for (const button of [byId("unsure"), byId("none")]) if (button) button.disabled = !item;
  if (!item) return byId("asked").replaceChildren();
  const options = data.lists[item.list];
  const buttons = options.map((name, at) => element("button", { value: name, onclick: once(() => decide(name)) },
    options.length <= KEYS.length && element("kbd", {}, KEYS[at]), titled(name)));
  const typed = (!options.length || options.length > KEYS.length) && element("input", {
    placeholder: options.length ? "Type to narrow, then Enter" : "Your answer, then Enter",
    ariaLabel: "Your answer",
    oninput: () => buttons.forEach((button) => (button.hidden = !plain(titled(button.value)).includes(plain(typed.value)))),
    onkeydown: (event) => {
      if (event.key !== "Enter" || !typed.value.trim()) return;
      const left = buttons.filter((button) => !button.hidden);
      const chosen = left.find((button) => plain(button.value) === plain(typed.value)) ?? (left.length === 1 && left[0]);
      if (chosen || !options.length) decide(chosen ? chosen.value : typed.value.trim());
    },
  });
  byId("asked").replaceChildren(element("div", { className: "photos" }, ...pictures(item)), element("div", { className: "body" },
    element("p", { className: "question", dir: "auto" }, item.text), typed, element("div", { className: "options" }, ...buttons)));
  byId("check").classList.toggle("typing", Boolean(typed)); // keys then go to the field, so none is printed
  (typed || byId("asked")).focus({ preventScroll: true });
}

function save() {
  const cell = (text) => `"${text.replace(/^(?='*\s*[\t\r=+\-@＝＋－＠])/, "'").replaceAll('"', '""')}"`;
  load();
  // Up to the last check, every photo keeps its place in the draw. A row that is blank says that there is no answer.
  const reached = new Set(data.queue.slice(0, data.queue.findLastIndex(isDrawn) + 1));
  const drawn = (id) => (reached.has(id) ? "random" : entryOf(id)?.drawn ?? "");
  const kept = Object.keys(given).filter((id) => entryOf(id) || reached.has(id));
  const rows = (kept.length ? kept : Object.keys(given)).map((id) => [id, given[id]?.answer ?? "", drawn(id)].map(cell).join(","));
  const file = new Blob(["\ufeff" + ["id,answer,drawn", ...rows, ""].join("\r\n")], { type: "text/csv" });
  element("a", { href: URL.createObjectURL(file), download: "answers.csv" }).click();
}

byId("save").onclick = save;
byId("undo").onclick = once(undo);
byId("unsure").onclick = once(() => decide(null));
if (data.none) byId("none").onclick = once(() => decide(data.none));
addEventListener("storage", () => show());
addEventListener("keydown", (event) => {
  if (state.view !== "check" || byId("dialog").open || event.target.tagName === "INPUT" || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  if (event.key === "Backspace") undo();
  else if (event.key.toLowerCase() === "n") byId("none")?.click();
  else if (event.key === "?") byId("unsure").click();
  else byId("asked").querySelectorAll("button:has(kbd)")[KEYS.indexOf(event.key)]?.click();
});
