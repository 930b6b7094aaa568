// A click on a column's heading sorts the table by that column, and a second click reverses the order.
const body = document.querySelector("#episodes tbody");
const headings = [...document.querySelectorAll("#episodes th")];
const collator = new Intl.Collator(undefined, { numeric: true });
for (const [column, heading] of headings.entries()) {
  heading.addEventListener("click", () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of headings) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const compare = heading.className === "number" ? (a, b) => a - b : collator.compare;
    const rows = [...body.rows].map((row) => [row.cells[column].textContent, row]);
    rows.sort(([a], [b]) => (a === "") - (b === "") || sign * compare(a, b));
    body.replaceChildren();
    for (const [, row] of rows) body.append(row);
  });
}
