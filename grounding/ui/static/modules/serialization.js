// Converts records to and from the id-free form of a downloaded data set: `AnnotationSet` in schemas.py.

/** @import { Annotation, Embedding, ImageRecord, Records, Word } from "./records.js" */
import { extractAnnotation, getCorrectionId, insertCorrection, listImages } from "./corrections.js";
import { updateRecords } from "./records.js";
import { buildVocabulary, isExample } from "./vocabulary.js";
import { findOrInsertWord, findWordByName, insertWord } from "./words.js";

/** @typedef {Omit<Embedding, "id" | "fingerprint"> & {fingerprint?: string, isUpToDate?: boolean}} SavedEmbedding */
/** @typedef {Omit<Word, "id"> & {embedding?: SavedEmbedding | null}} SavedWord */
/** @typedef {Annotation & {wordName?: string | null}} SavedAnnotation */

/**
 * @typedef {object} SavedSet
 * @property {ImageRecord[]} images
 * @property {Map<string, SavedAnnotation[]>} annotations By image id.
 * @property {SavedWord[]} words
 */

/**
 * @param {Records} records
 * @param {(image: ImageRecord) => unknown} getContent Returns what identifies an image's file in a request.
 */
export function serializeRecords(records, getContent) {
  const wordsById = new Map(buildVocabulary(records).map((word) => [word.id, word]));
  const photos = listImages(records).map((image) => ({
    photo: getContent(image),
    id: image.id,
    name: image.name,
    labels: image.corrections.map((correction) => {
      const word = wordsById.get(correction.wordId);
      const isTaught = word && word.positiveCount > 0 && (word.isSelected || word.embedding !== undefined);
      const teaches = Boolean(isTaught && isExample(correction, word.name));
      return { ...extractAnnotation(correction), wordName: word?.name, teaches };
    }),
  }));
  const words = [...wordsById.values()].map(({ name, aliases, selected, embedding, isUpToDate }) => ({
    name,
    aliases,
    selected,
    embedding: embedding && { name: embedding.name, value: embedding.value, imageCount: embedding.imageCount, isUpToDate },
  }));
  return { photos, words };
}

/**
 * Add the reply of `open_dataset` in handlers.py. A download is resized, so its images have new ids. An image
 * that is in `records` under either id keeps its corrections.
 * @param {Records} records
 * @param {{photos: (Omit<ImageRecord, "content" | "added"> & {sourceId: string, base64: string,
 *   labels: SavedAnnotation[]})[], words: SavedWord[]}} dataset
 */
export function importDataset(records, { photos, words }) {
  const newPhotos = photos.filter(({ id, sourceId }) => !records.images.has(id) && !records.images.has(sourceId));
  const images = newPhotos.map(({ id, name, thumbnail, base64 }, index) => {
    return { id, name, thumbnail, content: new Blob([Uint8Array.fromBase64(base64)]), added: Date.now() + index };
  });
  return mergeSavedSet(records, { images, words, annotations: new Map(newPhotos.map(({ id, labels }) => [id, labels])) });
}

/**
 * An existing word keeps its settings and its embedding.
 * @param {Records} records
 * @param {SavedSet} savedSet
 */
export function mergeSavedSet(records, { images, annotations, words }) {
  return updateRecords(records, (draft) => {
    for (const image of images) draft.images.set(image.id, image);
    const savedEmbeddings = new Map();
    for (const { name, aliases, selected, embedding } of words) {
      const { id } = findWordByName(draft, name) ?? insertWord(draft, { name, aliases, selected });
      if (embedding && !draft.embeddings.has(id)) savedEmbeddings.set(id, embedding);
    }
    for (const [imageId, imageAnnotations] of annotations) {
      for (const annotation of imageAnnotations) {
        const wordId = draft.corrections.get(getCorrectionId(imageId, annotation))?.wordId;
        const word = findWordByName(draft, annotation.wordName ?? "") ?? findOrInsertWord(draft, annotation.word);
        insertCorrection(draft, imageId, annotation, wordId ?? word.id);
      }
    }
    const fingerprints = new Map(buildVocabulary(draft).map(({ id, fingerprint }) => [id, fingerprint]));
    for (const [id, { name, value, imageCount, isUpToDate, fingerprint }] of savedEmbeddings) {
      const currentFingerprint = isUpToDate ? fingerprints.get(id) : fingerprint;
      draft.embeddings.set(id, { id, name, value, imageCount, fingerprint: currentFingerprint ?? "" });
    }
  });
}
