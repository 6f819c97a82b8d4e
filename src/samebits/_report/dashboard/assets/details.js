// The dialog that shows one record: today's from the page, and a past run's from that run's script.
"use strict";

const dialog = document.getElementById("details");
const PAST = Object.create(null);
const RUN_SCRIPTS = new Map(SITE.runs);

const openCase = (number, view) => go({ ...NO_CASE, case: CASES[number].name, run: CASES[number].run, ...view });

async function pastRecord(name, run) {
  if (!PAST[run] && RUN_SCRIPTS.has(run)) await loadScript(RUN_SCRIPTS.get(run));
  const [, innerHTML] = PAST[run]?.find(([other]) => other === name) ?? [];
  return innerHTML && element("template", { innerHTML });
}

// The record that the address names, and what the reader should know about it.
async function viewedRecord() {
  const [name, run] = ["case", "run"].map(viewed);
  const latest = CASES.find((c) => c.name === name);
  const current = latest && document.getElementById(`case-${latest.number}`);
  if (latest && (!run || run === latest.run)) return [current, ""];
  try {
    const past = await pastRecord(name, run);
    if (past) return [past, `This is the record of run ${run}, as it was then.`];
  } catch {
    return [null, `The records of run ${run} did not load. The site may have been rebuilt: reload the page.`];
  }
  if (latest) return [current, `The site keeps no record from run ${run}. This is the latest, from run ${latest.run}.`];
  return [null, `${SITE.machine} has no case ${name}.`];
}

// The check that was asked for; or else the one with news; or else the worst.
function openCheck(body) {
  const checks = [...body.querySelectorAll("details[data-check]")];
  const name = viewed("check") || body.firstElementChild.dataset.news;
  const marked = (state) => checks.find((part) => part.querySelector(`summary .${state}`));
  const wanted =
    name === undefined
      ? (marked("failed") ?? marked("differs") ?? marked("partial"))
      : checks.find((part) => part.dataset.check === name);
  if (!wanted) return;
  wanted.open = true;
  body.querySelector("dl").after(wanted);
}

async function showDetails() {
  if (!viewed("case")) return dialog.close();
  const address = location.search;
  const [template, textContent] = await viewedRecord();
  if (location.search !== address) return; // the reader has moved on meanwhile
  const body = template?.content.cloneNode(true);
  if (body) openCheck(body);
  Object.assign(document.getElementById("past"), { textContent, hidden: !textContent });
  dialog.lastElementChild.replaceChildren(body ?? "");
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
  cueScrolling();
}

async function copyCommand(button) {
  const code = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code); // a page served over plain HTTP has no clipboard
    button.textContent = "Selected";
  }
}

document.addEventListener("click", (event) => {
  const [link, button] = ["a.open", "button"].map((kind) => event.target.closest(kind));
  const owner = button?.closest("[data-case]");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go({ ...NO_CASE, ...Object.fromEntries(new URLSearchParams(link.search)) });
  } else if (owner) openCase(owner.dataset.case, { check: button.dataset.check });
  else if (button?.matches(".copy")) copyCommand(button);
  else if (button?.id === "close") go(NO_CASE);
});
// Not on click: the click that follows a press on a chart would close the dialog that it opened.
dialog.addEventListener("pointerdown", ({ target }) => target === dialog && go(NO_CASE));
dialog.addEventListener("cancel", () => go(NO_CASE));
document.addEventListener("view", showDetails);
