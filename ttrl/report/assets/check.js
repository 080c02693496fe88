// A person's own answers: drawn at random and asked blind, or picked and corrected.
const KEYS = "1234567890";
const ENOUGH = 40;
const STORAGE = `ttrl-${data.storage}`;
const given = Object.assign(Object.create(null), data.given, stored());

function stored() {
  try {
    return JSON.parse(localStorage.getItem(STORAGE));
  } catch {
    return null; // storage is turned off, and Save still works
  }
}

function remember(id, entry) {
  Object.assign(given, stored(), { [id]: entry }); // another tab may have added some
  try {
    localStorage.setItem(STORAGE, JSON.stringify(given));
  } catch {
    byId("unsaved").hidden = false;
  }
  showCount();
}

const entries = () => Object.entries(given).filter(([, entry]) => entry);
const isDrawn = (id) => given[id]?.drawn === "random";
const nextDrawn = () => cards.get(data.queue.find((id) => !isDrawn(id)));

function showCount() {
  byId("save").textContent = `Save answers.csv (${entries().length})`;
  byId("save").disabled = !entries().length;
}

function correction(item) {
  const options = data.lists[item.list];
  const field = options.length
    ? element("select", {}, ...["", ...options].map((name) => element("option", { value: name }, name)))
    : element("input", {});
  field.value = given[item.id]?.answer ?? "";
  // An answer that was given blind stays in the draw only while it stands: a second look has seen the model's.
  field.onchange = () => remember(item.id, field.value.trim() ? { answer: field.value.trim(), drawn: "picked" } : null);
  return element("label", { className: "correction" }, "Your answer ", field);
}

function decide(answer) {
  remember(nextDrawn().id, { answer, drawn: "random" });
  showCheck();
}

function undo() {
  const next = nextDrawn();
  const last = data.queue[(next ? data.queue.indexOf(next.id) : data.queue.length) - 1];
  if (last !== undefined) remember(last, null);
  showCheck();
}

// Nothing here shows the model's answer, its confidence or the file's name, and the options keep their own order.
function showCheck() {
  const item = nextDrawn();
  const done = data.queue.filter(isDrawn).length;
  byId("checked").textContent = item ? `${done} checked. About ${ENOUGH} usually settle it.` : "All are checked.";
  byId("undo").disabled = !done;
  byId("unsure").disabled = !item;
  if (!item) return byId("asked").replaceChildren();
  const options = data.lists[item.list];
  const buttons = options.map((name, at) => element("button", { value: name, onclick: () => decide(name) },
    options.length <= KEYS.length && element("kbd", {}, KEYS[at]), name));
  const typed = (!options.length || options.length > KEYS.length) && element("input", {
    placeholder: options.length ? "Type to narrow, then Enter" : "Your answer, then Enter",
    ariaLabel: "Your answer",
    oninput: () => buttons.forEach((button) => (button.hidden = !plain(button.value).includes(plain(typed.value)))),
    onkeydown: (event) => {
      if (event.key !== "Enter" || !typed.value.trim()) return;
      const left = buttons.filter((button) => !button.hidden);
      const chosen = left.find((button) => plain(button.value) === plain(typed.value)) ?? (left.length === 1 && left[0]);
      if (chosen || !options.length) decide(chosen ? chosen.value : typed.value.trim());
    },
  });
  byId("asked").replaceChildren(element("div", { className: "photos" }, ...pictures(item)), element("div", { className: "body" },
    element("p", { className: "question", dir: "auto" }, item.text), typed, element("div", { className: "options" }, ...buttons)));
  if (typed) typed.focus({ preventScroll: true });
}

function save() {
  const cell = (text) => `"${text.replace(/^(?='*(?:[\t\r]|\s*[=+\-@＝＋－＠]))/, "'").replaceAll('"', '""')}"`;
  const rows = entries().map(([id, { answer, drawn }]) => [id, answer ?? "", drawn].map(cell).join(","));
  const file = new Blob(["\ufeff" + ["id,answer,drawn", ...rows, ""].join("\r\n")], { type: "text/csv" });
  element("a", { href: URL.createObjectURL(file), download: "answers.csv" }).click();
}

byId("save").onclick = save;
byId("undo").onclick = undo;
byId("unsure").onclick = () => decide(null);
addEventListener("keydown", (event) => {
  if (state.view !== "check" || event.target.tagName === "INPUT" || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  if (event.key === "Backspace") undo();
  else if (event.key === "?") byId("unsure").click();
  else byId("asked").querySelectorAll("button:has(kbd)")[KEYS.indexOf(event.key)]?.click();
});
