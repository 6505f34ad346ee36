// Keeps a tab's form and image across a reload. `sessionStorage` cannot hold a file, so that is in IndexedDB.

import { openDatabase, runTransaction } from "./database.js";

const FORM_KEY = "grounding-form";
const OBJECT_STORE = "images";
/** Closing a tab fires no reliable event, so its image is deleted by these limits. */
const MAX_IMAGE_COUNT = 5;
const MAX_AGE_MS = 24 * 3600 * 1000;

/** @typedef {{key: string, name: string, content: Blob | string}} InputImage `key` is the content's hash. */

/** If the browser refuses storage, a reload starts with an empty form. */
export class SavedInput {
  #database = openDatabase("grounding-inputs", OBJECT_STORE);
  /** @type {InputImage | null} */
  #image = null;
  /** @type {{form?: object, imageKey?: string}} */
  #previous = {};

  constructor() {
    try {
      this.#previous = JSON.parse(sessionStorage.getItem(FORM_KEY) ?? "{}");
    } catch (error) {
      console.warn("The form cannot be restored.", error);
    }
  }

  /** Return what the tab saved before the reload. Either value can be undefined. */
  async load() {
    const { form, imageKey } = this.#previous;
    const request = await this.#updateImages((images) => images.get(imageKey ?? ""));
    return { form, image: /** @type {InputImage | undefined} */ (request?.result) };
  }

  /**
   * @param {object} form Any JSON value.
   * @param {InputImage | null} image
   */
  async save(form, image) {
    try {
      sessionStorage.setItem(FORM_KEY, JSON.stringify({ form, imageKey: image?.key }));
    } catch {
      return; // Without the form, nothing would refer to the image.
    }
    if (!image || image === this.#image) return;
    this.#image = image;
    const { key, name, content } = image;
    await this.#updateImages((images) => images.put({ key, name, content, savedAt: Date.now() }, key));
  }

  /**
   * Run a request, and then delete the images that exceed the limits.
   * @param {(images: IDBObjectStore) => IDBRequest} sendRequest
   */
  #updateImages(sendRequest) {
    return runTransaction(this.#database, OBJECT_STORE, (images) => {
      const request = sendRequest(images);
      const listing = images.getAll();
      listing.onsuccess = () => {
        for (const [index, { key, savedAt }] of listing.result.sort((a, b) => b.savedAt - a.savedAt).entries()) {
          if (index >= MAX_IMAGE_COUNT || Date.now() - savedAt > MAX_AGE_MS) images.delete(key);
        }
      };
      return request;
    }).catch((error) => console.warn("The input image cannot be stored.", error));
  }
}
