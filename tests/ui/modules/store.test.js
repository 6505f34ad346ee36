import assert from "node:assert/strict";
import { test } from "node:test";

import * as modules from "../../../grounding/ui/static/modules/index.js";
import { migrateLegacyRows } from "../../../grounding/ui/static/modules/migration.js";
import { createRecords } from "../../../grounding/ui/static/modules/records.js";
import { AnnotationStore } from "../../../grounding/ui/static/modules/store.js";

const CAPTION = "a bus, a wumple and a cup of coffee";
const [BOX, OTHER_BOX] = [
  [1, 2, 30, 40],
  [5, 6, 70, 80],
];
const ASKED = { mode: "caption", text: CAPTION };

function makeTarget(phrase, word = phrase.replace(/^a /, "")) {
  const start = CAPTION.indexOf(phrase);
  const common = word !== "wumple";
  return { caption: CAPTION, start, end: start + phrase.length, listed: false, word, said: word, common };
}

/** A store with the page's actions. Its writes reach the other tabs in `tabs` as copies. */
class Tab extends AnnotationStore {
  imageId = "first";

  constructor(tabs = []) {
    super((writes) => {
      for (const tab of tabs.filter((other) => other !== this)) tab.receiveWrites(structuredClone(writes));
    });
    tabs.push(this);
  }

  setBoxes(phrase, boxes = [BOX], extendsLast = false) {
    const image = { id: this.imageId, name: "a.jpg", thumbnail: "", content: "", added: this.records.images.size };
    const target = makeTarget(phrase);
    const records = modules.setCorrection(this.records, image, { ...target, boxes, asked: ASKED });
    const correction = modules.findCorrection(records, this.imageId, target);
    this.commitOperation(phrase, records, { correction, extendsLast });
  }

  getBoxes(phrase, word) {
    return modules.findCorrection(this.records, this.imageId, makeTarget(phrase, word))?.boxes;
  }

  getWord(name) {
    return modules.buildVocabulary(this.records).find((word) => word.name === name);
  }

  updateWord(name, fields) {
    this.commitOperation("update", modules.updateWord(this.records, this.getWord(name).id, fields));
  }

  forgetWord(name) {
    this.commitOperation("forget", modules.forgetWord(this.records, this.getWord(name).id));
  }

  deleteAll() {
    this.commitOperation("empty", modules.deleteCorrections(this.records, () => true));
  }

  /** The value of each embedding is the name that was taught. */
  teachWords() {
    const words = modules.buildVocabulary(this.records).filter(({ needsTeaching }) => needsTeaching);
    const embeddings = words.map(({ id, name, fingerprint }) => ({ id, name, fingerprint, value: name, imageCount: 1 }));
    this.saveRecords(modules.setEmbeddings(this.records, embeddings));
    return modules.listTaughtWords(this.records);
  }

  revert(direction = "undo") {
    return this.revertLast(direction, ({ imageId }) => imageId === this.imageId);
  }
}

function openTwoTabs() {
  const tabs = [];
  return [new Tab(tabs), new Tab(tabs)];
}

test("undo reverts only its own tab's correction of a shared image", () => {
  const [first, second] = openTwoTabs();
  first.setBoxes("a bus");
  second.setBoxes("a wumple", [OTHER_BOX]);
  first.revert();
  for (const tab of [first, second]) {
    assert.deepEqual([tab.getBoxes("a bus"), tab.getBoxes("a wumple")], [undefined, [OTHER_BOX]]);
    assert.equal(modules.listImages(tab.records).length, 1);
  }
  second.revert();
  assert.deepEqual(first.records, createRecords());
  first.revert("redo");
  assert.deepEqual(modules.listImages(second.records)[0].corrections[0].boxes, [BOX]);
  assert.equal(second.getWord("bus").positiveCount, 1);
});

test("undo keeps boxes that another tab has changed since", () => {
  const [first, second] = openTwoTabs();
  first.setBoxes("a bus");
  first.setBoxes("a bus", []);
  second.setBoxes("a bus", [OTHER_BOX]);
  assert.deepEqual([first.revert().isReverted, first.revert().isReverted], [false, false]);
  assert.deepEqual(second.getBoxes("a bus"), [OTHER_BOX]);
});

test("undo skips the box edits of an image that is not visible", () => {
  const tab = new Tab();
  tab.setBoxes("a bus");
  tab.imageId = "second";
  assert.equal(tab.revert(), null);
  tab.imageId = "first";
  assert.deepEqual(tab.getBoxes("a bus"), [BOX]);
  assert.ok(tab.revert().isReverted);
});

test("one undo reverts the repeats of a held key, and keeps another tab's edit between them", () => {
  const [first, second] = openTwoTabs();
  first.setBoxes("a bus");
  first.setBoxes("a bus", [[2, 2, 31, 40]]);
  second.setBoxes("a wumple");
  first.setBoxes("a bus", [OTHER_BOX], true);
  first.revert();
  assert.deepEqual([first.getBoxes("a bus"), first.getBoxes("a wumple")], [[BOX], [BOX]]);
});

test("undoing a deletion merges its word with one that another tab has added", () => {
  const [first, second] = openTwoTabs();
  first.setBoxes("a wumple");
  first.deleteAll();
  second.imageId = "second";
  second.setBoxes("a wumple");
  first.revert();
  assert.deepEqual(modules.buildVocabulary(second.records).map(({ positiveCount }) => positiveCount), [2]);
});

