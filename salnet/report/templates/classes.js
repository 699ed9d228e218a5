// Filtering and sorting of the list of classes.

const classList = document.getElementById("class-list");
const classEntries = [...classList.children];

document.getElementById("filter").addEventListener("input", ({ target }) => {
  for (const entry of classEntries) {
    const name = entry.querySelector("b").textContent;
    entry.hidden = !name.toLowerCase().includes(target.value.toLowerCase());
  }
});

document.getElementById("lowest-first").addEventListener("change", ({ target }) => {
  const key = target.checked ? "ap" : "order";
  classList.append(...classEntries.toSorted((a, b) => a.dataset[key] - b.dataset[key]));
});
