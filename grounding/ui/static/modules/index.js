// The entry point. The page's classic scripts get these exports as `modules`.

export { deleteCorrections, findCorrection, formatBrackets, listImages, setCorrection } from "./corrections.js";
export { openStore } from "./database.js";
export { isInsideSmallBox } from "./hit-test.js";
export { SavedInput } from "./saved-input.js";
export { importDataset, serializeRecords } from "./serialization.js";
export { buildVocabulary } from "./vocabulary.js";
export { forgetWord, listTaughtWords, setEmbeddings, updateWord } from "./words.js";
