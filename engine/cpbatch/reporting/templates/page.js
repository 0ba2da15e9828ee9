"use strict";
const [table, searchInput, flaggedCheckbox, detailsCheckbox, countLabel, controls] =
  ["roster", "search", "flagged", "details", "count", "controls"].map((id) => document.getElementById(id));
const entries = [...table.tBodies];
const headers = [...table.tHead.rows[0].cells];
const collator = new Intl.Collator(undefined, { numeric: true });

// Numeric cells are searched without their numbers, so that the query "12" does not match a location of 112.
const getSearchText = (entry) =>
  [...entry.rows[0].cells]
    .map((cell) => (cell.dataset.key ? cell.textContent.replace(/\S*\d\S*|\bto\b/g, "") : cell.textContent))
    .join("\n").toLowerCase();

function applyFilters() {
  const query = searchInput.value.trim().toLowerCase();
  // A query that occurs in some row is matched as a phrase, so that "group 1" does not match sim12 of group 2.
  const terms = entries.some((entry) => getSearchText(entry).includes(query)) ? [query] : query.split(/\s+/);
  for (const entry of entries) {
    const isMatch = terms.every((term) => getSearchText(entry).includes(term));
    entry.hidden = !isMatch || (flaggedCheckbox.checked && !entry.classList.contains("flagged"));
  }
  table.classList.toggle("brief", !detailsCheckbox.checked);
  const visibleCount = entries.filter((entry) => !entry.hidden).length;
  countLabel.textContent = `Showing ${visibleCount} of the ${entries.length} on this page.`;
}

function sortByColumn(columnIndex) {
  const sign = headers[columnIndex].getAttribute("aria-sort") === "ascending" ? -1 : 1;
  headers.forEach((header) => header.removeAttribute("aria-sort"));
  headers[columnIndex].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const compareEntries = (first, second) => {
    const [a, b] = [first, second].map((entry) => entry.rows[0].cells[columnIndex]);
    // Empty cells sort last in both directions.
    if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent;
    return sign * (a.dataset.key ? a.dataset.key - b.dataset.key : collator.compare(a.textContent, b.textContent));
  };
  // `entries` is sorted in place with a stable sort, so the previous order breaks ties.
  table.append(...entries.sort(compareEntries));
}

headers.forEach((header, columnIndex) => header.addEventListener("click", () => sortByColumn(columnIndex)));
controls.addEventListener("input", applyFilters);
controls.hidden = false;
applyFilters();
// After back navigation, the browser restores the controls once the script has run, without an input event.
addEventListener("pageshow", () => setTimeout(applyFilters));
