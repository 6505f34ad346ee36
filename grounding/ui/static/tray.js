// The annotation set and its words: their controls and their painting.

const photoAt = (target) => trayPhotos().find(({ id }) => id === target.closest("[data-key]").dataset.key);
const wordAt = (target) => vocabulary().find(({ id }) => id === target.closest("[data-word]").dataset.word);

on("click", "#tray [data-correction]", (button) => {
  const photo = photoAt(button);
  reopen(photo, photo.corrections.at(button.dataset.correction));
  one("#outputs").scrollIntoView({ block: "nearest" });
});
on("click", "#tray .g-remove", (button) => {
  const { id, name } = photoAt(button);
  edit(`Removed “${name}” from the annotation set.`, modules.deleteCorrections(store.records, ({ imageId }) => imageId === id));
  one("#tray-undo").focus();
});
on("click", "#empty-tray", () => store.records.images.size && one("#confirm-empty").showModal());
on("click", "#empty-confirmed", () => edit("Emptied the annotation set.", modules.deleteCorrections(store.records, () => true)));
on("click", "#save-tray", () => store.records.images.size && saveDataSet());
on("click", ".g-open-data-set", () => one("#data-set-file").click());
on("input", "#words [type=checkbox]", (tick) => {
  store.saveRecords(modules.updateWord(store.records, wordAt(tick).id, { selected: tick.checked }));
  change({ refusal: "" });
});
on("change", "#words [type=text]", (field) => {
  const [word, typed] = [wordAt(field), field.value];
  field.value = word.name; // An empty or equivalent name changes no record, so nothing would repaint the field.
  rename(word, typed);
});
on("click", "#words .g-forget", (button) => {
  const { id, name } = wordAt(button);
  edit(`Forgot “${name}”.`, modules.forgetWord(store.records, id));
  one("#tray-undo").focus();
});
on("click", "#teach", teach);
on("click", "#save-model", () => store.records.embeddings.size && saveFrom("model", { model: state.models[0], words: taughtWords() }));

function paintTray() {
  const { records } = store;
  const [{ images: tray, embeddings: words }, { undo, redo }] = [records, store.log];
  set(one("#tray"), { hidden: !(tray.size || words.size || undo.length || redo.length) });
  set(one("#tray h2 small"), { textContent: `${tray.size} of ${settings.mostPhotos} images` });
  set(one("#unstored"), { hidden: !state.unstored });
  // WebKit keeps a cross-origin frame's storage only until the browser quits.
  set(one("#temporary-storage"), { hidden: !(window.top !== window && navigator.vendor.startsWith("Apple")) });
  set(one("#confirm-empty b"), { textContent: counted(tray.size, "image") });
  for (const button of all("[data-travel]")) {
    set(button, { ariaDisabled: String(!store.canRevert(button.dataset.travel, isCorrectionVisible)) });
  }
  for (const button of all("#save-tray, #empty-tray")) set(button, { ariaDisabled: String(!tray.size) });
  set(one("#save-model"), { ariaDisabled: String(!words.size) });
  set(one("#teach"), { textContent: state.teaching ? "Teaching…" : "Teach" });
  redraw(one("#photos"), [records, state.photo], (list) => fill(list, trayPhotos().reverse(), paintTrayPhoto));
  redraw(one("#words"), [records], (list) => fill(list, vocabulary(), paintWord));
  redraw(one("#said"), [state.said], (region) => region.replaceChildren(make("span", {}, state.said.text)));
}

/** One copy of the list's template for each item. Copies stay, so that a repaint swallows no click. */
function fill(list, items, paintItem) {
  const template = one(`#${list.id}-item`).content.firstElementChild;
  for (const surplus of [...list.children].slice(items.length)) surplus.remove();
  items.forEach((item, at) => paintItem(list.children[at] ?? list.appendChild(template.cloneNode(true)), item));
}

function paintTrayPhoto(item, { id: key, name, thumbnail, corrections }) {
  item.dataset.key = key;
  set(item, { ariaCurrent: String(key === state.photo?.key) });
  set(one("img", item), { src: thumbnail, alt: `Open “${name}”`, title: name });
  set(one(".g-remove", item), { ariaLabel: `Remove “${name}”` });
  const lines = corrections.map((correction, at) => {
    const { length } = correction.boxes;
    const line = make("button", {}, make("span", {}, wordsOf(correction)));
    line.append(make("small", {}, length ? counted(length, "box", "boxes") : "not here"));
    line.dataset.correction = at;
    return line;
  });
  redraw(one(".g-corrections", item), [corrections.length, ...corrections], (list) => list.replaceChildren(...lines));
}

function paintWord(item, word) {
  const { id, name, examples, positiveCount: shownIn, embedding: learnt } = word;
  const { isSelected: ticked, needsTeaching: due, isCommon: common } = word;
  item.dataset.word = id;
  set(one("[type=checkbox]", item), { checked: ticked, disabled: !shownIn, ariaLabel: `Teach “${name}”` });
  set(one("[type=text]", item), { value: name, readOnly: Boolean(learnt) && !shownIn });
  set(one(".g-forget", item), { hidden: !learnt, ariaLabel: `Forget “${name}”` });
  const absentIn = examples.size - shownIn;
  const sentences = [
    shownIn && `Boxed in ${counted(shownIn, "image")}${absentIn ? `, not in ${absentIn}` : ""}.`,
    !shownIn && !learnt && "It needs a box in one image.",
    learnt && (due ? "Teach it again to learn the changes." : `Learnt from ${counted(learnt.imageCount, "image")}.`),
    learnt && learnt.name !== name && `The model still knows it as “${learnt.name}”.`,
    shownIn && common && !learnt && "The model knows this word: teaching replaces its meaning.",
  ];
  set(one("small", item), { textContent: sentences.filter(Boolean).join(" ") });
  item.classList.toggle("g-learnt", Boolean(learnt) && !due);
}
