// Label editors, and the file that dataset.corrections reads.

const correctionBar = document.getElementById("corrections");
const { classes, normalClass, isMultilabel, earlier } = JSON.parse(correctionBar.dataset.settings);
const MAX_LABEL_BUTTONS = 9; // one for each digit key
const storageKey = `salnet corrections ${document.getElementById("date").dateTime}`;
const corrections = new Map(readStoredCorrections()); // labels by path
let isSaved = corrections.size === 0;

// A sandboxed page has no storage, and then corrections last until it is reloaded.
function readStoredCorrections() {
  try {
    return JSON.parse(sessionStorage.getItem(storageKey));
  } catch {
    return null;
  }
}

function storeCorrections() {
  try {
    sessionStorage.setItem(storageKey, JSON.stringify([...corrections]));
  } catch {}
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function addEditor(card) {
  if (!card.dataset.image) return;
  card.append(createElement("div", { className: "editor", role: "group", ariaLabel: "Label" }));
  renderEditor(card);
}

function renderEditor(card) {
  const { path, labels, detected } = JSON.parse(card.dataset.image);
  const selected = corrections.get(path) ?? labels;
  const editor = card.querySelector(".editor");
  card.classList.toggle("corrected", corrections.has(path));
  if (!editor) return;
  const hasMenu = classes.length > MAX_LABEL_BUTTONS;
  const likely = new Set([normalClass, ...labels, ...detected, ...selected]);
  const names = hasMenu ? [...likely].filter((name) => classes.includes(name)) : classes;
  const buttons = names.map((name, index) => {
    const key = index < MAX_LABEL_BUTTONS ? [createElement("kbd", {}, index + 1)] : [];
    const ariaPressed = selected.includes(name);
    const onclick = () => selectLabel(card, name);
    return createElement("button", { ariaPressed, onclick }, ...key, name);
  });
  const focusIndex = [...editor.children].indexOf(document.activeElement);
  editor.replaceChildren(...buttons, ...(hasMenu ? [createMenu(card)] : []));
  if (focusIndex >= 0) (editor.children[focusIndex] ?? editor.lastChild).focus();
}

// A text field, since a closed select would change its value at each key of a typed name.
function createMenu(card) {
  const menu = createElement("input", { placeholder: "another class", ariaLabel: "Another class" });
  menu.setAttribute("list", "class-names");
  menu.addEventListener("change", () => {
    if (classes.includes(menu.value)) queueMicrotask(() => selectLabel(card, menu.value));
  });
  return menu;
}

function selectLabel(card, name) {
  const { path, labels } = JSON.parse(card.dataset.image);
  let selected = new Set([name]);
  if (isMultilabel && name !== normalClass) {
    selected = new Set(corrections.get(path) ?? labels);
    selected.delete(normalClass);
    if (!selected.delete(name)) selected.add(name);
    if (!selected.size && normalClass !== null) selected.add(normalClass);
  }
  const isOriginal = selected.size === labels.length && labels.every((label) => selected.has(label));
  if (isOriginal) corrections.delete(path);
  else corrections.set(path, [...selected]);
  isSaved = false;
  storeCorrections();
  for (const other of document.querySelectorAll("[data-image]")) {
    if (JSON.parse(other.dataset.image).path === path) renderEditor(other);
  }
  renderCorrectionBar();
}

function renderCorrectionBar() {
  correctionBar.hidden = isSaved && corrections.size === 0;
  document.getElementById("correction-hint").hidden = !isSaved;
  const count = `${corrections.size} label${corrections.size === 1 ? "" : "s"} corrected`;
  document.getElementById("correction-status").textContent = `${count}${isSaved ? " and saved" : ""}.`;
}

function quoteText(text) {
  return `"${text.replaceAll('"', '""')}"`;
}

// A leading ' stops a spreadsheet from evaluating the cell. data/labels/corrections.py removes it.
function formatCell(text) {
  return quoteText(/^'*[\t\n\r ]*[-=+@]/.test(text) ? `'${text}` : text);
}

function formatCorrections() {
  const rows = [...new Map([...earlier, ...corrections])].map(([path, labels]) => {
    const names = labels.map((name) => (/[;"\r\n]/.test(name) ? quoteText(name) : name));
    return `${formatCell(path)},${formatCell(names.join(";"))}\r\n`;
  });
  return `path,label\r\n${rows.join("")}`;
}

document.getElementById("save").addEventListener("click", () => {
  const href = URL.createObjectURL(new Blob([formatCorrections()], { type: "text/csv" }));
  createElement("a", { href, download: "corrections.csv" }).click();
  isSaved = true;
  renderCorrectionBar();
});

// A digit selects a label of the enlarged card, or else of the one that has focus.
document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.target.matches("input")) return;
  const card = document.querySelector("dialog[open] .card") ?? event.target.closest(".card");
  if (/^[1-9]$/.test(event.key)) card?.querySelectorAll(".editor button")[event.key - 1]?.click();
});

addEventListener("beforeunload", (event) => {
  if (!isSaved && corrections.size) event.preventDefault();
});

const classOptions = classes.map((value) => createElement("option", { value }));
document.body.append(createElement("datalist", { id: "class-names" }, ...classOptions));
document.querySelectorAll(".cards > .card").forEach(addEditor);
document.querySelectorAll(".thumbnails > [data-image]").forEach(renderEditor);
renderCorrectionBar();
