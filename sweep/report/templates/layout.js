// Keeps each line's name and verdict in sight. A wide table pins their columns, and a phone shows each line as a card.
"use strict";

const NAME_TITLES = /^(Server|Point|Where|Setting|Load|Sessions)( \(.*\))?$/;
const VERDICT_TITLES = /^(Verdict|Outcome|Status|Within the limits)$/;
const MAX_PINNED = 0.6; // of the width, so that the figures keep some room

function arrange(table) {
  const headings = [...table.tHead.rows[0].cells];
  const widths = headings.map((heading) => heading.getBoundingClientRect().width);
  let pinnedWidth = 0;
  const columns = headings.map(({ textContent: title }, n) => {
    const isKey = NAME_TITLES.test(title) || VERDICT_TITLES.test(title);
    const isPinned = isKey && pinnedWidth + widths[n] < MAX_PINNED * table.parentElement.clientWidth;
    const left = isPinned ? `${pinnedWidth}px` : "";
    if (isPinned) pinnedWidth += widths[n];
    return { title, left, isPinned };
  });
  const name = columns.findIndex(({ title }) => NAME_TITLES.test(title));
  for (const row of table.rows) {
    [...row.cells].forEach((cell, n) => {
      cell.dataset.title = columns[n].title;
      cell.classList.toggle("name", n === name);
      cell.classList.toggle("pinned", columns[n].isPinned);
      cell.classList.toggle("outcome", columns[n].isPinned && VERDICT_TITLES.test(columns[n].title));
      cell.style.left = columns[n].left;
    });
  }
}

// A table that is folded or out of sight has no size yet, and so costs nothing. Arranging one may resize it.
const resized = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) if (contentRect.width) requestAnimationFrame(() => arrange(target));
});
document.querySelectorAll("table").forEach((table) => resized.observe(table));
