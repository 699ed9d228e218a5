// The dialog that enlarges a card, and steps through the cards of its section.

const viewer = document.getElementById("viewer");
const enlarged = document.getElementById("enlarged");
let viewerCards = [];
let viewerIndex = 0;

// The file holds each photo and outline once.
for (const map of document.querySelectorAll(".map")) {
  const [photo, outline] = map.closest(".view").firstElementChild.querySelectorAll("img");
  map.before(Object.assign(photo.cloneNode(), { className: "under", alt: "" }));
  if (outline) map.after(Object.assign(outline.cloneNode(), { alt: "" }));
}

function showCard(index) {
  viewerIndex = (index + viewerCards.length) % viewerCards.length;
  const card = viewerCards[viewerIndex].cloneNode(true);
  const pictures = Object.assign(document.createElement("div"), { className: "pictures" });
  pictures.append(...card.querySelectorAll(".view"));
  card.querySelector(".pictures").remove();
  card.querySelector(".editor")?.remove();
  addEditor(card);
  card.append(pictures);
  const hadFocus = enlarged.contains(document.activeElement);
  enlarged.replaceChildren(card);
  if (hadFocus) document.getElementById("next").focus();
  document.getElementById("position").textContent = `${viewerIndex + 1} of ${viewerCards.length}`;
}

document.querySelector("main").addEventListener("click", ({ target }) => {
  const card = target.closest(".pictures")?.parentNode;
  if (!card) return;
  viewerCards = [...card.closest("section").querySelectorAll(".card:not([hidden] *)")];
  showCard(viewerCards.indexOf(card));
  viewer.showModal();
});

viewer.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.target.matches("input")) return;
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step) showCard(viewerIndex + step);
});

viewer.addEventListener("click", ({ target }) => {
  if (target.id === "previous") showCard(viewerIndex - 1);
  if (target.id === "next") showCard(viewerIndex + 1);
  if (target.id === "close") viewer.close();
});

// Focus returns to the last card that was shown, which may be in a closed list.
viewer.addEventListener("close", () => {
  const card = viewerCards[viewerIndex];
  card.closest("details")?.setAttribute("open", "");
  card.querySelector(".pictures").focus();
  enlarged.replaceChildren();
});
