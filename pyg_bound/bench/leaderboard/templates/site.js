"use strict";
const boards = [...document.querySelectorAll(".board")];
const dataset = document.getElementById("dataset");
const threat = document.getElementById("threat");

// The address names a board, or an entry on it, so that either can be linked to.
function show() {
  const target = document.getElementById(location.hash.slice(1));
  const shown = target?.closest(".board") ?? document.querySelector("[data-headline]");
  for (const board of boards) board.hidden = board !== shown;
  const siblings = boards.filter((board) => board.dataset.dataset === shown.dataset.dataset);
  threat.replaceChildren(...siblings.map((board) => new Option(board.dataset.threat, board.id)));
  dataset.value = shown.dataset.dataset;
  threat.value = shown.id;
  if (target instanceof HTMLDetailsElement) {
    target.open = true;
    target.scrollIntoView();
  }
}

function choose(id) {
  history.pushState(null, "", `#${id}`);
  show();
}

// Sorts the whole board, so that the chart and every table keep one order. Empty cells go last either way.
function sortBy(heading) {
  const board = heading.closest(".board");
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of board.querySelectorAll("[aria-sort]")) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const cells = [...heading.closest("table").tBodies[0].rows].map((row) => row.cells[heading.cellIndex]);
  const numeric = cells.every((cell) => !Number.isNaN(Number(cell.dataset.value)));
  cells.sort(({ dataset: { value: a } }, { dataset: { value: b } }) => {
    if (a === "" || b === "") return (a === "") - (b === "");
    return sign * (numeric ? a - b : a.localeCompare(b));
  });
  for (const cell of cells) {
    for (const row of board.querySelectorAll(`[data-row="${cell.parentElement.dataset.row}"]`)) {
      row.parentElement.append(row);
    }
  }
}

for (const name of new Set(boards.map((board) => board.dataset.dataset))) dataset.add(new Option(name, name));
dataset.addEventListener("change", () => {
  const siblings = boards.filter((board) => board.dataset.dataset === dataset.value);
  choose((siblings.find((board) => board.dataset.threat === threat.selectedOptions[0].text) ?? siblings[0]).id);
});
threat.addEventListener("change", () => choose(threat.value));
for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => sortBy(button.parentElement));
}
addEventListener("hashchange", show);
document.querySelector("nav").hidden = false;
show();