test("teaching a renamed word replaces its old name", () => {
  const tab = new Tab();
  tab.setBoxes("a wumple");
  assert.deepEqual(tab.teachWords(), ["wumple"]);
  tab.updateWord("wumple", { name: "gizmo" });
  assert.deepEqual(tab.teachWords(), ["gizmo"]);
  assert.equal(modules.buildVocabulary(tab.records).length, 1);
});

test("renaming to another word's name merges them, and undo separates them", () => {
  const tab = new Tab();
  tab.setBoxes("a wumple");
  tab.setBoxes("a bus", [OTHER_BOX]);
  tab.teachWords();
  const { records } = tab;
  tab.updateWord("bus", { name: "wumple" });
  assert.deepEqual(tab.getWord("wumple").examples.get("first"), [BOX, OTHER_BOX]);
  tab.revert();
  assert.deepEqual(tab.records, records);
});

test("a forgotten word without corrections leaves no name or selection", () => {
  const tab = new Tab();
  tab.setBoxes("a bus");
  tab.updateWord("bus", { name: "shuttle", selected: true });
  tab.teachWords();
  tab.deleteAll();
  tab.forgetWord("shuttle");
  assert.deepEqual(tab.records, createRecords());
  tab.setBoxes("a bus");
  assert.equal(tab.getWord("bus").isSelected, false);
});

test("a forgotten word is not taught with the next one, and undo restores it", () => {
  const tab = new Tab();
  tab.setBoxes("a wumple");
  tab.setBoxes("a bus");
  tab.teachWords();
  tab.updateWord("bus", { selected: true });
  tab.forgetWord("wumple");
  assert.deepEqual(tab.teachWords(), ["bus"]);
  tab.revert();
  assert.deepEqual(modules.listTaughtWords(tab.records), ["bus", "wumple"]);
});

test("a correction follows its word into a longer phrase, and no other word's", () => {
  const tab = new Tab();
  tab.setBoxes("a cup");
  assert.equal(tab.getBoxes("a cup of coffee", "coffee"), undefined);
  assert.deepEqual(tab.getBoxes("a cup of coffee"), [BOX]);
  tab.updateWord("cup", { name: "cup of coffee" });
  tab.setBoxes("a cup of coffee", [OTHER_BOX]);
  assert.deepEqual([tab.records.corrections.size, tab.getBoxes("a cup")], [1, [OTHER_BOX]]);
});

test("formatBrackets counts code points and escapes brackets", () => {
  assert.equal(modules.formatBrackets({ caption: "🥄 [1] a cup", start: 6, end: 11 }), "🥄 \\[1\\] [a cup]");
});

test("a serialized set marks the examples of selected words, and imports once", () => {
  const tab = new Tab();
  tab.setBoxes("a wumple");
  tab.setBoxes("a bus");
  tab.updateWord("wumple", { name: "gizmo" });
  tab.teachWords();
  const { photos, words } = modules.serializeRecords(tab.records, () => "path");
  const labels = photos[0].labels.map(({ wordName, teaches }) => [wordName, teaches]);
  assert.deepEqual(labels, [["gizmo", true], ["bus", false]]);

  const dataset = { words, photos: [{ ...photos[0], id: "resized", sourceId: "first", base64: "AAAA" }] };
  assert.deepEqual(modules.importDataset(tab.records, dataset), tab.records);
  const imported = modules.importDataset(createRecords(), dataset);
  assert.deepEqual(modules.importDataset(imported, dataset), imported);
  assert.deepEqual(modules.serializeRecords(imported, () => "path"), { words, photos: [{ ...photos[0], id: "resized" }] });
});

test("the migration keeps names, selections and taught words, also when an old tab writes again", () => {
  const [bus, wumple] = ["a bus", "a wumple"].map((phrase) => ({ ...makeTarget(phrase), boxes: [BOX], asked: ASKED }));
  const tab = new Tab();
  tab.records = migrateLegacyRows(createRecords(), [
    ["corrections", "first", [bus, wumple]],
    ["names", "bus", "shuttle"],
    ["names", "cup", "mug"],
    ["ticks", "wumple", false],
    ["tray", "first", { key: "first", name: "a.jpg", thumbnail: "data:", content: "path", added: 7 }],
    ["words", "shuttle", { value: "shuttle", lesson: JSON.stringify([["first", [BOX]]]), photos: 1 }],
    ["words", "gizmo", { value: "gizmo", lesson: "[]", photos: 3 }],
  ]);
  const listWords = () => modules.buildVocabulary(tab.records).map((word) => [word.name, word.isSelected, word.isUpToDate]);
  assert.deepEqual(listWords(), [["shuttle", true, true], ["wumple", false, false], ["gizmo", false, true]]);
  assert.deepEqual(modules.listTaughtWords(tab.records), ["gizmo", "shuttle"]);
  assert.deepEqual([tab.records.images.get("first").added, tab.getWord("gizmo").embedding.imageCount], [7, 3]);

  tab.records = migrateLegacyRows(tab.records, [["corrections", "first", [wumple, { ...bus, boxes: [OTHER_BOX] }]]]);
  assert.deepEqual(tab.getWord("shuttle").examples.get("first"), [OTHER_BOX]);
  assert.equal(tab.records.words.size, 3);
});

test("isInsideSmallBox leaves a small box's surroundings and a large box to the handles", () => {
  const small = { left: 100, top: 100, width: 10, height: 10 };
  const touchAt = (offset) => ({ clientX: 100 + offset, clientY: 100 + offset, pointerType: "touch" });
  assert.deepEqual([1, 15, 25].map((offset) => modules.isInsideSmallBox(small, touchAt(offset))), [true, true, false]);
  assert.equal(modules.isInsideSmallBox({ ...small, width: 90, height: 90 }, touchAt(1)), false);
});
