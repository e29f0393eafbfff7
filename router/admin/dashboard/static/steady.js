// Keeps a live page from moving under a pointer or a keyboard, and notices when it has anyway.

const REACTION_MS = 700;
const CHOOSING_MS = 20000;

const movedAt = new WeakMap();
let hovered = null; // by a mouse: `:hover` would stay where a finger last was
let touched = null; // a finger cannot hover, so its first touch stops the list
let choosingUntil = 0;
let usesKeyboard = false;

document.addEventListener("pointermove", ({ target, pointerType }) => {
  hovered = pointerType === "mouse" ? target.closest?.("table") : null;
  choosingUntil = performance.now() + CHOOSING_MS;
});
document.addEventListener("pointerdown", ({ target, pointerType }) => {
  usesKeyboard = false;
  if (pointerType === "mouse") return;
  hovered = null;
  touched = target.closest?.("table");
  choosingUntil = performance.now() + CHOOSING_MS;
});
document.addEventListener("keydown", ({ key }) => {
  usesKeyboard ||= key === "Tab";
  choosingUntil = performance.now() + CHOOSING_MS;
});
document.documentElement.addEventListener("pointerleave", () => { hovered = null; });

/** Whether someone is picking a row in `list`, which should therefore stand still. */
export const isChoosingIn = (list) => performance.now() < choosingUntil
  && (list.contains(hovered) || list.contains(touched) || (usesKeyboard && list.contains(document.activeElement)));

/** Whether the button came to its place, or to its meaning, too lately to have been seen there. */
export const hasJustMoved = (control) => performance.now() - (movedAt.get(control) ?? -Infinity) < REACTION_MS;

function places() {
  return new Map([...document.querySelectorAll("main .changes, main .link.id")].map((control) => {
    const { top, right } = control.getBoundingClientRect();
    return [control, { top, right, meaning: `${control.dataset.action} ${control.dataset.value}` }];
  }));
}

/** Runs `draw`, and then puts the table under the mouse, and the focus, back where they were. */
export function steadily(draw) {
  const before = places();
  const top = hovered?.getBoundingClientRect().top;
  const focused = document.activeElement;
  const card = focused?.closest("main > section");
  draw();
  if (hovered?.isConnected) scrollBy(0, hovered.getBoundingClientRect().top - top);
  if (card && !focused.isConnected) focusCard(card);
  for (const [control, now] of places()) {
    const was = before.get(control);
    const stayed = was?.meaning === now.meaning && Math.hypot(was.top - now.top, was.right - now.right) < 6;
    if (!stayed) movedAt.set(control, performance.now());
  }
}

export function focusCard(card) {
  card.tabIndex = -1;
  card.focus({ preventScroll: true });
}
