// From the visitor's actions to changes of the state.

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const runAt = (target) => Number(target.closest("[data-run]")?.dataset.run ?? state.run);

function phraseAt(target) {
  const number = Number(target.closest("[data-phrase]")?.dataset.phrase);
  return number < (state.shown ? runInView().phrases.length : 0) ? number : null; // Figures also show context.
}

function placeIn(picture, { clientX, clientY }) {
  const { left, top, width, height } = picture.getBoundingClientRect();
  return [clamp((clientX - left) / width), clamp((clientY - top) / height)];
}

function point(pointed) {
  if (pointed !== state.pointed) change({ pointed });
}

// The photograph. Any file goes to the server's loader, which reads HEIC and TIFF or says what is wrong.

on("click", "#choose", () => one("#photo input").click());
on("change", "#photo input, #data-set-file", (input) => {
  if (input.files.length) offerFile(input.files[0]);
  input.value = "";
});
on("click", "[data-example]", ({ dataset }) => offerExample(settings.examples[dataset.example]));
document.addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
for (const type of ["drop", "paste"]) {
  document.addEventListener(type, (event) => {
    const [file] = (event.dataTransfer ?? event.clipboardData).files;
    const typing = event.target.matches?.("textarea") && event.clipboardData?.getData("text");
    if (!file || typing) return;
    event.preventDefault();
    offerFile(file);
  });
}

// The question.

on("input", "#text", ({ value }) => change({ text: value, isEdited: true }));
on("keydown", "#text", (_, event) => {
  const sends = event.ctrlKey || event.metaKey || (state.mode !== "lines" && !event.shiftKey);
  if (event.key !== "Enter" || event.isComposing || !sends) return;
  event.preventDefault();
  submit();
});
on("submit", "#inputs", (_, event) => {
  event.preventDefault();
  submit();
});
on("input", "#mode input", ({ value }) => change({ mode: value, isEdited: true }));
on("input", "#model input", ({ value }) => changeOption({ models: JSON.parse(value) }));
on("input", "#closer", ({ checked }) => changeOption({ closer: checked }));
on("input", "#masks", ({ checked }) => act({ masks: checked }));
on("input", "#draft", ({ value }) => change({ draft: value }));
on("click", "#use-draft", useDraft);
on("click", "#retry", () => act({}));
addEventListener("online", () => {
  forget(({ trouble }) => trouble);
  update();
});

// The answer.

on("pointerover", "*", (target, { pointerType, buttons }) => {
  if (!buttons) point(pointerType === "touch" || target.closest(".g-editing .g-picture") ? null : phraseAt(target));
});
root.addEventListener("pointerleave", () => point(null));
on("focusin", ":focus-visible", (target) => queueMicrotask(() => point(phraseAt(target))));
on("click", "[data-phrase]:not(.g-box, .gv-boxes)", (target) =>
  change({ phrase: phraseAt(target) ?? state.phrase, picked: true, run: runAt(target) }),
);
on("keydown", "span[data-phrase]", (target, event) => {
  if (event.key !== "Enter" && event.key !== " ") return;
  event.preventDefault();
  target.click();
});
on("click", ".g-run:not(.g-editing) .g-picture", (picture, event) => {
  if (event.target.closest(".g-label")) return;
  const phrase = phraseAt(event.target) ?? state.phrase;
  change({ view: "place", run: runAt(picture), phrase, place: placeIn(picture, event) });
  one("#inspector").scrollIntoView({ behavior: "smooth", block: "nearest" });
});
on("input", ".g-threshold input", (slider) => {
  const { model } = state.shown.answer.runs[runAt(slider)];
  const thresholds = { ...state.thresholds, [model]: slider.valueAsNumber };
  change({ thresholds, thresholdsAsked: state.offered?.asked ?? state.asked, refusal: "" });
});
on("click", ".g-run [data-file]", (button) => save(button.dataset.file, state.shown.answer.runs[runAt(button)]));

// The explanations.

on("click", "[data-view]", ({ dataset }) => change({ view: dataset.view }));
on("keydown", "[data-view]", (tab, { key }) => {
  const next = { ArrowLeft: tab.previousElementSibling, ArrowRight: tab.nextElementSibling }[key];
  next?.focus();
  next?.click();
});
on("click", "[data-explain]", ({ dataset }) => change({ run: Number(dataset.explain) }));
on("click", ".gv-place use", (picture, event) => change({ place: placeIn(picture, event) }));
on("keydown", "#nudge", (_, event) => {
  const step = ARROWS[event.key];
  if (!step) return;
  event.preventDefault();
  change({ place: state.place.map((value, axis) => clamp(value + 0.05 * step[axis])) });
});
on("input", ".g-controls input", ({ name, value, checked }) => {
  const others = state[name].filter((other) => other !== value);
  change({ [name]: checked ? [...others, value].sort() : others });
});
on("click", "#tools [data-file]", ({ dataset }) => save(dataset.file));

// Only a change of width moves the labels, and a frame later, as painting may change the height.
new ResizeObserver(() => requestAnimationFrame(update)).observe(one("header"));
update();
restoreInput();
