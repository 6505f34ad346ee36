// Finds and edits corrections.

/** @import { Annotation, Correction, ImageRecord, Records, Target } from "./records.js" */
import { updateRecords } from "./records.js";
import { findOrInsertWord } from "./words.js";

/**
 * Return the images with their corrections, both oldest first.
 * @param {Records} records
 */
export function listImages(records) {
  const correctionsByImage = Map.groupBy(records.corrections.values(), ({ imageId }) => imageId);
  return [...records.images.values()]
    .sort((a, b) => a.added - b.added)
    .map((image) => ({
      ...image,
      corrections: (correctionsByImage.get(image.id) ?? []).sort((a, b) => a.order - b.order),
    }));
}

/**
 * Return the correction of the phrase `target`. Teaching or forgetting a word can change a phrase's span, so
 * an overlapping correction also matches if its word is the phrase's, or else a part of the phrase's.
 * @param {Records} records
 * @param {string} imageId
 * @param {Target} target
 */
export function findCorrection(records, imageId, target) {
  const exact = records.corrections.get(getCorrectionId(imageId, target));
  if (exact) return exact;
  const overlapping = [...records.corrections.values()]
    .filter((other) => other.imageId === imageId && other.caption === target.caption)
    .filter(({ start, end }) => start < target.end && target.start < end)
    .sort((a, b) => a.start - b.start);
  const listNames = (/** @type {Correction} */ { word, wordId }) => {
    const { name = word, aliases = [] } = records.words.get(wordId) ?? {};
    return [word, name, ...aliases];
  };
  return (
    overlapping.find((other) => listNames(other).includes(target.word)) ??
    overlapping.find((other) => listNames(other).some((name) => ` ${target.word} `.includes(` ${name} `)))
  );
}

/**
 * Set the boxes of a phrase, and add `image` if it is new. No boxes means that the phrase is absent.
 * @param {Records} records
 * @param {ImageRecord} image
 * @param {Annotation} annotation
 */
export function setCorrection(records, image, annotation) {
  return updateRecords(records, (draft) => {
    const existing = findCorrection(records, image.id, annotation);
    if (existing) draft.corrections.set(existing.id, { ...existing, boxes: annotation.boxes });
    else insertCorrection(draft, image.id, annotation, findOrInsertWord(draft, annotation.word).id);
    if (!draft.images.has(image.id)) draft.images.set(image.id, image);
  });
}

/**
 * @param {Records} draft
 * @param {string} imageId
 * @param {Annotation} annotation
 * @param {string} wordId
 */
export function insertCorrection(draft, imageId, annotation, wordId) {
  const id = getCorrectionId(imageId, annotation);
  const order = draft.corrections.values().reduce((next, other) => Math.max(next, other.order + 1), 0);
  draft.corrections.set(id, { ...extractAnnotation(annotation), id, imageId, wordId, order });
}

/**
 * @param {Records} records
 * @param {(correction: Correction) => boolean} predicate
 */
export function deleteCorrections(records, predicate) {
  return updateRecords(records, (draft) => {
    for (const { id } of records.corrections.values().filter(predicate)) draft.corrections.delete(id);
  });
}

/**
 * @param {Annotation} source
 * @returns {Annotation} A copy without other fields.
 */
export function extractAnnotation({ caption, start, end, listed, word, said, common, boxes, asked }) {
  return { caption, start, end, listed, word, said, common, boxes, asked };
}

/**
 * Return the caption with only the phrase `target` in brackets, as `parse_brackets` in text_input.py reads it.
 * @param {Target} target
 */
export function formatBrackets({ caption, start, end }) {
  const characters = [...caption].map((character) => character.replace(/[[\]\\]/, "\\$&"));
  return characters.toSpliced(end, 0, "]").toSpliced(start, 0, "[").join("");
}

/**
 * The id comes from the span that was first corrected, so two tabs give one phrase the same id.
 * @param {string} imageId
 * @param {Target} target
 */
export function getCorrectionId(imageId, { caption, start, end }) {
  return JSON.stringify([imageId, caption, start, end]);
}
