// Derives each word's examples and teaching status from the records.

/** @import { Box, Correction, Records, Word } from "./records.js" */
import { listImages } from "./corrections.js";

/**
 * Return the words in order of first use. A word that the models know is deselected by default, since a few
 * images would narrow its meaning.
 * @param {Records} records
 */
export function buildVocabulary(records) {
  const corrections = listImages(records).flatMap((image) => image.corrections);
  const correctionsByWord = Map.groupBy(corrections, ({ wordId }) => wordId);
  const ids = new Set([...correctionsByWord.keys(), ...records.embeddings.keys()]);
  return [...ids].flatMap((id) => {
    const word = records.words.get(id);
    return word ? [describeWord(records, word, correctionsByWord.get(id) ?? [])] : [];
  });
}

/**
 * An absent "red cup" is no negative example of "cup".
 * @param {Correction} correction
 * @param {string} wordName
 */
export function isExample({ boxes, said, word }, wordName) {
  return boxes.length > 0 || said === word || said === wordName;
}

/**
 * @param {Records} records
 * @param {Word} word
 * @param {Correction[]} corrections
 */
function describeWord(records, word, corrections) {
  /** @type {Map<string, Box[]>} The boxes by image id. */
  const examples = new Map();
  for (const { imageId, boxes } of corrections.filter((correction) => isExample(correction, word.name))) {
    examples.set(imageId, [...(examples.get(imageId) ?? []), ...boxes]);
  }
  const positiveCount = [...examples.values()].filter((boxes) => boxes.length).length;
  const isCommon = corrections.some((correction) => correction.common && correction.word === word.name);
  const isSelected = positiveCount > 0 && (word.selected ?? !isCommon);
  const embedding = records.embeddings.get(word.id);
  const fingerprint = JSON.stringify([...examples]);
  const isUpToDate = embedding?.fingerprint === fingerprint && embedding.name === word.name;
  const needsTeaching = isSelected && !isUpToDate;
  return { ...word, examples, positiveCount, isCommon, isSelected, embedding, fingerprint, isUpToDate, needsTeaching };
}
